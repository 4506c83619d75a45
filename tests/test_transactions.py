import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import sqlalchemy
from helpers import (
    assert_nearest,
    compute_distances,
    create_points,
    generate_embeddings,
    generate_image,
    key_by_row_index,
)

import eulerdb
from eulerdb.store import reads

TABLES = (
    "collections",
    "features",
    "items",
    "feature_values",
    "changes",
    "nodes",
    "blocks",
    "contents",
)


def count_rows(connection):
    return [
        connection.execute(f"SELECT count(*) FROM eulerdb.{table}").fetchone() for table in TABLES
    ]


@pytest.mark.parametrize("count", [1, 700, 6000])
def test_a_rollback_leaves_no_rows(db, engine, sql_connection, collection_name, count):
    rows = generate_embeddings(6000, 4)
    pooled = create_points(db, collection_name, rows)
    expected_counts, expected_hits = count_rows(sql_connection), pooled.search(rows[0])
    with engine.connect() as connection:
        transactional = eulerdb.connect(connection).collection(collection_name)
        transactional.add_vectors([f"new{n}" for n in range(count)], rows[:count])
        transactional.delete([0])
        eulerdb.connect(connection).collection(f"{collection_name}-images").add(generate_image(0))
        assert transactional.search(rows[0])[0].key == "new0"
        assert pooled.search(rows[0]) == expected_hits
        connection.rollback()
        assert transactional.search(rows[0]) == expected_hits
        assert not connection.in_transaction()
        assert count_rows(sql_connection) == expected_counts
        transactional.add_vectors(["kept"], rows[:1] + 100)
        connection.commit()
    assert pooled.search(rows[0] + 100)[0].key == "kept"
    assert pooled.check() == 6001


@pytest.mark.parametrize("explicit_begin", [True, False])
@pytest.mark.parametrize("warm_cache", [True, False])
def test_serializable_protects_check_then_add(
    db, engine, collection_name, explicit_begin, warm_cache
):
    db.collection(collection_name).add(generate_image(0), key="existing")
    serializable = engine.execution_options(isolation_level="SERIALIZABLE")
    with serializable.connect() as first, serializable.connect() as second:
        uploads = [
            eulerdb.connect(connection).collection(collection_name)
            for connection in (first, second)
        ]
        for connection, collection in zip((first, second), uploads):
            if warm_cache:
                collection.search(generate_image(1), k=1)
                connection.rollback()
            if explicit_begin:
                connection.begin()
            assert not any(hit.copy for hit in collection.search(generate_image(1), k=1))
        uploads[0].add(generate_image(1), key="first")
        first.commit()
        with pytest.raises(eulerdb.ServerError) as failure:
            uploads[1].add(generate_image(1), key="second")
        assert failure.value.sqlstate == "40001"
    assert list(db.collection(collection_name)) == ["existing", "first"]


@pytest.mark.parametrize("first_call", [len, lambda points: points.search([0, 0])])
def test_a_first_read_takes_the_callers_snapshot(db, engine, collection_name, first_call):
    pooled = create_points(db, collection_name, np.eye(2))
    with engine.execution_options(isolation_level="REPEATABLE READ").begin() as connection:
        transactional = eulerdb.connect(connection).collection(collection_name)
        first_call(transactional)
        pooled.add_vectors(["later"], [[0, 0]])
        assert transactional.search([0, 0]).keys == ["0", "1"]


def test_an_error_leaves_the_callers_transaction_usable(db, engine, collection_name):
    create_points(db, collection_name, np.eye(2))
    with engine.begin() as connection:
        points = eulerdb.connect(connection).collection(collection_name)
        points.add_vectors(["new"], [[5, 5]])
        with pytest.raises(eulerdb.NotFoundError):
            points.update_metadata("absent", {"a": 1})
    assert "new" in db.collection(collection_name)


def test_an_engine_commits_each_call_and_gets_its_connections_back(db, engine, collection_name):
    with eulerdb.connect(engine) as engine_db:
        create_points(engine_db, collection_name, np.eye(2))
    assert len(db.collection(collection_name)) == 2
    with engine.connect() as connection:
        assert not connection.connection.driver_connection.autocommit


