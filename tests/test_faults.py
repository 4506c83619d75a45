"""Fault injection with real processes. Set EULERDB_KILLS=50 for a longer run."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import psycopg
import pytest
import sqlalchemy
from helpers import generate_image, run_cli

import eulerdb
from eulerdb.store import address
from eulerdb.store.embedded import binaries, supervisor

IMAGE_COUNT = 600
INGEST_SCRIPT = """
import sys, eulerdb
from eulerdb.ingest import pipeline
from eulerdb.engine import compaction
pipeline._BATCH_FILES, compaction._BULK_ENTRY_LIMIT = 20, 100  # to spend more time writing
report = eulerdb.connect(sys.argv[1]).collection("photos").ingest(
    sys.argv[2], progress=lambda report: print(report.added + report.unchanged, flush=True))
"""


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("library")
    for seed in range(IMAGE_COUNT):
        generate_image(seed, (64, 48)).save(directory / f"{seed:03}.jpg")
    return directory


def start_ingest(target, image_directory):
    command = [sys.executable, "-c", INGEST_SCRIPT, target, image_directory]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def strip_compile_notice(stderr):
    """Whether a process prints this one line depends on the state of numba's cache."""
    return re.sub(r"(?m)^eulerdb is compiling kernels, .*\n", "", stderr, count=1)


def wait_for_progress(process):
    first_count = int(process.stdout.readline())
    return max(first_count, int(process.stdout.readline() or 0))


def assert_no_data_loss(target, image_directory, reported_count, finish=True):
    with eulerdb.connect(target) as db:
        photos = db.collection("photos")
        assert photos.check() >= reported_count
        for path in sorted(image_directory.iterdir())[:reported_count]:
            assert photos.image(path) == path.read_bytes()
        if finish:
            assert (photos.ingest(image_directory).failed, photos.check()) == ([], IMAGE_COUNT)


@contextmanager
def search_in_background(target, image_directory):
    """Once the first image is stored, every search must find it, unless the server is down."""
    stop_event, results = threading.Event(), []

    def search_until_stopped():
        photos, has_images = db.collection("photos"), False
        while not stop_event.wait(0.05):
            try:
                has_images = has_images or ("photos" in db.collections() and len(photos) > 0)
                if has_images:
                    results.append(photos.search(image_directory / "000.jpg").keys[:1])
            except eulerdb.ServerError:
                pass
            except Exception as error:
                results.append(error)

    with eulerdb.connect(target) as db:
        thread = threading.Thread(target=search_until_stopped)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
    assert results == [[str(image_directory / "000.jpg")]] * len(results) != []


def test_sigkill_at_random_times_loses_no_data(empty_database_url, image_directory):
    rng, kill_count = random.Random(0), int(os.environ.get("EULERDB_KILLS", 3))
    with search_in_background(empty_database_url, image_directory):
        for _ in range(kill_count):
            process = start_ingest(empty_database_url, image_directory)
            reported_count = wait_for_progress(process)
            time.sleep(rng.uniform(0, 0.4))
            process.kill()
            reported_count = max([reported_count, *map(int, process.communicate()[0].split())])
            assert_no_data_loss(empty_database_url, image_directory, reported_count, finish=False)
            if reported_count > IMAGE_COUNT - 200:
                with eulerdb.connect(empty_database_url) as db:
                    db.collection("photos").delete(sorted(image_directory.iterdir())[1:])
        assert_no_data_loss(empty_database_url, image_directory, 1)


def test_sigint_loses_no_data(empty_database_url, image_directory):
    command = [
        sys.executable,
        "-m",
        "eulerdb",
        "ingest",
        image_directory,
        "--db",
        empty_database_url,
    ]
    with (
        eulerdb.connect(empty_database_url) as db,
        search_in_background(empty_database_url, image_directory),
    ):
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while not (db.collections() and (stored_count := len(db.collection("photos")))):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert ("Traceback" in process.communicate()[1], process.returncode) == (False, 130)
        assert_no_data_loss(empty_database_url, image_directory, stored_count)


def test_a_terminated_connection_loses_no_data(empty_database_url, image_directory):
    with (
        search_in_background(empty_database_url, image_directory),
        psycopg.connect(empty_database_url, autocommit=True) as admin,
    ):
        process = start_ingest(empty_database_url, image_directory)
        reported_count = wait_for_progress(process)
        while process.poll() is None:
            admin.execute(
                """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE datname = current_database() AND pid <> pg_backend_pid()
                AND backend_xid IS NOT NULL AND backend_type = 'client backend'"""
            )
        stdout, stderr = process.communicate()
        assert stderr.splitlines()[-1].startswith("eulerdb.errors.ServerError")
        assert_no_data_loss(
            empty_database_url, image_directory, max([reported_count, *map(int, stdout.split())])
        )


