"""What a client keeps between calls. Ids are never reused, so it can be stale but never wrong."""

import threading
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from eulerdb.arrays import Bytes, Floats, Ints
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.index.blocks import FULL_PRECISION_WORD
from eulerdb.index.tree import Tree
from eulerdb.store.catalog import CollectionSchema


class BlockCache:
    """Verified leaves in one append-only array, so that one kernel call can scan them."""

    def __init__(self, capacity: int) -> None:
        self._writable_data = np.empty(capacity // 8 * 8, np.uint8)
        self.data = self._writable_data.view()
        self.data.flags.writeable = False
        self.used_bytes = 0
        self.rerank_count = 0
        self._lock = threading.Lock()
        # By first block id and block count, which identify a leaf across versions of its tree.
        self._offsets_by_blocks: dict[tuple[int, int], int] = {}
        self._offsets_by_tree: WeakKeyDictionary[Tree, Ints] = WeakKeyDictionary()

    def find_leaves(self, tree: Tree, leaves: Ints) -> tuple[Ints, bool]:
        """Return each leaf's offset in `data`, or -1; and whether all are cached."""
        tree_offsets = self._offsets_by_tree.get(tree)
        if tree_offsets is None:
            tree_offsets = self._offsets_by_tree[tree] = np.full(len(tree.nodes), -1)
        offsets = tree_offsets[leaves]
        if not len(offsets) or offsets[offsets.argmin()] >= 0:
            return offsets, True
        unknown = leaves[offsets < 0]
        keys = _iter_cache_keys(tree, unknown)
        tree_offsets[unknown] = [self._offsets_by_blocks.get(key, -1) for key in keys]
        offsets = tree_offsets[leaves]
        return offsets, bool(offsets.min() >= 0)

    def add_leaves(self, tree: Tree, leaves: Ints, data: Bytes, offsets: Ints) -> Ints | None:
        """Return the leaves' offsets in the cache, or None if it is full."""
        if (start := self._append_bytes(data)) is None:
            return None
        offsets = offsets + start
        self._offsets_by_blocks.update(zip(_iter_cache_keys(tree, leaves), offsets.tolist()))
        if (tree_offsets := self._offsets_by_tree.get(tree)) is not None:
            tree_offsets[leaves] = offsets
        return offsets

    def attach_full_precision(self, block_offsets: Ints, row_counts: Ints, vectors: Floats) -> bool:
        """Store the full-precision vectors of lossy blocks. Return False if the cache is full."""
        sizes = (row_counts * 4 * vectors.shape[1] + 7) // 8 * 8
        data, offsets = np.zeros(sizes.sum(), np.uint8), np.cumsum(sizes) - sizes
        for offset, rows in zip(offsets, np.split(vectors, np.cumsum(row_counts)[:-1])):
            data[offset : offset + rows.nbytes] = rows.reshape(-1).view(np.uint8)
        if (start := self._append_bytes(data)) is None:
            return False
        words = self._writable_data.view(np.uint32)
        words[block_offsets // 4 + FULL_PRECISION_WORD] = (start + offsets) // 8
        return True

    def _append_bytes(self, data: Bytes) -> int | None:
        with self._lock:
            start = self.used_bytes
            if start + len(data) > len(self.data):
                return None
            self.used_bytes += len(data)
        self._writable_data[start : start + len(data)] = data
        return start


def _iter_cache_keys(tree: Tree, leaves: Ints) -> Iterator[tuple[int, int]]:
    return zip(tree.nodes["block"][leaves].tolist(), tree.nodes["blocks"][leaves].tolist())


class ClientCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.blocks = BlockCache(capacity)
        self.schemas: dict[str, CollectionSchema] = {}
        self.snapshots: dict[int, IndexSnapshot] = {}  # by feature id
        self.tokens: dict[int, bytes] = {}  # by collection id: the last one seen

    def expire_snapshots(self, schema: CollectionSchema) -> None:
        """Make the next reader fetch the collection's state. It can still reuse unchanged trees."""
        self.tokens.pop(schema.id, None)

    def evict_collection(self, schema: CollectionSchema) -> None:
        self.expire_snapshots(schema)
        self.schemas.pop(schema.name, None)
        for index in schema.indexes.values():
            self.snapshots.pop(index.id, None)
