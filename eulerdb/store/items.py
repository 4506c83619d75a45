"""Items and their full-precision vectors. Rows are always locked in the order of their keys."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
lazy import sqlalchemy as sa
lazy from sqlalchemy.dialects import postgresql

from eulerdb.arrays import Array, Ints
from eulerdb.store import text
from eulerdb.store.binary import decode_ints, encode_int8, encode_int8_array
from eulerdb.store.catalog import CollectionSchema, FeatureIndex
from eulerdb.store.driver import Row, UniqueViolationError
from eulerdb.store.filters import Filter, Shape, split_filter
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store.conditions import build_condition
lazy from eulerdb.store.expressions import (
    DECODER_VERSION,
    FULL_KEY,
    IN_COLLECTION,
    bind,
    bind_array,
    bind_columns,
    bind_id,
    match_any,
    match_feature,
    pack_ids,
    unnest_columns,
)
lazy from eulerdb.store.schema import feature_values, item_ids, items

_MIN_COPY_ROWS = 2000
_MAX_STATEMENT_ROWS = 20_000
_COPY_TYPES = {
    "id": "int8",
    "collection_id": "int8",
    "key": "text",
    "long_key": "text",
    "metadata": "text",
}
_JSONB_VERSION = "\x01"  # binary jsonb is this byte, then the text
_IMAGE_COLUMNS = ("digest", "path", "stamp", "inode", "device", "stat_time_ns", "decoder_version")
_INSERTED_COLUMNS = ("id", "key", "long_key", "metadata", *_IMAGE_COLUMNS)  # `id`, then `NewItems`

# These are raw, since a search by key executes them.
_STORED_ITEM_SQL = """id, digest, metadata::text, (
    SELECT json_strip_nulls(to_json(image_fields))::text FROM (
        SELECT format, width, height, bytes, taken, camera FROM eulerdb.contents
        WHERE digest = items.digest LIMIT 1) image_fields)"""
_BY_KEY_SQL = f"""SELECT key, {_STORED_ITEM_SQL} FROM eulerdb.items
    WHERE collection_id = :collection_id AND key = ANY(:keys::text[])"""
_SELECT_BY_KEY = Statement(_BY_KEY_SQL)
_LOCK_BY_KEY = Statement(f"{_BY_KEY_SQL} ORDER BY key FOR UPDATE")


class NewItems(NamedTuple):
    """Columns of `items`, as stored. Items that are not images have only the first three."""

    keys: list[str]
    long_keys: list[str | None]
    metadata: list[str | None]
    digests: Sequence[bytes] = ()
    paths: Sequence[str | None] = ()
    stamps: Sequence[int | None] = ()
    inodes: Sequence[int | None] = ()
    devices: Sequence[int | None] = ()
    stat_times_ns: Sequence[int | None] = ()
    decoder_versions: Sequence[int] = ()


class StoredItem(NamedTuple):
    """`metadata` includes `image_fields`, except where the user has fields of those names."""

    id: int
    digest: bytes | None
    metadata: dict[str, Any]
    image_fields: dict[str, Any]

    @property
    def user_fields(self) -> dict[str, Any]:
        fields = self.metadata.items()
        return {
            name: value for name, value in fields if (name, value) not in self.image_fields.items()
        }


class ItemRow(NamedTuple):
    """What a hit needs of an item. `is_identical` says that it has the query's bytes."""

    key: str
    metadata: dict[str, Any]
    is_identical: bool


class StoredVectors(NamedTuple):
    """Full-precision vectors by ascending item id. An id is repeated for each of its rows."""

    ids: Ints
    stored: Array
    missing_ids: Ints


@compile_once
def _select_new_ids() -> sa.Executable:
    series = sa.select(sa.func.generate_series(1, bind_id("count"))).subquery()
    return sa.select(pack_ids(item_ids.next_value())).select_from(series)


def reserve_ids(session: Session, count: int) -> Ints:
    return decode_ints(session.fetch_row(_select_new_ids(), count=encode_int8(count))[0])


