"""Images' bytes, stored once for each digest.

Digests have no unique index, which would make a writer wait for another's open transaction.
Two writers that store the same bytes at once each insert a row, and `garbage` later deletes one.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
lazy import sqlalchemy as sa

from eulerdb.arrays import Ints
from eulerdb.store import garbage, text
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store.expressions import (
    FULL_KEY,
    IN_COLLECTION,
    IN_COLLECTION_UNINDEXED,
    bind,
    bind_columns,
    bind_id,
    disable_index,
    match_any,
    to_array,
    unnest_arrays,
)
lazy from eulerdb.store.schema import contents, items

IMAGE_FIELDS = ("format", "width", "height", "bytes", "taken", "camera")
_ORIGINALS_PER_STATEMENT = 16
_COPY_TYPES = {
    "digest": "bytea",
    "format": "text",
    "width": "int4",
    "height": "int4",
    "bytes": "int8",
    "taken": "text",
    "camera": "text",
    "thumbnail": "bytea",
    "decoder_version": "int2",
    "original": "bytea",
}
_DECODED_COLUMNS = (*IMAGE_FIELDS, "thumbnail", "decoder_version")

# Raw, since an image search executes it.
_SELECT_PREVIEWS_BY_ID = Statement(
    """SELECT i.id, i.digest, c.width, c.height, c.thumbnail, c.taken, c.camera
    FROM eulerdb.items i
    CROSS JOIN LATERAL (SELECT * FROM eulerdb.contents
        WHERE digest = i.digest ORDER BY original IS NULL LIMIT 1) c
    WHERE i.id = ANY((SELECT :ids::int8[])::int8[])"""
)


class Content(NamedTuple):
    digest: bytes
    format: str
    width: int
    height: int
    size: int
    taken: str | None
    camera: str | None
    thumbnail: bytes
    decoder_version: int
    original: bytes | None = None

    @property
    def image_fields(self) -> dict[str, Any]:
        return {name: value for name, value in zip(IMAGE_FIELDS, self[1:]) if value is not None}


class Original(NamedTuple):
    """An item's bytes if they are stored, and the path of its file if that is known."""

    key: str
    digest: bytes
    format: str
    path: str | None
    data: bytes | None


class Preview(NamedTuple):
    """What is needed to display a stored image.

    Attributes:
        digest: The SHA-256 of the original bytes.
        width, height: The size of the upright original, in pixels.
        thumbnail: A JPEG of at most 256 pixels a side.
        taken, camera: The capture time and the camera, if EXIF has them.

    Example:
        >>> photos.previews(["sku-17"])["sku-17"].width
    """

    digest: bytes
    width: int
    height: int
    thumbnail: bytes
    taken: str | None
    camera: str | None


class ContentItem(NamedTuple):
    """An item, with the dimensions and the byte size of its image."""

    key: str
    digest: bytes
    path: str | None
    width: int
    height: int
    size: int
    taken: str | None


def _select_with_content(
    item_columns: list[Any], *content_names: str
) -> sa.Select[*tuple[Any, ...]]:
    """Join each item to one row of `contents`, preferring a row that has the original."""
    content = (
        sa.select(*(contents.c[name] for name in content_names))
        .where(contents.c.digest == items.c.digest)
        .order_by(contents.c.original.is_(None))
        .limit(1)
        .lateral("content")
    )
    return sa.select(*item_columns, content).select_from(items.join(content, sa.true()))


@compile_once
def _lock_existing() -> sa.Executable:
    is_sufficient = contents.c.original.is_not(None) | ~bind("needs_original", sa.Boolean)
    return (
        sa.select(contents.c.digest)
        .where(match_any(contents.c.digest, "digests"), is_sufficient)
        .with_for_update(read=True, key_share=True, skip_locked=True)
    )


def insert_contents(session: Session, new_contents: Iterable[Content]) -> None:
    """Call this after `collect_garbage`, so that the checks it queues outlast the transaction."""
    missing = {content.digest: content for content in new_contents}
    needs_original = any(content.original is not None for content in missing.values())
    for (digest,) in session.execute(
        _lock_existing(), digests=list(missing), needs_original=needs_original
    ):
        missing.pop(digest, None)
    if missing:
        session.copy_rows("contents", _COPY_TYPES, map(_escape_content, missing.values()))
        garbage.queue_checks(session, list(missing))


def _escape_content(content: Content) -> Content:
    return content._replace(camera=text.escape_text(content.camera))


@compile_once
def _select_decoder_versions() -> sa.Executable:
    query = sa.select(contents.c.digest, sa.func.min(contents.c.decoder_version))
    return query.where(match_any(contents.c.digest, "digests")).group_by(contents.c.digest)


def find_outdated(session: Session, by_digest: Mapping[bytes, Content]) -> list[Content]:
    """Return the stored contents that an older decoder produced than those in `by_digest`."""
    rows = session.execute(_select_decoder_versions(), digests=list(by_digest))
    digests = [digest for digest, version in rows if version < by_digest[digest].decoder_version]
    return sorted(fetch_contents(session, digests).values()) if digests else []


@compile_once
def _update_decoded() -> sa.Executable:
    values = bind_columns(contents, *_DECODED_COLUMNS)
    return (
        sa.update(contents)
        .where(contents.c.digest == bind("digest", sa.LargeBinary))
        .where(contents.c.decoder_version < values["decoder_version"])
        .values(values)
    )


def update_decoded(session: Session, content: Content) -> None:
    """Replace the image fields and the thumbnail of an older decoder. The original is unchanged."""
    session.execute(_update_decoded(), **dict(zip(_COPY_TYPES, _escape_content(content))))


