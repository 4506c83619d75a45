"""Each write is one transaction: items, vectors, a row in the delta log, and any due compaction."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from eulerdb.arrays import NO_IDS, Array, Ints
from eulerdb.engine import compaction
from eulerdb.engine.cache import ClientCache
from eulerdb.engine.compaction import CompactionPolicy, CompactionResult, log_failure
from eulerdb.features.spec import MAX_KDTREE_DIM, Feature
from eulerdb.index.rows import MAX_INLINE_KEY_BYTES, Rows
from eulerdb.index.tree import generate_id
from eulerdb.store import catalog, contents, delta_log, garbage, items, reads, text, trees
from eulerdb.store.catalog import CollectionSchema, FeatureIndex
from eulerdb.store.contents import Original
from eulerdb.store.items import NewItems, StoredItem
from eulerdb.store.session import Session

_COMPACTIONS_PER_VACUUM = 8
_MIN_RETAINED_ROWS = 100  # a larger batch stays in memory, so that its compaction needs no fetch


class ItemBatch(NamedTuple):
    """Items to store, with their stored vectors by feature name."""

    items: NewItems
    vectors: Mapping[str, Array | Sequence[Array]]


class Writer:
    def __init__(self, session: Session, cache: ClientCache, schema: CollectionSchema) -> None:
        self.session, self.schema, self._cache = session, schema, cache
        self._known_rows: dict[int, Rows] = {}  # by feature id

    def run_transaction[Result](
        self, write: Callable[[], Result], policy: CompactionPolicy = CompactionPolicy.DEFAULT
    ) -> Result:
        """Run `write` and commit. A failed compaction is rolled back alone, and only logged."""
        session, schema = self.session, self.schema
        compacted, needs_recheck = None, False
        with session.transaction():
            catalog.lock_collection(session, schema)
            result = write()
            if compaction.is_due(session, schema, policy):
                with log_failure("compaction", schema):
                    compacted = compaction.try_compact(
                        session, self._cache, schema, self._known_rows
                    )
                    needs_recheck = True
        self._cache.expire_snapshots(schema)
        # Two writers can each leave the compaction to the other, so both check after committing.
        with log_failure("compaction", schema):
            if (
                needs_recheck
                and not session.in_transaction
                and compaction.is_due(session, schema, policy)
            ):
                with session.transaction():
                    catalog.lock_collection(session, schema)
                    second = compaction.try_compact(session, self._cache, schema, self._known_rows)
                compacted = second or compacted
        if compacted:
            self._vacuum_if_due(compacted)
        return result

    # Steps for a `write` of `run_transaction`

    def upsert_items(self, batch: ItemBatch) -> tuple[Ints, dict[str, StoredItem]]:
        """Return the new ids, and the replaced items by stored key. The caller logs the change."""
        session, schema = self.session, self.schema
        ids = items.reserve_ids(session, len(batch.items.keys))
        replaced = items.upsert_items(session, schema, ids, batch.items)
        for name, stored in batch.vectors.items():
            index = schema.indexes[name]
            items.insert_vectors(session, index, ids, stored)
            if len(ids) > _MIN_RETAINED_ROWS and isinstance(stored, np.ndarray):
                values = index.space.to_values(stored)
                self._known_rows[index.id] = Rows(ids, values, _build_inline_keys(batch.items))
        return ids, replaced

    def delete_items(self, locked_items: list[StoredItem]) -> None:
        if locked_items:
            items.delete_items(self.session, _get_ids(locked_items))
            delta_log.append_change(self.session, self.schema, removed=_get_ids(locked_items))
            if locked_items[0].digest:
                self.release_contents(locked_items)

    def release_contents(self, removed_items: list[StoredItem]) -> None:
        garbage.queue_checks(self.session, [item.digest for item in removed_items if item.digest])
        self._collect_garbage()

    # Whole transactions

    def upsert_vectors(self, batch: ItemBatch) -> None:
        def write_batch() -> None:
            ids, replaced = self.upsert_items(batch)
            delta_log.append_change(self.session, self.schema, ids, _get_ids(replaced.values()))

        if not self._try_single_statement(batch):
            self.run_transaction(write_batch)

    def delete_keys(self, keys: list[str]) -> int:
        def write_deletion() -> int:
            locked_items = list(
                items.find_items(self.session, self.schema, keys, lock=True).values()
            )
            self.delete_items(locked_items)
            return len(locked_items)

        return self.run_transaction(write_deletion)

    def update_metadata(self, key: str, fields: text.Metadata, replace: bool) -> None:
        def write_metadata() -> None:
            item = items.find_items(self.session, self.schema, [key], lock=True).get(key)
            if item is None:
                raise self.schema.create_missing_key_error(key)
            retained = item.image_fields if replace else item.metadata
            items.set_metadata(self.session, {item.id: {**retained, **fields}})
            if not item.metadata and not item.digest:  # its inline key must leave the blocks
                delta_log.append_change(self.session, self.schema, stale_keys=_get_ids([item]))

        self.run_transaction(write_metadata)

    def compact_if_due(self, policy: CompactionPolicy) -> None:
        """Compact in a transaction or savepoint of its own. Errors are logged, never raised."""
        with log_failure("compaction", self.schema):
            self.run_transaction(lambda: None, policy)

    def finish_bulk_load(self) -> None:
        """Compact the whole delta log, and delete contents that were stored twice."""
        self.compact_if_due(CompactionPolicy.IMMEDIATE)
        self._collect_garbage()

    def rebuild_indexes(self, feature: str | None, settings: Mapping[str, Any]) -> None:
        schema = self.schema
        indexes = list(schema.indexes.values()) if feature is None else [schema.get_index(feature)]
        # If no feature takes settings, applying them to all raises the right error.
        tunable = [index for index in indexes if index.space.dim <= MAX_KDTREE_DIM] or indexes
        retuned = [
            FeatureIndex(index.id, replace(index.feature, **settings))
            for index in tunable
            if settings
        ]
        with self.session.transaction():
            catalog.lock_collection(self.session, schema, exclusive=bool(retuned))
            self._rebuild_trees(indexes, retuned)
        self._vacuum_if_due(CompactionResult(rebuilt=True, deleted=True))

    def add_feature(
        self, feature: Feature, compute_vectors: Callable[[list[Original]], Sequence[Array]]
    ) -> None:
        """Extract the feature beside other writers, and exclude them only to catch up and build."""
        session, index, extracted_ids = self.session, FeatureIndex(generate_id(), feature), NO_IDS
        with session.transaction():
            for is_exclusive in (False, True):
                if is_exclusive:
                    catalog.lock_collection(session, self.schema, exclusive=True)
                state = reads.fetch_state(session, self.schema, with_item_ids=True)
                if len(state.deleted_ids):  # they get no vector, so the log must be compacted
                    self.schema.require_features()
                remaining_ids = np.setdiff1d(state.item_ids, extracted_ids)
                for ids, originals in contents.iter_originals(session, remaining_ids):
                    items.insert_vectors(session, index, ids, compute_vectors(originals))
                    extracted_ids = np.concatenate([extracted_ids, ids])
            items.delete_vectors(session, index, np.setdiff1d(extracted_ids, state.item_ids))
            self._rebuild_trees([index], [index])
        self._vacuum_if_due(CompactionResult(rebuilt=True, deleted=False))

    def drop_collection(self) -> None:
        with self.session.transaction():
            catalog.drop_collection(self.session, self.schema)
            garbage.collect_garbage(self.session)
        self._cache.evict_collection(self.schema)
        self._vacuum_if_due(CompactionResult(rebuilt=True, deleted=True))

    def _try_single_statement(self, batch: ItemBatch) -> bool:
        """One new vector in autocommit takes one round trip, rather than eight."""
        stored, *other_features = batch.vectors.values()
        if len(stored) != 1 or other_features or self.session.in_transaction:
            return False
        stats = delta_log.insert_single_vector(
            self.session, self.schema, batch.items, stored[0].tobytes()
        )
        self._cache.expire_snapshots(self.schema)
        if stats and compaction.exceeds_limits(stats, self.schema, CompactionPolicy.DEFAULT):
            self.compact_if_due(CompactionPolicy.DEFAULT)
        return stats is not None

    def _rebuild_trees(self, indexes: list[FeatureIndex], changed: list[FeatureIndex]) -> None:
        session, schema = self.session, self.schema
        delta_log.acquire_compaction_lock(session, schema, wait=True)
        if changed:
            catalog.upsert_features(session, schema.id, changed)
            schema = catalog.load_schema(session, schema.name)
        compaction.rebuild_trees(session, schema, frozenset(index.id for index in indexes))
        self._cache.evict_collection(schema)

    def _collect_garbage(self) -> None:
        with log_failure("garbage collection", self.schema):
            if self.session.in_transaction:
                with self.session.transaction():
                    garbage.collect_garbage(self.session)
            else:
                garbage.collect_garbage_exclusively(self.session)

    def _vacuum_if_due(self, result: CompactionResult) -> None:
        # At random, since most processes are too short-lived to count compactions.
        is_sampled = random.SystemRandom().randrange(_COMPACTIONS_PER_VACUUM) == 0
        if (result.rebuilt or result.large or is_sampled) and not self.session.in_transaction:
            with log_failure("VACUUM", self.schema):
                trees.vacuum_tables(self.session, rebuilt=result.rebuilt, deleted=result.deleted)


def _get_ids(stored_items: Iterable[StoredItem]) -> Ints:
    return np.array([item.id for item in stored_items], np.int64)


def _build_inline_keys(new_items: NewItems) -> Array:
    """Apply the rule that `reads.fetch_vectors_with_keys` applies in SQL."""
    pairs = zip(new_items.keys, new_items.metadata)
    keys = (b"" if metadata else key.encode() for key, metadata in pairs)
    return np.array([key if len(key) <= MAX_INLINE_KEY_BYTES else b"" for key in keys], "S")
