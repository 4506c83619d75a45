"""A read-only view of one tree, for users who inspect the index."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Array, Ints
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import NotFoundError
from eulerdb.index.blocks import count_rows_per_block
from eulerdb.store import items


class Node(NamedTuple):
    """A node of a tree.

    Attributes:
        id: The node's id. The root's is 0.
        parent: The parent's id, or None for the root.
        size: The number of rows in its subtree.
        children: The number of its children.
        axis: The axis that it splits, from 0; or None unless it splits on one axis.
        split: The coordinate of that split.
        blocks: The number of blocks that store a leaf's rows.

    Example:
        >>> root = photos.tree("euler").node()
        >>> root.axis, root.split
    """

    id: int
    parent: int | None
    size: int
    children: int
    axis: int | None
    split: float
    blocks: int


class TreeView:
    """One feature's tree, as `Collection.tree` read it.

    Attributes:
        feature: The feature that the tree indexes.
        clusters: The ids of the leaves that have rows.
        fill: How full the pages of each of those leaves are, from 0 to 1.
        depth: The depth of the deepest leaf. The root has depth 0.
        pending: The number of items that await compaction, and so are in no leaf.

    Example:
        >>> tree = photos.tree("euler")
        >>> tree.depth, len(tree.clusters)
    """

    def __init__(self, runner: TransactionRunner, feature: str | None) -> None:
        self._runner, self._feature = runner, feature

        def read_tree(reader: IndexReader) -> tuple[IndexSnapshot, int]:
            snapshot = self._load_snapshot(reader)
            first_leaf = np.flatnonzero(snapshot.tree.nodes["blocks"])[:1]
            sample = next(reader.iter_leaf_rows(snapshot, first_leaf)).rows
            return snapshot, count_rows_per_block(snapshot.space, sample)

        snapshot, rows_per_block = runner.run_search(read_tree)
        self._nodes: Array = snapshot.tree.nodes
        self.feature, self.pending = (
            snapshot.index.feature,
            len(np.unique(snapshot.pending_rows.ids)),
        )
        self.depth = int(self._nodes["depth"].max())
        leaves = self._nodes[["id", "size", "blocks"]][self._nodes["blocks"] > 0]
        self.clusters: Ints = leaves["id"].astype(np.int64)
        self.fill: Array = np.minimum(leaves["size"] / (leaves["blocks"] * rows_per_block), 1)

    def node(self, node_id: int = 0) -> Node:
        """Return the node `node_id`, by default the root.

        Args:
            node_id: The node's id.

        Raises:
            NotFoundError: The tree has no such node.

        Example:
            >>> photos.tree("euler").node().size
        """
        return _to_node(self._nodes[self._find_index(node_id)])

    def children(self, node_id: int) -> list[Node]:
        """Return the children of the node `node_id`. A leaf has none.

        Args:
            node_id: The node's id.

        Raises:
            NotFoundError: The tree has no such node.

        Example:
            >>> [child.size for child in photos.tree("euler").children(0)]
        """
        node = self._nodes[self._find_index(node_id)]
        return [_to_node(child) for child in self._nodes[node["first_child"] :][: node["children"]]]

    def list_clusters_below(self, node_id: int) -> Ints:
        """Return the ids of the clusters in the subtree of the node `node_id`.

        Args:
            node_id: The node's id.

        Raises:
            NotFoundError: The tree has no such node.

        Example:
            >>> photos.tree("euler").list_clusters_below(0)
        """
        is_below = np.zeros(len(self._nodes), bool)
        is_below[self._find_index(node_id)] = True
        for _ in range(self.depth):
            is_below[1:] |= is_below[self._nodes["parent_index"][1:]]
        return np.array(self._nodes["id"][is_below & (self._nodes["blocks"] > 0)], np.int64)

    def members(self, clusters: Iterable[int], limit: int = 100_000) -> dict[int, list[str]]:
        """Return the current keys of each cluster, by its id.

        Args:
            clusters: Ids from `clusters`. One that is not a leaf of the current tree has no keys.
            limit: The maximum number of keys for each cluster.

        Example:
            >>> tree = photos.tree("euler")
            >>> tree.members(tree.clusters[:3], limit=8)
        """
        cluster_ids = list(clusters)

        def read_members(reader: IndexReader) -> dict[int, list[str]]:
            snapshot, member_ids = self._load_snapshot(reader), dict[int, list[int]]()
            nodes = snapshot.tree.nodes
            leaves = np.flatnonzero(np.isin(nodes["id"], cluster_ids) & (nodes["blocks"] > 0))
            for rows, leaf_indices, _ in reader.iter_leaf_rows(snapshot, leaves):
                for leaf in np.unique(leaf_indices):
                    ids = np.setdiff1d(rows.ids[leaf_indices == leaf], snapshot.tombstones)
                    member_ids[int(nodes["id"][leaf])] = ids[:limit].tolist()
            keys = items.fetch_keys(
                reader.session, [id_ for ids in member_ids.values() for id_ in ids]
            )
            return {
                cluster: [keys[id_] for id_ in member_ids.get(cluster, ()) if id_ in keys]
                for cluster in cluster_ids
            }

        return self._runner.run_search(read_members)

    def _load_snapshot(self, reader: IndexReader) -> IndexSnapshot:
        snapshot = reader.get_snapshot(reader.schema.get_index(self._feature))
        reader.load_subtrees(snapshot, snapshot.tree.coarse_cells)
        return snapshot

    def _find_index(self, node_id: int) -> int:
        for index in np.flatnonzero(self._nodes["id"] == node_id):
            return int(index)
        raise NotFoundError(f"the tree of {self.feature.name!r} has no node {node_id}")


def _to_node(record: Array) -> Node:
    node = Node(*(record[name].item() for name in Node._fields))
    return node._replace(
        parent=None if record["parent"] < 0 else node.parent,
        axis=None if record["axis"] < 0 else node.axis,
    )