@compile_once
def _upsert_items(replace: bool) -> sa.Executable:
    """Without `replace`, an existing row is only locked, and the new rows' ids are returned."""
    rows = unnest_columns(items, *_INSERTED_COLUMNS)
    values: dict[str, Any] = {"collection_id": bind_id("collection_id"), **rows.c}
    values["metadata"] = sa.cast(rows.c.metadata, postgresql.JSONB)
    insert = postgresql.insert(items).from_select(list(values), sa.select(*values.values()))
    upsert = insert.on_conflict_do_update(
        index_elements=["collection_id", "key"],
        set_={name: insert.excluded[name] for name in ("id", "metadata", *_IMAGE_COLUMNS)},
        where=None if replace else sa.false(),
    )
    return upsert if replace else upsert.returning(items.c.id)


def upsert_items(
    session: Session, schema: CollectionSchema, ids: Ints, new_items: NewItems
) -> dict[str, StoredItem]:
    """Insert or replace items. Return those that were replaced, by their keys as stored."""
    schema.require_features()  # a new item needs a vector of each
    order, id_list = sorted(range(len(ids)), key=new_items.keys.__getitem__), ids.tolist()
    if len(order) >= _MIN_COPY_ROWS and not new_items.digests:
        keys, long_keys, metadata = new_items[:3]
        fields = [data and f"{_JSONB_VERSION}{data}" for data in metadata]
        rows = ((id_list[i], schema.id, keys[i], long_keys[i], fields[i]) for i in order)
        with suppress(UniqueViolationError), session.transaction():
            session.copy_rows("items", _COPY_TYPES, rows)
            return {}

    def upsert_rows(indices: list[int], replace: bool) -> list[Row]:
        columns: list[Sequence[Any]] = [id_list, *new_items]
        arrays = {
            name: [column[i] for i in indices] if column else None
            for name, column in zip(_INSERTED_COLUMNS, columns, strict=True)
        }
        return session.execute(_upsert_items(replace), collection_id=schema.id, **arrays)

    replaced: dict[str, StoredItem] = {}
    for start in range(0, len(order), _MAX_STATEMENT_ROWS):
        indices = order[start : start + _MAX_STATEMENT_ROWS]
        inserted_ids = {id_ for (id_,) in upsert_rows(indices, replace=False)}
        if indices := [i for i in indices if id_list[i] not in inserted_ids]:
            replaced |= _fetch_by_stored_key(session, schema, [new_items.keys[i] for i in indices])
            upsert_rows(indices, replace=True)
    return replaced


def find_items(
    session: Session, schema: CollectionSchema, keys: list[str], *, lock: bool = False
) -> dict[str, StoredItem]:
    """Return the items of those `keys` that exist. The keys are the user's, not as stored."""
    user_keys = dict(zip(text.encode_keys(keys)[0], keys))
    stored_keys = sorted(user_keys)
    by_stored_key: dict[str, StoredItem] = {}
    for start in range(0, len(stored_keys), _MAX_STATEMENT_ROWS):
        batch = stored_keys[start : start + _MAX_STATEMENT_ROWS]
        by_stored_key |= _fetch_by_stored_key(session, schema, batch, lock)
    return {user_keys[key]: item for key, item in by_stored_key.items()}


def _fetch_by_stored_key(
    session: Session, schema: CollectionSchema, keys: list[str], lock: bool = False
) -> dict[str, StoredItem]:
    statement = _LOCK_BY_KEY if lock else _SELECT_BY_KEY
    rows = session.execute(statement, collection_id=schema.id, keys=keys)
    return {key: _parse_item(*columns) for key, *columns in rows}


def _parse_item(
    item_id: int, digest: bytes | None, metadata: str | None, image_fields: str | None
) -> StoredItem:
    return StoredItem(
        item_id, digest, text.from_json(metadata or "{}"), text.from_json(image_fields or "{}")
    )


@compile_once
def _lock_outdated() -> sa.Executable:
    return (
        sa.select(sa.text(_STORED_ITEM_SQL))
        .where(items.c.digest == bind("digest", sa.LargeBinary))
        .where(bind("decoder_version", sa.Integer) > DECODER_VERSION)
        .order_by(items.c.key, items.c.id)
        .with_for_update()
    )


def lock_outdated(session: Session, digest: bytes, decoder_version: int) -> list[StoredItem]:
    """Lock the items of `digest`, in any collection, that predate `decoder_version`."""
    rows = session.execute(_lock_outdated(), digest=digest, decoder_version=decoder_version)
    return [_parse_item(*row) for row in rows]


