"""Users' fields follow their images through moves, and pruning deletes only deleted files."""

import os
import random
import shutil
import subprocess
from itertools import count
from pathlib import Path

import pytest
from helpers import encode_image, generate_image, write_images

from eulerdb.ingest import pipeline, writes


@pytest.fixture
def photos(db, collection_name):
    return db.collection(collection_name, ["euler"])


def ingest_with_captions(photos, paths):
    """Give the file at index i the caption i."""
    records = [(str(path), path, {"caption": index}) for index, path in enumerate(paths)]
    assert photos.ingest(records).added == len(paths)


def get_captions(photos, root):
    return {os.path.relpath(key, root): photos.get(key).metadata.get("caption") for key in photos}


def rename_all(destinations):
    for source in destinations:
        source.rename(f"{source}.tmp")
    for source, destination in destinations.items():
        os.rename(f"{source}.tmp", destination)


@pytest.mark.parametrize("mode", ["directory", "stream", "ascending", "descending"])
@pytest.mark.parametrize("targets", [[1, 2, 3, 4, 5], [1, 0, 2, 3, 4], [1, 2, 3, 4, 0]])
def test_fields_follow_shifts_swaps_and_cycles(photos, tmp_path, targets, mode):
    paths = write_images(tmp_path, 5)
    ingest_with_captions(photos, paths)
    rename_all({path: tmp_path / f"{target:03}.png" for path, target in zip(paths, targets)})
    if mode in ("directory", "stream"):
        report = photos.ingest(tmp_path if mode == "directory" else tmp_path.iterdir())
        moved_count = sum(index != target for index, target in enumerate(targets))
        assert (report.added, report.updated, report.moved) == (0, moved_count, moved_count)
    else:
        for path in sorted(tmp_path.iterdir(), reverse=mode == "descending"):
            photos.ingest(path)
    expected = {f"{target:03}.png": index for index, target in enumerate(targets)}
    assert (get_captions(photos, tmp_path), photos.check()) == (expected, 5)
    for path in tmp_path.iterdir():
        assert photos.image(path) == path.read_bytes()
        assert photos.search(path)[0].key == str(path)


def test_a_permutation_of_several_batches(photos, tmp_path):
    paths = write_images(tmp_path, 300)
    ingest_with_captions(photos, paths)
    destinations = random.Random(0).sample([*paths[1:], tmp_path / "last.png"], 300)
    rename_all(dict(zip(paths, destinations)))
    generate_image(1000).save(paths[0])
    assert photos.ingest(tmp_path).added == 1
    expected = {path.name: index for index, path in enumerate(destinations)} | {"000.png": None}
    assert (get_captions(photos, tmp_path), photos.check()) == (expected, 301)


def test_an_interruption_at_any_write_loses_no_fields(photos, tmp_path, monkeypatch):
    paths = write_images(tmp_path, 7)
    ingest_with_captions(photos, paths)
    rename_all(dict(zip(paths[:5], [*paths[1:5], tmp_path / "last.png"])))
    for seed, path in enumerate([paths[0], paths[5], paths[6], tmp_path / "a.png"], 100):
        generate_image(seed).save(path)
    monkeypatch.setattr(pipeline, "_BATCH_FILES", 1)
    monkeypatch.setattr(pipeline, "_MAX_DEFERRED_BYTES", 0)

    def interrupt_after(write):
        def write_then_interrupt(handle, values, *args):
            result = write(handle, values, *args)
            if values:
                raise KeyboardInterrupt
            return result

        return write_then_interrupt

    for function in ("put_images", "apply_moves", "refresh_images"):
        monkeypatch.setattr(writes, function, interrupt_after(getattr(writes, function)))
    for interruption_count in count():  # noqa: B007
        try:
            photos.ingest(tmp_path)
            break
        except KeyboardInterrupt:
            continue
    expected = {f"{index + 1:03}.png": index for index in range(4)} | {"last.png": 4}
    expected |= {"000.png": None, "a.png": None, "005.png": 5, "006.png": 6}
    assert (get_captions(photos, tmp_path), photos.check()) == (expected, 9)
    assert interruption_count >= 5


