"""One attempt to read one consistent version of a collection.

The attempt starts from cached snapshots, and assumes their version token. Every statement returns
the current token. If the first differs from the assumed one, or if a later statement misses a row
that the snapshots refer to, the reader raises `StaleSnapshotError`, and the attempt is retried.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from eulerdb.arrays import NO_IDS, Bytes, Floats, Ints, split_by_weight
from eulerdb.engine.cache import BlockCache, ClientCache
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.engine.trace import ReadTrace
from eulerdb.errors import DamageError
from eulerdb.index import blocks, routing
from eulerdb.index.rows import Rows
from eulerdb.index.tree import COARSE_SECTION, Tree, create_corruption_error
from eulerdb.store import contents, items, reads
from eulerdb.store.catalog import CollectionSchema, FeatureIndex, StaleSnapshotError
from eulerdb.store.filters import Filter
from eulerdb.store.items import ItemRow, StoredItem, StoredVectors
from eulerdb.store.reads import CollectionState, Token
from eulerdb.store.session import Session

_MAX_FETCH_BYTES = 32 * 2**20
_MAX_FETCH_BLOCKS = _MAX_FETCH_BYTES // blocks.MAX_BLOCK_BYTES
_MAX_FETCH_ITEMS = 50_000
# Full-precision vectors are cached once a client has re-ranked once for this many rows of a tree,
# if the cache has room for the whole tree at this many bytes a dimension and is not nearly full.
_ROWS_PER_RERANK = 1000
_CACHED_BYTES_PER_DIMENSION = 5
_MAX_CACHE_FILL = 0.9


class LeafRows(NamedTuple):
    """Decoded rows, each with its leaf. Unless `is_lossless`, the values have no columns."""

    rows: Rows
    leaf_indices: Ints
    is_lossless: bool


class IndexReader:
    def __init__(
        self,
        session: Session,
        cache: ClientCache,
        schema: CollectionSchema,
        trace: ReadTrace | None = None,
        assumed_token: Token | None = None,
    ) -> None:
        """Cached snapshots are used without a statement only if they have `assumed_token`."""
        self.session, self.schema, self.trace = session, schema, trace
        self._cache = self._leaf_cache = cache
        if trace is not None:  # an earlier attempt's statements count, but not its leaves
            trace.clusters_by_feature, trace.pages, trace.rows = {}, 0, 0
        self._assumed_token = assumed_token
        self._token: Token | None = None  # of what this attempt has used so far
        self._is_validated = False
        self._state: CollectionState | None = None

    # The version token

    def validate_snapshots(self) -> None:
        """Fetch the token if cached snapshots were used, and no statement has returned it yet."""
        if self._token is not None and not self._is_validated:
            self._validate_token(reads.fetch_token(self.session, self.schema))

    def prefetch_token(self) -> None:
        """Let the server compute the token during a scan that will probably fetch nothing else."""
        if not self._is_validated:
            reads.prefetch_token(self.session, self.schema)

    def _validate_token(self, token: Token) -> None:
        if self._token is None:
            self._token = self._assumed_token = token
        elif not self._is_validated and token != self._token:
            raise StaleSnapshotError
        self._is_validated = True

    def _raise_missing_row(self, description: str, token: Token) -> NoReturn:
        """A concurrent write that deletes a row changes the token. Otherwise it is corruption."""
        if token != self._token:
            raise StaleSnapshotError
        raise DamageError(f"{description} of collection {self.schema.name!r} is missing")

    # Snapshots and nodes

    def get_state(self, *, with_item_ids: bool = False) -> CollectionState:
        """Fetch the state once. Only the first call's `with_item_ids` has an effect."""
        if self._state is None:
            state = reads.fetch_state(self.session, self.schema, with_item_ids=with_item_ids)
            if self._token not in (None, state.token):
                raise StaleSnapshotError
            self._validate_token(state.token)
            self._state, self._cache.tokens[self.schema.id] = state, state.token
        return self._state

    def get_snapshot(self, index: FeatureIndex, known_rows: Rows | None = None) -> IndexSnapshot:
        """`known_rows` are rows of the delta log that are in memory, and need no fetch."""
        cached = self._cache.snapshots.get(index.id)
        if cached is not None and cached.token == self._assumed_token:
            self._token = cached.token
            return cached
        state = self.get_state()
        if cached is not None and cached.token == state.token:
            return cached
        if known_rows is None and cached and np.isin(cached.change_ids, state.change_ids).all():
            known_rows = cached.changed_rows
        changed_ids = np.union1d(state.pending_inserts, state.tombstones)
        changed_rows = self.fetch_rows(index, changed_ids, known_rows)
        snapshot = IndexSnapshot(index, state, self.get_tree(index), changed_rows)
        self._cache.snapshots[index.id] = snapshot
        return snapshot

    def get_tree(self, index: FeatureIndex) -> Tree:
        version, cached = (
            self.get_state().trees[index.id].version,
            self._cache.snapshots.get(index.id),
        )
        if cached is not None and cached.version == version:
            return cached.tree
        if version == 0:
            return Tree.create_empty(index.tree_type)
        tree = Tree(index.tree_type, *self._fetch_nodes(index, version, np.array([COARSE_SECTION])))
        if cached is not None:
            tree.reuse_subtrees(cached.tree)
        return tree

    def load_subtrees(self, snapshot: IndexSnapshot, node_indices: Ints) -> None:
        """Load the subtree below each of these nodes that is the root of an unloaded one."""
        tree = snapshot.tree
        roots, node_bytes = (
            tree.find_unloaded_roots(node_indices),
            tree.bounds[0].nbytes + tree.nodes.itemsize,
        )
        if not len(roots):
            return
        for part in split_by_weight(tree.nodes["span"][roots], _MAX_FETCH_BYTES // node_bytes):
            sections = tree.nodes["id"][roots[part]]
            tree.add_subtrees(*self._fetch_nodes(snapshot.index, snapshot.version, sections))
        if len(tree.find_unloaded_roots(roots)):
            raise create_corruption_error(snapshot.space)

    def route_query(
        self, snapshot: IndexSnapshot, router: Callable[..., tuple[Ints, Any, Ints]], *args: Any
    ) -> tuple[Ints, Any]:
        """Call a routing kernel, and load the subtrees at which it stops, until it finishes."""
        tree = snapshot.tree
        while True:
            leaves, details, unloaded_roots = router(tree.nodes, tree.bounds, *args)
            if not len(unloaded_roots):
                return leaves, details
            self.load_subtrees(snapshot, unloaded_roots)

    def assign_leaves(self, snapshot: IndexSnapshot, points: Floats) -> Ints:
        """Return the index of the leaf that each point belongs in."""
        tree = snapshot.tree
        while True:
            indices, all_are_leaves = routing.assign_leaves(tree.nodes, tree.bounds, points)
            if all_are_leaves:
                return indices
            self.load_subtrees(snapshot, np.unique(indices))

    def _fetch_nodes(self, index: FeatureIndex, version: int, sections: Ints) -> tuple[Any, Floats]:
        token, nodes, bounds = reads.fetch_nodes(
            self.session, self.schema, index, version, sections
        )
        self._validate_token(token)
        return nodes, bounds

    # Leaves

    @property
    def leaf_cache_capacity(self) -> int:
        return self._leaf_cache.capacity

    def reserve_leaf_cache(self, min_capacity: int) -> None:
        """Use a private cache for this attempt's leaves if the client's is below `min_capacity`."""
        if self._cache.capacity < min_capacity:
            self._leaf_cache = ClientCache(min_capacity)

    def trace_leaves(self, snapshot: IndexSnapshot, plan: str, leaves: Ints) -> None:
        if (trace := self.trace) is not None:
            nodes, name = snapshot.tree.nodes[leaves], snapshot.index.feature.name
            trace.plans[name] = plan
            trace.clusters_by_feature.setdefault(name, []).extend(nodes["id"].tolist())
            trace.pages += int(nodes["blocks"].sum())
            trace.rows += int(nodes["size"].sum()) + len(snapshot.pending_rows.ids)

    def iter_leaf_blocks(
        self, snapshot: IndexSnapshot, leaves: Ints
    ) -> Iterator[tuple[slice, Bytes, Ints]]:
        """Yield slices of `leaves`, each with an array of their blocks and their offsets in it."""
        if self._leaf_cache.capacity:
            block_cache = self._leaf_cache.blocks
            offsets, all_are_cached = block_cache.find_leaves(snapshot.tree, leaves)
            if all_are_cached:
                yield slice(None), block_cache.data, offsets
                return
        for part in split_by_weight(snapshot.tree.nodes["blocks"][leaves], _MAX_FETCH_BLOCKS):
            yield part, *self.load_leaves(snapshot, leaves[part])

    def preload_leaves(self, snapshot: IndexSnapshot, leaves: Ints) -> None:
        """Bring `leaves`, which may repeat, into the cache with as few statements as possible."""
        if not self._leaf_cache.blocks.find_leaves(snapshot.tree, leaves)[1]:
            for _ in self.iter_leaf_blocks(snapshot, np.unique(leaves)):
                pass

    def load_leaves(self, snapshot: IndexSnapshot, leaves: Ints) -> tuple[Bytes, Ints]:
        """`fetch_leaves`, through the cache if the leaves fit it."""
        cache, tree = self._leaf_cache, snapshot.tree
        max_sizes = tree.nodes["blocks"][leaves].astype(np.int64) * blocks.MAX_BLOCK_BYTES
        if 0 < max_sizes.sum() <= cache.capacity:
            block_cache = cache.blocks
            offsets, all_are_cached = block_cache.find_leaves(tree, leaves)
            if all_are_cached:
                return block_cache.data, offsets
            if block_cache.used_bytes + max_sizes[offsets < 0].sum() > cache.capacity:
                # A full cache is replaced whole. Searches that are using it keep it alive.
                block_cache = cache.blocks = BlockCache(cache.capacity)
                offsets[:] = -1
            missing = leaves[offsets < 0]
            new_offsets = block_cache.add_leaves(
                tree, missing, *self.fetch_leaves(snapshot, missing)
            )
            if new_offsets is not None:
                offsets[offsets < 0] = new_offsets
                return block_cache.data, offsets
        return self.fetch_leaves(snapshot, leaves)

    def cache_full_precision(
        self, snapshot: IndexSnapshot, data: Bytes, offsets: Ints, leaves: Ints
    ) -> bool:
        """Record a re-ranking of these leaves. Return whether their exact vectors were cached."""
        block_cache, space = self._cache.blocks, snapshot.space
        block_cache.rerank_count += 1
        capacity = len(block_cache.data)
        if (
            data is not block_cache.data
            or _CACHED_BYTES_PER_DIMENSION * space.dim * snapshot.size >= capacity
            or block_cache.used_bytes >= _MAX_CACHE_FILL * capacity
            or block_cache.rerank_count * _ROWS_PER_RERANK < snapshot.size
        ):
            return False
        block_counts = snapshot.tree.nodes["blocks"][leaves]
        lossy_offsets = blocks.find_lossy_blocks(data, offsets, block_counts, space.dim)
        if not 0 < len(lossy_offsets) <= _MAX_FETCH_BLOCKS // 8:  # float32 is 8 times SQ4's size
            return False
        rows, row_counts, _ = blocks.decode_blocks(space, data, lossy_offsets)
        vectors = self.fetch_vectors(snapshot.index, np.sort(rows.ids))
        points = space.to_points(
            space.to_values(vectors.stored[vectors.ids.searchsorted(rows.ids)])
        )
        return block_cache.attach_full_precision(lossy_offsets, row_counts, points)

    def fetch_leaves(self, snapshot: IndexSnapshot, leaves: Ints) -> tuple[Bytes, Ints]:
        """Return the leaves' verified blocks, and the offset of each leaf's first."""
        block_counts = snapshot.tree.nodes["blocks"][leaves]
        data, offsets = self.fetch_blocks(snapshot, snapshot.tree.get_block_ids(leaves))
        if not block_counts.all():
            raise create_corruption_error(snapshot.space)
        return data, offsets[np.cumsum(block_counts) - block_counts]

    def fetch_blocks(self, snapshot: IndexSnapshot, block_ids: Ints) -> tuple[Bytes, Ints]:
        """Return the verified blocks, concatenated, and the offset of each."""
        fetched: list[bytes | None] = []
        if len(block_ids):
            token, fetched = reads.fetch_blocks(
                self.session, self.schema, snapshot.index, block_ids
            )
            self._validate_token(token)
            if None in fetched:
                self._raise_missing_row(f"block {block_ids[fetched.index(None)]}", token)
        if self.trace is not None:
            self.trace.pages_fetched += len(block_ids)
        parts = cast(list[bytes], fetched)
        data, lengths = (
            np.frombuffer(b"".join(parts), np.uint8),
            np.fromiter(map(len, parts), np.int64),
        )
        return data, blocks.verify_blocks(snapshot.space, data, lengths, block_ids)

    def iter_leaf_rows(self, snapshot: IndexSnapshot, leaves: Ints) -> Iterator[LeafRows]:
        """Decode the leaves in at least one part, bypassing the cache."""
        block_counts = snapshot.tree.nodes["blocks"][leaves]
        for part in split_by_weight(block_counts, _MAX_FETCH_BLOCKS):
            data, offsets = self.fetch_blocks(snapshot, snapshot.tree.get_block_ids(leaves[part]))
            rows, row_counts, is_lossless = blocks.decode_blocks(snapshot.space, data, offsets)
            block_leaves = np.repeat(leaves[part], block_counts[part])
            yield LeafRows(rows, np.repeat(block_leaves, row_counts), is_lossless)

    # Items and their full-precision vectors

    def fetch_rows(self, index: FeatureIndex, ids: Ints, known_rows: Rows | None = None) -> Rows:
        """Return the full-precision rows of the sorted `ids`, reusing any `known_rows`."""
        parts = [index.space.create_empty_rows()]
        if known_rows is not None and len(known_rows.ids):
            stale_ids = self.get_state().stale_key_ids
            is_usable = np.isin(known_rows.ids, ids) & ~np.isin(known_rows.ids, stale_ids)
            parts.append(known_rows if is_usable.all() else known_rows.take(is_usable))
            ids = ids[~np.isin(ids, parts[-1].ids)]
        for batch in split_item_ids(index, ids):
            token, vectors, keys = reads.fetch_vectors_with_keys(
                self.session, self.schema, index, batch
            )
            self._validate_vectors(vectors, token)
            parts.append(Rows(vectors.ids, index.space.to_values(vectors.stored), keys))
        rows = Rows.concatenate(parts)
        is_sorted = not (np.diff(rows.ids) < 0).any()
        return rows if is_sorted else rows.take(np.argsort(rows.ids, kind="stable"))

    def fetch_vectors(self, index: FeatureIndex, ids: Ints) -> StoredVectors:
        token, vectors = reads.fetch_vectors(self.session, self.schema, index, ids)
        self._validate_vectors(vectors, token)
        return vectors

    def fetch_vectors_by_feature(
        self, indexes: Sequence[FeatureIndex], ids: Ints
    ) -> dict[str, StoredVectors]:
        """`fetch_vectors` for several features, in one statement."""
        if not indexes:
            return {}
        token, results = reads.fetch_vectors_by_feature(self.session, self.schema, indexes, ids)
        for vectors in results:
            self._validate_vectors(vectors, token)
        return {index.feature.name: vectors for index, vectors in zip(indexes, results)}

    def fetch_items(
        self,
        index: FeatureIndex,
        item_ids: Ints,
        where: Filter | None,
        digest: bytes | None = None,
        max_identical: int = 0,
        vector_ids: Ints = NO_IDS,
    ) -> tuple[dict[int, ItemRow | None], StoredVectors]:
        """Fetch `item_ids`, up to `max_identical` items with `digest`, and some vectors.

        An item that does not match `where` is None.
        """
        token, vectors, rows = reads.fetch_items(
            self.session, self.schema, index, vector_ids, item_ids, where, digest, max_identical
        )
        self._validate_vectors(vectors, token)
        for item_id in item_ids.tolist():
            if item_id not in rows:
                self._raise_missing_row(f"item {item_id}", token)
        return rows, vectors

    def fetch_matching_ids(
        self, where: Filter | None, limit: int, *, oldest_first: bool = False
    ) -> Ints:
        """Return the sorted ids of up to `limit` items that match `where`."""
        token, ids = reads.fetch_matching_ids(self.session, self.schema, where, limit, oldest_first)
        self._validate_token(token)
        return ids

    def fetch_previews(self, ids: list[int]) -> dict[int, contents.Preview]:
        previews = contents.fetch_previews_by_id(self.session, ids) if ids else {}
        for item_id in set(ids) - previews.keys():
            token = reads.fetch_token(self.session, self.schema)
            self._raise_missing_row(f"the content of item {item_id}", token)
        return previews

    def fetch_item(self, key: str) -> StoredItem:
        self.get_state()  # so that a later deletion of the item is not taken for corruption
        item = items.find_items(self.session, self.schema, [key]).get(key)
        if item is None:
            raise self.schema.create_missing_key_error(key)
        return item

    def _validate_vectors(self, vectors: StoredVectors, token: Token) -> None:
        self._validate_token(token)
        if len(vectors.missing_ids):
            self._raise_missing_row(f"the vector of item {vectors.missing_ids[0]}", token)


def split_item_ids(index: FeatureIndex, ids: Ints) -> list[Ints]:
    """Split `ids` into batches whose vectors fit one statement."""
    step = min(_MAX_FETCH_BYTES // index.space.max_item_bytes, _MAX_FETCH_ITEMS)
    return [ids[start : start + step] for start in range(0, len(ids), step)]
