"""The real server, over HTTP and in headless Chromium."""

import io
import json
import os
import re
from urllib.parse import quote, urlsplit

import pytest
from conftest import create_database
from helpers import encode_image, write_images
from pictures import EDITS, PHOTOS
from PIL import ExifTags, Image
from playwright.sync_api import expect
from web_fixtures import browser as browser
from web_fixtures import measure_smallest_font, run_web_server, send_request
from web_fixtures import page as page

import eulerdb

HTML_TAG_NAME = "<img src=x onerror=alert(1)>.png"
CROP = encode_image(EDITS["cropped"](PHOTOS["astronaut"]))


@pytest.fixture(scope="module")
def library(server_url, tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    write_images(directory / "many", 70)
    PHOTOS["astronaut"].save(directory / HTML_TAG_NAME)
    PHOTOS["coffee"].save(directory / os.fsdecode(b"caf\xe9.png"))
    EDITS["small"](PHOTOS["coffee"]).save(directory / "small.png")
    with create_database(server_url) as url, eulerdb.connect(url) as db:
        db.collection("photos").ingest(directory)
        yield url, db.collection("photos"), directory


@pytest.fixture(scope="module")
def base_url(library):
    with run_web_server(library[0], "photos") as page_url:
        yield page_url


def upload_file(page, name, data):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": data})


def test_requests_need_the_token_and_a_loopback_origin(base_url):
    token = urlsplit(base_url).path.strip("/")
    for path in ("/", "/api/info", "/api/openapi.json", "/static/page.css", f"/{token}x/"):
        assert (
            send_request(base_url, "GET", path)[0]
            == send_request(base_url, "GET", path, Authorization="Bearer é")[0]
            == 401
        )
    assert send_request(base_url, "GET", "/api/info", Authorization=f"Bearer {token}")[0] == 200
    for headers in ({"Host": "example.org"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
        assert send_request(base_url, "GET", "api/info", **headers)[0] == 403


def test_api_searches_adds_and_deletes(base_url, library):
    _, photos, directory = library
    status, body_json = send_request(base_url, "POST", "api/search?k=3", CROP)
    assert (status, body_json["hits"]) == (
        200,
        json.loads(json.dumps([hit._asdict() for hit in photos.search(CROP, 3)])),
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = "secret"
    body = encode_image(PHOTOS["coins"], "JPEG", exif=exif, comment="secret")
    assert send_request(
        base_url, "POST", "api/images?key=a%2Fb&metadata=" + quote('{"n": 1}'), body
    ) == (
        200,
        {"key": "a/b"},
    )
    assert send_request(base_url, "GET", "api/images?where=" + quote('{"n": 1}'))[1] == {
        "keys": ["a/b"]
    }
    thumbnail = send_request(base_url, "GET", "api/thumbnail?key=a%2Fb")[1]
    assert (Image.open(io.BytesIO(thumbnail)).width, b"secret" in thumbnail) == (256, False)
    assert send_request(base_url, "DELETE", "api/images?key=a%2Fb")[1] == {"deleted": 1}
    (hit,) = send_request(
        base_url, "GET", "api/search?k=1&key=" + quote(bytes(directory) + b"/caf\xe9.png")
    )[1]["hits"]
    assert (hit["key"], hit["copy"]) == (str(directory / "small.png"), True)
    assert {"/api/search", "/api/images"} <= send_request(base_url, "GET", "api/openapi.json")[1][
        "paths"
    ].keys()


def test_bad_requests(base_url, tmp_path):
    PHOTOS["coins"].save(path := tmp_path / "private.png")
    for expected, *request in (
        (400, "POST", "api/search", bytes(path)),
        (400, "POST", f"api/images?key={path}", b""),
        (404, "GET", f"api/search?key={path}"),
        (404, "GET", f"api/thumbnail?key={path}"),
        (404, "GET", f"planes?key={path}"),
        (404, "GET", "static/../app.py"),
        (400, "POST", "api/search?k=0", CROP),
        (400, "POST", "api/search?where=[", CROP),
        (400, "POST", "api/search?feature=x", CROP),
    ):
        status, error_body = send_request(base_url, *request)
        assert (status, error_body.keys()) == (expected, {"error"})
    assert (
        send_request(base_url, "POST", "api/search", **{"Content-Length": str(2**26 + 1)})[0] == 413
    )


def test_choosing_dropping_and_pasting(page, base_url):
    page.goto(base_url)
    upload_file(page, HTML_TAG_NAME, CROP)
    copies = page.locator("h3:text('Copies') + ul li")
    expect(copies.locator("b")).to_have_text([HTML_TAG_NAME])
    expect(page.locator("#query h2")).to_have_text(HTML_TAG_NAME)
    assert int(copies.locator("rect").get_attribute("x")) == pytest.approx(120, abs=3)
    page.fill("[name=where]", '{"width": 120}')
    page.keyboard.press("Enter")
    expect(page.locator(".card b")).to_have_text(["small.png"])
    for event in (
        "new DragEvent('drop', {dataTransfer: data})",
        "new ClipboardEvent('paste', {clipboardData: data})",
    ):
        page.goto(base_url)
        page.evaluate(
            f"""bytes => {{ const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.png"));
            document.dispatchEvent({event}); }}""",
            list(encode_image(PHOTOS["astronaut"], "JPEG")),
        )
        expect(copies).to_have_count(1)


def test_invalid_upload_shows_an_error(page, base_url):
    page.goto(base_url)
    upload_file(page, HTML_TAG_NAME, b"text")
    expect(page.get_by_role("status")).to_have_text(
        f"{HTML_TAG_NAME}: not an image in a supported format"
    )


def test_keyboard_navigation(page, base_url):
    def activate_link(name):
        for _ in range(100):
            page.keyboard.press("Tab")
            if name in page.evaluate(
                "document.activeElement.outerHTML.slice(0, 300)"
            ) and page.evaluate("document.activeElement != document.body"):
                with page.expect_navigation():
                    return page.keyboard.press("Enter")
        pytest.fail(f"{name} cannot be reached")

    page.goto(base_url)
    expect(page.locator(".card")).to_have_count(60)
    activate_link("Next")
    expect(page.locator(".card")).to_have_count(13)
    activate_link("small.png")
    expect(page.locator("h3:text('Copies') + ul b")).to_have_text(["caf\\udce9.png"])
    activate_link("leaves read")
    expect(page.locator("h3 mark").first).to_be_visible()
    activate_link("planes?key")
    expect(page.locator("figure")).to_have_count(4)


def test_not_duplicate_mark_is_stored_and_undone(page, base_url, library):
    page.goto(f"{base_url}duplicates?relation=copy")
    labels = ["Suggested to keep", re.compile("Equivalent, removable|Edited copy, not removable")]
    expect(page.locator(".card b")).to_have_text(labels)
    page.get_by_label("Not a duplicate: small.png").click()
    expect(page.get_by_text("No duplicates were found")).to_be_visible()
    assert library[1].duplicates(relation="copy") == []
    page.get_by_text("Undo").click()
    expect(page.locator(".card")).to_have_count(2)
    assert len(library[1].duplicates(relation="copy")) == 1


def test_every_page_fits_a_narrow_viewport(page, base_url, library):
    page.set_viewport_size({"width": 320, "height": 640})
    key = quote(str(library[2] / HTML_TAG_NAME))
    for path in (
        "",
        f"?key={key}",
        "duplicates?relation=copy",
        "index",
        "index?feature=sift",
        f"planes?key={key}",
    ):
        assert page.goto(base_url + path).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        assert measure_smallest_font(page) >= 12
    vector = library[1].get(library[2] / HTML_TAG_NAME).vectors["euler"]
    expect(page.locator("figcaption")).to_have_text(
        [f"E{7 - n} = {e:.0f}" for n, e in enumerate(vector)]
    )


def test_an_empty_collection(page, db, database_url, collection_name):
    with run_web_server(database_url, collection_name) as page_url:
        for _ in ("absent", "empty"):
            for path, expected_text in (
                ("", "is empty"),
                ("duplicates", "No duplicates"),
                ("retained", "no such pairs"),
                ("marks", "No image is marked"),
                ("index", "is empty"),
            ):
                page.goto(page_url + path)
                expect(page.get_by_text(expected_text)).to_be_visible()
            db.collection(collection_name).create()
