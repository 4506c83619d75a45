"""The statements of a search, as raw SQL with binary parameters and results.

Each returns the collection's version *token* first: the XOR of the random ids in `changes`, which
differs after every write and every compaction. Results are aggregated into a few long values, which
is far cheaper than many rows. `(SELECT :name)` hides a value from the planner, so that PostgreSQL
keeps one generic plan.
"""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from eulerdb.arrays import NO_IDS, Array, Floats, Ints
from eulerdb.index.rows import MAX_INLINE_KEY_BYTES
from eulerdb.index.tree import STORED_FIELDS, create_corruption_error
from eulerdb.store import row_security, text
from eulerdb.store.binary import decode_ints, encode_int8, encode_int8_array
from eulerdb.store.catalog import CollectionSchema, FeatureIndex, StaleSnapshotError
from eulerdb.store.filters import MATCH_ALL, Filter, Shape, split_filter
from eulerdb.store.items import ItemRow, StoredVectors
from eulerdb.store.session import Session
from eulerdb.store.statements import MAX_CACHED_VARIANTS, Statement
lazy from eulerdb.store.conditions import render_condition

Token = bytes

_SEND_FUNCTIONS = {"i4": "int4send", "i8": "int8send", "f8": "float8send"}
_NODE_WIRE_DTYPE = np.dtype([(name, f">{kind}") for name, kind in STORED_FIELDS])


def _build_any_sql(parameter: str) -> str:
    return f"ANY((SELECT :{parameter}::int8[])::int8[])"


def _build_token_sql(is_secured: str) -> str:
    return f"""SELECT CASE WHEN NOT {is_secured} THEN bit_xor(id) END
    FROM eulerdb.changes WHERE collection_id = :collection_id::int8"""


def _build_logged_ids_sql(column: str) -> str:
    return f"""(SELECT string_agg(int8send(item_id), '') FROM (SELECT unnest({column}) item_id
        FROM eulerdb.changes WHERE collection_id = :collection_id) logged)"""


def _build_vectors_sql(feature_parameter: str) -> str:
    return f"""(SELECT string_agg(int8send(item_id), ''), string_agg(int4send(length(data)), ''),
    string_agg(data, '') FROM eulerdb.feature_values
    WHERE item_id = {_build_any_sql("vector_ids")} AND feature_id = :{feature_parameter}::int8)"""


def _build_condition_sql(shape: Shape) -> str:
    return "true" if shape == MATCH_ALL else render_condition(shape)


_TOKEN_SQL = f"({_build_token_sql(row_security.IS_ACTIVE)})"
_NODE_FIELDS_SQL = " || ".join(f"{_SEND_FUNCTIONS[kind]}({name})" for name, kind in STORED_FIELDS)
_STATE_SQL = f"""SELECT {_TOKEN_SQL},
    (SELECT edition FROM eulerdb.collections
        WHERE id = :collection_id AND NOT {row_security.IS_ENABLED}),
    (SELECT json_agg(json_build_array(id, version, facts - 'moments', facts ->> 'moments'))
        FROM eulerdb.features WHERE collection_id = :collection_id),
    (SELECT string_agg(int8send(id), '') FROM eulerdb.changes WHERE collection_id = :collection_id),
    {", ".join(map(_build_logged_ids_sql, ("added", "removed", "relabelled")))}"""
_VECTORS_SQL = f"SELECT {_TOKEN_SQL}, * FROM {_build_vectors_sql('feature_id')} vectors"

