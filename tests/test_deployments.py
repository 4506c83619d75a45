"""Executors, Dask, a replica, a read-only role, pgbouncer, and a host application's schema."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context

import numpy as np
import psycopg
import pytest
from helpers import create_points, generate_embeddings, generate_image, write_images
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import eulerdb
from eulerdb.store import address, clients
from eulerdb.store.embedded import binaries


@contextmanager
def start_process(*command, **options):
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def populate_database(db, tmp_path):
    db.collection("photos").ingest(write_images(tmp_path / "files", 20))
    db.collection("photos").add(generate_image(3, (150, 110)), "larger")
    create_points(
        db, "points", generate_embeddings(3000, 48), metadata=[{"n": n % 7} for n in range(3000)]
    )


def run_all_reads(db):
    photos, points, query = (
        db.collection("photos"),
        db.collection("points"),
        generate_embeddings(1, 48, 5)[0],
    )
    return [
        [photos.search(generate_image(3)) for _ in range(4)],
        photos.search(key="larger", where={"format": "PNG"}),
        photos.range(generate_image(3), alpha=0.2),
        [points.search(query, where=where) for where in (None, None, {"n": 1})],
        (photos.duplicates(), photos.check(), points.check(), photos.image("larger")),
        (list(photos), photos.info()["items"], len(photos.tree().clusters)),
    ]


def test_a_process_pool_gives_the_same_features_as_threads(db, collection_name, tmp_path):
    paths = write_images(tmp_path, 6)
    (tmp_path / "bad.png").write_text("text")
    threaded, multiprocess = db.collection(collection_name), db.collection(f"{collection_name}2")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert multiprocess.ingest(tmp_path, executor=pool) == threaded.ingest(tmp_path)
    np.testing.assert_equal(multiprocess.get(paths[2]).vectors, threaded.get(paths[2]).vectors)


def test_dask_with_a_worker_killed_midway(empty_database_url, tmp_path):
    write_images(tmp_path / "files", 600)
    port, dask = find_free_port(), (sys.executable, "-m", "dask")
    loopback_options = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )
    worker = (
        *dask,
        "worker",
        f"127.0.0.1:{port}",
        *loopback_options,
        "--no-nanny",
        "--nthreads",
        "1",
    )
    with (
        start_process(*dask, "scheduler", *loopback_options, "--port", str(port)),
        start_process(*worker, cwd=tmp_path) as killed_worker,
        start_process(*worker, cwd=tmp_path),
        eulerdb.connect(empty_database_url) as db,
    ):
        wait_until(lambda: is_listening(port))
        command = [
            "ingest",
            tmp_path / "files",
            "--db",
            empty_database_url,
            "--dask",
            f"127.0.0.1:{port}",
        ]
        with start_process(
            sys.executable, "-m", "eulerdb", *command, stdout=subprocess.PIPE
        ) as ingest_process:
            assert wait_until(lambda: db.collections() and len(db.collection("photos"))) < 600
            killed_worker.kill()
            assert ingest_process.communicate()[0].startswith(b"600 added, 0 updated")
        assert db.collection("photos").check() == 600


def test_a_role_that_may_only_select(empty_database_url, tmp_path):
    role, password = f"eulerdb_test_{secrets.token_hex(4)}", secrets.token_hex()
    with (
        eulerdb.connect(empty_database_url) as db,
        psycopg.connect(empty_database_url, autocommit=True) as admin,
    ):
        populate_database(db, tmp_path)
        admin.execute(
            f"""CREATE ROLE {role} LOGIN PASSWORD '{password}';
            GRANT USAGE ON SCHEMA eulerdb TO {role};
            GRANT SELECT ON ALL TABLES IN SCHEMA eulerdb TO {role}"""
        )
        try:
            with eulerdb.connect(
                make_conninfo(empty_database_url, user=role, password=password)
            ) as reader:
                assert run_all_reads(reader) == run_all_reads(db)
                with pytest.raises(eulerdb.ServerError, match="permission denied"):
                    reader.collection("photos").add(generate_image(1))
        finally:
            admin.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_a_streaming_replica(tmp_path):
    primary, replica = (address.create_embedded_server(tmp_path / part) for part in "ab")
    with eulerdb.connect(tmp_path / "a") as db:
        replica.directory.mkdir(parents=True)
        major = int((primary.directory / "data" / "PG_VERSION").read_text())
        options = ["-D", str(replica.directory / "data"), "-R", "--checkpoint=fast", "--no-sync"]
        clients.run_program(
            binaries.find_client_program("pg_basebackup", major), primary.acquire_lease(), options
        )
        with eulerdb.connect(tmp_path / "b") as replica_db:
            populate_database(db, tmp_path)
            wait_until(
                lambda: (
                    "points" in replica_db.collections() and len(replica_db.collection("points"))
                )
            )
            assert run_all_reads(replica_db) == run_all_reads(db)
            db.collection("photos").add(generate_image(77), "new")
            wait_until(
                lambda: replica_db.collection("photos").search(generate_image(77))[0].key == "new"
            )
            with pytest.raises(eulerdb.ServerError, match="read-only"):
                replica_db.collection("photos").add(generate_image(1))
    primary.release_lease()


@pytest.fixture
def pooled_url(empty_database_url, tmp_path):
    """The URL of an empty database, through pgbouncer in transaction mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pgbouncer is not installed")
    port, server = find_free_port(), conninfo_to_dict(empty_database_url)
    target = " ".join(f"{name}={value}" for name, value in server.items())
    (tmp_path / "pgbouncer.ini").write_text(
        f"[databases]\npooled = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
        f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
        "default_pool_size = 3\nmin_pool_size = 3\nserver_round_robin = 1\n"
    )
    launcher = ["unshare", "--map-user=1", "--map-group=1"] if os.geteuid() == 0 else []
    with start_process(*launcher, program, tmp_path / "pgbouncer.ini"):
        wait_until(lambda: is_listening(port))
        yield f"postgresql://any@127.0.0.1:{port}/pooled"