def stop_immediately(server_directory):
    pid = int(supervisor.read_postmaster_pid(server_directory)[0])
    os.kill(pid, signal.SIGQUIT)
    with suppress(OSError):
        while int(
            supervisor.read_postmaster_pid(server_directory)[0] or 0
        ) == pid and supervisor.is_locked(server_directory / "server.lock"):
            time.sleep(0.01)


def test_an_immediate_server_shutdown_loses_no_data(tmp_path, image_directory):
    with search_in_background(tmp_path, image_directory):
        process = start_ingest(tmp_path, image_directory)
        reported_count = wait_for_progress(process)
        time.sleep(0.2)
        stop_immediately(tmp_path / "eulerdb-server")
        reported_count = max([reported_count, *map(int, process.communicate()[0].split())])
        assert_no_data_loss(tmp_path, image_directory, reported_count)


def test_long_lived_clients_reconnect_after_a_restart(tmp_path):
    server = address.create_embedded_server(tmp_path)
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(**server.acquire_lease())
    )
    with eulerdb.connect(tmp_path) as pooled_db, eulerdb.connect(engine) as engine_db:
        for seed, db in enumerate((pooled_db, engine_db)):
            db.collection("photos").add(generate_image(seed), seed)
            db.collection("photos").search(generate_image(seed))
            stop_immediately(server.directory)
            assert db.collection("photos").search(generate_image(seed))[0].key == str(seed)
    engine.dispose()
    server.release_lease()


def test_a_full_disk_loses_no_data(tmp_path, image_directory):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300m", "none", tmp_path]).returncode:
        pytest.skip("a small disk cannot be mounted here")
    try:
        with eulerdb.connect(tmp_path) as db:
            db.collection("photos").add(image_directory / "000.jpg")
        (tmp_path / "filler").write_bytes(bytes(shutil.disk_usage(tmp_path).free - 3 * 2**20))
        result = run_cli("ingest", image_directory, "--db", tmp_path, "--no-originals")
        assert (result.returncode, strip_compile_notice(result.stderr).count("\n")) == (1, 1)
        assert "disk is full" in result.stderr
        (tmp_path / "filler").unlink()
        assert_no_data_loss(tmp_path, image_directory, 1)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_concurrent_ingests_both_succeed(empty_database_url, image_directory):
    with search_in_background(empty_database_url, image_directory):
        for process in [start_ingest(empty_database_url, image_directory) for _ in range(2)]:
            assert (strip_compile_notice(process.communicate()[1]), process.returncode) == ("", 0)
    assert_no_data_loss(empty_database_url, image_directory, IMAGE_COUNT, finish=False)
    with psycopg.connect(empty_database_url) as connection:
        assert connection.execute("SELECT count(*) FROM eulerdb.contents").fetchone() == (
            IMAGE_COUNT,
        )


def test_a_backup_restores_into_a_newer_version(tmp_path, image_directory, monkeypatch):
    paths, dump = sorted(image_directory.iterdir())[:60], tmp_path / "dump"
    *older, newest = list(binaries.iter_bundled_directories())[::-1]

    def read_results(db):
        photos = db.collection("photos")
        return (
            [photos.search(generate_image(seed)) for seed in range(5)],
            photos.check(),
            photos.image(paths[1]),
        )

    monkeypatch.setenv("EULERDB_PG_BIN", str(older[0]))
    with eulerdb.connect(tmp_path / "old") as db:
        db.collection("photos").ingest(paths)
        db.collection("photos").add(generate_image(1), "pending")
        expected = read_results(db)
        db.backup(dump)
        for call, reason in ((db.backup, "exists"), (db.restore, "has the collection")):
            with pytest.raises(eulerdb.Error, match=reason):
                call(dump)
    assert dump.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("EULERDB_PG_BIN", str(newest))
    (tmp_path / "truncated").write_bytes(dump.read_bytes()[:-5000])
    with eulerdb.connect(tmp_path / "new") as db:
        for invalid_path in (tmp_path / "truncated", paths[0], tmp_path / "absent"):
            with pytest.raises(eulerdb.Error):
                db.restore(invalid_path)
            assert db.collections() == []
        db.restore(dump)
        assert read_results(db) == expected
        db.collection("photos").add(generate_image(2), "later")
        assert db.collection("photos").check() == 62
