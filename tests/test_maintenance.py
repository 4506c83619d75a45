"""A failed compaction, VACUUM or garbage collection never fails the write that started it."""

import numpy as np
import psycopg
import pytest
from helpers import create_points, generate_image, write_images
from psycopg.conninfo import make_conninfo

import eulerdb
from eulerdb.engine import compaction, writer
from eulerdb.store import delta_log, garbage, trees
from eulerdb.store.catalog import StaleSnapshotError

ROWS = np.random.default_rng(0).random((40, 2))


def fail_statement(session, *args, **options):
    session.execute_sql("SELECT 1 / 0")


def terminate_backend(session, *args, **options):
    session.execute_sql("SELECT pg_terminate_backend(pg_backend_pid())")


def raise_memory_error(*args, **options):
    raise MemoryError


def assert_warned(caplog, text):
    assert any(
        (record.name, record.levelname) == ("eulerdb", "WARNING") and text in record.message
        for record in caplog.records
    )
    caplog.clear()


@pytest.mark.parametrize("failure", [fail_statement, terminate_backend])
def test_vacuum_fails_after_the_commit(db, collection_name, monkeypatch, caplog, failure):
    monkeypatch.setattr(trees, "vacuum_tables", failure)
    monkeypatch.setattr(writer, "_COMPACTIONS_PER_VACUUM", 1)
    photos = db.collection(collection_name, ["euler"])
    for call in (
        lambda: photos.add(generate_image(0), "a"),
        photos.reindex,
        lambda: photos.add_feature("colour"),
    ):
        call()
        assert_warned(caplog, "VACUUM failed")
    assert (photos.check(), len(photos.features)) == (1, 2)
    photos.drop()
    assert_warned(caplog, "VACUUM failed")
    assert collection_name not in db.collections()


@pytest.mark.parametrize("row_count", [1, 3])
def test_a_compaction_times_out(database_url, collection_name, caplog, row_count):
    with eulerdb.connect(make_conninfo(database_url, options="-c lock_timeout=100")) as db:
        points = create_points(db, collection_name, ROWS[:4])
        with psycopg.connect(database_url) as blocker:
            blocker.execute("LOCK TABLE eulerdb.blocks IN SHARE MODE")
            points.add_vectors(range(4, 4 + row_count), ROWS[4 : 4 + row_count])
            assert_warned(caplog, "lock timeout")
        assert (points.check(), points.info()["pending"]) == (4 + row_count, row_count)
        assert points.search(ROWS[4], 1).keys == ["4"]
        points.delete(0)
        assert (points.check(), points.info()["pending"]) == (3 + row_count, 0)


@pytest.mark.parametrize("failure", [fail_statement, raise_memory_error])
def test_a_compaction_fails_in_a_callers_transaction(
    db, engine, collection_name, monkeypatch, caplog, failure
):
    points = create_points(db, collection_name, ROWS[:4])
    monkeypatch.setattr(delta_log, "finish_compaction", failure)
    with engine.begin() as connection:
        transactional_points = eulerdb.connect(connection).collection(collection_name)
        transactional_points.add_vectors(range(4, 40), ROWS[4:])
        assert_warned(caplog, "compaction failed")
        assert transactional_points.delete([0, 1]) == 2
        assert transactional_points.search(ROWS[9], 1).keys == ["9"]
    assert points.check() == 38


def test_a_connection_lost_before_the_commit_writes_nothing(db, collection_name, monkeypatch):
    points = create_points(db, collection_name, ROWS[:4])
    monkeypatch.setattr(delta_log, "finish_compaction", terminate_backend)
    with pytest.raises(eulerdb.ServerError):
        points.add_vectors(range(4, 40), ROWS[4:])
    assert points.check() == 4


def test_a_committed_write_is_not_retried(db, collection_name, monkeypatch):
    points, errors = create_points(db, collection_name, ROWS), [None, StaleSnapshotError]

    def skip_compaction_then_raise(*args):
        if errors and (error := errors.pop(0)):
            raise error

    monkeypatch.setattr(compaction, "try_compact", skip_compaction_then_raise)
    assert points.delete(range(30)) == 30
    assert errors == []


def test_an_ingest_survives_failed_maintenance(db, collection_name, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(delta_log, "finish_compaction", fail_statement)
    monkeypatch.setattr(garbage, "collect_garbage", fail_statement)
    photos, paths = db.collection(collection_name, ["euler"]), write_images(tmp_path, 3)
    assert photos.ingest(tmp_path, workers=1).added == 3
    assert_warned(caplog, "compaction failed")
    assert photos.delete(paths[0]) == 1
    assert_warned(caplog, "garbage collection failed")
    assert photos.check() == 2
