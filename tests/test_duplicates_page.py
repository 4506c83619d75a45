"""The Duplicates page and its API never show an outdated list."""

import os
import shutil
import threading
from urllib.parse import quote

import pytest
from conftest import create_database
from duplicate_files import write_duplicate_files
from helpers import write_images
from playwright.sync_api import expect
from web_fixtures import browser as browser
from web_fixtures import measure_smallest_font, run_web_server, send_request
from web_fixtures import page as page

import eulerdb
from eulerdb.web import grouping


@pytest.fixture(scope="module")
def server(server_url):
    with (
        create_database(server_url) as url,
        eulerdb.connect(url) as db,
        run_web_server(url, "photos") as base_url,
    ):
        yield base_url, db.collection("photos")


@pytest.fixture
def base_url(server):
    return server[0]


@pytest.fixture
def directory(tmp_path):
    return write_duplicate_files(tmp_path / "photos")


@pytest.fixture
def photos(server, directory):
    collection = server[1]
    collection.ingest(directory, originals=False)
    yield collection
    for mark in collection.list_marks():
        collection.undo_mark(mark.id)
    collection.drop()


def fetch_when_ready(base_url, path):
    while (response := send_request(base_url, "GET", path))[0] == 202:
        assert response[1].keys() == {"done", "images"}
    assert response[0] == 200
    return response[1]


def test_api_follows_every_change(base_url, photos, directory):
    original, copy = directory / "a.jpg", directory / "other" / "a.jpg"
    data, status = original.read_bytes(), original.stat()

    def corrupt_preserving_mtime():
        original.write_bytes(data[::-1])
        os.utime(original, ns=(status.st_atime_ns, status.st_mtime_ns))

    previous_groups = None
    for apply_change in (
        lambda: None,
        corrupt_preserving_mtime,
        lambda: original.write_bytes(data),
        copy.unlink,
        lambda: copy.write_bytes(data),  # the cached groups do not list this file
        lambda: photos.not_duplicate(copy, original),
        lambda: photos.undo_mark(photos.list_marks()[0].id),
        lambda: (copy.rename(directory / "moved.jpg"), photos.ingest(directory, originals=False)),
        lambda: photos.add(data, "upload"),
        lambda: photos.delete("upload"),
        lambda: (original.unlink(), photos.ingest(directory, originals=False, prune=True)),
    ):
        apply_change()
        groups = [group.to_json() for group in photos.duplicates()]
        assert previous_groups != groups == fetch_when_ready(base_url, "api/duplicates")["groups"]
        previous_groups = groups


def test_change_token_detects_reverted_changes_but_not_reads(photos, directory):
    token = photos.fetch_change_token()
    photos.search(directory / "a.jpg")
    photos.duplicates()
    assert photos.fetch_change_token() == token
    photos.delete(photos.add(directory / "a.jpg", "temporary"))
    assert photos.fetch_change_token() != token


def test_groups_are_cached_unless_a_file_changed_while_they_were_found(
    photos, directory, monkeypatch
):
    results, is_found, may_return = [], threading.Event(), threading.Event()
    find_duplicates = photos.duplicates

    def find_and_wait(**options):
        results.append(find_duplicates(**options))
        is_found.set()
        may_return.wait()
        return results[-1]

    monkeypatch.setattr(photos, "duplicates", find_and_wait)
    monkeypatch.setattr(grouping, "_WAIT_SECONDS", 0.05)
    cache = grouping.Grouping(photos)
    assert cache.fetch_status("identical").groups is None
    assert is_found.wait(120)
    (directory / "a.jpg").unlink()
    may_return.set()
    while (groups := cache.fetch_status("identical").groups) is None:
        pass
    assert cache.fetch_status("identical").groups is groups
    assert (groups, [len(result) for result in results]) == ([], [1, 0])


def test_api_has_relations_retained_pairs_and_marks(base_url, photos, directory):
    groups = photos.duplicates(relation="copy")
    body = fetch_when_ready(base_url, "api/duplicates?relation=copy&limit=1")
    assert body == {
        "total": len(groups),
        "groups": [groups[0].to_json()],
        "removable_count": 2,
        "removable_bytes": groups[0].removable_bytes,
        "retained_pair_count": 1,
    }
    pairs = fetch_when_ready(base_url, "api/retained-pairs")["pairs"]
    assert pairs == [pair._asdict() for pair in groups.retained_pairs]
    assert send_request(base_url, "GET", "api/duplicates?relation=similar")[0] == 400
    photos.add(directory / "a.jpg", "caf\udce9")
    path = f"api/not-duplicate?key={quote(str(directory / 'crop.png'))}&other=caf%E9"
    for suffix in ("", "&undo=true", "", ""):
        assert send_request(base_url, "POST", path + suffix) == (200, {"ok": True})
    (mark,) = send_request(base_url, "GET", "api/marks")[1]["marks"]
    assert mark["others"] == ["caf\udce9"]
    for count in (1, 0):
        assert send_request(base_url, "DELETE", f"api/marks?id={mark['id']}")[1] == {
            "deleted": count
        }