_SELECT_TOKEN = Statement(_build_token_sql(row_security.IS_ACTIVE))
_SELECT_TOKEN_UNPREPARED = Statement(_build_token_sql(row_security.IS_ACTIVE_ON_ITEMS))
_SELECT_STATE = Statement(_STATE_SQL)
_SELECT_STATE_WITH_ITEM_IDS = Statement(
    f"""{_STATE_SQL},
    (SELECT string_agg(int8send(id), '') FROM eulerdb.items WHERE collection_id = :collection_id)"""
)
_SELECT_NODES = Statement(
    f"""SELECT {_TOKEN_SQL}, (SELECT version FROM eulerdb.features WHERE id = :feature_id::int8),
    string_agg({_NODE_FIELDS_SQL}, ''), string_agg(shape, '')
    FROM eulerdb.nodes WHERE feature_id = :feature_id AND section = {_build_any_sql("sections")}"""
)
_SELECT_BLOCKS = Statement(
    f"""SELECT int8send({_TOKEN_SQL}) UNION ALL
    SELECT (SELECT data FROM eulerdb.blocks WHERE feature_id = :feature_id::int8 AND id = block_id)
    FROM unnest((SELECT :block_ids::int8[])) block_id"""
)
_SELECT_VECTORS = Statement(_VECTORS_SQL)
_SELECT_VECTORS_WITH_KEYS = Statement(
    f"""{_VECTORS_SQL}, (
    SELECT string_agg(int8send(id), ''), string_agg(textsend(key), '\\x00'::bytea)
    FROM eulerdb.items WHERE id = {_build_any_sql("vector_ids")}
    AND metadata IS NULL AND digest IS NULL AND octet_length(key) <= {MAX_INLINE_KEY_BYTES}) keys"""
)


@cache
def _select_vectors_by_feature(feature_count: int) -> Statement:
    subqueries = (
        f"{_build_vectors_sql(f'feature_{index}')} vectors_{index}"
        for index in range(feature_count)
    )
    return Statement(f"SELECT {_TOKEN_SQL}, * FROM {', '.join(subqueries)}")


@lru_cache(MAX_CACHED_VARIANTS)
def _select_items(shape: Shape, adds_identical: bool) -> Statement:
    condition = _build_condition_sql(shape)
    identical_ids = f"""|| ARRAY(SELECT id FROM eulerdb.items
        WHERE digest = :digest::bytea AND collection_id + 0 = :collection_id AND {condition}
        ORDER BY id + 0 LIMIT :max_identical::int8)"""
    return Statement(
        f"""{_VECTORS_SQL}, (
        SELECT string_agg(int8send(id), ''),
            string_agg(textsend(coalesce(long_key, key)), '\\x00'::bytea),
            string_agg(
                CASE WHEN {condition} THEN coalesce(metadata::text, '{{}}') ELSE 'null' END, ','),
            string_agg(int8send(id), '') FILTER (WHERE digest = :digest::bytea)
        FROM eulerdb.items WHERE id = ANY(
            (SELECT :item_ids::int8[] {identical_ids if adds_identical else ""})::int8[])) hits"""
    )


@lru_cache(MAX_CACHED_VARIANTS)
def _select_matching_ids(shape: Shape, oldest_first: bool) -> Statement:
    return Statement(
        f"""SELECT {_TOKEN_SQL}, string_agg(int8send(id), '') FROM (SELECT id FROM eulerdb.items
        WHERE collection_id = :collection_id AND {_build_condition_sql(shape)}
        {"ORDER BY id" if oldest_first else ""} LIMIT (SELECT :limit::int8)) matching"""
    )


class TreeVersion(NamedTuple):
    version: int
    statistics: dict[str, Any]
    moments: str | None  # JSON text, since a float would round them


class CollectionState(NamedTuple):
    """A collection at one instant. All arrays of ids are sorted."""

    token: Token
    trees: dict[int, TreeVersion]  # by feature id
    change_ids: Ints  # the rows of the delta log
    pending_inserts: Ints  # items that a compaction will insert into the trees
    tombstones: Ints  # items that it will remove from them
    deleted_ids: Ints  # items whose vectors it will delete
    stale_key_ids: Ints  # items whose inline key it will remove, by reinserting them
    item_ids: Ints  # all items, if they were requested


