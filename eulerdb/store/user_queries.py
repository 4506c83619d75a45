"""Reading the rows of a user's SQL query, for ingest."""

import secrets
from collections.abc import Generator
from contextlib import nullcontext, suppress

from psycopg.sql import Identifier

from eulerdb.errors import InputError, ServerError
from eulerdb.store.connectors import Connector
from eulerdb.store.driver import Row
from eulerdb.store.session import Session

_MAX_FETCH_BYTES = 16 * 2**20
_MAX_FETCH_ROWS = 64
_BYTEA_OID = 17
_JSON_OIDS = (114, 3802)  # json and jsonb


def iter_query_rows(connector: Connector, query: str) -> Generator[Row]:
    """Yield the key, the bytes or path, and the metadata of each row, through a cursor."""
    cursor, row_count = f"eulerdb_{secrets.token_hex(8)}", 1
    with (
        connector.open_dedicated_session() as session,
        nullcontext()
        if connector.is_caller_connection
        else session.transaction("READ COMMITTED READ ONLY"),
    ):
        hold_option = "" if session.in_transaction else "WITH HOLD"
        with session.transaction():
            select = _normalize_columns(session, query.strip().rstrip(";"))
            session.execute_sql(f"DECLARE {cursor} NO SCROLL CURSOR {hold_option} FOR {select}")
        try:
            while True:
                with session.transaction():
                    rows = session.execute_sql(f"FETCH {row_count} FROM {cursor}")
                if not rows:
                    return
                max_size = max(len(row[1] or "") for row in rows)
                fitting_count = _MAX_FETCH_BYTES // (max_size + 1)
                row_count = max(1, min(2 * row_count, _MAX_FETCH_ROWS, fitting_count))
                yield from rows
        finally:
            with suppress(ServerError):
                session.execute_sql(f"CLOSE {cursor}")


def _normalize_columns(session: Session, query: str) -> str:
    """Wrap `query` so that it returns exactly a key, an image and metadata.

    A single JSON column after the image is the metadata. Otherwise each column becomes a field.
    """
    columns = session.driver.describe_columns(f"SELECT * FROM ({query}\n) q LIMIT 0")
    if len(columns) < 2:
        raise InputError("the query must give a key, an image's bytes or path, then any metadata")
    aliases = [f"c{index}" for index in range(len(columns))]
    image = "c1" if columns[1][1] == _BYTEA_OID else "c1::text"
    fields = ", ".join(
        f"{alias} AS {Identifier(name).as_string()}"
        for alias, (name, _) in zip(aliases[2:], columns[2:])
    )
    metadata = f"(SELECT to_jsonb(fields.*) FROM (SELECT {fields}) fields)" if fields else "NULL"
    if len(columns) == 3 and columns[2][1] in _JSON_OIDS:
        metadata = "coalesce(c2::jsonb, '{}')"
    return f"SELECT c0::text, {image}, {metadata} FROM ({query}\n) q ({', '.join(aliases)})"