def test_comparison_reads_only_unchanged_files_of_listed_keys(base_url, photos, directory):
    def request_comparison(name):
        keys = (quote(str(directory / each)) for each in ("a.jpg", name))
        fetch_when_ready(base_url, "api/duplicates?relation=identical")
        return send_request(
            base_url, "GET", "compare?relation=identical&key={}&other={}".format(*keys)
        )

    shutil.copy(directory / "a.jpg", directory / "private.jpg")
    assert request_comparison("other/a.jpg")[1].count(b"data:image/png") == 2
    (directory / "a.jpg").unlink()
    for name in ("private.jpg", "other/a.jpg"):
        status, body = request_comparison(name)
        assert (status, b"data:image" in body) == (404, False)


def test_views_show_members_pairs_and_comparisons(page, base_url, photos, directory):
    def assert_fits_viewport():
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        assert measure_smallest_font(page) >= 12

    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{base_url}duplicates")
    labels = ["Suggested to keep", "Identical bytes, removable", "Equivalent, removable"]
    expect(page.locator(".card b")).to_have_text(labels)
    for member in photos.duplicates()[0].members:
        expect(page.locator(".card", has_text=member.path)).to_contain_text(member.reason)
    assert_fits_viewport()
    page.select_option("[name=relation]", "copy")
    page.get_by_label("Compare: crop.png").click()
    expect(page.locator("figcaption b")).to_have_text(["Suggested to keep", "Not removable"])
    page.get_by_text("Actual pixels").click()
    expect(page.locator("output")).to_have_text("100% · 100%")
    assert_fits_viewport()
    (directory / "model.jpg").write_bytes(b"changed")
    page.get_by_text("Pairs that both stay (1)").click()
    expect(page.locator(".rows li")).to_contain_text("the second has a changed file")
    assert_fits_viewport()
    page.get_by_text("Compare").click()
    expect(page.get_by_text("so this is its thumbnail")).to_have_count(1)


@pytest.mark.parametrize("has_page_cache", [False, True])
def test_back_button_shows_the_current_list(page, base_url, photos, directory, has_page_cache):
    page.goto(f"{base_url}duplicates")
    expect(page.locator(".card")).to_have_count(3)
    # Playwright disables the back/forward cache, so its events are dispatched directly.
    dispatch = "type => dispatchEvent(new PageTransitionEvent(type, {persisted: true}))"
    page.evaluate(dispatch, "pagehide") if has_page_cache else page.goto(base_url + "marks")
    assert page.locator(".card").count() == 0
    (directory / "a.jpg").unlink()
    page.evaluate(dispatch, "pageshow") if has_page_cache else page.go_back()
    expect(page.locator(".card.keep small")).to_have_text(str(directory / "other" / "a.jpg"))
    (directory / "pixels.png").unlink()
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.get_by_text("Nothing is removable")).to_be_visible()


def test_double_click_makes_one_mark_and_keeps_the_scroll_position(
    page, base_url, photos, directory
):
    for path in write_images(directory / "many", 8):
        shutil.copy(path, path.with_name(os.fsdecode(b"copy\n\xe9 %41") + path.name))
    photos.ingest(directory)
    page.goto(f"{base_url}duplicates?relation=identical")
    button = page.locator("#group-4 button").last
    button.scroll_into_view_if_needed()
    scroll_position, box = page.evaluate("scrollY"), button.bounding_box()
    button.dblclick()
    expect(page.locator("section")).to_have_count(8)
    # The second click of a slower double click arrives after the list is replaced.
    page.mouse.move(box["x"] + 5, box["y"] + 5)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.evaluate("[scrollY, document.querySelector('main').inert]") == [
        scroll_position,
        False,
    ]
    (mark,) = photos.list_marks()
    assert (scroll_position > 0, os.path.basename(mark.key)) == (True, "copy\n\udce9 %41002.png")
    page.get_by_role("link", name="Marks").click()
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_text("No image is marked")).to_be_visible()
    assert len(photos.duplicates(relation="identical")) == 9


def test_scroll_position_survives_the_progress_view(page, base_url, photos, directory):
    page.set_viewport_size({"width": 320, "height": 300})
    page.goto(f"{base_url}duplicates")
    expect(page.locator(".card")).to_have_count(3)
    page.evaluate("scrollTo(0, 400)")
    page.route("**/duplicates?*", lambda route: route.fulfill(body="<main><progress></main>"))
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.locator(".card")).to_have_count(0)
    page.unroute_all(behavior="wait")
    expect(page.locator(".card")).to_have_count(3)
    assert page.evaluate("scrollY") == 400


def test_every_member_of_a_large_group_is_reachable(page, base_url, photos, directory):
    data = (directory / "crop.png").read_bytes()
    photos.ingest({f"row-{index:02}": data for index in range(64)})
    page.goto(f"{base_url}duplicates?relation=identical")
    page.get_by_text("Show all 65 files").click()
    page.get_by_text("Next").click()
    expect(page.locator(".card")).to_have_count(6)
    expect(page.get_by_label("Compare: row-63")).to_be_visible()
