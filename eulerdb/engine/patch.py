"""Applying the delta log to one tree in place. The caller holds the compaction lock."""

import math

import numpy as np

from eulerdb.arrays import NO_IDS, Array, Ints, split_by_weight
from eulerdb.engine.build import count_partition_rows, write_leaves
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.errors import DamageError
from eulerdb.index import ivf, subtrees
from eulerdb.index.rows import Rows
from eulerdb.index.subtrees import Subtree
from eulerdb.index.tree import COARSE_SECTION, generate_id
from eulerdb.store import trees

_TOMBSTONE_SCAN_ROWS = (2000, 50_000, math.inf)  # widening searches for a misrouted row


class TreePatch:
    """New blocks for the changed leaves, and new subtrees for overfull or degraded nodes."""

    def __init__(self, reader: IndexReader, snapshot: IndexSnapshot) -> None:
        self._reader, self._snapshot, self._space = reader, snapshot, snapshot.space
        tree = snapshot.tree
        self._pending_leaves = self._assign_leaves(snapshot.pending_rows)
        tombstone_leaves = self._locate_tombstones()
        added = subtrees.count_descendant_rows(tree.nodes, self._pending_leaves)
        removed = subtrees.count_descendant_rows(tree.nodes, tombstone_leaves)
        self._size_changes, self._churn = added - removed, added + removed
        self._changed = np.flatnonzero(self._churn)
        self._degraded = subtrees.select_nodes_to_rebuild(
            tree.type, self._copy_updated_nodes(), self._changed
        )
        self.needs_rebuild = bool((self._degraded == 0).any())

    def write_tree(self) -> None:
        snapshot, tree = self._snapshot, self._snapshot.tree
        session, index = self._reader.session, snapshot.index
        is_in_degraded = subtrees.find_highest_marked(tree.nodes, self._degraded) >= 0
        self._reader.load_subtrees(snapshot, np.flatnonzero(is_in_degraded))
        nodes, bounds, changed = self._copy_updated_nodes(), tree.bounds.copy(), self._changed
        subtrees.expand_ancestor_bounds(
            self._space, nodes, bounds, snapshot.pending_rows.values, self._pending_leaves
        )
        changed_leaves = changed[nodes["children"][changed] == 0]
        # For each node that is replaced, the root of the replaced subtree that it lies in.
        node_roots = subtrees.find_highest_marked(nodes, np.append(self._degraded, changed_leaves))
        replaced, ancestors = np.flatnonzero(node_roots >= 0), changed[node_roots[changed] < 0]
        all_roots, next_id = np.unique(node_roots[replaced]), snapshot.statistics["next_node"]
        parts = [Subtree(nodes[ancestors], bounds[ancestors], NO_IDS)]
        for batch in split_by_weight(
            nodes["size"][all_roots], count_partition_rows(self._space) // 2
        ):
            roots = all_roots[batch]
            rows, leaf_indices = self._fetch_live_rows(np.isin(node_roots, roots))
            row_order = node_roots[leaf_indices].argsort(kind="stable")
            parts.append(
                self._rewrite_subtrees(rows, row_order, nodes[roots], bounds[roots], next_id)
            )
            next_id += len(parts[-1].nodes) - len(roots)
        new, old_nodes = Subtree.concatenate(parts), nodes[np.union1d(changed, replaced)]
        _update_subtree_roots(
            new.nodes[: len(ancestors)], new.nodes["section"], old_nodes["section"]
        )
        trees.delete_nodes_and_blocks(session, index, old_nodes, tree.get_block_ids(replaced))
        trees.insert_nodes(session, index, new.nodes, new.bounds)
        statistics = snapshot.statistics | {"next_node": next_id}
        trees.publish_tree_version(session, index, statistics, snapshot.moments)

    def _rewrite_subtrees(
        self, rows: Rows, row_order: Ints, roots: Array, bounds: Array, next_id: int
    ) -> Subtree:
        """Write new blocks below `roots`. A leaf that is not overfull stays one leaf."""
        tree_type = self._snapshot.tree.type
        splitter = tree_type.create_splitter(rows, self._snapshot.size)
        is_rebuilt = (roots["children"] > 0) | (roots["size"] > splitter.max_leaf_rows)
        row_is_rebuilt = np.repeat(is_rebuilt, roots["size"])
        rebuilt = subtrees.build_subtrees(
            tree_type, rows, row_order[row_is_rebuilt], splitter,
            roots[is_rebuilt], bounds[is_rebuilt], next_id,
        )  # fmt: skip
        unsplit = Subtree(roots[~is_rebuilt], bounds[~is_rebuilt], row_order[~row_is_rebuilt])
        result = Subtree.concatenate([unsplit, *rebuilt])
        write_leaves(self._reader.session, self._snapshot.index, rows, result)
        return result._replace(row_order=NO_IDS)

    def _copy_updated_nodes(self) -> Array:
        nodes = self._snapshot.tree.nodes.copy()
        nodes["size"] += self._size_changes
        nodes["churn"] += self._churn
        return nodes

    def _assign_leaves(self, rows: Rows) -> Ints:
        chunks = map(self._space.to_points, self._space.split_rows(rows.values))
        leaves = [self._reader.assign_leaves(self._snapshot, points) for points in chunks]
        return np.concatenate([NO_IDS, *leaves])

    def _locate_tombstones(self) -> Ints:
        """Return each deleted row's leaf. In an IVF, rounding can put a row in a nearby leaf."""
        snapshot, reader, deleted = self._snapshot, self._reader, self._snapshot.tombstone_rows
        located_ids = located_leaves = visited = NO_IDS
        leaves = self._assign_leaves(deleted)
        for max_scan_rows in (*(() if snapshot.tree.type.is_exact else _TOMBSTONE_SCAN_ROWS), None):
            leaves = np.setdiff1d(leaves, visited)
            for rows, leaf_indices, _ in reader.iter_leaf_rows(snapshot, leaves):
                is_deleted = np.isin(rows.ids, snapshot.tombstones)
                located_ids = np.append(located_ids, rows.ids[is_deleted])
                located_leaves = np.append(located_leaves, leaf_indices[is_deleted])
            if len(located_ids) == len(deleted.ids):
                return located_leaves
            if max_scan_rows is None:
                break
            ids, expected_counts = np.unique(deleted.ids, return_counts=True)
            located_counts = np.bincount(ids.searchsorted(located_ids), minlength=len(ids))
            is_missing = np.isin(deleted.ids, ids[located_counts < expected_counts])
            cells = snapshot.tree.coarse_cells
            probes = [
                reader.route_query(snapshot, ivf.probe_leaves, cells, point, float(max_scan_rows))[
                    0
                ]
                for point in self._space.to_points(deleted.values[is_missing])
            ]
            visited, leaves = np.append(visited, leaves), np.concatenate([NO_IDS, *probes])
        raise DamageError(
            f"the tree of feature {self._space.feature.name!r} lacks a row: "
            "`eulerdb reindex` rebuilds it from the stored vectors"
        )

    def _fetch_live_rows(self, is_selected: Array) -> tuple[Rows, Ints]:
        """Return the full-precision rows that the selected nodes will hold, and each one's leaf."""
        snapshot, is_pending = self._snapshot, is_selected[self._pending_leaves]
        parts, all_leaves = (
            [snapshot.pending_rows.take(is_pending)],
            [self._pending_leaves[is_pending]],
        )
        leaves = np.flatnonzero(is_selected & (snapshot.tree.nodes["blocks"] > 0))
        for rows, leaf_indices, is_lossless in self._reader.iter_leaf_rows(snapshot, leaves):
            if len(snapshot.tombstones):
                is_live = ~np.isin(rows.ids, snapshot.tombstones)
                rows, leaf_indices = rows.take(is_live), leaf_indices[is_live]
            if not is_lossless:
                stored = self._reader.fetch_rows(snapshot.index, np.sort(rows.ids))
                rows = rows._replace(values=stored.values[stored.ids.searchsorted(rows.ids)])
            parts.append(rows)
            all_leaves.append(leaf_indices)
        return Rows.concatenate(parts), np.concatenate(all_leaves)


def _update_subtree_roots(ancestors: Array, new_sections: Array, old_sections: Array) -> None:
    """Correct each root's `span`, and give it a new `stamp`, which invalidates cached subtrees."""
    roots = np.flatnonzero((ancestors["section"] == COARSE_SECTION) & (ancestors["span"] > 0))
    root_ids = ancestors["id"][roots]
    for sections, sign in ((np.sort(new_sections), 1), (np.sort(old_sections), -1)):
        node_counts = sections.searchsorted(root_ids, "right") - sections.searchsorted(root_ids)
        ancestors["span"][roots] += sign * node_counts
    ancestors["stamp"][roots] = generate_id() + np.arange(len(roots))
