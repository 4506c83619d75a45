"""What a release stored opens whole, and the same input still gives that release's results."""

import subprocess

import numpy as np
import psycopg
import pytest
from release_fixture import (
    RELEASES_DIRECTORY,
    TINT,
    draw_picture,
    load_expected_results,
    read_contents,
    run_searches,
    write_database,
)

import eulerdb
from eulerdb.store.embedded.binaries import find_client_program

RELEASES = sorted(path.stem for path in RELEASES_DIRECTORY.glob("*.dump"))
CROP_COVERAGE = 130 * 100 / (160 * 120)


def load_dump_without_eulerdb(url, path):
    """Leave the database as the release did, so that the next `connect` migrates it in place."""
    with psycopg.connect(url) as connection:
        program = find_client_program("pg_restore", connection.info.server_version // 10000)
    subprocess.run([program, "--dbname", url, "--no-owner", "--exit-on-error", path], check=True)


def adjust_for_coverage(key, distance):
    """Add the part of the query that a copy lacks, which the distances of 0.1.0 leave out."""
    return 1 - (1 - distance) * CROP_COVERAGE if key == "crop" and distance < 1 else distance


def assert_searches_match(db, expected_searches):
    searches = run_searches(db)
    assert searches.keys() == expected_searches.keys()
    for name, expected_hits in expected_searches.items():
        keys, distances, copy_flags = zip(*searches[name], strict=True)
        expected_keys, expected_distances, expected_copy_flags = zip(*expected_hits, strict=True)
        assert (keys, copy_flags) == (expected_keys, expected_copy_flags), name
        if name.endswith("default"):
            expected_distances = list(
                map(adjust_for_coverage, keys, expected_distances, strict=True)
            )
        # Image kernels reorder their sums, so their last digits depend on the processor.
        tolerance = 1e-2 if name.endswith("default") else 1e-5
        np.testing.assert_allclose(distances, expected_distances, 1e-5, tolerance, err_msg=name)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("method", ["in place", "restore"])
def test_released_database_opens_whole(empty_database_url, release, method):
    expected, dump = load_expected_results(release), RELEASES_DIRECTORY / f"{release}.dump"
    if method == "in place":
        load_dump_without_eulerdb(empty_database_url, dump)
    with eulerdb.connect(empty_database_url) as db:
        if method == "restore":
            db.restore(dump)
        assert read_contents(db) == expected["contents"]
        assert_searches_match(db, expected["searches"])
        photos = db.collection("photos", learned=TINT)
        assert [group.keys for group in photos.duplicates(relation="copy")] == expected["groups"]
        for name, items in expected["contents"].items():
            assert db.collection(name).check() == len(items)

        # The pending changes survive a compaction, and the database takes new writes.
        for name in expected["contents"]:
            db.collection(name).reindex()
        assert read_contents(db) == expected["contents"]
        marks = photos.list_marks()
        assert sorted(sorted([mark.key, *mark.others]) for mark in marks) == [
            ["identical-0", "identical-1", "picture-3"],
            ["mirror", "picture-2"],
        ]
        assert photos.undo_mark(next(mark.id for mark in marks if mark.key == "identical-1"))
        assert ["identical-0", "identical-1", "picture-3"] in [
            group.keys for group in photos.duplicates()
        ]
        photos.not_duplicate("mirror", "picture-2", undo=True)
        assert ["mirror", "picture-2"] in [
            group.keys for group in photos.duplicates(relation="copy")
        ]
        photos.add(draw_picture(40), "new")
        assert photos.search(draw_picture(40).resize((320, 240)), k=1)[0].key == "new"
        assert photos.check() == len(expected["contents"]["photos"]) + 1


@pytest.mark.parametrize("release", RELEASES)
def test_fixture_holds_pending_changes(release):
    pending_counts = load_expected_results(release)["pending"]
    assert all(count > 0 for name, count in pending_counts.items() if name != "files")


def test_same_input_gives_golden_results(empty_database_url, tmp_path):
    with eulerdb.connect(empty_database_url) as db:
        write_database(db, tmp_path)
        assert_searches_match(db, load_expected_results(RELEASES[-1])["searches"])
