import os
import shutil
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import psycopg
import pytest
from helpers import create_points, run_cli

import eulerdb
from eulerdb.store.embedded import binaries, supervisor

CLIENT = (
    "import eulerdb, sys; db = eulerdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
)


def is_running(directory):
    return supervisor.is_locked(directory / "eulerdb-server" / "server.lock")


def wait_until_stopped(directory):
    deadline = time.monotonic() + 60
    while is_running(directory):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def start_client(directory):
    return subprocess.Popen(
        [sys.executable, "-c", CLIENT, directory], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


@pytest.mark.parametrize(
    "source", [binaries.iter_installed_directories, binaries.iter_bundled_directories]
)
def test_data_persist_across_restarts(tmp_path, monkeypatch, source):
    programs = next(
        (directory for directory in source() if (directory / "postgres").exists()), None
    )
    if programs is None and not os.environ.get("CI"):
        pytest.skip("this kind of PostgreSQL is not installed")
    monkeypatch.setenv("EULERDB_PG_BIN", str(programs))
    directory = tmp_path / "it's a, long é" / ("x" * 150)
    with eulerdb.connect(directory) as db:
        create_points(db, "points", np.eye(3))
        assert is_running(directory)
    assert not is_running(directory)
    monkeypatch.delenv("EULERDB_PG_BIN")
    with eulerdb.connect(str(directory)) as db:
        assert db.collection("points").check() == 3


def test_the_server_stops_after_its_last_client_even_a_killed_one(tmp_path):
    with start_client(tmp_path) as first, start_client(tmp_path) as second:
        assert first.stdout.readline() == second.stdout.readline() == b"\n"
        first.communicate()
        assert is_running(tmp_path)
        second.kill()
    wait_until_stopped(tmp_path)


def test_a_client_reconnects_after_a_crash(tmp_path):
    with eulerdb.connect(tmp_path) as db:
        points = create_points(db, "points", np.eye(3))
        os.kill(int(supervisor.read_postmaster_pid(tmp_path / "eulerdb-server")[0]), signal.SIGKILL)
        wait_until_stopped(tmp_path)
        assert points.check() == 3


def test_start_keeps_a_private_durable_server_running(tmp_path):
    mode = tmp_path.stat().st_mode
    url = run_cli("db", "start", "--db", tmp_path).stdout.strip()
    try:
        with psycopg.connect(url) as connection:
            settings = [
                connection.execute(f"SHOW {name}").fetchone()[0]
                for name in ("fsync", "listen_addresses")
            ]
            assert settings == ["on", ""]
            assert stat.S_IMODE(os.stat(connection.info.host).st_mode) == 0o700
        eulerdb.connect(tmp_path).close()
        assert is_running(tmp_path)
    finally:
        assert run_cli("db", "stop", "--db", tmp_path).stdout == "stopped\n"
    assert not is_running(tmp_path)
    assert tmp_path.stat().st_mode == mode


def test_libpq_variables_for_another_server_are_ignored(tmp_path, monkeypatch):
    (tmp_path / "services").write_text("[other]\nchannel_binding=require\ndbname=other\n")
    variables = {
        "PGCHANNELBINDING": "require",
        "PGREQUIREAUTH": "scram-sha-256",
        "PGREQUIREPEER": "someone",
        "PGREQUIRESSL": "1",
        "PGSSLMODE": "verify-full",
        "PGSSLNEGOTIATION": "direct",
        "PGSSLCERTMODE": "require",
        "PGSSLROOTCERT": "system",
        "PGGSSENCMODE": "require",
        "PGMINPROTOCOLVERSION": "3.2",
        "PGTARGETSESSIONATTRS": "standby",
        "PGCONNECT_TIMEOUT": "10s",
        "PGCLIENTENCODING": "LATIN1",
        "PGOPTIONS": "-c role=someone",
        "PGUSER": "someone",
        "PGHOST": str(tmp_path / "absent"),
        "PGSERVICE": "other",
        "PGSERVICEFILE": str(tmp_path / "services"),
    }
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with eulerdb.connect(tmp_path) as db:
        points = create_points(db, "points", np.eye(3))
        points.add_vectors(["東京"], [[1, 1, 1]])
        db.backup(tmp_path / "dump")
        points.drop()
        db.restore(tmp_path / "dump")
        assert "東京" in points
        assert run_cli("psql", "--db", tmp_path, "--", "-Atc", "SELECT 7").stdout == "7\n"


def test_data_of_another_version_get_the_upgrade_step(tmp_path):
    (tmp_path / "eulerdb-server" / "data").mkdir(parents=True)
    (tmp_path / "eulerdb-server" / "data" / "PG_VERSION").write_text("99\n")
    with pytest.raises(eulerdb.ServerError, match=r"needs PostgreSQL 99.*pg_dump"):
        eulerdb.connect(tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root needs a launcher")
def test_root_without_user_namespaces(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "unshare").symlink_to(shutil.which("false"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
        with eulerdb.connect(tmp_path) as db:
            create_points(db, "points", np.eye(3))
    with eulerdb.connect(tmp_path) as db:
        assert db.collection("points").check() == 3


def test_the_directory_can_be_deleted_right_after_closing(tmp_path):
    eulerdb.connect(tmp_path / "db").close()
    (tmp_path / "db" / "eulerdb-server" / "control.lock").unlink()
    with pytest.raises(FileNotFoundError):  # as the supervisor may try once more
        supervisor.stop_if_idle(tmp_path / "db" / "eulerdb-server")
    shutil.rmtree(tmp_path / "db")
