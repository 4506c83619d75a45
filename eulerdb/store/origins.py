"""The files that items were read from: their paths, stamps and inodes."""

import json
from collections.abc import Mapping
from typing import NamedTuple

lazy import sqlalchemy as sa

from eulerdb.store import text
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.driver import Row
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store.expressions import (
    DECODER_VERSION,
    FULL_KEY,
    IN_COLLECTION,
    IN_COLLECTION_UNINDEXED,
    Expression,
    bind,
    match_any,
    unnest_arrays,
    unnest_columns,
)
lazy from eulerdb.store.schema import items

_MAX_DUPLICATES_COMPARED = 100
_TEMPORARY_KEY_PREFIX = "\ufffd#"  # escaping never produces it at the start of a key

# Raw, since an ingest of unchanged files executes it. JSON is faster to send than an array.
_SELECT_KEY_STATES = Statement(
    """SELECT coalesce(long_key, key), digest, stamp, device, coalesce(decoder_version, 1),
        (SELECT true FROM eulerdb.contents
        WHERE digest = items.digest AND original IS NOT NULL LIMIT 1) IS NOT NULL
    FROM json_array_elements_text(:keys::json) requested CROSS JOIN LATERAL (
        SELECT * FROM eulerdb.items WHERE collection_id = :collection_id AND key = requested LIMIT 1
    ) items"""
)


class FileIdentity(NamedTuple):
    stamp: int | None
    inode: int
    device: int
    stat_time_ns: int


class Origin(NamedTuple):
    """The columns of `items` that say how an image was read. `path` is escaped."""

    path: str | None
    stamp: int | None
    inode: int | None
    device: int | None
    stat_time_ns: int | None
    decoder_version: int


class KeyState(NamedTuple):
    """The columns of an item that decide whether its file must be read again."""

    digest: bytes
    stamp: int | None
    device: int | None
    decoder_version: int
    has_original: bool


class FileRow(NamedTuple):
    """An item whose key is its file's path. Rows from 0.1.0 lack the last two fields."""

    id: int
    path: str
    digest: bytes
    stamp: int | None
    inode: int | None
    device: int | None
    stat_time_ns: int | None


def find_key_states(
    session: Session, schema: CollectionSchema, keys: list[str]
) -> dict[str, KeyState]:
    keys_json = json.dumps(text.encode_keys(keys)[0], ensure_ascii=False)
    rows = session.execute(_SELECT_KEY_STATES, collection_id=schema.id, keys=keys_json)
    return {text.unescape_text(key): KeyState(*columns) for key, *columns in rows}


@compile_once
def _select_exact_duplicates() -> sa.Executable:
    requested = unnest_arrays(digests=sa.LargeBinary)
    duplicates = (
        sa.select(items.c.id, DECODER_VERSION.label("version"))
        .where(items.c.digest == requested.c.digests, IN_COLLECTION_UNINDEXED)
        .correlate(requested)
        .limit(_MAX_DUPLICATES_COMPARED)
        .lateral("duplicates")
    )
    newest = sa.select(duplicates).order_by(duplicates.c.version.desc()).limit(1).lateral("newest")
    return sa.select(requested.c.digests, newest).select_from(requested.join(newest, sa.true()))


def find_exact_duplicates(
    session: Session, schema: CollectionSchema, digests: list[bytes]
) -> dict[bytes, tuple[int, int]]:
    """Return (item id, decoder version) of one item for each digest, preferring newer versions."""
    rows = session.execute(_select_exact_duplicates(), collection_id=schema.id, digests=digests)
    return {digest: (item_id, version) for digest, item_id, version in rows}


def _select_file_rows(*conditions: Expression) -> sa.Executable:
    columns = (items.c[name] for name in FileRow._fields)
    return sa.select(*columns).where(*conditions, items.c.path == FULL_KEY)


def _parse_file_rows(rows: list[Row]) -> list[FileRow]:
    return [FileRow(id_, text.unescape_text(path), *columns) for id_, path, *columns in rows]


@compile_once
def _select_rows_by_digest() -> sa.Executable:
    return _select_file_rows(IN_COLLECTION_UNINDEXED, match_any(items.c.digest, "digests"))


def find_rows_by_digest(
    session: Session, schema: CollectionSchema, digests: list[bytes]
) -> list[FileRow]:
    return _parse_file_rows(
        session.execute(_select_rows_by_digest(), collection_id=schema.id, digests=digests)
    )


@compile_once
def _select_rows_by_key() -> sa.Executable:
    return _select_file_rows(IN_COLLECTION, match_any(items.c.key, "keys"))


def find_rows_by_path(
    session: Session, schema: CollectionSchema, paths: list[str]
) -> list[FileRow]:
    keys = text.encode_keys(paths)[0]
    return _parse_file_rows(
        session.execute(_select_rows_by_key(), collection_id=schema.id, keys=keys)
    )


@compile_once
def _select_rows_by_prefix() -> sa.Executable:
    has_prefix = sa.func.starts_with(items.c.path, bind("prefix", sa.Text))
    return _select_file_rows(IN_COLLECTION, has_prefix)


def find_rows_under(session: Session, schema: CollectionSchema, prefix: str) -> list[FileRow]:
    escaped = text.escape_text(prefix)
    return _parse_file_rows(
        session.execute(_select_rows_by_prefix(), collection_id=schema.id, prefix=escaped)
    )


def _update_from_rows(rows: sa.TableValuedAlias) -> sa.Update:
    """The redundant `ANY` lets the planner use the primary key for any number of rows."""
    return sa.update(items).where(items.c.id == rows.c.id, match_any(items.c.id, "id"))


@compile_once
def _update_origins() -> sa.Executable:
    rows = unnest_columns(items, "id", *Origin._fields)
    has_changed = sa.tuple_(items.c.stamp, items.c.decoder_version).is_distinct_from(
        sa.tuple_(rows.c.stamp, rows.c.decoder_version)
    )
    values = {name: rows.c[name] for name in Origin._fields}
    return _update_from_rows(rows).where(has_changed).values(values)


def update_origins(session: Session, by_id: Mapping[int, Origin]) -> None:
    """Write the origins whose stamp or decoder version differs from the stored one."""
    if by_id:
        columns = dict(zip(Origin._fields, map(list, zip(*by_id.values()))))
        session.execute(_update_origins(), id=list(by_id), **columns)


@compile_once
def _set_temporary_keys() -> sa.Executable:
    key = bind("prefix", sa.Text).concat(sa.cast(items.c.id, sa.Text))
    return sa.update(items).where(match_any(items.c.id, "ids")).values(key=key)


@compile_once
def _update_keys_and_paths() -> sa.Executable:
    names = ("key", "long_key", *FileIdentity._fields)
    rows = unnest_columns(items, "id", *names)
    path = sa.func.coalesce(rows.c.long_key, rows.c["key"])
    return _update_from_rows(rows).values(path=path, **{name: rows.c[name] for name in names})


def move_rows(session: Session, by_id: Mapping[int, tuple[str, FileIdentity]]) -> None:
    """Give locked items new paths as their keys. Ids stay, since no block holds an image's key."""
    paths, identities = zip(*by_id.values())
    keys, long_keys = text.encode_keys(list(paths))
    # Uniqueness is checked row by row, so a cycle of moves needs temporary keys.
    session.execute(_set_temporary_keys(), ids=list(by_id), prefix=_TEMPORARY_KEY_PREFIX)
    session.execute(
        _update_keys_and_paths(),
        id=list(by_id),
        key=keys,
        long_key=long_keys,
        **dict(zip(FileIdentity._fields, map(list, zip(*identities)))),
    )
