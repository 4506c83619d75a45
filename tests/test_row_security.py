import secrets

import numpy as np
import psycopg
import pytest
import sqlalchemy
from conftest import create_database
from helpers import create_points, generate_image
from psycopg.conninfo import make_conninfo

import eulerdb
from eulerdb.store import row_security, schema


@pytest.fixture(scope="module")
def urls(server_url):
    """The URLs of a database's owner, and of a tenant role with all privileges on its tables."""
    role, password = f"eulerdb_test_{secrets.token_hex(4)}", secrets.token_hex()
    with create_database(server_url) as url, psycopg.connect(url, autocommit=True) as admin:
        with eulerdb.connect(url) as db:
            create_points(db, "points", np.random.default_rng(0).random((2000, 3)))
            for seed in range(2):
                db.collection("photos", ["euler"]).add(generate_image(seed), key=seed)
        admin.execute(
            f"""CREATE ROLE {role} LOGIN PASSWORD '{password}';
            GRANT USAGE ON SCHEMA eulerdb TO {role};
            GRANT ALL ON ALL TABLES IN SCHEMA eulerdb TO {role};
            GRANT ALL ON ALL SEQUENCES IN SCHEMA eulerdb TO {role};
            CREATE POLICY tenant ON eulerdb.items USING (key != '1')"""
        )
        try:
            yield url, make_conninfo(url, user=role, password=password)
        finally:
            admin.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


def hash_tables(connection):
    query = "SELECT sum(hashtext(t::text)) FROM eulerdb.{} t"
    return [connection.execute(query.format(table)).fetchone() for table in schema.TABLE_NAMES]


@pytest.mark.parametrize("table", row_security.DATA_TABLE_NAMES)
def test_every_call_is_refused_with_warm_caches(urls, table, tmp_path):
    owner_url, tenant_url = urls
    with psycopg.connect(owner_url, autocommit=True) as admin, eulerdb.connect(tenant_url) as db:
        points, photos = db.collection("points"), db.collection("photos")
        searches = [
            lambda: points.search([0, 0, 0]),
            lambda: points.search([0, 0, 0], where={"$key": "1"}),
            lambda: points.search_many(np.eye(3)),
            lambda: points.range([0, 0, 0], radius=0.2),
            lambda: photos.search(generate_image(1)),
        ]
        other_calls = [
            lambda: points.add_vectors(["new"], [[1, 1, 1]]),
            lambda: photos.add(generate_image(5)),
            lambda: photos.delete("0"),
            lambda: photos.update_metadata("0", {"a": 1}),
            lambda: photos.not_duplicate("0", ["1"]),
            lambda: photos.image("0"),
            lambda: len(photos),
            photos.duplicates,
            photos.drop,
            points.reindex,
            db.collection("new").create,
            db.collections,
            lambda: db.backup(tmp_path / "dump"),
            lambda: db.restore(tmp_path / "dump"),
            lambda: eulerdb.connect(owner_url),
        ]
        expected_hashes = hash_tables(admin)
        for call in searches + other_calls:
            for search in [call] * 3 if call in searches else searches:
                search()
            admin.execute(f"ALTER TABLE eulerdb.{table} ENABLE ROW LEVEL SECURITY")
            try:
                with pytest.raises(eulerdb.SchemaError, match=f"row-level security .*{table}"):
                    call()
            finally:
                admin.execute(f"ALTER TABLE eulerdb.{table} DISABLE ROW LEVEL SECURITY")
        assert hash_tables(admin) == expected_hashes


def test_a_cached_search_through_an_engine_is_refused(urls):
    owner_url, tenant_url = urls
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(tenant_url)
    )
    points = eulerdb.connect(engine).collection("points")
    for _ in range(3):
        points.search([0, 0, 0])
    with psycopg.connect(owner_url, autocommit=True) as admin:
        admin.execute("ALTER TABLE eulerdb.items ENABLE ROW LEVEL SECURITY")
        try:
            with pytest.raises(eulerdb.SchemaError, match="row-level security"):
                points.search([0, 0, 0])
        finally:
            admin.execute("ALTER TABLE eulerdb.items DISABLE ROW LEVEL SECURITY")
            engine.dispose()
