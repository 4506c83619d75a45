"""The commands `duplicates`, `not-duplicate` and `compare`, and the page that `compare` writes."""

import csv
import io
import os

import numpy as np
import pytest
from duplicate_files import write_duplicate_files
from helpers import encode_image
from pictures import PHOTOS, add_caption, draw_text_page
from PIL import ExifTags, Image, ImageDraw, ImageFont
from web_fixtures import browser as browser
from web_fixtures import measure_smallest_font
from web_fixtures import page as page

import eulerdb
from eulerdb import images
from eulerdb.reports.summaries import format_size


@pytest.fixture
def directory(tmp_path):
    return write_duplicate_files(tmp_path / "photos")


@pytest.fixture
def photos(db, collection_name, directory):
    collection = db.collection(collection_name)
    collection.ingest(directory)
    yield collection
    for mark in collection.list_marks():
        collection.undo_mark(mark.id)


def test_duplicates_prints_reasons_and_a_summary(photos, directory, run_command, tmp_path):
    (group,) = groups = photos.duplicates()
    freed = sum((directory / name).stat().st_size for name in ("other/a.jpg", "pixels.png"))
    reports = "--csv", tmp_path / "a.csv", "--html", tmp_path / "a.html"
    status, stdout, stderr = run_command("duplicates", *reports)
    assert [line.split()[:2] for line in stdout.splitlines()[2:-1:2]] == [
        ["keep", "no"],
        ["identical", "yes"],
        ["equivalent", "yes"],
    ]
    summary = f"1 group, 2 removable files, {format_size(freed)} to be freed. In 1 pair, neither"
    for expected in (summary, "eulerdb quarantine", "--relation copy", "--list-retained"):
        assert expected in stderr
    report = (tmp_path / "a.html").read_text()
    assert (status, summary in report, str(directory / "model.jpg") in report) == (0, True, True)
    assert all(member.reason in stdout and member.reason in report for member in group.members)
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["path"], row["removable"], row["reason"]) for row in csv.DictReader(file)]
    assert rows == [(member.path, str(member.removable), member.reason) for member in group.members]
    assert run_command("duplicates", "--json")[1] == [group.to_json()]
    (pair,) = groups.retained_pairs
    assert run_command("duplicates", "--json", "--list-retained")[1][1:] == [pair._asdict()]
    assert pair.reason in run_command("duplicates", "--list-retained")[1]


def test_duplicates_takes_a_relation_and_preferences(photos, directory, run_command):
    options = "--relation", "identical", "--prefer", directory / "other", "--json"
    (group,) = run_command("duplicates", *options)[1]
    assert (group["keep"], len(group["keys"])) == (str(directory / "other" / "a.jpg"), 2)
    _, stdout, stderr = run_command("duplicates", "--relation", "copy")
    assert ("crop.png" in stdout, "--relation" in stderr) == (True, False)
    for options in (("--relation", "similar"), ("--prefer", directory / "absent")):
        assert run_command("duplicates", *options)[0] == 2


def test_marks_are_listed_and_undone_by_id(photos, directory, run_command):
    key, other = str(directory / "pixels.png"), str(directory / "a.jpg")
    run_command("not-duplicate", key, other)
    (mark,) = run_command("not-duplicate", "--list", "--json")[1]
    assert (mark["key"], mark["others"]) == (key, [other])
    short_id = run_command("not-duplicate", "--list")[1].split()[0]
    for arguments in ((), (key,), ("--undo",), ("--list", key), ("--undo", short_id[0])):
        assert run_command("not-duplicate", *arguments)[0] == 2
    assert [run_command("not-duplicate", "--undo", short_id)[0] for _ in range(2)] == [0, 1]
    assert photos.list_marks() == []


