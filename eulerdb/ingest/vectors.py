"""Storing users' own vectors."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from eulerdb.arrays import Array
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import ItemBatch, Writer
from eulerdb.errors import InputError
from eulerdb.features.spec import Feature
from eulerdb.index.factory import create_tree_type
from eulerdb.store import items, text
from eulerdb.store.text import Key, Metadata


def add_vectors(
    runner: TransactionRunner,
    keys: Iterable[Key],
    vectors: Any,
    metadata: Sequence[Metadata | None] | None,
) -> None:
    new_items = _validate_items(text.normalize_keys(keys), metadata)
    batches: dict[tuple[Any, ...], ItemBatch] = {}  # so that a retry does not convert again

    def build_batch(features: Sequence[Feature]) -> ItemBatch:
        identity = tuple((item.name, item.dim, item.metric, item.version) for item in features)
        if identity not in batches:
            stored = _validate_vectors(runner.name, features, vectors, len(new_items.keys))
            batches[identity] = ItemBatch(new_items, stored)
        return batches[identity]

    def write_batch(writer: Writer) -> None:
        writer.schema.require_features()
        writer.upsert_vectors(build_batch(writer.schema.features))

    def get_initial_features() -> Sequence[Feature]:
        build_batch(runner.initial_features)  # invalid input must not leave a collection behind
        return runner.initial_features

    runner.run_write(write_batch, get_initial_features)


def _validate_items(keys: list[str], metadata: Sequence[Metadata | None] | None) -> items.NewItems:
    if len(set(keys)) < len(keys):
        raise InputError(f"key {Counter(keys).most_common(1)[0][0]!r} is given more than once")
    if isinstance(metadata, Mapping | str) or not isinstance(metadata, Iterable | None):
        raise InputError("metadata is a list with a dict for each key")
    no_metadata: list[Any] = [None] * len(keys)
    encoded = no_metadata if metadata is None else list(map(text.encode_metadata, metadata))
    if len(encoded) != len(keys):
        raise InputError(f"there are {len(keys)} keys, but metadata for {len(encoded)}")
    return items.NewItems(*text.encode_keys(keys), encoded)


def _validate_vectors(
    collection: str, features: Sequence[Feature], vectors: Any, key_count: int
) -> dict[str, Array]:
    if not features:
        raise InputError(
            f"there is no collection {collection!r}: "
            "give features=[eulerdb.Vector(...)] to create it"
        )
    if features[0].from_images:
        raise InputError(f"collection {collection!r} holds images, not vectors")
    arrays = vectors if isinstance(vectors, Mapping) else {features[0].name: vectors}
    if arrays.keys() != set(names := [feature.name for feature in features]):
        raise InputError(f"give a dict with an array for each of {names}")
    stored = {
        feature.name: create_tree_type(feature).space.to_stored(arrays[feature.name])
        for feature in features
    }
    for rows in stored.values():
        if len(rows) != key_count:
            raise InputError(f"there are {key_count} keys, but {len(rows)} vectors")
    return stored
