"""The database's side of a quarantine. Each write is idempotent, so that recovery can repeat it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from eulerdb.duplicates.quarantine.manifest import Entry, Manifest
from eulerdb.duplicates.quarantine.moves import MoveError
from eulerdb.duplicates.results import Member
from eulerdb.engine.compaction import CompactionPolicy
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import Writer
from eulerdb.errors import ImageError
from eulerdb.features.learned import require_embedders
from eulerdb.ingest import writes
from eulerdb.ingest.extraction import (
    ExtractedImage,
    Extraction,
    add_learned_features,
    extract_image,
    read_stored_extractions,
)
from eulerdb.ingest.sources import LoadedImage, create_input, load_image
from eulerdb.store import items, origins
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.items import StoredItem
from eulerdb.store.session import Session


class SavedRow(NamedTuple):
    """The parts of a row that its file cannot reproduce."""

    fields: dict[str, Any]
    has_original: bool
    learned: dict[str, Any]


class _RollbackError(Exception):
    pass


def check_write_access(runner: TransactionRunner, key: str) -> None:
    """Delete the row and roll back, so that a read-only role fails before any file is moved."""

    def write_rows(writer: Writer) -> None:
        stored = items.find_items(writer.session, writer.schema, [key], lock=True)
        writer.delete_items(list(stored.values()))
        raise _RollbackError

    with suppress(_RollbackError):
        _run_transaction(runner, write_rows)


def read_row(runner: TransactionRunner, member: Member, keeper: Member) -> SavedRow:
    def read_parts(reader: IndexReader) -> SavedRow:
        session, schema = reader.session, reader.schema
        stored = items.find_items(session, schema, [member.key, keeper.key])
        item = _get_item(stored, member.key, member.sha256)
        state = origins.find_key_states(session, schema, [member.key]).get(member.key)
        if not (item and state and _get_item(stored, keeper.key, keeper.sha256)):
            raise MoveError("Its row or the kept image's row has changed since they were compared.")
        learned = {}
        for name, index in schema.supported_indexes.items():
            if index.feature.learned:
                rows = reader.fetch_vectors_by_feature([index], np.array([item.id]))[name]
                vector = index.space.to_item_value(rows.stored).tolist()
                learned[name] = {"version": index.feature.version, "vector": vector}
        return SavedRow(item.user_fields, state.has_original, learned)

    return runner.run_search(read_parts)


def remove_row(runner: TransactionRunner, manifest: Manifest, entry: Entry) -> None:
    """Carry the row's fields to `keep` and delete it, in one transaction that is logged first."""

    def write_rows(writer: Writer) -> None:
        stored = items.find_items(writer.session, writer.schema, [entry.key, entry.keep], lock=True)
        item = _get_item(stored, entry.key, entry.sha256)
        if item is None and entry.carried:
            return  # this transaction committed before a crash
        keeper = _get_item(stored, entry.keep, entry.keep_sha256)
        fields = item.user_fields if item else entry.fields
        carried = {name: fields[name] for name in fields if keeper and name not in keeper.metadata}
        if (fields, carried) != (entry.fields, entry.carried):
            manifest.write_entry(entry._replace(fields=fields, carried=carried))
        if keeper and carried:
            items.set_metadata(writer.session, {keeper.id: keeper.metadata | carried})
        writer.delete_items([item] if item else [])

    _run_transaction(runner, write_rows)


def has_row(runner: TransactionRunner, entry: Entry) -> bool:
    return _fetch_item(runner, entry) is not None


def restore_row(runner: TransactionRunner, entry: Entry) -> None:
    """Store the row of the restored file. If it has a row again, that row's fields win."""
    existing = _fetch_item(runner, entry)
    fields = entry.fields | (existing.user_fields if existing else {})
    image = load_image(create_input(entry.key, None, fields, replaces_fields=False))
    if image.digest.hex() != entry.sha256:
        raise ImageError("the file has changed")
    features = runner.get_image_features()
    extracted = ExtractedImage(image, _extract_features(runner, entry, image))
    writes.put_images(runner, [extracted], features, entry.has_original, CompactionPolicy.DEFAULT)


def remove_carried_fields(runner: TransactionRunner, entry: Entry) -> None:
    """Remove from `keep` the carried fields that still have the carried values."""

    def write_rows(writer: Writer) -> None:
        stored = items.find_items(writer.session, writer.schema, [entry.keep], lock=True)
        if keeper := stored.get(entry.keep):
            fields = {
                name: value
                for name, value in keeper.user_fields.items()
                if name not in entry.carried or not _is_same_json(value, entry.carried[name])
            }
            items.set_metadata(writer.session, {keeper.id: keeper.image_fields | fields})

    if entry.carried:
        _run_transaction(runner, write_rows)


def _run_transaction(runner: TransactionRunner, write_rows: Callable[[Writer], None]) -> None:
    runner.run_write(lambda writer: writer.run_transaction(lambda: write_rows(writer)))


def _extract_features(runner: TransactionRunner, entry: Entry, image: LoadedImage) -> Extraction:
    """Reuse the features of identical bytes, and otherwise the manifest's learned vectors."""

    def read_reusable(
        session: Session, schema: CollectionSchema
    ) -> tuple[CollectionSchema, Extraction | None]:
        return schema, read_stored_extractions(session, schema, [image]).get(image.digest)

    schema, extraction = runner.run_read(read_reusable)
    if extraction:
        return extraction
    saved_vectors = {
        name: index.space.to_stored([entry.learned[name]["vector"]])
        for name, index in schema.indexes.items()
        if name in entry.learned and entry.learned[name]["version"] == index.feature.version
    }
    names = [name for name in schema.indexes if name not in saved_vectors]
    require_embedders(runner.embedders, names)
    extraction = extract_image(image.data, image.digest, names)
    (extraction,) = add_learned_features(runner.embedders, names, [extraction])
    return extraction._replace(vectors=extraction.vectors | saved_vectors)


def _fetch_item(runner: TransactionRunner, entry: Entry) -> StoredItem | None:
    stored = runner.run_read(lambda session, schema: items.find_items(session, schema, [entry.key]))
    return _get_item(stored, entry.key, entry.sha256)


def _get_item(stored: dict[str, StoredItem], key: str, sha256: str) -> StoredItem | None:
    item = stored.get(key)
    return item if item and item.digest == bytes.fromhex(sha256) else None


def _is_same_json(first: Any, second: Any) -> bool:
    """In Python, unlike in JSON, True equals 1."""
    return first == second and isinstance(first, bool) == isinstance(second, bool)
