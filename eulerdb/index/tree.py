"""A tree in memory: flat arrays, which are filled one subtree at a time.

The top levels of a tree are its *coarse quantizer*, which is always loaded. Each of its *cells* is
a leaf, or the root of a subtree of `span` nodes. The column `section` names that root, or is
COARSE_SECTION. Within a section, nodes are ordered by id, and siblings are adjacent.
"""

import secrets

import numpy as np

from eulerdb.arrays import Array, Floats, Ints, concatenate_ranges
from eulerdb.errors import DamageError
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.index.tree_type import TreeType

COARSE_SECTION = -1
# The columns of the table `nodes`, whose comments describe them.
STORED_FIELDS = [
    ("id", "i4"),
    ("section", "i4"),
    ("parent", "i4"),
    ("depth", "i4"),
    ("children", "i4"),
    ("axis", "i4"),
    ("split", "f8"),
    ("radius", "f8"),
    ("size", "i8"),
    ("built", "i8"),
    ("churn", "i8"),
    ("block", "i8"),
    ("blocks", "i4"),
    ("span", "i4"),
    ("stamp", "i8"),
]
# `first_child` and `parent_index` are indices into `Tree.nodes`, or -1.
NODE_DTYPE = np.dtype([*STORED_FIELDS, ("first_child", "i4"), ("parent_index", "i4")], align=True)
_STORED_NAMES = [name for name, _ in STORED_FIELDS]


class Tree:
    def __init__(self, tree_type: TreeType, coarse_nodes: Array, coarse_bounds: Floats) -> None:
        self.type, self.coarse_count = tree_type, len(coarse_nodes)
        spans = coarse_nodes["span"].astype(np.int64)
        self._check_structure(len(spans) and coarse_nodes[0]["parent"] == -1 and (spans >= 0).all())
        self._subtree_starts = len(spans) + np.cumsum(spans) - spans
        self.nodes = np.zeros(len(spans) + spans.sum(), NODE_DTYPE)
        self.bounds = np.empty(
            (len(self.nodes), tree_type.bounds_width), tree_type.space.point_dtype
        )
        self.leaf_sizes = np.zeros(len(self.nodes), np.float32)  # zero for an inner node
        self._link_nodes(
            coarse_nodes, coarse_bounds, np.arange(len(spans)), np.full(len(spans), -1)
        )
        self.coarse_cells = np.flatnonzero((spans > 0) | (coarse_nodes["children"] == 0))
        self.size = int(coarse_nodes[0]["size"])

    @classmethod
    def create_empty(cls, tree_type: TreeType, sample: Rows | None = None) -> Tree:
        """Return a tree of one empty leaf, with bounds for rows like those in `sample`."""
        root = np.zeros(1, NODE_DTYPE)
        root["parent"], root["section"], root["axis"] = -1, COARSE_SECTION, -1
        sample = tree_type.space.create_empty_rows() if sample is None else sample
        return cls(tree_type, root, tree_type.create_root_bounds(sample))

    def add_subtrees(self, nodes: Array, bounds: Floats) -> None:
        """Add the nodes of whole subtrees, which are sorted by section and id."""
        sections, sizes = np.unique(nodes["section"], return_counts=True)
        roots = np.searchsorted(self.nodes["id"][: self.coarse_count], sections)
        self._check_structure((roots < self.coarse_count).all() and not nodes["span"].any())
        root_nodes, starts = self.nodes[roots], self._subtree_starts[roots]
        self._check_structure(np.array_equal(sizes, root_nodes["span"]))
        self._check_structure(
            ((root_nodes["children"] > 0) & (root_nodes["children"] <= sizes)).all()
        )
        self._link_nodes(nodes, bounds, concatenate_ranges(starts, sizes), np.repeat(roots, sizes))
        self.nodes["first_child"][roots] = starts  # last, since other threads may be routing

    def reuse_subtrees(self, old_tree: Tree) -> None:
        """Copy the loaded subtrees of an earlier version of this tree that have not changed."""
        old_nodes = old_tree.nodes[: old_tree.coarse_count]
        loaded = np.flatnonzero((old_nodes["span"] > 0) & (old_nodes["first_child"] >= 0))
        roots = loaded[
            np.isin(old_nodes["stamp"][loaded], self.nodes["stamp"][: self.coarse_count])
        ]
        indices = concatenate_ranges(old_tree._subtree_starts[roots], old_nodes["span"][roots])
        self.add_subtrees(old_tree.nodes.take(indices), old_tree.bounds[indices])

    def find_unloaded_roots(self, indices: Ints) -> Ints:
        """Return those of the nodes `indices` whose subtree has not been loaded."""
        nodes = self.nodes[indices]
        return indices[(nodes["span"] > 0) & (nodes["first_child"] < 0)]

    def get_block_ids(self, leaves: Ints | slice) -> Ints:
        return concatenate_ranges(self.nodes["block"][leaves], self.nodes["blocks"][leaves])

    def _link_nodes(self, stored_nodes: Array, bounds: Floats, indices: Ints, roots: Ints) -> None:
        """Write nodes at `indices`, resolve their parents' ids, and check all that kernels assume.

        `roots` holds the index of each node's subtree root, or -1 for a coarse node.
        """
        nodes = np.zeros(len(stored_nodes), NODE_DTYPE)
        nodes[_STORED_NAMES] = stored_nodes[_STORED_NAMES]
        parent_ids, is_coarse = nodes["parent"], roots < 0
        top_level_ends = self._subtree_starts[roots] + self.nodes["children"][roots]
        is_top_level = np.where(is_coarse, 1, top_level_ends) > indices
        root_ids = np.where(is_coarse, -1, self.nodes["id"][roots])
        self._check_structure((parent_ids == root_ids)[is_top_level].all())
        nested = np.flatnonzero(~is_top_level)
        parents = np.searchsorted((roots << 32) + nodes["id"], ((roots << 32) + parent_ids)[nested])
        self._check_structure((parents < nested).all() and (roots[parents] == roots[nested]).all())
        first_siblings = np.flatnonzero(np.diff(parents, prepend=-1))
        child_counts = np.zeros(len(nodes), np.int64)
        child_counts[parents[first_siblings]] = np.diff(first_siblings, append=len(parents))
        self._check_structure(
            (child_counts == np.where(nodes["span"] > 0, 0, nodes["children"])).all()
        )
        self._check_structure(self.type.has_valid_splits(nodes))
        self._check_structure(((nodes["blocks"] >= 0) & (nodes["blocks"] <= nodes["size"])).all())
        nodes["first_child"], nodes["parent_index"] = -1, roots
        nodes["first_child"][parents[first_siblings]] = indices[nested[first_siblings]]
        nodes["parent_index"][nested] = indices[parents]
        self.nodes.put(indices, nodes)
        self.bounds[indices] = bounds
        self.leaf_sizes[indices] = nodes["size"] * (nodes["blocks"] > 0)

    def _check_structure(self, is_valid: object) -> None:
        if not is_valid:
            raise create_corruption_error(self.type.space)


def generate_id() -> int:
    """Return the first of a run of ids that no rollback, restore or other client repeats."""
    return secrets.randbits(62) + 1


def create_corruption_error(space: VectorSpace) -> DamageError:
    return DamageError(
        f"the tree of feature {space.feature.name!r} is corrupt: "
        "`eulerdb reindex` rebuilds it from the stored vectors"
    )
