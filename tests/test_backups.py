"""Backup, restore, and how the client programs get their connection parameters."""

import secrets
import subprocess
from pathlib import Path

import numpy as np
import psycopg
import pytest
import sqlalchemy
from conftest import create_database
from helpers import create_points
from psycopg.conninfo import make_conninfo

import eulerdb
from eulerdb.store import migrate
from eulerdb.store.embedded import binaries

PRIVILEGES = """SELECT name, owner::regrole::text, ARRAY(SELECT unnest(acl)::text ORDER BY 1) FROM (
    SELECT relname::text, relowner, coalesce(relacl,
        acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner))
    FROM pg_class WHERE relnamespace = 'eulerdb'::regnamespace
    UNION ALL SELECT attname, 0, attacl FROM pg_attribute WHERE attrelid = 'eulerdb.items'::regclass
    UNION ALL SELECT proname, proowner, coalesce(proacl, acldefault('f', proowner))
    FROM pg_proc WHERE pronamespace = 'eulerdb'::regnamespace) o (name, owner, acl) ORDER BY 1, 2"""
VERDICTS = "SELECT key FROM eulerdb.verdicts ORDER BY key"


def insert_verdicts(connection, *keys):
    for key in keys:
        connection.execute(
            "INSERT INTO eulerdb.verdicts (first, second, key) VALUES ('a', 'a', %s)", [key]
        )


@pytest.fixture(scope="module")
def dumps(server_url, tmp_path_factory):
    """A directory with a valid backup, a truncated one, and one of a newer schema."""
    directory = tmp_path_factory.mktemp("dumps")
    with (
        create_database(server_url) as url,
        psycopg.connect(url, autocommit=True) as admin,
        eulerdb.connect(url) as db,
    ):
        points = create_points(db, "points", np.random.default_rng(0).random((2000, 3)))
        points.add_vectors(["\\.", "a\n\\.\nCOPY"], np.eye(3)[:2])
        insert_verdicts(admin, "both", "source")
        db.backup(directory / "valid")
        admin.execute("UPDATE eulerdb.alembic_version SET version_num = '9999'")
        db.backup(directory / "newer")
    content = (directory / "valid").read_bytes()
    (directory / "truncated").write_bytes(content[: len(content) // 2])
    return directory


@pytest.fixture
def target(empty_database_url):
    """An admin connection, and the URL of a role that owns the schema and has granted on it."""
    owner, reader = (f"eulerdb_test_{secrets.token_hex(4)}" for _ in range(2))
    password = secrets.token_hex()
    owner_url = make_conninfo(empty_database_url, user=owner, password=password)
    with psycopg.connect(empty_database_url, autocommit=True) as admin:
        admin.execute(
            f"""CREATE ROLE {owner} LOGIN PASSWORD '{password}'; CREATE ROLE {reader};
            CREATE SCHEMA eulerdb AUTHORIZATION {owner}"""
        )
        try:
            eulerdb.connect(owner_url).close()
            insert_verdicts(admin, "both", "target")
            admin.execute(
                f"""GRANT SELECT ON eulerdb.items, eulerdb.images TO {reader} WITH GRANT OPTION;
                GRANT UPDATE (metadata) ON eulerdb.items TO {reader};
                GRANT USAGE ON ALL SEQUENCES IN SCHEMA eulerdb TO {reader};
                REVOKE EXECUTE ON FUNCTION eulerdb.unpack FROM PUBLIC;
                ALTER DEFAULT PRIVILEGES GRANT DELETE ON TABLES TO {reader}"""
            )
            yield admin, owner_url
        finally:
            admin.execute(f"DROP OWNED BY {reader}, {owner} CASCADE; DROP ROLE {reader}, {owner}")


def read_state(admin):
    oids = "SELECT oid FROM pg_class WHERE relnamespace = 'eulerdb'::regnamespace ORDER BY 1"
    return [admin.execute(query).fetchall() for query in (PRIVILEGES, VERDICTS, oids)]


def test_a_failed_restore_changes_nothing(dumps, target, empty_database_url, monkeypatch):
    admin, _ = target
    expected = read_state(admin)
    with eulerdb.connect(empty_database_url) as db:
        for file, message in (("truncated", "pg_restore"), ("newer", "upgrade eulerdb")):
            with pytest.raises(eulerdb.Error, match=message):
                db.restore(dumps / file)
            assert (read_state(admin), db.collections()) == (expected, [])
        monkeypatch.setattr(migrate, "run_migrations", lambda c: c.exec_driver_sql("SELECT 1 / 0"))
        with pytest.raises(eulerdb.SchemaError, match="division by zero"):
            db.restore(dumps / "valid")
        assert (read_state(admin), db.collections()) == (expected, [])


@pytest.mark.parametrize("as_owner", [True, False])
def test_a_restore_keeps_verdicts_owners_and_grants(dumps, target, empty_database_url, as_owner):
    admin, owner_url = target
    expected = admin.execute(PRIVILEGES).fetchall()
    with eulerdb.connect(owner_url if as_owner else empty_database_url) as db:
        db.restore(dumps / "valid")
        assert db.collection("points").check() == 2002
        assert "a\n\\.\nCOPY" in db.collection("points")
    assert admin.execute(PRIVILEGES).fetchall() == expected
    assert admin.execute(VERDICTS).fetchall() == [("both",), ("source",), ("target",)]


def assert_round_trip(db, dump):
    points = create_points(db, "points", np.eye(3))
    db.backup(dump)
    points.drop()
    db.restore(dump)
    assert points.check() == 3


def test_a_backup_by_the_newest_programs_restores(empty_database_url, tmp_path, monkeypatch):
    with eulerdb.connect(empty_database_url) as db:
        with monkeypatch.context() as patch:
            patch.setenv("EULERDB_PG_BIN", str(next(binaries.iter_bundled_directories())))
            patch.setenv("PATH", str(tmp_path))
            assert_round_trip(db, tmp_path / "dump")
        db.collection("points").drop()
        db.restore(tmp_path / "dump")  # with older programs installed too
        assert db.collection("points").check() == 3


def test_an_engine_works_with_the_servers_own_programs(empty_database_url, tmp_path):
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(
            empty_database_url, load_balance_hosts="random", keepalives=1
        ),
        isolation_level="AUTOCOMMIT",
    )
    with eulerdb.connect(engine) as db:
        assert_round_trip(db, tmp_path / "dump")
    engine.dispose()


def test_secrets_reach_the_programs_but_no_command_line(
    empty_database_url, tmp_path, monkeypatch, run_command
):
    secret, commands, service_files = "s3cret #'=x", [], {}

    class RecordingPopen(subprocess.Popen):
        def __init__(self, command, *args, **options):
            commands.append(" ".join(map(str, command)))
            if file := (options.get("env") or {}).get("PGSERVICEFILE"):
                path = Path(file)
                service_files[path] = (path.stat().st_mode & 0o777, path.read_text())
            super().__init__(command, *args, **options)

    monkeypatch.setattr(subprocess, "Popen", RecordingPopen)
    url = make_conninfo(empty_database_url, sslpassword=secret, oauth_client_secret=secret)
    with eulerdb.connect(url) as db:
        assert_round_trip(db, tmp_path / "dump")
    assert not run_command("psql", "--db", url, "--", "-c", "SELECT 1")[0]
    assert not [command for command in commands if "s3cret" in command]
    assert len(service_files) == 2  # pg_dump and psql
    for path, (mode, text) in service_files.items():
        assert (mode, path.exists()) == (0o600, False)
        assert {f"sslpassword={secret}", f"oauth_client_secret={secret}"} < set(text.split("\n"))
