"""When the delta log is compacted into the trees, and whether a tree is patched or rebuilt."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from eulerdb.engine.build import build_tree, count_partitions
from eulerdb.engine.cache import ClientCache
from eulerdb.engine.patch import TreePatch
from eulerdb.engine.reader import IndexReader
from eulerdb.index.rows import Rows
from eulerdb.index.subtrees import needs_rebuild
from eulerdb.store import delta_log
from eulerdb.store.catalog import CollectionSchema, StaleSnapshotError
from eulerdb.store.driver import SerializationError
from eulerdb.store.session import Session

_MAX_WRITES = 160
_MIN_ENTRY_LIMIT, _MAX_ENTRY_LIMIT = 16, 1024
_MAX_PENDING_BYTES = 2**19
_TREE_ROWS_PER_PENDING_ENTRY = 8
_BULK_ENTRY_LIMIT = 4096  # doubled once the tree has four times as many rows
_MAX_PATCH_PARTITIONS = 2
_MIN_ITEMS_TO_ANALYZE = 1000


class CompactionPolicy(Enum):
    NEVER = auto()  # another thread compacts
    BULK = auto()  # more writes are about to follow
    DEFAULT = auto()
    IMMEDIATE = auto()


class CompactionResult(NamedTuple):
    """What decides the extent of the VACUUM that follows."""

    rebuilt: bool
    deleted: bool
    large: bool = False


@contextmanager
def log_failure(task: str, schema: CollectionSchema) -> Iterator[None]:
    """Log an error of the maintenance `task` as a warning, so that the write does not fail.

    Inside a transaction, the block must run in a savepoint.
    """
    try:
        yield
    except StaleSnapshotError:  # the collection was dropped or rebuilt meanwhile
        pass
    except Exception as error:
        logging.getLogger("eulerdb").warning(
            "%s failed for collection %r, and a later write will retry it: %s: %s",
            *(task, schema.name, type(error).__name__, str(error).partition("\n")[0]),
        )


def is_due(session: Session, schema: CollectionSchema, policy: CompactionPolicy) -> bool:
    if policy is CompactionPolicy.NEVER:
        return False
    return exceeds_limits(delta_log.fetch_delta_log_stats(session, schema), schema, policy)


def exceeds_limits(
    stats: delta_log.DeltaLogStats, schema: CollectionSchema, policy: CompactionPolicy
) -> bool:
    # A compaction deletes the log, so it must be able to update every tree.
    if schema.has_unsupported_features:
        return False
    write_count, entry_count, tree_size = stats
    if policy is CompactionPolicy.BULK:
        return entry_count >= _BULK_ENTRY_LIMIT * (1 if tree_size < 4 * _BULK_ENTRY_LIMIT else 2)
    item_bytes = sum(index.space.max_item_bytes for index in schema.indexes.values())
    entry_limit = min(
        0 if policy is CompactionPolicy.IMMEDIATE else _MAX_ENTRY_LIMIT,
        max(_MAX_PENDING_BYTES // item_bytes, _MIN_ENTRY_LIMIT),
        tree_size // _TREE_ROWS_PER_PENDING_ENTRY,
    )
    return entry_count > entry_limit or write_count > _MAX_WRITES


def try_compact(
    session: Session, cache: ClientCache, schema: CollectionSchema, known_rows: Mapping[int, Rows]
) -> CompactionResult | None:
    """Compact, unless another transaction is doing so. `known_rows` are by feature id."""
    try:
        with session.transaction():
            if delta_log.acquire_compaction_lock(session, schema, wait=False):
                return compact_log(session, cache, schema, known_rows)
    except SerializationError:  # the caller's snapshot predates another compaction
        pass
    return None


def rebuild_trees(session: Session, schema: CollectionSchema, feature_ids: frozenset[int]) -> None:
    """Rebuild these trees from the stored vectors. The caller holds the compaction lock."""
    if not schema.has_unsupported_features:
        compact_log(session, ClientCache(0), schema, {}, feature_ids)
        return
    # The unsupported features still need the log, so the trees get the last compaction's rows.
    reader = IndexReader(session, ClientCache(0), schema)
    state = reader.get_state(with_item_ids=True)
    compacted_ids = np.union1d(
        np.setdiff1d(state.item_ids, state.pending_inserts), state.tombstones
    )
    for index in schema.indexes.values():
        if index.id in feature_ids:
            build_tree(reader, index, compacted_ids, None)
    delta_log.append_change(session, schema)  # a new token invalidates cached trees


def compact_log(
    session: Session,
    cache: ClientCache,
    schema: CollectionSchema,
    known_rows: Mapping[int, Rows],
    rebuild_ids: frozenset[int] = frozenset(),
) -> CompactionResult:
    """Apply the delta log to every tree, and delete it. The caller holds the compaction lock."""
    while True:
        reader = IndexReader(session, cache, schema)
        # A rebuild's list of items must come from the same statement as the log.
        state = reader.get_state(with_item_ids=bool(rebuild_ids))
        patches, degraded_ids = _plan_patches(reader, known_rows, rebuild_ids)
        if not degraded_ids:
            break
        rebuild_ids |= degraded_ids
    for patch in patches:
        patch.write_tree()
    for index in schema.indexes.values():
        if index.id in rebuild_ids:
            build_tree(reader, index, state.item_ids, known_rows.get(index.id))
    delta_log.finish_compaction(session, schema, state.change_ids, state.deleted_ids)
    return CompactionResult(
        rebuilt=bool(rebuild_ids) and len(state.item_ids) > _MIN_ITEMS_TO_ANALYZE,
        deleted=len(state.deleted_ids) > 0,
        large=len(state.pending_inserts) + len(state.tombstones) > _MAX_ENTRY_LIMIT,
    )


def _plan_patches(
    reader: IndexReader, known_rows: Mapping[int, Rows], rebuild_ids: frozenset[int]
) -> tuple[list[TreePatch], set[int]]:
    """Return patches for the trees outside `rebuild_ids`, and those that need a rebuild instead."""
    state, patches, degraded_ids = reader.get_state(), [], set()
    changed_count = len(state.pending_inserts) + len(state.tombstones)
    for index in reader.schema.indexes.values():
        if index.id in rebuild_ids or not changed_count:
            continue
        known = known_rows.get(index.id)
        fetch_count = changed_count - (0 if known is None else len(known.ids))
        is_too_large = count_partitions(index.space, fetch_count) > _MAX_PATCH_PARTITIONS
        row_count = changed_count * index.space.traits.max_rows_per_item
        if is_too_large or needs_rebuild(reader.get_tree(index), row_count):
            degraded_ids.add(index.id)
            continue
        patches.append(TreePatch(reader, reader.get_snapshot(index, known)))
        if patches[-1].needs_rebuild:
            degraded_ids.add(index.id)
    return patches, degraded_ids