def _to_preview(columns: list[Any]) -> Preview:
    *leading_columns, camera = columns
    return Preview._make([*leading_columns, text.unescape_text(camera)])


@compile_once
def _select_previews() -> sa.Executable:
    """The subquery makes each key one index lookup, whatever the statistics say."""
    requested, item = unnest_arrays(keys=sa.Text), items.alias("item")
    lookup = sa.select(item.c.id).where(
        item.c.collection_id == bind_id("collection_id"), item.c.key == requested.c["keys"]
    )
    ids = to_array(sa.select(lookup.scalar_subquery()).select_from(requested))
    query = _select_with_content([FULL_KEY, items.c.digest], *Preview._fields[1:])
    return query.where(items.c.id == sa.any_(ids))


def fetch_previews(
    session: Session, schema: CollectionSchema, keys: list[str]
) -> dict[str, Preview]:
    """Return the previews of those `keys` that exist."""
    stored_keys = text.encode_keys(keys)[0]
    rows = session.execute(_select_previews(), collection_id=schema.id, keys=stored_keys)
    return {text.unescape_text(key): _to_preview(columns) for key, *columns in rows}


def fetch_previews_by_id(session: Session, ids: list[int]) -> dict[int, Preview]:
    """Return the previews of those `ids` that still exist."""
    rows = session.execute(_SELECT_PREVIEWS_BY_ID, ids=ids)
    return {id_: _to_preview(columns) for id_, *columns in rows}


@compile_once
def _select_originals() -> sa.Executable:
    item_columns = [items.c.id, FULL_KEY, items.c.digest, items.c.path]
    query = _select_with_content(item_columns, "format", "original")
    return query.where(match_any(items.c.id, "ids"))


def iter_originals(session: Session, ids: Ints) -> Iterator[tuple[Ints, list[Original]]]:
    """Yield batches of those `ids` that still exist, each with its originals."""
    for start in range(0, len(ids), _ORIGINALS_PER_STATEMENT):
        batch_ids = ids[start : start + _ORIGINALS_PER_STATEMENT].tolist()
        rows = session.execute(_select_originals(), ids=batch_ids)
        originals = [
            Original(text.unescape_text(key), digest, format_, text.unescape_text(path), data)
            for _, key, digest, path, format_, data in rows
        ]
        if rows:
            yield np.array([row[0] for row in rows]), originals


@compile_once
def _select_contents() -> sa.Executable:
    query = sa.select(contents.c.digest, *(contents.c[name] for name in _DECODED_COLUMNS))
    return query.where(match_any(contents.c.digest, "digests"))


def fetch_contents(session: Session, digests: list[bytes]) -> dict[bytes, Content]:
    """Return the contents with these digests, without their originals."""
    stored = (Content(*row) for row in session.execute(_select_contents(), digests=digests))
    return {
        content.digest: content._replace(camera=text.unescape_text(content.camera))
        for content in stored
    }


@compile_once
def _select_digests_after(limit: int) -> sa.Executable:
    return (
        sa.select(items.c.digest, sa.func.count())
        .where(IN_COLLECTION_UNINDEXED, items.c.digest > bind("last_digest", sa.LargeBinary))
        .group_by(items.c.digest)
        .order_by(items.c.digest)
        .limit(limit)
    )


def list_digests_after(
    session: Session, schema: CollectionSchema, last: bytes, limit: int
) -> list[tuple[bytes, int]]:
    """Return the page of digests that follows `last`, each with its item count."""
    return session.execute(_select_digests_after(limit), collection_id=schema.id, last_digest=last)


@compile_once
def _select_oldest_item() -> sa.Executable:
    return sa.select(sa.func.min(disable_index(items.c.id))).where(
        IN_COLLECTION_UNINDEXED, items.c.digest == bind("digest", sa.LargeBinary)
    )


def find_oldest_item(session: Session, schema: CollectionSchema, digest: bytes) -> int | None:
    rows = session.execute(_select_oldest_item(), collection_id=schema.id, digest=digest)
    item_id: int | None = rows[0][0]
    return item_id


@compile_once
def _select_content_items() -> sa.Executable:
    query = _select_with_content(
        [FULL_KEY, items.c.digest, items.c.path], "width", "height", "bytes", "taken"
    )
    return query.where(IN_COLLECTION_UNINDEXED, match_any(items.c.digest, "digests"))


def fetch_content_items(
    session: Session, schema: CollectionSchema, digests: list[bytes]
) -> list[ContentItem]:
    rows = session.execute(_select_content_items(), collection_id=schema.id, digests=digests)
    return [
        ContentItem(text.unescape_text(key), digest, text.unescape_text(path), *fields)
        for key, digest, path, *fields in rows
    ]


@compile_once
def _select_corrupt_content() -> sa.Executable:
    actual_digest = sa.func.coalesce(sa.func.sha256(contents.c.original), contents.c.digest)
    is_valid = sa.select(sa.true()).where(
        contents.c.digest == items.c.digest, actual_digest == contents.c.digest
    )
    is_corrupt = is_valid.limit(1).scalar_subquery().is_(None)
    return sa.select(items.c.key).where(IN_COLLECTION, is_corrupt).limit(1)


def find_corrupt_content(session: Session, schema: CollectionSchema) -> str | None:
    """Return the key of an item whose content is missing or fails its digest, if there is one."""
    rows = session.execute(_select_corrupt_content(), collection_id=schema.id)
    return rows[0][0] if rows else None
