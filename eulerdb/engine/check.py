"""Verifying the invariants that docs/index.md numbers."""

import numpy as np

from eulerdb.arrays import NO_IDS, Array, Ints
from eulerdb.engine.cache import ClientCache
from eulerdb.engine.reader import IndexReader, split_item_ids
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.errors import DamageError
from eulerdb.index import blocks, routing
from eulerdb.index.moments import parse_moments
from eulerdb.index.rows import Rows
from eulerdb.index.subtrees import list_ancestors
from eulerdb.index.tree_type import expand_bounds
from eulerdb.store import contents, reads, trees
from eulerdb.store.catalog import CollectionSchema, StaleSnapshotError
from eulerdb.store.session import Session

_LEAVES_PER_BATCH = 512
_KEYPOINT_LEAVES_PER_BATCH = 8192  # even a few leaves of keypoints refer to nearly every item
_RADIUS_TOLERANCE = 1.00001
_MOMENT_ERROR_PER_ROW = 1e-9  # relative; release 0.1.0 stored rounded sums


def check_collection(session: Session, schema: CollectionSchema) -> int:
    """Read everything without a cache, and return the number of items."""
    schema.require_features()
    reader = IndexReader(session, ClientCache(0), schema)
    state = reader.get_state(with_item_ids=True)
    try:
        for index in schema.indexes.values():
            _IndexChecker(reader, reader.get_snapshot(index)).check_index()
        if schema.features[0].from_images:
            key = contents.find_corrupt_content(session, schema)
            if key is not None:
                raise DamageError(
                    f"invariant 9 is broken: the bytes of {key!r} are missing or altered"
                )
    except DamageError:
        # In a caller's READ COMMITTED transaction, a write can commit between the statements.
        if reads.fetch_token(session, schema) != state.token:
            raise StaleSnapshotError from None
        raise
    return len(state.item_ids)


