"""A server with pgvector and cube, and those two as peers: prepared, binary, returning keys."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
from pgvector import HalfVector
from pgvector.psycopg import register_vector

from eulerdb.store import address

SETTINGS = {
    "shared_buffers": "5GB",
    "maintenance_work_mem": "4GB",
    "max_parallel_maintenance_workers": "2",
    "max_wal_size": "16GB",
    "work_mem": "64MB",
}


@contextmanager
def start_server():
    """Yield the URL of a new server that holds every table and index in memory."""
    with tempfile.TemporaryDirectory() as directory:
        embedded = address.create_embedded_server(Path(directory))
        with psycopg.connect(**embedded.acquire_lease(), autocommit=True) as connection:
            for name, value in SETTINGS.items():
                connection.execute(f"ALTER SYSTEM SET {name} = '{value}'")
            connection.execute("CREATE EXTENSION vector; CREATE EXTENSION cube")
        embedded.release_lease()
        try:
            yield address.to_url(embedded.acquire_lease())
        finally:
            embedded.release_lease()


def open_connection(url):
    connection = psycopg.connect(url, autocommit=True, prepare_threshold=0)
    register_vector(connection)
    connection.execute("SET enable_seqscan = off; SET jit = off", prepare=False)
    connection.execute("SET plan_cache_mode = force_generic_plan")
    return connection


class Hnsw:
    def __init__(self, url, vector_type, ef_search=40):
        self.name, self.vector_type = f"HNSW on {vector_type}", vector_type
        self.cursor = open_connection(url).cursor(binary=True)
        self.adapt_vector = HalfVector if vector_type == "halfvec" else lambda vector: vector
        self.search_sql = (
            f"SELECT key, v <-> %(q)b FROM on_{vector_type} ORDER BY v <-> %(q)b LIMIT 10"
        )
        self.set_ef_search(ef_search)

    def execute_sql(self, sql):
        return self.cursor.execute(sql, prepare=False)

    def build_index(self, keys, rows):
        """Load the rows and then index them, as pgvector advises. Return the seconds taken."""
        table = f"on_{self.vector_type}"
        self.execute_sql(f"DROP TABLE IF EXISTS {table}")
        self.execute_sql(
            f"CREATE TABLE {table} (key text NOT NULL, v {self.vector_type}({rows.shape[1]}))"
        )
        self.execute_sql(f"ALTER TABLE {table} ALTER v SET STORAGE PLAIN")
        start = time.perf_counter()
        with self.cursor.copy(f"COPY {table} FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["text", self.vector_type])
            for key, row in zip(keys, rows):
                copy.write_row((key, self.adapt_vector(row)))
        self.execute_sql(f"ALTER TABLE {table} ADD PRIMARY KEY (key)")
        self.execute_sql(
            f"CREATE INDEX {table}_hnsw ON {table} USING hnsw (v {self.vector_type}_l2_ops)"
        )
        seconds = time.perf_counter() - start
        self.execute_sql(f"VACUUM ANALYZE {table}")
        return seconds

    def get_index_bytes(self):
        return self.execute_sql(
            f"SELECT pg_relation_size('on_{self.vector_type}_hnsw')"
        ).fetchone()[0]

    def set_ef_search(self, ef_search):
        self.ef_search = ef_search
        self.execute_sql(f"SET hnsw.ef_search = {ef_search}")

    def search_nearest(self, query):
        return self.cursor.execute(self.search_sql, {"q": self.adapt_vector(query)}).fetchall()

    def insert_row(self, key, row):
        self.cursor.execute(
            f"INSERT INTO on_{self.vector_type} VALUES (%s, %b)", (key, self.adapt_vector(row))
        )


class Gist:
    name = "GiST on cube"

    def __init__(self, url, keys, rows):
        self.cursor = cursor = open_connection(url).cursor(binary=True)
        cursor.execute("DROP TABLE IF EXISTS cubes")
        cursor.execute("CREATE TABLE cubes (key text, v cube)")
        with cursor.copy("COPY cubes FROM STDIN") as copy:
            for key, row in zip(keys, rows.tolist()):
                copy.write_row((key, str(tuple(row))))
        cursor.execute("CREATE INDEX cubes_gist ON cubes USING gist (v)")
        cursor.execute("CLUSTER cubes USING cubes_gist")
        cursor.execute("VACUUM ANALYZE cubes")

    def search_nearest(self, query):
        sql = "SELECT key, v <-> cube(%(q)b::float8[]) FROM cubes ORDER BY 2 LIMIT 10"
        return self.cursor.execute(sql, {"q": query.tolist()}).fetchall()

    def search_box(self, box):
        """Return only keys. Unlike eulerdb's hits, they are unsorted and have no distances."""
        sql = "SELECT key FROM cubes WHERE v <@ cube(%b::float8[], %b::float8[])"
        return self.cursor.execute(sql, box.T.tolist()).fetchall()
