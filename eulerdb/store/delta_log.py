"""The delta log: the rows of `changes`, which list the writes that await a compaction."""

from typing import NamedTuple

lazy import sqlalchemy as sa

from eulerdb.arrays import NO_IDS, Ints
from eulerdb.index.tree import generate_id
from eulerdb.store import row_security
from eulerdb.store.binary import encode_int8, encode_int8_array
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.driver import SerializationError
from eulerdb.store.items import NewItems
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store.expressions import bind_columns, bind_id, match_any
lazy from eulerdb.store.schema import changes, feature_values

# These are raw, since a one-row write and an ingest of unchanged files execute them.
_STATS_SQL = """SELECT count(*), coalesce(sum(entries), 0)::int8,
    coalesce((SELECT size FROM eulerdb.nodes
        WHERE feature_id = :feature_id::int8 AND section = -1 AND id = 0), 0)
    FROM eulerdb.changes WHERE collection_id = :collection_id::int8"""
_SELECT_STATS = Statement(_STATS_SQL)
_INSERT_SINGLE_VECTOR = Statement(
    f"""WITH locked AS (
        SELECT FROM eulerdb.collections WHERE id = :collection_id::int8 AND edition = :edition::int8
        AND NOT {row_security.IS_ENABLED} FOR KEY SHARE),
    item AS (INSERT INTO eulerdb.items (id, collection_id, key, long_key, metadata)
        SELECT nextval('eulerdb.item_ids'), :collection_id, :key::text, :long_key::text,
            :metadata::text::jsonb FROM locked
        ON CONFLICT (collection_id, key) DO NOTHING RETURNING id),
    vector AS (INSERT INTO eulerdb.feature_values (feature_id, item_id, data)
        SELECT :feature_id::int8, id, :vector::bytea FROM item),
    change AS (INSERT INTO eulerdb.changes (id, collection_id, entries, added)
        SELECT :change_id::int8, :collection_id, 1, ARRAY[id] FROM item)
    {_STATS_SQL} HAVING EXISTS (SELECT FROM item)"""
)


class DeltaLogStats(NamedTuple):
    writes: int  # rows of `changes`
    entries: int  # item ids in those rows
    tree_size: int


@compile_once
def _insert_change() -> sa.Executable:
    return sa.insert(changes).values(bind_columns(changes, *changes.c.keys()))


def append_change(
    session: Session,
    schema: CollectionSchema,
    added: Ints = NO_IDS,
    removed: Ints = NO_IDS,
    stale_keys: Ints = NO_IDS,
) -> None:
    session.fetch_row(
        _insert_change(),
        id=encode_int8(generate_id()),
        collection_id=encode_int8(schema.id),
        entries=encode_int8(len(added) + len(removed) + len(stale_keys)),
        added=encode_int8_array(added),
        removed=encode_int8_array(removed),
        relabelled=encode_int8_array(stale_keys),
    )


def insert_single_vector(
    session: Session, schema: CollectionSchema, new_items: NewItems, vector: bytes
) -> DeltaLogStats | None:
    """Insert one item, its vector and its change in one statement.

    Return None, with nothing written, if the key exists or `schema` is stale.
    """
    try:
        rows = session.execute(
            _INSERT_SINGLE_VECTOR,
            collection_id=schema.id,
            feature_id=schema.get_index(None).id,
            edition=schema.edition,
            key=new_items.keys[0],
            long_key=new_items.long_keys[0],
            metadata=new_items.metadata[0],
            vector=vector,
            change_id=generate_id(),
        )
    except SerializationError:  # the server's default isolation level is above READ COMMITTED
        return None
    # The statement's snapshot does not include its own change.
    return next(
        (DeltaLogStats(writes + 1, entries + 1, size) for writes, entries, size in rows), None
    )


def fetch_delta_log_stats(session: Session, schema: CollectionSchema) -> DeltaLogStats:
    row = session.fetch_row(
        _SELECT_STATS,
        collection_id=encode_int8(schema.id),
        feature_id=encode_int8(schema.get_index(None).id),
    )
    return DeltaLogStats(*map(int.from_bytes, row))


@compile_once
def _select_advisory_lock(wait: bool) -> sa.Executable:
    lock = sa.func.pg_advisory_xact_lock if wait else sa.func.pg_try_advisory_xact_lock
    return sa.select(sa.cast(lock(bind_id("collection_id")), sa.Text))


def acquire_compaction_lock(session: Session, schema: CollectionSchema, *, wait: bool) -> bool:
    """Exclude other compactions until the transaction ends. Return whether the lock is held."""
    return session.execute(_select_advisory_lock(wait), collection_id=schema.id) != [("false",)]


@compile_once
def _delete_changes_and_vectors() -> sa.Executable:
    compacted = sa.delete(changes).where(
        changes.c.collection_id == bind_id("collection_id"), match_any(changes.c.id, "change_ids")
    )
    vectors = sa.delete(feature_values).where(match_any(feature_values.c.item_id, "item_ids"))
    return vectors.add_cte(compacted.cte("compacted"))


def finish_compaction(
    session: Session, schema: CollectionSchema, change_ids: Ints, deleted_ids: Ints
) -> None:
    """Delete the compacted changes and the vectors of deleted items, and renew the token.

    Raises `SerializationError` if another compaction committed after the transaction's snapshot.
    """
    session.fetch_row_unprepared(
        _delete_changes_and_vectors(),
        collection_id=encode_int8(schema.id),
        change_ids=encode_int8_array(change_ids),
        item_ids=encode_int8_array(deleted_ids),
    )
    append_change(session, schema)