def test_compare_reports_the_relation_and_the_space(directory, run_command):
    os.link(directory / "a.jpg", directory / "link.jpg")
    for name, relation, is_removable in (
        ("other/a.jpg", "identical", True),
        ("link.jpg", "identical", False),
        ("pixels.png", "equivalent", True),
        ("crop.png", "copy", False),
        ("model.jpg", "similar", False),
    ):
        paths = directory / "a.jpg", directory / name
        status, (result,), _ = run_command("compare", *paths, "--json")
        assert (status, result["relation"]) == (0, relation)
        assert result["removable_bytes"] == paths[1].stat().st_size * is_removable
        assert run_command("compare", *paths)[1].startswith(relation)
    status, _, stderr = run_command("compare", paths[0], directory / "absent.jpg")
    assert (status, "absent.jpg" in stderr) == (1, True)
    assert run_command("compare", *paths, "--html", paths[0])[0] == 2


def test_changed_regions_are_the_digit_and_the_captions():
    pages = [draw_text_page(1) for _ in range(2)]
    for image, text in zip(pages, ("18.40", "13.40")):
        ImageDraw.Draw(image).text((460, 40), text, "black", ImageFont.load_default(16))
    ((left, top, right, bottom),) = eulerdb.compare_images(*pages).changed_regions
    assert 450 < left < 474 < right < 500 and 30 < top < 50 < bottom < 70
    photo = PHOTOS["chelsea"]
    assert eulerdb.compare_images(photo, photo.crop((0, 0, 480, 280))).changed_regions == []
    files = (encode_image(image, "JPEG", quality=90) for image in (photo, add_caption(photo)))
    is_changed = np.zeros((360, 480), bool)
    for left, top, right, bottom in eulerdb.compare_images(*files).changed_regions:
        is_changed[top:bottom, left:right] = True
    assert (is_changed[[35, 325], 30:350].mean() > 0.9, is_changed[80:290].any()) == (True, False)


def read_view_centres(page):
    boxes = [svg.get_attribute("viewBox").split() for svg in page.locator(".viewport svg").all()]
    boxes = np.array(boxes, float)
    return boxes[:, :2] + boxes[:, 2:] / 2


def test_comparison_page_zooms_both_images_to_a_change(page, run_command, tmp_path):
    image = draw_text_page(0)
    image.save(first := tmp_path / "<img src=x onerror=alert(1)>.tiff")
    ImageDraw.Draw(image).rectangle((480, 30, 540, 70), "black")
    image.crop((100, 0, 600, 700)).save(second := tmp_path / "second.png")
    assert run_command("compare", first, second, "--html", tmp_path / "a.html")[0] == 0
    page.set_viewport_size({"width": 320, "height": 640})
    page.set_content((tmp_path / "a.html").read_text())
    assert page.locator("figcaption .muted").all_inner_texts() == [str(first), str(second)]
    page.get_by_text("Next change").click()
    np.testing.assert_allclose(read_view_centres(page), [[510, 50], [410, 50]], atol=20)
    page.get_by_text("Actual pixels").click()
    assert page.locator("output").inner_text() == "100% · 100%"
    centres = read_view_centres(page)
    page.locator(".viewport").last.press("ArrowDown")
    np.testing.assert_allclose(read_view_centres(page) - centres, [[0, 60]] * 2, atol=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert measure_smallest_font(page) >= 12


@pytest.mark.parametrize("image_format", ["TIFF", "JPEG", "HEIF"])
def test_rendition_is_upright_and_has_no_exif(image_format):
    if image_format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Model: "secret", ExifTags.Base.Orientation: 6})
    data = encode_image(PHOTOS["coffee"], image_format, exif=exif.tobytes())
    rendition = eulerdb.create_rendition(data)
    assert rendition[1:] == ("png", 360, 480, 1)
    assert (b"secret" in data, b"secret" in rendition.data) == (True, False)
    expected = np.asarray(PHOTOS["coffee"].rotate(-90, expand=True), int)
    assert np.abs(np.asarray(Image.open(io.BytesIO(rendition.data))) - expected).mean() < 6


def test_rendition_is_reduced_to_the_size_limit(monkeypatch):
    monkeypatch.setattr(images, "_MAX_RENDITION_BYTES", 10_000)
    rendition = eulerdb.create_rendition(PHOTOS["coffee"])
    assert (len(rendition.data) <= 10_000, rendition.width, rendition.scale < 1) == (
        True,
        480,
        True,
    )
    assert Image.open(io.BytesIO(rendition.data)).width == round(480 * rendition.scale)