def fetch_token(session: Session, schema: CollectionSchema) -> Token:
    statement = _SELECT_TOKEN if session.driver.prepares_statements else _SELECT_TOKEN_UNPREPARED
    return session.fetch_row(statement, collection_id=encode_int8(schema.id))[0]


def prefetch_token(session: Session, schema: CollectionSchema) -> None:
    session.prefetch_if_repeated(_SELECT_TOKEN, collection_id=encode_int8(schema.id))


def fetch_state(
    session: Session, schema: CollectionSchema, *, with_item_ids: bool = False
) -> CollectionState:
    collection_id = encode_int8(schema.id)
    token, edition, trees, *id_lists = (
        session.fetch_row_unprepared(_SELECT_STATE_WITH_ITEM_IDS, collection_id=collection_id)
        if with_item_ids
        else session.fetch_row(_SELECT_STATE, collection_id=collection_id)
    )
    if edition != encode_int8(schema.edition):
        raise StaleSnapshotError
    change_ids, added, removed, stale_key_ids, *item_ids = (
        np.sort(decode_ints(data)) for data in id_lists
    )
    return CollectionState(
        token,
        {id_: TreeVersion(*columns) for id_, *columns in json.loads(trees)},
        change_ids,
        pending_inserts=_merge_ids(added, stale_key_ids, excluded_ids=removed),
        tombstones=_merge_ids(removed, stale_key_ids, excluded_ids=added),
        deleted_ids=removed,
        stale_key_ids=stale_key_ids,
        item_ids=item_ids[0] if item_ids else NO_IDS,
    )


def _merge_ids(ids: Ints, other_ids: Ints, excluded_ids: Ints) -> Ints:
    ids = np.union1d(ids, other_ids) if len(other_ids) else ids
    return ids[~np.isin(ids, excluded_ids)] if len(excluded_ids) else ids


def fetch_nodes(
    session: Session, schema: CollectionSchema, index: FeatureIndex, version: int, sections: Ints
) -> tuple[Token, Array, Floats]:
    """Return the nodes of `sections` and their bounds, sorted by section and id."""
    token, current_version, fields, bounds = session.fetch_row(
        _SELECT_NODES,
        collection_id=encode_int8(schema.id),
        feature_id=encode_int8(index.id),
        sections=encode_int8_array(sections),
    )
    if current_version != encode_int8(version):
        raise StaleSnapshotError
    nodes = np.frombuffer(fields, _NODE_WIRE_DTYPE)
    width, dtype = index.tree_type.bounds_width, index.space.point_dtype
    if len(bounds) != len(nodes) * width * dtype.itemsize:
        raise create_corruption_error(index.space)
    order = np.lexsort((nodes["id"], nodes["section"]))
    return token, nodes[order], np.frombuffer(bounds, dtype).reshape(-1, width)[order]


def fetch_blocks(
    session: Session, schema: CollectionSchema, index: FeatureIndex, ids: Ints
) -> tuple[Token, list[bytes | None]]:
    """A missing block is None. One out of order would fail its checksum, which covers its id."""
    token, *blocks = session.fetch_column(
        _SELECT_BLOCKS,
        collection_id=encode_int8(schema.id),
        feature_id=encode_int8(index.id),
        block_ids=encode_int8_array(ids),
    )
    return token or b"", blocks


def fetch_vectors(
    session: Session, schema: CollectionSchema, index: FeatureIndex, ids: Ints
) -> tuple[Token, StoredVectors]:
    token, *columns = session.fetch_row(
        _SELECT_VECTORS,
        collection_id=encode_int8(schema.id),
        feature_id=encode_int8(index.id),
        vector_ids=encode_int8_array(ids),
    )
    return token, _parse_vectors(index, ids, *columns)


