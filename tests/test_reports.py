import csv
import pickle
import re

import pytest
from pictures import EDITS, PHOTOS

import eulerdb
from eulerdb.reports import notebook

HTML_TAG = '<img src=x onerror="alert(1)">'


@pytest.fixture
def photos(db, collection_name):
    collection = db.collection(collection_name)
    collection.add(PHOTOS["coffee"], HTML_TAG, {HTML_TAG: HTML_TAG})
    collection.add(EDITS["cropped"](PHOTOS["coffee"]), "=cmd();@x\udce9")
    collection.add(EDITS["jpeg"](PHOTOS["coffee"]).convert("L"), "grey")
    collection.add(PHOTOS["coins"], "coins")
    return collection


def test_reports_are_self_contained_and_escaped(photos, run_command, tmp_path):
    html_path, csv_path = tmp_path / "report.html", tmp_path / "report.csv"
    for command, image_count in (
        (("search", "--key", "grey"), 4),
        (("duplicates", "--relation", "copy"), 3),
    ):
        assert run_command(*command, "--html", html_path, "--csv", csv_path)[0] == 0
        text = html_path.read_text()
        assert (HTML_TAG in text, "&lt;img src=x" in text, "<script" in text) == (
            False,
            True,
            False,
        )
        assert re.findall(r'(?:src|href)="(.{10})', text) == ["data:image"] * image_count
        with csv_path.open(encoding="utf-8-sig", newline="") as file:
            assert {row["key"] for row in csv.DictReader(file)} >= {HTML_TAG, "'=cmd();'@x\\udce9"}


def test_a_report_never_replaces_a_users_file(photos, run_command, tmp_path):
    PHOTOS["coins"].save(photo := tmp_path / "a.png")
    original_bytes = photo.read_bytes()
    for option in ("--html", "--csv"):
        assert run_command("search", option, photo, photo)[0] == 2
    assert photo.read_bytes() == original_bytes


def test_a_csv_report_of_release_0_1_0_is_overwritten(photos, run_command, tmp_path):
    for header in (
        "group,note,collection,key,width,height,bytes,sha256",
        "query,rank,key,distance,copy,region,mirrored,rotation,metadata",
    ):
        (path := tmp_path / "report.csv").write_bytes(f"\ufeff{header}\r\n".encode())
        assert run_command("search", "--key", "grey", "--csv", path)[0] == 0
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(row["relation"], float(row["score"])) for row in csv.DictReader(file)]
        assert rows == [(hit.relation, hit.score) for hit in photos.search(key="grey")]


def test_hits_are_listed_by_relation(photos):
    relations = ("identical", "copy", "variant", "similar")
    hits = [
        eulerdb.Hit(key, 0, relation in relations[:2], None, {}, relation=relation)
        for key, relation in zip(photos, relations)
    ]
    text = notebook.render_hits(photos, eulerdb.Hits.from_list(hits))
    assert [(part.partition("<")[0], part.count("<li")) for part in text.split("<h3>")[1:]] == [
        ("Copies", 2),
        ("Variants", 1),
        ("Look-alikes", 1),
    ]


def test_notebook_shows_thumbnails_until_the_database_closes(photos, database_url):
    with eulerdb.connect(database_url) as db:
        hits, groups = (
            db.collection(photos.name).search(PHOTOS["coffee"]),
            db.collection(photos.name).duplicates(relation="copy"),
        )
        assert [result._repr_html_().count("data:image") for result in (hits, groups)] == [4, 3]
    for result in (hits, groups):
        assert ("grey" in result._repr_html_(), HTML_TAG in result._repr_html_()) == (True, False)
        assert pickle.loads(pickle.dumps(result)) == result


def test_not_duplicate_mark_applies_in_every_collection(db, photos, run_command):
    others = [key for key in photos if key not in ("grey", "coins")]
    assert run_command("not-duplicate", "grey", HTML_TAG)[0] == 0
    try:
        assert not any(
            {"grey", HTML_TAG} <= set(group.keys) for group in photos.duplicates(relation="copy")
        )
        other_collection = db.collection(f"{photos.name}2")
        other_collection.add(photos.image("grey"), "renamed")
        assert not any(
            {"renamed", HTML_TAG} <= set(group.keys)
            for group in other_collection.duplicates(photos)
        )
    finally:
        photos.not_duplicate("grey", HTML_TAG, undo=True)
    photos.add(photos.image("grey"), "exact copy")
    photos.not_duplicate("exact copy", ["grey", *others])
    assert [set(group.keys) for group in photos.duplicates(relation="copy")] == [{"grey", *others}]