class _IndexChecker:
    def __init__(self, reader: IndexReader, snapshot: IndexSnapshot) -> None:
        self._reader, self._state, self._snapshot = reader, reader.get_state(), snapshot
        self._space, self._tree, self._nodes = snapshot.space, snapshot.tree, snapshot.tree.nodes

    def check_index(self) -> None:
        snapshot, tree = self._snapshot, self._tree
        self._reader.load_subtrees(snapshot, tree.coarse_cells)
        self._check_nodes_and_inventory()
        leaves = np.flatnonzero(self._nodes["children"] == 0)
        id_batches, moments = [NO_IDS], tree.type.compute_moments(self._space.create_empty_rows())
        step = _KEYPOINT_LEAVES_PER_BATCH if self._space.traits.has_keypoints else _LEAVES_PER_BATCH
        for start in range(0, len(leaves), step):
            rows = self._check_leaves(leaves[start : start + step])
            id_batches.append(rows.ids)
            moments += tree.type.compute_moments(rows)
        ids = np.concatenate(id_batches)
        live_ids = np.append(ids[~np.isin(ids, snapshot.tombstones)], snapshot.pending_rows.ids)
        is_complete = np.array_equal(np.sort(live_ids), self._fetch_expected_ids())
        has_tombstoned_rows = np.isin(snapshot.tombstone_rows.ids, ids).all()
        self._assert_invariant(
            6, is_complete and has_tombstoned_rows, "the index and the items differ"
        )
        if moments.size:
            self._check_moments(moments, len(ids))

    def _assert_invariant(self, number: int, holds: object, violation: str) -> None:
        if not holds:
            raise DamageError(
                f"invariant {number} is broken in feature {self._space.feature.name!r} "
                f"of collection {self._reader.schema.name!r}: {violation}"
            )

    def _check_nodes_and_inventory(self) -> None:
        nodes, snapshot, state, check = (
            self._nodes,
            self._snapshot,
            self._state,
            self._assert_invariant,
        )
        node_count, block_ids, vector_ids = trees.fetch_inventory(
            self._reader.session, snapshot.index
        )
        check(
            1, node_count == (len(nodes) if snapshot.version else 0), "a node is outside the tree"
        )
        parents, is_inner = nodes["parent_index"][1:], nodes["children"] > 0
        check(1, (nodes["depth"][1:] == nodes["depth"][parents] + 1).all(), "a depth is wrong")
        next_id = snapshot.statistics.get("next_node", 1)
        check(1, nodes["id"].max() < next_id, "a node's id has not been allocated")
        child_sizes = np.bincount(parents, nodes["size"][1:], len(nodes))
        check(
            2, (child_sizes == nodes["size"])[is_inner].all(), "a node's size is not its children's"
        )
        check(3, not nodes["blocks"][is_inner].any(), "an inner node has blocks")
        referenced_ids = np.sort(self._tree.get_block_ids(slice(None)))
        for block_id in np.setxor1d(referenced_ids, block_ids)[:1]:
            check(3, False, f"block {block_id} is missing, or belongs to no leaf")
        check(3, len(referenced_ids) == len(block_ids), "two leaves share a block")
        expected_vector_ids = np.union1d(state.item_ids, state.deleted_ids)
        check(7, np.array_equal(vector_ids, expected_vector_ids), "vectors and items differ")

    def _check_moments(self, moments: Array, row_count: int) -> None:
        corners = np.abs(self._tree.bounds[0]).reshape(2, -1)
        scale = np.maximum(corners.max(axis=0), 1) if row_count else np.ones(self._space.dim)
        summed_rows = row_count + self._nodes[0]["churn"] + 1
        tolerance = _MOMENT_ERROR_PER_ROW * summed_rows * np.stack([scale, scale * scale])
        errors = np.abs(parse_moments(self._snapshot.stored_moments) - moments)
        self._assert_invariant(8, (errors <= tolerance).all(), "the sums for σ are wrong")

    def _fetch_expected_ids(self) -> Ints:
        """Return each item's id, once for each of its rows."""
        index, item_ids = self._snapshot.index, self._state.item_ids
        if not self._space.traits.has_keypoints:
            return item_ids
        batches = (
            self._reader.fetch_rows(index, ids).ids for ids in split_item_ids(index, item_ids)
        )
        return np.concatenate([NO_IDS, *batches])

    def _check_leaves(self, leaves: Ints) -> Rows:
        """Return the full-precision rows of `leaves`."""
        space, state, snapshot, check = (
            self._space,
            self._state,
            self._snapshot,
            self._assert_invariant,
        )
        parts = list(self._reader.iter_leaf_rows(snapshot, leaves))
        ids = np.concatenate([part.rows.ids for part in parts])
        inline_keys = np.concatenate([part.rows.inline_keys for part in parts])
        leaf_indices = np.concatenate([part.leaf_indices for part in parts])
        sizes = np.bincount(np.searchsorted(leaves, leaf_indices), minlength=len(leaves))
        check(
            2,
            (sizes == self._nodes["size"][leaves]).all(),
            "a leaf's size is not its number of rows",
        )
        known_count = np.isin(ids, state.item_ids).sum() + np.isin(ids, state.deleted_ids).sum()
        check(6, known_count == len(ids), "a leaf holds a deleted item")

        stored = self._reader.fetch_rows(snapshot.index, np.unique(ids))
        rows = stored.take(space.locate_rows(stored, ids, [part.rows.values for part in parts]))
        has_live_key = (inline_keys != b"") & ~np.isin(ids, state.tombstones)
        check(4, (inline_keys == rows.inline_keys)[has_live_key].all(), "a block holds a wrong key")
        data, offsets = self._reader.fetch_blocks(snapshot, self._tree.get_block_ids(leaves))
        row = blocks.find_misencoded_row(
            space, data, offsets, rows.values, self._tree.bounds, leaf_indices
        )
        if row is not None:
            check(4, False, f"a block does not hold the vector of item {ids[row]}")
        self._check_bounds(rows, leaf_indices)
        return rows

    def _check_bounds(self, rows: Rows, leaf_indices: Ints) -> None:
        space, tree, check = self._space, self._tree, self._assert_invariant
        for row_indices, node_indices in zip(
            *map(space.split_rows, list_ancestors(tree.nodes, leaf_indices))
        ):
            nodes, positions = np.unique(node_indices, return_inverse=True)
            max_radii = tree.nodes["radius"][nodes] * _RADIUS_TOLERANCE
            bounds, radii = tree.bounds[nodes], max_radii.copy()
            expand_bounds(space.to_points(rows.values[row_indices]), positions, bounds, radii)
            is_inside = (bounds == tree.bounds[nodes]).all() and (radii <= max_radii).all()
            check(5, is_inside, "a row lies outside the box or ball of a node above it")
        if tree.type.is_exact:
            expected, _ = routing.assign_leaves(
                tree.nodes, tree.bounds, space.to_points(rows.values)
            )
            check(5, (expected == leaf_indices).all(), "a row lies on the wrong side of a split")
