import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from hypothesis import settings
from psycopg.conninfo import make_conninfo

import eulerdb
from eulerdb.cli import main
from eulerdb.ingest import extraction, files
from eulerdb.store import address

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def is_docker_running():
    docker = shutil.which("docker")
    return docker and subprocess.run([docker, "info"], capture_output=True).returncode == 0


def pytest_configure():
    # A shell's background job ignores SIGINT, and the tests' subprocesses would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    """The connection string of a server on which the tests may create databases."""
    if configured_url := os.environ.get("EULERDB_TEST_URL"):
        yield make_conninfo(**address.parse_target(configured_url))
    elif is_docker_running():
        from testcontainers.postgres import PostgresContainer

        with PostgresContainer(
            "postgres:18", driver=None, password=secrets.token_hex()
        ) as container:
            yield make_conninfo(**address.parse_target(container.get_connection_url()))
    else:
        embedded = address.create_embedded_server(tmp_path_factory.mktemp("server"))
        yield make_conninfo(**embedded.acquire_lease())
        embedded.release_lease()


@contextmanager
def create_database(server_url, options="ENCODING 'UTF8'"):
    name = f"eulerdb_test_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
        try:
            yield make_conninfo(server_url, dbname=name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def database_url(server_url):
    with create_database(server_url) as url:
        eulerdb.connect(url).close()
        yield url


@pytest.fixture
def empty_database_url(server_url):
    with create_database(server_url) as url:
        yield url


@pytest.fixture
def db(database_url):
    with eulerdb.connect(database_url) as database:
        yield database


@pytest.fixture
def collection_name():
    return f"c{secrets.token_hex(6)}"


@pytest.fixture
def sql_connection(database_url):
    with psycopg.connect(database_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def engine(database_url):
    sqlalchemy_engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(database_url)
    )
    yield sqlalchemy_engine
    sqlalchemy_engine.dispose()


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("EULERDB_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip(f"the public test data are not in {directory}: set EULERDB_DATA")
    return directory.resolve()


@pytest.fixture(scope="session")
def coil_collection(database_url, data_directory):
    with eulerdb.connect(database_url) as database:
        collection = database.collection("coil", ["euler"])
        collection.ingest(data_directory / "coil20")
        yield collection


@pytest.fixture
def count_io_calls(monkeypatch):
    """Return a function that starts to count the files that ingest reads and decodes."""
    call_counts = Counter()

    def count_call(name, function, argument):
        call_counts[name] += 1
        return function(argument)

    def start_counting():
        for module, name in ((files, "read_image_bytes"), (extraction, "decode_image")):
            monkeypatch.setattr(module, name, partial(count_call, name, getattr(module, name)))
        return call_counts

    return start_counting


@pytest.fixture
def run_command(database_url, collection_name, capsys, monkeypatch):
    """Run a command in this process. Return (exit status, stdout, stderr); --json is parsed."""

    def run_command(command, *args):
        monkeypatch.setattr(
            sys,
            "argv",
            ["eulerdb", command, "--db", database_url, "-c", collection_name, *map(str, args)],
        )
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return (
            exit_info.value.code,
            list(map(json.loads, stdout.splitlines())) if "--json" in args else stdout,
            stderr,
        )

    return run_command
