"""The connection pool: its bound, shrinking, errors, nesting and forking."""

import os
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
from helpers import create_points, encode_image, generate_image
from psycopg.conninfo import make_conninfo

import eulerdb
from eulerdb.store import pool
from eulerdb.store.connectors import create_connector

BACKENDS = "FROM pg_stat_activity WHERE application_name = %s"


@pytest.fixture
def named_url(database_url, collection_name):
    """A URL whose connections have the application name `collection_name`."""
    return make_conninfo(database_url, application_name=collection_name)


@pytest.fixture
def count_backends(sql_connection, collection_name):
    query = f"SELECT count(*) {BACKENDS}"
    return lambda: sql_connection.execute(query, [collection_name]).fetchone()[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_backend_pid(session):
    return session.execute_sql("SELECT pg_backend_pid()")[0][0]


def run_threads(function, thread_count):
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, range(thread_count)))


@contextmanager
def hold_session_in_thread(connector):
    is_held, is_released = threading.Event(), threading.Event()

    def hold_session():
        with connector.open_session():
            is_held.set()
            is_released.wait()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(hold_session)
        try:
            assert is_held.wait(60)
            yield
        finally:
            is_released.set()


def test_a_burst_of_threads_is_bounded_and_the_pool_shrinks(named_url, count_backends, monkeypatch):
    monkeypatch.setattr(pool, "SHRINK_INTERVAL_SECONDS", 0.05)
    barrier = threading.Barrier(120)

    def run_slow_query(_):
        barrier.wait()
        with connector.open_session() as session:
            session.execute_sql("SELECT pg_sleep(0.05)::text")
            return count_backends()

    with closing(create_connector(named_url)) as connector:
        assert 1 < max(run_threads(run_slow_query, barrier.parties)) <= pool.MAX_CONNECTIONS
        wait_until(lambda: count_backends() <= 1)
        monkeypatch.setattr(pool, "LAST_CONNECTION_IDLE_SECONDS", 0)
        wait_until(lambda: count_backends() == 0)
        with connector.open_session() as session:
            assert get_backend_pid(session)


def test_a_session_lives_as_long_as_its_connection(named_url, sql_connection, collection_name):
    def get_sessions():
        with connector.open_session() as first, connector.open_session() as second:
            return {first: get_backend_pid(first), second: get_backend_pid(second)}

    with closing(create_connector(named_url)) as connector:
        old_sessions = get_sessions()
        assert get_sessions() == old_sessions
        terminate = f"SELECT pg_terminate_backend(pid, 5000) {BACKENDS}"
        sql_connection.execute(terminate, [collection_name])
        assert not get_sessions().keys() & old_sessions.keys()


def test_connection_errors_are_reported_with_their_cause(database_url, tmp_path, caplog):
    role = f"missing_{secrets.token_hex(4)}"
    thread_count = threading.active_count()
    for url, cause in (
        (make_conninfo(host=str(tmp_path)), "No such file or directory"),
        (make_conninfo(database_url, user=role, password="wrong"), role),
    ):
        with pytest.raises(eulerdb.ServerError, match=f"cannot connect to PostgreSQL: .*{cause}"):
            eulerdb.connect(url)
    assert not caplog.records
    assert threading.active_count() <= thread_count


def test_nested_sessions_do_not_deadlock(named_url, count_backends, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 3)
    barrier = threading.Barrier(3, timeout=60)

    def open_nested_sessions(_):
        with connector.open_session() as outer:
            barrier.wait()
            with connector.open_session() as inner:
                barrier.wait()
                return {get_backend_pid(outer), get_backend_pid(inner)}

    with closing(create_connector(named_url)) as connector:
        assert len(set().union(*run_threads(open_nested_sessions, 3))) == 6
        wait_until(lambda: count_backends() <= 3)
    wait_until(lambda: count_backends() == 0)


def test_ingest_and_duplicates_need_only_one_pooled_connection(
    database_url, collection_name, monkeypatch
):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(pool, "CHECKOUT_TIMEOUT_SECONDS", 60)
    data = encode_image(generate_image(0)).hex()
    with eulerdb.connect(database_url) as db:
        photos = db.collection(collection_name)
        query = f"SELECT generate_series(1, 3), decode('{data}', 'hex')"
        assert photos.ingest(sql=query).added == 3
        assert len(photos.duplicates()) == 1


def test_an_exhausted_pool_times_out_with_a_remedy(named_url, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 1)
    with closing(create_connector(named_url)) as connector, hold_session_in_thread(connector):
        monkeypatch.setattr(pool, "CHECKOUT_TIMEOUT_SECONDS", 0.01)
        with (
            pytest.raises(eulerdb.ServerError, match="use fewer threads"),
            connector.open_session(),
        ):
            pass


def test_a_session_in_use_is_closed_when_it_is_released(named_url, count_backends):
    connector = create_connector(named_url)
    with hold_session_in_thread(connector):
        connector.close()
        assert count_backends() == 1
        with pytest.raises(eulerdb.InputError, match="closed"), connector.open_session():
            pass
    wait_until(lambda: count_backends() == 0)


FORKING_CLIENT = """
import os, sys
import eulerdb

def get_backend_pid():
    with db._connector.open_session() as session:
        return session.execute_sql("SELECT pg_backend_pid()")

db = eulerdb.connect(sys.argv[1])
parent_backend = get_backend_pid()
for uses_database in (True, False):
    if not (child := os.fork()):  # it exits through atexit, which closes `db`
        if uses_database:
            assert get_backend_pid() != parent_backend
            assert len(db.collection(sys.argv[2])) == 3
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert get_backend_pid() == parent_backend
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_its_parents_connections_intact(db, database_url, collection_name):
    create_points(db, collection_name, np.eye(3))
    command = [sys.executable, "-W", "ignore", "-c", FORKING_CLIENT, database_url, collection_name]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
