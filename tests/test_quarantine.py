import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_image, generate_image
from psycopg.conninfo import make_conninfo

import eulerdb
from eulerdb.duplicates.quarantine import moves, removal, rows
from eulerdb.ingest.exclusions import QUARANTINE_MANIFEST

IMAGE, OTHER_IMAGE = (encode_image(generate_image(seed)) for seed in range(2))
MTIME_NS = 1_500_000_000_123_456_789
KEEP_FIELDS, COPY_FIELDS = {"rating": 5}, {"rating": 1, "album": "sea"}
SYSTEM_CALLS = ("mkdir", "write", "fsync", "link", "rename", "unlink", "rmdir", "utime")
DATABASE_WRITES = ("remove_row", "restore_row", "remove_carried_fields")


class SimulatedKill(BaseException):
    pass


def write_file(path, data=IMAGE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def read_tree(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and path.name != QUARANTINE_MANIFEST
    }


def get_fields(photos, key):
    metadata = photos.get(key).metadata
    return {
        name: metadata[name] for name in metadata.keys() - {"format", "width", "height", "bytes"}
    }


def get_reasons(report):
    return {Path(file.key).name: file.reason for file in report.skipped_files}


class Library:
    """`keep` and `copy` are identical files, with one conflicting field."""

    def __init__(self, photos, root, quarantine):
        self.photos, self.root, self.quarantine = photos, root, quarantine
        self.keep, self.copy = write_file(root / "a.png"), write_file(root / "backup" / "b.png")
        self.quarantined = quarantine / "backup" / "b.png"
        self.manifest = quarantine / QUARANTINE_MANIFEST
        self.copy.chmod(0o640)
        os.utime(self.copy, ns=(MTIME_NS, MTIME_NS))
        photos.add(self.keep, metadata=KEEP_FIELDS)
        photos.add(self.copy, metadata=COPY_FIELDS)

    def quarantine_duplicates(self, **options):
        return self.photos.quarantine_duplicates(self.quarantine, **options)

    def restore_quarantine(self):
        return self.photos.restore_quarantine(self.quarantine)

    def assert_quarantined(self):
        assert read_tree(self.root) == {"a.png": IMAGE}
        assert read_tree(self.quarantine) == {"backup/b.png": IMAGE}
        assert list(self.photos) == [str(self.keep)]
        assert get_fields(self.photos, self.keep) == COPY_FIELDS | KEEP_FIELDS

    def assert_restored(self):
        assert read_tree(self.root) == {"a.png": IMAGE, "backup/b.png": IMAGE}
        assert read_tree(self.quarantine) == {}
        status = self.copy.stat()
        assert (status.st_mode & 0o777, status.st_mtime_ns, status.st_nlink) == (0o640, MTIME_NS, 1)
        assert get_fields(self.photos, self.keep) == KEEP_FIELDS
        assert get_fields(self.photos, self.copy) == COPY_FIELDS


@pytest.fixture
def photos(db, collection_name):
    return db.collection(collection_name, ["euler"])


@pytest.fixture
def library(photos, tmp_path):
    return Library(photos, tmp_path / "library", tmp_path / "quarantine")


@pytest.fixture
def other_device(tmp_path):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second device")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


@pytest.fixture(params=["link", "copy", "rename", "copy without links"])
def any_library(request, photos, tmp_path, monkeypatch):
    """A library for each way to move a file."""

    def reject_link(*args, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param in ("rename", "copy without links"):
        monkeypatch.setattr(os, "link", reject_link)
    parent = request.getfixturevalue("other_device") if "copy" in request.param else tmp_path
    return Library(photos, tmp_path / "library", parent / "quarantine")


@contextmanager
def inject_fault(step_index, is_kill):
    """Fail one step with ENOSPC, or that step and all later ones with `SimulatedKill`."""
    step_indices, injected = count(), []

    def wrap_step(name, function):
        def run_step(*args, **options):
            if name in DATABASE_WRITES and not is_kill:
                return function(*args, **options)
            if next(step_indices) == step_index or (injected and is_kill):
                if name == "write" and not injected:
                    function(args[0], args[1][:20])  # a torn line
                injected.append(name)
                raise SimulatedKill if is_kill else OSError(errno.ENOSPC, "No space left on device")
            return function(*args, **options)

        return run_step

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        for module, names in ((os, SYSTEM_CALLS), (rows, DATABASE_WRITES)):
            for name in names:
                patch.setattr(module, name, wrap_step(name, getattr(module, name)))
        try:
            yield injected
        except eulerdb.Error as error:
            assert "No space left" in str(error)


def run_before(monkeypatch, module, name, action):
    """Run `action` once, before the next call of the function."""
    function = getattr(module, name)

    def run_both(*args, **options):
        monkeypatch.setattr(module, name, function)
        action()
        return function(*args, **options)

    monkeypatch.setattr(module, name, run_both)


def test_round_trip_is_idempotent(any_library):
    library, plans = any_library, []
    report = library.quarantine_duplicates(confirm=lambda plan: plans.append(plan) or True)
    assert plans == [report]
    assert report.moved_files == [
        (str(library.copy), str(library.quarantined), str(library.keep), len(IMAGE))
    ]
    assert library.quarantine_duplicates().moved == 0
    library.assert_quarantined()
    assert library.restore_quarantine() == report
    assert library.restore_quarantine() == eulerdb.QuarantineReport(report.directory)
    library.assert_restored()
    assert os.listdir(library.quarantine) == [QUARANTINE_MANIFEST]
    assert library.photos.check() == 2


def test_a_read_only_connection_moves_nothing(library, database_url):
    read_only = make_conninfo(database_url, options="-c default_transaction_read_only=on")
    with eulerdb.connect(read_only) as db, pytest.raises(eulerdb.Error, match="read-only"):
        db.collection(library.photos.name).quarantine_duplicates(library.quarantine)
    library.assert_restored()
    assert not library.quarantine.exists()


def test_a_declined_plan_changes_nothing(library):
    assert library.quarantine_duplicates(confirm=lambda plan: False).moved == 0
    assert not library.quarantine.exists()
    library.assert_restored()


@pytest.mark.parametrize("is_kill", [True, False])
def test_fault_at_each_step_of_a_quarantine(any_library, is_kill, monkeypatch):
    library, groups = any_library, any_library.photos.duplicates()
    monkeypatch.setattr(  # the search is the slow part, and is not under test
        removal, "find_groups", lambda *args: groups if library.copy in library.photos else []
    )
    for step_index in count():
        for reruns in (True, False):
            with inject_fault(step_index, is_kill) as injected:
                library.quarantine_duplicates()
            contents = [*read_tree(library.root).values(), *read_tree(library.quarantine).values()]
            assert contents.count(IMAGE) >= 2
            if reruns:
                assert library.quarantine_duplicates().skipped_files == []
                library.assert_quarantined()
            if library.manifest.exists():
                assert library.restore_quarantine().skipped_files == []
            library.assert_restored()
            shutil.rmtree(library.quarantine, ignore_errors=True)
        if not injected:
            break
    assert step_index > 10


@pytest.mark.parametrize("is_kill", [True, False])
def test_fault_at_each_step_of_a_restore(any_library, is_kill):
    library = any_library
    for step_index in count():
        library.quarantine_duplicates()
        with inject_fault(step_index, is_kill) as injected:
            library.restore_quarantine()
        assert library.restore_quarantine().skipped_files == []
        library.assert_restored()
        if not injected:
            break
    assert step_index > 8


def test_sigkill_inside_the_transaction(library, database_url):
    script = """if True:
        import os, signal, sys, eulerdb
        from eulerdb.engine.writer import Writer
        def kill_after_move(*args):  # an earlier call only tests the role's privileges
            if not os.path.exists(sys.argv[4]):
                os.kill(os.getpid(), signal.SIGKILL)
        Writer.delete_items = kill_after_move
        eulerdb.connect(sys.argv[1]).collection(sys.argv[2]).quarantine_duplicates(sys.argv[3])"""
    arguments = [database_url, library.photos.name, library.quarantine, library.copy]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -signal.SIGKILL
    assert library.copy in library.photos and not library.copy.exists()
    assert library.quarantine_duplicates().moved == 1
    library.assert_quarantined()
    library.restore_quarantine()
    library.assert_restored()


def test_recovery_moves_the_file_back_if_keep_is_missing(library, monkeypatch):
    def kill_process():
        raise SimulatedKill

    run_before(monkeypatch, rows, "remove_row", kill_process)
    with pytest.raises(SimulatedKill):
        library.quarantine_duplicates()
    library.keep.unlink()
    assert library.quarantine_duplicates().moved == 0
    assert read_tree(library.root) == {"backup/b.png": IMAGE}
    assert get_fields(library.photos, library.copy) == COPY_FIELDS


def test_full_disk(photos, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", disk]).returncode:
        pytest.skip("a small disk cannot be mounted here")

    def fill_disk(free_bytes):
        (disk / "filler").write_bytes(b"")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))

    try:
        library = Library(photos, tmp_path / "library", disk / "quarantine")
        for free_bytes in (0, 8192):  # no room for the manifest, and none for the file
            fill_disk(free_bytes)
            assert "No space left" in get_reasons(library.quarantine_duplicates())["b.png"]
            library.assert_restored()
        fill_disk(2**17)
        library.quarantine_duplicates()
        library.assert_quarantined()
        fill_disk(0)
        library.restore_quarantine()
        library.assert_restored()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("change", ["overwrite", "replace", "overwrite keep", "delete keep"])
def test_a_change_during_the_move_is_not_lost(any_library, change, monkeypatch):
    library, expected = any_library, {}

    def change_file():
        path = library.keep if "keep" in change else library.copy
        if "overwrite" not in change:
            path.unlink()
        if "delete" not in change:
            path.write_bytes(OTHER_IMAGE)
        expected.update(read_tree(library.root))

    rename = os.rename

    def change_then_rename(source, destination):
        if source == str(library.copy):
            change_file()
        rename(source, destination)

    monkeypatch.setattr(os, "rename", change_then_rename)
    assert "has changed" in get_reasons(library.quarantine_duplicates())["b.png"]
    assert (read_tree(library.root), read_tree(library.quarantine)) == (expected, {})
    assert len(library.photos) == 2


@pytest.mark.parametrize("change", ["file", "keep", "same file", "row", "sidecar"])
def test_a_change_during_confirmation_is_detected(library, change):
    def confirm_after_change(plan):
        if change == "same file":
            library.keep.unlink()
            library.keep.symlink_to(library.copy)
        elif change == "row":
            library.photos.delete(library.keep)
        else:
            paths = {"file": library.copy, "keep": library.keep}
            write_file(paths.get(change, library.copy.with_suffix(".xmp")), OTHER_IMAGE)
        return True

    report = library.quarantine_duplicates(confirm=confirm_after_change)
    assert (report.moved, [file.failed for file in report.skipped_files]) == (0, [True])
    assert library.copy.exists() and library.copy in library.photos


def test_a_file_that_appears_at_the_destination_is_not_overwritten(any_library, monkeypatch):
    library = any_library
    run_before(monkeypatch, moves, "_link_or_copy", lambda: write_file(library.quarantined, b"new"))
    assert "File exists" in get_reasons(library.quarantine_duplicates())["b.png"]
    assert (library.copy.read_bytes(), library.quarantined.read_bytes()) == (IMAGE, b"new")
    assert library.quarantine_duplicates().moved == 1
    assert read_tree(library.quarantine) == {
        "backup/b.png": b"new",
        "collision-1/backup/b.png": IMAGE,
    }


def test_opposite_concurrent_runs_leave_a_copy(library, tmp_path, monkeypatch):
    """The second run moves the first one's `keep` after the first one has verified it."""

    def run_opposite():
        with pytest.raises(eulerdb.Error, match="another quarantine or restore is running"):
            library.restore_quarantine()
        report = library.photos.quarantine_duplicates(tmp_path / "2", prefer=library.copy.parent)
        assert report.moved == 1

    run_before(monkeypatch, removal, "move_file", run_opposite)
    assert "kept file is missing" in get_reasons(library.quarantine_duplicates())["b.png"]
    assert read_tree(library.root) == {"backup/b.png": IMAGE}


def test_later_runs_never_collide(library):
    library.quarantine_duplicates()
    write_file(library.root / "c.png", OTHER_IMAGE)
    write_file(library.copy, OTHER_IMAGE)
    library.photos.ingest(library.root)
    library.quarantine_duplicates()
    assert read_tree(library.quarantine) == {
        "backup/b.png": IMAGE,
        "collision-1/backup/b.png": OTHER_IMAGE,
    }
    assert get_reasons(library.restore_quarantine()) == {"b.png": "Another file is at its path."}
    assert (library.copy.read_bytes(), library.quarantined.read_bytes()) == (OTHER_IMAGE, IMAGE)


def test_links_sidecars_and_other_keys_are_skipped(library, tmp_path, monkeypatch):
    root, photos = library.root, library.photos
    for name in ("rated", "live", "tagged", "linked", "target", "locked/read", "x.aplibrary/app"):
        write_file(root / f"{name}.png")
    for name, data in {
        "a.xmp": b"1",
        "tagged.png.XMP": b"1",
        "rated.xmp": b"2",
        "live.MOV": b"",
    }.items():
        write_file(root / name, data)
    os.link(root / "linked.png", tmp_path / "outside.png")
    (root / "alias.png").symlink_to(root / "target.png")
    (root / "symlink.png").symlink_to(write_file(tmp_path / "external.png"))
    photos.ingest([root, write_file(root / ".snapshots" / "old.png")])
    photos.add(IMAGE, key="upload")
    access = os.access  # root may write anywhere
    monkeypatch.setattr(
        os, "access", lambda path, mode: "locked" not in path and access(path, mode)
    )
    report = library.quarantine_duplicates()
    assert read_tree(library.quarantine).keys() == {"backup/b.png", "tagged.png"}
    assert get_reasons(report) == {
        "rated.png": "The kept file has no sidecar that is equal to rated.xmp.",
        "live.png": "The kept file has no sidecar that is equal to live.MOV.",
        "linked.png": "It has other hard links, so removing it would free no space.",
        "target.png": "A symbolic link in the collection leads to it.",
        "symlink.png": "It is a symbolic link.",
        "read.png": "Its directory is read-only.",
        "app.png": "It belongs to the application library x.aplibrary.",
        "old.png": "It belongs to the snapshot directory .snapshots.",
        "upload": "Its key is not the path of a file.",
    }


def test_a_quarantine_is_not_ingested_and_holds_no_keep(library):
    quarantine, photos = library.root / "q", library.photos
    photos.quarantine_duplicates(quarantine)
    for paths in (library.root, list(library.root.iterdir())):
        report = photos.ingest(paths)
        assert (report.added, report.skipped_files) == (0, [(f"{quarantine}/", "quarantine")])
    photos.add(quarantine / "backup" / "b.png")
    assert [group.keep for group in photos.duplicates(prefer=quarantine)] == [str(library.keep)]


def test_unsafe_directories_and_connections_are_refused(library, tmp_path, engine):
    (tmp_path / "alias").symlink_to(library.root)
    write_file(tmp_path / "documents" / "letter.txt")
    write_file(tmp_path / "outer" / QUARANTINE_MANIFEST, b"")
    for name, message in {
        ".": "holds files of the collection",
        "alias/backup": "holds files of the collection",
        "documents": "neither empty nor a quarantine",
        "documents/letter.txt": "Not a directory",
        ".Trash/q": "is a trash directory",
        "outer/q": "is a quarantine directory",
    }.items():
        with pytest.raises(eulerdb.InputError, match=message):
            library.photos.quarantine_duplicates(tmp_path / name)
    with pytest.raises(eulerdb.NotFoundError, match="is not a quarantine"):
        library.restore_quarantine()
    with engine.connect() as connection:
        photos = eulerdb.connect(connection).collection(library.photos.name)
        for method in (photos.quarantine_duplicates, photos.restore_quarantine):
            with pytest.raises(eulerdb.InputError, match="rollback"):
                method(library.quarantine)
    library.assert_restored()


def test_restore_reports_what_it_cannot_restore_and_resumes(library):
    library.quarantine_duplicates()
    library.quarantined.write_bytes(OTHER_IMAGE)
    assert "changed in the quarantine" in get_reasons(library.restore_quarantine())["b.png"]
    library.quarantined.unlink()
    assert "missing from the quarantine" in get_reasons(library.restore_quarantine())["b.png"]
    write_file(library.quarantined)
    write_file(library.copy)
    assert "Another file" in get_reasons(library.restore_quarantine())["b.png"]
    assert get_fields(library.photos, library.keep) == COPY_FIELDS | KEEP_FIELDS
    shutil.rmtree(library.copy.parent)
    assert library.restore_quarantine().moved == 1
    library.assert_restored()


def test_restore_keeps_changed_fields_and_follows_chains(library):
    photos = library.photos
    photos.update_metadata(library.copy, {"flag": 1})
    library.quarantine_duplicates()
    photos.update_metadata(library.keep, {"flag": True})
    photos.add(best := write_file(library.root / "best" / "a.png"))
    library.quarantine_duplicates(prefer=best.parent)
    assert get_fields(photos, best) == {"rating": 5, "album": "sea", "flag": True}
    assert library.restore_quarantine().moved == 2
    assert [get_fields(photos, path) for path in (best, library.keep, library.copy)] == [
        {},
        KEEP_FIELDS | {"flag": True},
        COPY_FIELDS | {"flag": 1},
    ]


@pytest.mark.parametrize("originals", [True, False])
def test_an_equivalent_row_is_restored_without_its_model(db, collection_name, tmp_path, originals):
    feature = eulerdb.Learned("mean", 2, lambda images: [[np.mean(image), 1] for image in images])
    root, image = tmp_path / "library", generate_image(40 + originals)
    for level in (1, 9):
        write_file(root / f"{level}.png", encode_image(image, compress_level=level))
    db.collection(collection_name, ["euler"], learned=feature).ingest(root, originals=originals)
    photos = db.collection(collection_name)
    expected = {key: photos.get(key) for key in photos}
    ((key, *_),) = photos.quarantine_duplicates(tmp_path / "quarantine").moved_files
    assert photos.restore_quarantine(tmp_path / "quarantine").moved == 1
    np.testing.assert_equal(tuple(photos.get(key)), tuple(expected[key]))
    assert photos.check() == 2
    if originals:
        assert photos.image(key, from_file=False) == Path(key).read_bytes()
    else:
        with pytest.raises(eulerdb.NotFoundError):
            photos.image(key, from_file=False)


def test_invalid_manifests_are_refused(library, tmp_path):
    library.quarantine_duplicates()
    valid = library.manifest.read_text()
    header, entry, *_ = map(json.loads, valid.splitlines())
    invalid_fields = [
        *(("file", path) for path in ("../library/a.png", str(library.keep), ".", "a\0", 7)),
        *[("key", "relative.png"), ("id", "../x"), ("mode", 0o4755), ("fields", [])],
        *[("learned", {"a": 1}), ("mtime_ns", 10**40), ("keep", None)],
    ]
    for records, message in [
        (["text"], "not a quarantine manifest"),
        ([header | {"version": 2}], "upgrade eulerdb"),
        ([header | {"collection": "other"}], "quarantine of collection 'other'"),
        ([header, [], entry], "line 2 is not a JSON object"),
        ([header, {"id": entry["id"], "state": "moved"}], "line 2 has an unknown"),
        *(([header, entry | {name: value}], f"valid '{name}'") for name, value in invalid_fields),
    ]:
        library.manifest.write_text("".join(json.dumps(record) + "\n" for record in records))
        for method in (library.restore_quarantine, library.quarantine_duplicates):
            with pytest.raises(eulerdb.Error, match=message):
                method()
    library.assert_quarantined()
    library.manifest.write_text(valid + '{"id": "12')
    library.quarantined.parent.rename(tmp_path / "outside")
    library.quarantined.parent.symlink_to(tmp_path / "outside")
    assert "symbolic link" in get_reasons(library.restore_quarantine())["b.png"]
    library.quarantined.parent.unlink()
    (tmp_path / "outside").rename(library.quarantined.parent)
    library.restore_quarantine()
    library.assert_restored()
    assert json.loads(library.manifest.read_text().splitlines()[-1])["state"] == "restored"


def test_command_asks_and_escapes_names(library, run_command, monkeypatch):
    names = ["\x1b[2Jnew\nline.png", os.fsdecode(b"\xff\xfe.png"), "n" * 251 + ".png"]
    for name in names:
        write_file(library.copy.with_name(name))
    library.photos.ingest(library.root)
    expected, quarantine = read_tree(library.root), library.root.with_name("q\x1b[2J")
    for answer in ("", "n\n"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        status, _, stderr = run_command("quarantine", quarantine)
        assert (status, "pass --yes" in stderr, quarantine.exists()) == (1, not answer, False)
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    status, stdout, stderr = run_command("quarantine", quarantine)
    assert (status, len(read_tree(quarantine))) == (0, 4)
    assert "Moved 4 files" in stdout and "\\x1b[2Jnew\\nline" in stderr
    assert "\x1b" not in stdout + stderr
    status, (report,), _ = run_command("quarantine", quarantine, "--undo", "--json")
    assert (status, report["moved"], report["skipped"], report["bytes"]) == (
        0,
        4,
        0,
        4 * len(IMAGE),
    )
    assert read_tree(library.root) == expected
    run_command("quarantine", quarantine, "--yes", "--prefer", library.copy.parent)
    assert not library.keep.exists()
    (quarantine / "a.png").unlink()
    status, stdout, _ = run_command("quarantine", quarantine, "--undo")
    assert status == 1 and f"Not restored {library.keep}: It is missing" in stdout