def test_an_open_transaction_blocks_no_other_writer(db, engine, collection_name):
    rows = generate_embeddings(9000, 4)
    points, photos = (
        create_points(db, collection_name, rows[:5000]),
        db.collection(f"{collection_name}-images"),
    )
    photos.create()
    with ThreadPoolExecutor(1) as pool, engine.connect() as connection:
        transactional = eulerdb.connect(connection)
        transactional.collection(collection_name).add_vectors(
            range(5000, 7000), rows[5000:7000]
        )  # and compacts
        transactional.collection(photos.name).add(generate_image(1), key="uncommitted")
        pool.submit(points.add_vectors, range(7000, 9000), rows[7000:]).result(60)
        pool.submit(photos.add, generate_image(1), "same bytes").result(60)
        assert points.search(rows[-1])[0].key == "8999"
        connection.commit()
    assert (points.check(), photos.check()) == (9000, 2)
    assert_nearest(
        points.search(rows[6000]), key_by_row_index(compute_distances(rows, rows[6000])), 10
    )


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_an_old_snapshot_writes_after_a_concurrent_compaction(db, engine, collection_name, level):
    rows = generate_embeddings(3000, 4)
    points = create_points(db, collection_name, rows[:1000])
    with engine.connect().execution_options(isolation_level=level) as connection:
        connection.execute(sqlalchemy.text("SELECT 1"))
        points.add_vectors(range(1000, 2000), rows[1000:2000])
        transactional = eulerdb.connect(connection).collection(collection_name)
        transactional.add_vectors(range(2000, 3000), rows[2000:])
        assert len(transactional.search(rows[0], 5000)) == 2000
        connection.commit()
    assert points.check() == 3000


@pytest.mark.parametrize("statement", ["fetch_nodes", "fetch_blocks", "fetch_items"])
def test_a_compaction_before_each_statement_of_a_search(
    db, database_url, collection_name, monkeypatch, statement
):
    rows = generate_embeddings(6000, 40)
    points = create_points(db, collection_name, rows, metadata=[{"a": 1}] * 6000)
    expected_distances, original, active_flags = (
        key_by_row_index(compute_distances(rows, rows[0])),
        getattr(reads, statement),
        [],
    )

    def compact_then_fetch(*args):
        if not any(active_flags):
            active_flags.append(True)
            nearest = min(expected_distances, key=expected_distances.get)
            points.delete(nearest)
            deleted.append((nearest, expected_distances.pop(nearest)))
            points.reindex()
            active_flags[-1] = False
        return original(*args)

    deleted = []
    monkeypatch.setattr(reads, statement, compact_then_fetch)
    with eulerdb.connect(database_url) as other:
        hits = other.collection(collection_name).search(rows[0], recall=1)
    assert len(active_flags) >= 4
    first = [key for key, _ in deleted].index(hits[0].key)
    assert_nearest(hits, expected_distances | dict(deleted[first:]), 10)


def write_and_search(url, name, seed):
    """Write own and shared keys in random order, and see each own write in the next search."""
    rng, own_keys = np.random.default_rng(seed), {}
    with eulerdb.connect(url) as db:
        points = db.collection(name, [eulerdb.Vector("v", 16)])
        for step in range(25):
            shared = [f"shared{n}" for n in rng.permutation(300)[:150]]
            new_keys = [f"{seed}-{step}-{n}" for n in range(40)]
            rows = generate_embeddings(190, 16, seed * 100 + step + 1)
            points.add_vectors(shared + new_keys, rows)
            points.delete([*shared[:30], new_keys[0]])
            own_keys |= dict(zip(new_keys[1:], rows[151:]))
            hits = points.search(rows[-1], 30, recall=1)
            assert hits[0].key == new_keys[-1]
            assert len({hit.key for hit in hits}) == 30
            assert points.search(rows[150], 1)[0].key != new_keys[0]
    return set(own_keys)


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, lambda count: ProcessPoolExecutor(count, get_context("spawn"))]
)
def test_concurrent_writers_and_readers(db, database_url, collection_name, pool):
    rows = generate_embeddings(5000, 16)
    points, stop = create_points(db, collection_name, rows + 50), threading.Event()
    expected_distances = key_by_row_index(compute_distances(rows + 50, rows[0] + 50))

    def search_until_stopped():
        while not stop.is_set():
            assert_nearest(points.search(rows[0] + 50, recall=1), expected_distances, 10)

    with ThreadPoolExecutor(2) as readers, pool(3) as writers:
        read_futures = [readers.submit(search_until_stopped) for _ in range(2)]
        try:
            write_futures = [
                writers.submit(write_and_search, database_url, collection_name, seed)
                for seed in range(3)
            ]
            points.reindex()
            own_keys = set().union(*(future.result() for future in write_futures))
        finally:
            stop.set()
        for future in read_futures:
            future.result()
    assert {key for key in points if "-" in key} == own_keys
    points.check()


def test_a_client_reconnects_after_its_backend_is_terminated(db, sql_connection, collection_name):
    points = create_points(db, collection_name, np.eye(2))
    backends = (
        "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'eulerdb'"
    )
    sql_connection.execute(f"SELECT pg_terminate_backend(pid, 5000) {backends}")
    points.add_vectors(["after"], [[3, 3]])
    assert points.search([3, 3])[0].key == "after"
