"""Directory walks skip system directories and excluded paths, and report them."""

import pytest
from helpers import generate_image

import eulerdb
from eulerdb.ingest.exclusions import classify_location

TRASH = [
    *("$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", ".Trash", ".Trashes", ".Trash-1000"),
    *(".local/share/Trash", "#recycle", "@Recycle", ".stversions"),
]
SNAPSHOTS = [".snapshot", "~snapshot", "#snapshot", "@Recently-Snapshot", ".zfs", ".snapshots"]
CACHES = ["@eaDir", ".@__thumb", ".thumbnails", ".cache/thumbnails", "A Previews.lrdata"]
ORDINARY = ["Trash", "recycled", "thumbnails", "snapshots", ".hidden", "my.Trash", ".Trash-old"]


def write_named_images(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        generate_image(0).save(root / name)


def test_system_directories_are_skipped_unless_named(db, collection_name, tmp_path):
    directories = TRASH + SNAPSHOTS + CACHES + ORDINARY
    write_named_images(tmp_path, [f"{directory}/sub/a.png" for directory in directories])
    write_named_images(tmp_path, [".trashed-1700000000-a.png"])
    photos = db.collection(collection_name, ["euler"])
    report = photos.ingest(tmp_path)
    assert set(photos) == {f"{tmp_path}/{directory}/sub/a.png" for directory in ORDINARY}
    expected = {"trash": len(TRASH) + 1, "snapshot": len(SNAPSHOTS), "cache": len(CACHES)}
    assert (report.skipped_by_reason, report.skipped) == (expected, sum(expected.values()))
    assert photos.ingest([tmp_path, tmp_path / "#recycle", tmp_path / ".zfs" / "sub"]).added == 2
    assert photos.ingest(tmp_path, prune=True).pruned == 0


def test_classify_location():
    expected = {"trash": TRASH, "snapshot": SNAPSHOTS, "cache": CACHES, None: ORDINARY}
    for kind, directories in expected.items():
        assert {classify_location(f"/disk/{name}/sub/a.png") for name in directories} == {kind}
    assert classify_location("/DCIM/.trashed-1700000000-a.jpg") == "trash"


@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ("*.gif", {"a.png", "raw/c.png", "x/raw/d.png"}),
        (["raw/", "a.*"], {"b.gif"}),
        ("x/raw", {"a.png", "b.gif", "raw/c.png"}),
        ("./raw", {"a.png", "b.gif", "x/raw/d.png"}),
        ("x/**/*.png", {"a.png", "b.gif", "raw/c.png"}),
        ("aw", {"a.png", "b.gif", "raw/c.png", "x/raw/d.png"}),
    ],
)
def test_exclude_globs(db, collection_name, tmp_path, monkeypatch, exclude, expected):
    write_named_images(tmp_path, ["a.png", "b.gif", "raw/c.png", "x/raw/d.png"])
    monkeypatch.chdir(tmp_path)
    photos = db.collection(collection_name, ["euler"])
    photos.ingest(tmp_path, exclude=exclude)
    assert set(photos) == {f"{tmp_path}/{path}" for path in expected}


@pytest.mark.parametrize("exclude", ["", [3], 3])
def test_invalid_globs_are_refused(db, collection_name, tmp_path, exclude):
    with pytest.raises(eulerdb.InputError, match="exclude"):
        db.collection(collection_name).ingest(tmp_path, exclude=exclude)


def test_the_command_lists_skipped_files_and_prunes_none(run_command, tmp_path):
    write_named_images(tmp_path, ["a.png", "b.GIF", "raw/c.png", "raw/d.png"])
    (tmp_path / "notes.txt").write_text("text")
    run_command("ingest", tmp_path, "--feature", "euler")
    (tmp_path / "raw" / "d.png").unlink()
    command = ("ingest", tmp_path, "--exclude", "raw", "--exclude", "*.GIF", "--prune", "--yes")
    (report,) = run_command(*command, "--list-skipped", "--json")[1]
    assert (report["pruned"], report["skipped"]) == (0, 3)
    assert report["kept"] == [{"key": f"{tmp_path}/raw/d.png", "reason": "the path is excluded"}]
    assert report["skipped_by_reason"] == {"excluded": 2, "not an image": 1}
    assert report["skipped_by_extension"] == {".gif": 1, ".txt": 1, "/": 1}
    assert {"path": f"{tmp_path}/raw/", "reason": "excluded"} in report["skipped_files"]
    assert "Skipped: excluded 2, not an image 1 (" in run_command(*command)[1]
    assert (
        f"Skipped {tmp_path}/notes.txt: not an image\n"
        in run_command(*command, "--list-skipped")[1]
    )