@compile_once
def _delete_items() -> sa.Executable:
    return sa.delete(items).where(match_any(items.c.id, "ids"))


def delete_items(session: Session, ids: Ints) -> None:
    session.fetch_row_unprepared(_delete_items(), ids=encode_int8_array(ids))


@compile_once
def _update_metadata() -> sa.Executable:
    position = sa.func.array_position(bind_array("ids", sa.BigInteger), items.c.id)
    document = sa.Grouping(bind_array("documents", sa.Text))[position]
    statement = sa.update(items).where(match_any(items.c.id, "ids"))
    return statement.values(metadata=sa.cast(document, postgresql.JSONB))


def set_metadata(session: Session, by_id: Mapping[int, text.Metadata]) -> None:
    if by_id:
        documents = [text.encode_metadata(metadata) for metadata in by_id.values()]
        session.execute(_update_metadata(), ids=list(by_id), documents=documents)


@compile_once
def _insert_vector() -> sa.Executable:
    return sa.insert(feature_values).values(bind_columns(feature_values, *feature_values.c.keys()))


def insert_vectors(
    session: Session, index: FeatureIndex, ids: Ints, vectors: Array | Sequence[Array]
) -> None:
    """`vectors` has a row, or an array of rows, for each of `ids`, in the stored format."""
    if len(ids) == 1:  # COPY takes two round trips
        session.fetch_row(
            _insert_vector(),
            feature_id=encode_int8(index.id),
            item_id=encode_int8(ids[0]),
            data=vectors[0].tobytes(),
        )
    elif isinstance(vectors, np.ndarray):
        feature_ids = np.broadcast_to(np.int64(index.id), ids.shape)
        session.copy_columns(
            "feature_values", {"feature_id": feature_ids, "item_id": ids, "data": vectors}
        )
    else:
        session.copy_rows(
            "feature_values",
            {"feature_id": "int8", "item_id": "int8", "data": "bytea"},
            ((index.id, id_, rows.tobytes()) for id_, rows in zip(ids.tolist(), vectors)),
        )


@compile_once
def _delete_vectors() -> sa.Executable:
    return sa.delete(feature_values).where(
        match_any(feature_values.c.item_id, "ids"), match_feature(feature_values)
    )


def delete_vectors(session: Session, index: FeatureIndex, ids: Ints) -> None:
    session.execute(_delete_vectors(), feature_id=index.id, ids=ids.tolist())


@compile_once
def _select_count(shape: Shape) -> sa.Executable:
    return (
        sa.select(sa.func.count()).where(IN_COLLECTION, build_condition(shape)).select_from(items)
    )


def count_items(session: Session, schema: CollectionSchema, where: Filter | None) -> int:
    shape, parameters = split_filter(where)
    (count,) = session.fetch_row_unprepared(
        _select_count(shape), collection_id=encode_int8(schema.id), **parameters
    )
    return int.from_bytes(count)


@compile_once
def _select_keys_after(shape: Shape, limit: int) -> sa.Executable:
    is_after = items.c.key > bind("last_key", sa.Text)
    query = sa.select(FULL_KEY).where(IN_COLLECTION, is_after, build_condition(shape))
    return query.order_by(items.c.key).limit(limit)


def list_keys_after(
    session: Session, schema: CollectionSchema, where: Filter | None, last: str, limit: int
) -> list[str]:
    """Return the page of keys that follows the key `last`."""
    shape, parameters = split_filter(where)
    rows = session.execute(
        _select_keys_after(shape, limit),
        collection_id=schema.id,
        last_key=text.encode_keys([last])[0][0],
        **{name: value.decode() for name, value in parameters.items()},
    )
    return [text.unescape_text(key) for (key,) in rows]


@compile_once
def _select_keys() -> sa.Executable:
    return sa.select(items.c.id, FULL_KEY).where(match_any(items.c.id, "ids"))


def fetch_keys(session: Session, ids: list[int]) -> dict[int, str]:
    rows = session.execute(_select_keys(), ids=ids)
    return {item_id: text.unescape_text(key) for item_id, key in rows}