def fetch_vectors_by_feature(
    session: Session, schema: CollectionSchema, indexes: Sequence[FeatureIndex], ids: Ints
) -> tuple[Token, list[StoredVectors]]:
    token, *columns = session.fetch_row(
        _select_vectors_by_feature(len(indexes)),
        collection_id=encode_int8(schema.id),
        vector_ids=encode_int8_array(ids),
        **{f"feature_{position}": encode_int8(index.id) for position, index in enumerate(indexes)},
    )
    return token, [
        _parse_vectors(index, ids, *columns[3 * position : 3 * position + 3])
        for position, index in enumerate(indexes)
    ]


def fetch_vectors_with_keys(
    session: Session, schema: CollectionSchema, index: FeatureIndex, ids: Ints
) -> tuple[Token, StoredVectors, Array]:
    """Also return each row's inline key: its item's key if that is short and all a hit needs."""
    token, *columns, inline_ids, joined_keys = session.fetch_row(
        _SELECT_VECTORS_WITH_KEYS,
        collection_id=encode_int8(schema.id),
        feature_id=encode_int8(index.id),
        vector_ids=encode_int8_array(ids),
    )
    vectors, keys = _parse_vectors(index, ids, *columns), np.array(joined_keys.split(b"\0"), "S")
    inline_keys = np.zeros(len(vectors.ids), keys.dtype)
    if inline_ids and not len(vectors.missing_ids):
        inline_keys[np.searchsorted(vectors.ids, decode_ints(inline_ids))] = keys
    return token, vectors, inline_keys


def fetch_items(
    session: Session,
    schema: CollectionSchema,
    index: FeatureIndex,
    vector_ids: Ints,
    item_ids: Ints,
    where: Filter | None,
    digest: bytes | None,
    max_identical: int,
) -> tuple[Token, StoredVectors, dict[int, ItemRow | None]]:
    """Return the vectors of `vector_ids`, and items by id. One that fails `where` is None.

    The items are those of `item_ids`, and up to `max_identical` that have `digest`.
    """
    shape, parameters = split_filter(where)
    token, *columns, ids, keys, metadata, identical = session.fetch_row(
        _select_items(shape, bool(digest and max_identical)),
        collection_id=encode_int8(schema.id),
        feature_id=encode_int8(index.id),
        vector_ids=encode_int8_array(vector_ids),
        item_ids=encode_int8_array(item_ids),
        digest=digest or b"",
        max_identical=encode_int8(max_identical),
        **parameters,
    )
    identical_ids = set(decode_ints(identical).tolist())
    rows = zip(
        decode_ints(ids).tolist(),
        text.decode_joined_keys(keys),
        text.from_json(f"[{metadata.decode()}]"),
    )
    by_id = {
        id_: None if fields is None else ItemRow(key, fields, id_ in identical_ids)
        for id_, key, fields in rows
    }
    return token, _parse_vectors(index, vector_ids, *columns), by_id


def fetch_matching_ids(
    session: Session, schema: CollectionSchema, where: Filter | None, limit: int, oldest_first: bool
) -> tuple[Token, Ints]:
    shape, parameters = split_filter(where)
    token, ids = session.fetch_row_unprepared(
        _select_matching_ids(shape, oldest_first),
        collection_id=encode_int8(schema.id),
        limit=encode_int8(limit),
        **parameters,
    )
    return token, np.sort(decode_ints(ids))


def _parse_vectors(
    index: FeatureIndex, requested_ids: Ints, ids: bytes, lengths: bytes, data: bytes
) -> StoredVectors:
    stored_ids = decode_ints(ids)
    row_ids, stored = index.space.parse_stored(stored_ids, decode_ints(lengths, ">i4"), data)
    if (row_ids[1:] < row_ids[:-1]).any():
        order = np.argsort(row_ids, kind="stable")
        row_ids, stored = row_ids[order], stored[order]
    is_complete = len(stored_ids) == len(requested_ids)
    missing_ids = NO_IDS if is_complete else np.setdiff1d(requested_ids, stored_ids)
    return StoredVectors(row_ids, stored, missing_ids)