def test_a_shift_that_keeps_no_inodes(photos, tmp_path):
    ingest_with_captions(photos, write_images(tmp_path, 3))
    for index, seed in enumerate([50, 0, 1, 2]):
        generate_image(seed).save(tmp_path / f"{index:03}.png")
    photos.ingest(tmp_path)
    assert list(get_captions(photos, tmp_path).values()) == [None, 0, 1, 2]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("cp ../new.png 000.png", {"000.png": 0, "001.png": 1}),
        ("mv ../new.png 000.png", {"000.png": 0, "001.png": 1}),
        ("cp 000.png 0.png", {"0.png": None, "000.png": 0, "001.png": 1}),
        ("cp 000.png 001.png", {"000.png": 0, "001.png": 1}),
        ("mv 000.png 001.png", {"001.png": 0}),
        ("mv 000.png b.png; cp ../new.png 000.png", {"000.png": None, "001.png": 1, "b.png": 0}),
        ("cp 000.png b.png; cp ../new.png 000.png", {"000.png": 0, "001.png": 1, "b.png": None}),
        ("cp 000.png b.png; mv ../new.png 000.png", {"000.png": 0, "001.png": 1, "b.png": None}),
        (
            "mv 000.png 000.png_original; mv ../new.png 000.png",
            {"000.png": 0, "000.png_original": None, "001.png": 1},
        ),
        ("cp 000.png ../t; cp 001.png 000.png; cp ../t 001.png", {"000.png": 1, "001.png": 0}),
    ],
)
def test_edits_copies_and_overwrites(photos, tmp_path, command, expected):
    root = tmp_path / "photos"
    ingest_with_captions(photos, write_images(root, 2))
    generate_image(50).save(tmp_path / "new.png")
    subprocess.run(command, shell=True, cwd=root, check=True)
    photos.ingest(root)
    assert (get_captions(photos, root), photos.check()) == (expected, len(expected))
    assert all(photos.image(key) == Path(key).read_bytes() for key in photos)


@pytest.mark.parametrize("keeps_inodes", [True, False])
def test_a_renamed_directory_of_identical_files(photos, tmp_path, keeps_inodes):
    (tmp_path / "old").mkdir()
    paths = [tmp_path / "old" / f"{index}.png" for index in range(150)]
    data = encode_image(generate_image(0))
    for path in paths:
        path.write_bytes(data)
    ingest_with_captions(photos, paths)
    if keeps_inodes:
        (tmp_path / "old").rename(tmp_path / "new")
    else:
        shutil.copytree(tmp_path / "old", tmp_path / "new")
        shutil.rmtree(tmp_path / "old")
    assert photos.ingest(tmp_path).moved == 150
    assert get_captions(photos, tmp_path) == {f"new/{index}.png": index for index in range(150)}


@pytest.mark.parametrize("link", ["old", "old/000.png"])
@pytest.mark.parametrize("keeps_inodes", [True, False])
def test_a_move_that_leaves_a_symlink(photos, tmp_path, link, keeps_inodes):
    (path,) = write_images(tmp_path / "old", 1)
    ingest_with_captions(photos, [path])
    (tmp_path / "new").mkdir()
    (os.link if keeps_inodes else shutil.copy)(path, tmp_path / "new" / path.name)
    path.unlink()
    if link == "old":
        path.parent.rmdir()
    (tmp_path / link).symlink_to(tmp_path / link.replace("old", "new"))
    photos.ingest(tmp_path)
    (tmp_path / link).unlink()
    assert photos.ingest(tmp_path, prune=True).pruned == 1
    assert get_captions(photos, tmp_path) == {"new/000.png": 0}


def test_pruning_one_hard_link_keeps_its_fields(photos, tmp_path):
    (path,) = write_images(tmp_path, 1)
    ingest_with_captions(photos, [path])
    os.link(path, tmp_path / "link.png")
    photos.ingest(tmp_path)
    path.unlink()
    assert photos.ingest(tmp_path, prune=True).pruned == 1
    assert get_captions(photos, tmp_path) == {"link.png": 0}


@pytest.fixture
def mounts(monkeypatch):
    """A dict of device numbers by directory, which `os.stat` adds to the real numbers."""
    offsets, real_stat = {}, os.stat

    def stat_with_mounts(path, **options):
        status = real_stat(path, **options)
        for directory, offset in offsets.items():
            if isinstance(path, str) and Path(path).is_relative_to(directory):
                fields, named_fields = status.__reduce__()[1]
                return os.stat_result((*fields[:2], fields[2] + offset, *fields[3:]), named_fields)
        return status

    monkeypatch.setattr(os, "stat", stat_with_mounts)
    return offsets


def remove_device_columns(sql_connection, root):
    """Make the rows under `root` as 0.1.0 wrote them."""
    query = """UPDATE eulerdb.items SET device = NULL, stat_time_ns = NULL, decoder_version = NULL
        WHERE starts_with(path, %s)"""
    sql_connection.execute(query, [str(root)])


