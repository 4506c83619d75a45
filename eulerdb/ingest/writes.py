"""The transactions that store images, refresh unchanged ones, and apply moves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from eulerdb.engine.compaction import CompactionPolicy
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import ItemBatch, Writer
from eulerdb.features.spec import Feature
from eulerdb.ingest.extraction import ExtractedImage, add_learned_features, extract_image
from eulerdb.ingest.moves import Move
from eulerdb.ingest.sources import ImageInput
from eulerdb.media.decode import DECODER_VERSION
from eulerdb.store import catalog, contents, delta_log, items, origins, text, verdicts
from eulerdb.store.contents import Content
from eulerdb.store.origins import Origin
from eulerdb.store.session import Session


def put_images(
    runner: TransactionRunner,
    images: Sequence[ExtractedImage],
    planned_features: Sequence[Feature],
    store_originals: bool,
    policy: CompactionPolicy,
) -> tuple[set[str], list[str]]:
    """Store `images`. Return the keys that had a row, and the collection's feature names."""
    sources = [image.source for image, _ in images]
    keys, long_keys = text.encode_keys([source.key for source in sources])
    new_contents = [
        extraction.content._replace(original=image.data if store_originals else None)
        for image, extraction in images
    ]
    new_items = items.NewItems(
        keys,
        long_keys,
        [
            text.encode_metadata(_build_metadata(source, content.image_fields, {}))
            for source, content in zip(sources, new_contents)
        ],
        [image.digest for image, _ in images],
        *zip(*(_build_origin(source, store_originals) for source in sources)),
    )

    def write_batch(writer: Writer) -> tuple[set[str], list[str]]:
        session, schema = writer.session, writer.schema
        names = [feature.name for feature in runner.get_image_features(schema.features)]
        vectors = [_complete_vectors(runner, image, names) for image in images]
        batch = ItemBatch(new_items, {name: [row[name] for row in vectors] for name in names})

        def write_rows() -> set[str]:
            ids, replaced = writer.upsert_items(batch)
            metadata = {
                item_id: _build_metadata(source, content.image_fields, fields)
                for item_id, key, source, content in zip(ids.tolist(), keys, sources, new_contents)
                if key in replaced and (fields := replaced[key].user_fields)
            }
            items.set_metadata(session, metadata)
            removed_ids = np.array([item.id for item in replaced.values()], np.int64)
            delta_log.append_change(session, schema, added=ids, removed=removed_ids)
            writer.release_contents(list(replaced.values()))
            _replace_outdated_contents(session, new_contents)
            contents.insert_contents(session, new_contents)
            return {source.key for source, key in zip(sources, keys) if key in replaced}

        return writer.run_transaction(write_rows, policy), names

    return runner.run_write(write_batch, lambda: planned_features)


def refresh_images(
    runner: TransactionRunner, images: Sequence[tuple[ImageInput, bytes]], store_originals: bool
) -> None:
    """Update the fields and origins of (input, digest) pairs whose stored features are current."""

    def write_rows(writer: Writer) -> None:
        session, schema = writer.session, writer.schema
        with session.transaction():
            catalog.lock_collection(session, schema)
            stored = items.find_items(
                session, schema, [source.key for source, _ in images], lock=True
            )
            new_metadata, new_origins = {}, {}
            for source, digest in images:
                if (item := stored.get(source.key)) and item.digest == digest:
                    metadata = _build_metadata(source, item.image_fields, item.user_fields)
                    if metadata != item.metadata:
                        new_metadata[item.id] = metadata
                    new_origins[item.id] = _build_origin(source, store_originals)
            items.set_metadata(session, new_metadata)
            origins.update_origins(session, new_origins)

    runner.run_write(write_rows)


def apply_moves(runner: TransactionRunner, moves: Sequence[Move]) -> bool:
    """Give the rows their new keys, and delete the rows of the files that they overwrote.

    Return False, with nothing written, if another writer changed a row since it was planned.
    """
    paths = [path for row, destination in moves for path in (row.path, destination.path)]
    destinations = {row.id: (file.path, file.identity) for row, file in moves}

    def write_moves(writer: Writer) -> bool:
        session, schema = writer.session, writer.schema

        def write_rows() -> bool:
            stored = items.find_items(session, schema, paths, lock=True)
            if any(row.path not in stored or stored[row.path].id != row.id for row, _ in moves):
                return False
            writer.delete_items([item for item in stored.values() if item.id not in destinations])
            origins.move_rows(session, destinations)
            verdicts.move_exemptions(
                session, [(row.digest, row.path, file.path) for row, file in moves]
            )
            return True

        return writer.run_transaction(write_rows, CompactionPolicy.BULK)

    return not moves or runner.run_write(write_moves)


def merge_fields(runner: TransactionRunner, key_pairs: Sequence[tuple[str, str]]) -> None:
    """For each (source, target) of the same bytes, give the target the fields that it lacks."""

    def write_rows(writer: Writer) -> None:
        session, schema = writer.session, writer.schema
        with session.transaction():
            catalog.lock_collection(session, schema)
            keys = [key for pair in key_pairs for key in pair]
            stored = items.find_items(session, schema, keys, lock=True)
            fields: dict[str, dict[str, Any]] = {}
            for source_key, target_key in key_pairs:
                source, target = stored.get(source_key), stored.get(target_key)
                if source and target and source.digest == target.digest and source.user_fields:
                    fields[target_key] = source.user_fields | fields.get(
                        target_key, target.user_fields
                    )
            items.set_metadata(
                session, {stored[key].id: stored[key].image_fields | fields[key] for key in fields}
            )

    if key_pairs:
        runner.run_write(write_rows)


def delete_keys(runner: TransactionRunner, keys: list[str]) -> int:
    return runner.run_write(lambda writer: writer.delete_keys(keys))


def _build_metadata(
    source: ImageInput, image_fields: text.Metadata, stored_fields: text.Metadata
) -> dict[str, Any]:
    return {**image_fields, **({} if source.replaces_fields else stored_fields), **source.fields}


def _build_origin(source: ImageInput, store_originals: bool) -> Origin:
    file = source.file
    if file is None:
        return Origin(None, None, None, None, None, DECODER_VERSION)
    # The path of an upload's temporary file is stored only if the original is not.
    path = file.path if file.path == source.key or not store_originals else None
    return Origin(text.escape_text(path), *file.identity, DECODER_VERSION)


def _complete_vectors(
    runner: TransactionRunner, extracted: ExtractedImage, names: list[str]
) -> dict[str, Any]:
    """Return the vectors, extracted again if a feature was added since their extraction."""
    image, extraction = extracted
    if not extraction.vectors.keys() >= set(names):
        extraction = extract_image(image.data, image.digest, names)
        (extraction,) = add_learned_features(runner.embedders, names, [extraction])
    return extraction.vectors


def _replace_outdated_contents(session: Session, new_contents: Sequence[Content]) -> None:
    """Replace the fields and thumbnails that an older decoder produced.

    All collections share a content, and a user's field is one that differs from the content's
    fields. So the items that still have the old fields get the new ones in the same transaction.
    """
    by_digest = {content.digest: content for content in new_contents}
    for outdated in contents.find_outdated(session, by_digest):
        content = by_digest[outdated.digest]
        if content.image_fields != outdated.image_fields:
            stale_items = items.lock_outdated(session, content.digest, content.decoder_version)
            items.set_metadata(
                session, {item.id: content.image_fields | item.user_fields for item in stale_items}
            )
        contents.update_decoded(session, content)