def test_pgbouncer_in_transaction_mode(pooled_url, empty_database_url, tmp_path):
    with eulerdb.connect(pooled_url) as db:
        populate_database(db, tmp_path)
        rows = "SELECT left(digest::text, 9), original FROM eulerdb.contents"
        assert db.collection("other").ingest(sql=rows).added == 21
        db.collection("points").delete(range(100))
        db.collection("points").reindex()
        db.collection("other").drop()
        with eulerdb.connect(empty_database_url) as direct:
            assert run_all_reads(db) == run_all_reads(direct)


def test_backup_and_restore_leave_pooled_sessions_unchanged(pooled_url, tmp_path):
    session_state = """SELECT name FROM pg_settings WHERE source = 'session'
        AND name NOT IN ('application_name', 'client_encoding')  -- pgbouncer tracks these
        UNION ALL SELECT name FROM pg_prepared_statements"""
    with eulerdb.connect(tmp_path / "source") as source:
        create_points(source, "points", np.eye(3))
        source.backup(tmp_path / "dump")
    with eulerdb.connect(pooled_url) as db, ExitStack() as stack:
        db.restore(tmp_path / "dump")
        assert db.collection("points").check() == 3
        with pytest.raises(eulerdb.InputError, match="direct connection"):
            db.backup(tmp_path / "refused")
        assert not (tmp_path / "refused").exists()
        for _ in range(3):  # each open transaction occupies another server connection
            client = stack.enter_context(psycopg.connect(pooled_url))
            assert client.execute(session_state).fetchall() == []


def test_a_hosts_tables_and_alembic_history_are_unchanged(empty_database_url, tmp_path):
    with psycopg.connect(empty_database_url, autocommit=True) as host:
        host.execute(
            """CREATE TABLE alembic_version AS SELECT 'abc123' AS version_num;
            CREATE TABLE items AS SELECT 1 AS id; CREATE TABLE nodes (); CREATE TABLE changes ()"""
        )
        with eulerdb.connect(empty_database_url) as db:
            populate_database(db, tmp_path)
            run_all_reads(db)
            db.backup(tmp_path / "dump")
            for name in db.collections():
                db.collection(name).drop()
            db.restore(tmp_path / "dump")
            assert db.collection("photos").check() == 21
        assert host.execute("SELECT * FROM alembic_version, items").fetchall() == [("abc123", 1)]
        public = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"
        assert host.execute(public).fetchone() == (4,)


def test_restore_keeps_a_users_table_in_the_eulerdb_schema(empty_database_url, tmp_path):
    with (
        psycopg.connect(empty_database_url, autocommit=True) as host,
        eulerdb.connect(empty_database_url) as db,
    ):
        db.backup(tmp_path / "dump")
        host.execute("CREATE TABLE eulerdb.mine AS SELECT 7")
        db.restore(tmp_path / "dump")
        assert host.execute("SELECT * FROM eulerdb.mine").fetchall() == [(7,)]