@pytest.mark.parametrize(
    ("clone_device", "has_mount_point", "is_legacy"),
    [(1, True, False), (2, True, False), (1, False, False), (1, True, True)],
)
def test_a_clone_of_an_unmounted_disk_is_no_move(
    photos, sql_connection, tmp_path, mounts, clone_device, has_mount_point, is_legacy
):
    disk, clone = tmp_path / "disk", tmp_path / "clone"
    mounts[disk] = 1
    ingest_with_captions(photos, write_images(disk / "dcim", 2))
    if is_legacy:
        remove_device_columns(sql_connection, disk)
    disk.rename(clone)  # the same inodes
    mounts[clone] = clone_device
    del mounts[disk]
    if has_mount_point:
        disk.mkdir()
    assert photos.ingest(clone).added == 2
    report = photos.ingest(tmp_path, prune=True)
    assert (report.pruned, ["unmounted" in row.reason for row in report.kept]) == (0, [True] * 2)
    assert list(get_captions(photos, tmp_path).values()) == [None, None, 0, 1]


@pytest.mark.parametrize("order", [("clone", "disk"), ("disk", "clone")])
def test_a_pruned_link_gives_its_fields_to_its_own_disk(photos, tmp_path, mounts, order):
    (path,) = write_images(tmp_path / "disk", 1)
    ingest_with_captions(photos, [path])
    (tmp_path / "clone").mkdir()
    mounts[tmp_path / "clone"] = 1
    for name in order:
        os.link(path, tmp_path / name / "link.png")
        photos.ingest(tmp_path / name / "link.png")
    path.unlink()
    assert photos.ingest(tmp_path / "disk", prune=True).pruned == 1
    assert get_captions(photos, tmp_path) == {"clone/link.png": None, "disk/link.png": 0}


def test_a_copy_of_an_unmounted_disk_is_no_move(photos, tmp_path, mounts):
    mounts[tmp_path / "disk"] = 1
    paths = write_images(tmp_path / "disk", 2)
    photos.ingest(tmp_path / "disk")
    shutil.copytree(tmp_path / "disk", tmp_path / "home")
    for path in paths:
        path.unlink()
    mounts.clear()
    assert (photos.ingest(tmp_path, prune=True).added, len(photos)) == (2, 4)


def test_moves_and_pruning_after_a_device_is_renumbered(photos, tmp_path, mounts):
    paths = write_images(tmp_path, 3)
    ingest_with_captions(photos, paths)
    mounts[tmp_path] = 1
    paths[0].rename(tmp_path / "moved.png")
    paths[1].unlink()
    assert photos.ingest(tmp_path).moved == 1
    assert photos.ingest(tmp_path, prune=True).pruned == 1
    assert get_captions(photos, tmp_path) == {"002.png": 2, "moved.png": 0}


def test_rows_under_emptied_directories_are_pruned(photos, tmp_path):
    paths = [path for part in ("a", "b/c", "b/d") for path in write_images(tmp_path / part, 2)]
    photos.ingest(tmp_path)
    for path in paths:
        path.unlink()
    (tmp_path / "b" / "c").rmdir()
    report = photos.ingest(tmp_path, prune=True)
    assert (report.pruned, report.kept, len(photos)) == (6, [], 0)


@pytest.mark.parametrize("cause", ["root", "legacy", "bind mount"])
def test_kept_rows_are_reported_with_the_reason(run_command, sql_connection, tmp_path, cause):
    (path,) = write_images(tmp_path / "disk", 1)
    run_command("ingest", tmp_path, "--feature", "euler")
    path.unlink()
    if cause == "legacy":
        remove_device_columns(sql_connection, tmp_path)
    elif cause == "bind mount":  # the directory has not changed since the file was stored
        query = "UPDATE eulerdb.items SET stat_time_ns = stat_time_ns + 6e10 WHERE path = %s"
        sql_connection.execute(query, [str(path)])
    command = ("ingest", path.parent if cause == "root" else tmp_path, "--prune", "--yes")
    reason = f"{path.parent} is empty, so it may be the mount point of an unmounted disk"
    (report,) = run_command(*command, "--json")[1]
    assert (report["pruned"], report["kept"]) == (0, [{"key": str(path), "reason": reason}])
    assert f"Not pruned: {path}: {reason}\n" in run_command(*command)[1]
