import secrets
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psycopg
import pytest
import sqlalchemy
from alembic import command, config
from alembic.script import ScriptDirectory
from conftest import create_database
from helpers import create_points
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import eulerdb
from eulerdb.store import migrate, row_security, schema


def test_head_is_the_newest_migration():
    assert ScriptDirectory(str(migrate.get_migrations_directory())).get_heads() == [migrate.HEAD]


DEFINITIONS_QUERY = """WITH relations AS (SELECT * FROM pg_class
        WHERE relnamespace = 'eulerdb'::regnamespace)
    SELECT concat_ws(' ', relname, attnum, attname, format_type(atttypid, atttypmod), attnotnull,
        attcollation::regcollation, attidentity, pg_get_expr(adbin, adrelid))
    FROM relations r JOIN pg_attribute ON attrelid = r.oid
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) WHERE relkind = 'r' AND attnum > 0
    UNION ALL SELECT pg_get_indexdef(oid) FROM relations WHERE relkind = 'i'
    UNION ALL SELECT concat_ws(' ', conname, pg_get_constraintdef(oid)) FROM pg_constraint
    WHERE connamespace = 'eulerdb'::regnamespace
    UNION ALL SELECT concat_ws(' ', relname, seqtypid, seqstart, seqincrement, seqmax, seqcache)
    FROM relations JOIN pg_sequence ON seqrelid = oid"""


def test_the_migrations_produce_the_declared_tables(sql_connection, empty_database_url):
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(empty_database_url),
        poolclass=sqlalchemy.NullPool,
    )
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA eulerdb")
        schema.metadata.create_all(connection)
        declared = sorted(connection.exec_driver_sql(DEFINITIONS_QUERY).scalars())
    assert any("jsonb_path_ops" in definition for definition in declared)
    assert (
        sorted(definition for (definition,) in sql_connection.execute(DEFINITIONS_QUERY))
        == declared
    )


def test_the_migrations_produce_the_declared_object_names(sql_connection):
    query = """SELECT relkind::text, relname FROM pg_class c
        WHERE relnamespace = 'eulerdb'::regnamespace AND relkind != 'i'
        AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'i')
        UNION SELECT 'f', proname FROM pg_proc WHERE pronamespace = 'eulerdb'::regnamespace"""
    expected = {
        "r": schema.TABLE_NAMES,
        "v": schema.VIEW_NAMES,
        "S": schema.SEQUENCE_NAMES,
        "f": schema.FUNCTION_NAMES,
    }
    assert set(sql_connection.execute(query)) == {
        (kind, name) for kind in expected for name in expected[kind]
    }


def test_row_security_checks_every_declared_table():
    assert {*row_security.DATA_TABLE_NAMES, schema.alembic_version.name} == {*schema.TABLE_NAMES}


HOST_MIGRATION = """
import eulerdb
from alembic import context, op

revision, down_revision = "host", None

def upgrade():
    eulerdb.connect(op.get_bind()).collection("photos").create()
    op.execute(f"CREATE TABLE {context.config.attributes['table']} AS SELECT 7")
    assert context.get_context().connection is op.get_bind()
"""


def test_a_first_connect_inside_a_hosts_migration(empty_database_url, tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions" / "host.py").write_text(HOST_MIGRATION)
    (tmp_path / "env.py").write_text(
        "from alembic import context\n"
        "context.configure(connection=context.config.attributes['connection'])\n"
        "context.run_migrations()\n"
    )
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(empty_database_url),
        poolclass=sqlalchemy.NullPool,
    )
    with engine.begin() as connection:
        settings = config.Config(attributes={"connection": connection, "table": "orders"})
        settings.set_main_option("script_location", str(tmp_path))
        command.upgrade(settings, "head")
    with psycopg.connect(empty_database_url) as host, eulerdb.connect(empty_database_url) as db:
        assert host.execute("SELECT * FROM orders, alembic_version").fetchall() == [(7, "host")]
        assert db.collections() == ["photos"]


def connect_and_write(url, index):
    with eulerdb.connect(url) as db:
        db.collection("points", [eulerdb.Vector("v", 2)]).add_vectors([index], [[0, index]])


def test_concurrent_first_connections_migrate_once(empty_database_url):
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        list(pool.map(connect_and_write, [empty_database_url] * 3, range(3)))
    assert eulerdb.connect(empty_database_url).collection("points").check() == 3


def test_a_newer_schema_is_refused(empty_database_url):
    eulerdb.connect(empty_database_url).close()
    with psycopg.connect(empty_database_url) as connection:
        connection.execute("UPDATE eulerdb.alembic_version SET version_num = '9999'")
    with pytest.raises(eulerdb.SchemaError, match="upgrade eulerdb"):
        eulerdb.connect(empty_database_url)


def test_an_encoding_that_would_lose_keys_is_refused(server_url):
    with (
        create_database(server_url, "ENCODING 'LATIN1' LOCALE 'C'") as url,
        pytest.raises(eulerdb.SchemaError, match="LATIN1"),
    ):
        eulerdb.connect(url)


def test_a_role_that_only_owns_the_schema(empty_database_url):
    role, password = f"eulerdb_test_{secrets.token_hex(4)}", secrets.token_hex()
    with psycopg.connect(empty_database_url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{password}'")
        try:
            owner_url = make_conninfo(
                **conninfo_to_dict(empty_database_url) | {"user": role, "password": password}
            )
            with pytest.raises(eulerdb.SchemaError, match="permission denied"):
                eulerdb.connect(owner_url)
            admin.execute(f"CREATE SCHEMA eulerdb AUTHORIZATION {role}")
            with eulerdb.connect(owner_url) as db:
                assert (
                    create_points(db, "points", np.random.default_rng(0).random((3000, 2))).check()
                    == 3000
                )
            count_public = (
                "SELECT count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace"
            )
            assert admin.execute(count_public).fetchone() == (0,)
        finally:
            admin.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_every_table_and_view_has_a_comment(sql_connection):
    query = """SELECT relname FROM pg_class WHERE relnamespace = 'eulerdb'::regnamespace
        AND relkind IN ('r', 'v') AND obj_description(oid, 'pg_class') IS NULL"""
    assert sql_connection.execute(query).fetchall() == [("alembic_version",)]


@pytest.mark.parametrize(
    ("row", "metric"),
    [
        ([0, -1.5, 1e-42, 3e16], "l2"),
        ([0, 7, 255, 1], "l1"),
        ([1, 0, 0, 1, 1, 0, 1, 0, 1], "hamming"),
    ],
)
def test_the_view_unpacks_vectors(db, sql_connection, collection_name, row, metric):
    create_points(db, collection_name, np.array([row]), metric)
    (vector,) = sql_connection.execute(
        "SELECT vector FROM eulerdb.vectors WHERE collection = %s", [collection_name]
    ).fetchone()
    assert np.float32(vector).tolist() == np.float32(row).tolist()
