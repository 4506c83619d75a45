"""Building subtrees from rows, and deciding which subtrees a compaction rebuilds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Array, Floats, Ints, concatenate_ranges
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.index.tree import COARSE_SECTION, NODE_DTYPE, Tree, generate_id
from eulerdb.index.tree_type import Split, Splitter, TreeType, expand_bounds, fit_bounds
from eulerdb.jit import kernel

# Churn is the rows inserted and deleted below a node, as a fraction of its size when it was built.
_MAX_ROOT_CHURN = 0.5
_MAX_NODE_CHURN = 0.75
_MAX_DRIFT_CHURN = 1 / 16
_HOT_SPOT_FACTOR = 3  # a subtree's churn rate over the root's, above which it is a hot spot
_MAX_HOT_SPOT_SHARE = 0.25  # of the root's churn


class Subtree(NamedTuple):
    """New nodes, and the indices of their rows in the order of the leaves among them."""

    nodes: Array
    bounds: Floats
    row_order: Ints

    @staticmethod
    def concatenate(parts: Sequence[Subtree]) -> Subtree:
        nodes, bounds, row_orders = zip(*parts)
        all_nodes = np.concatenate(nodes, dtype=NODE_DTYPE)
        return Subtree(all_nodes, np.concatenate(bounds), np.concatenate(row_orders))


def train_coarse_quantizer(tree_type: TreeType, sample: Rows, tree_size: int) -> Tree:
    """Return the top levels of a tree for `tree_size` rows, of which `sample` is a random part."""
    splitter, root = (
        tree_type.create_splitter(sample, tree_size),
        Tree.create_empty(tree_type, sample),
    )
    splitter.subtree_rows = max(splitter.subtree_rows * len(sample.ids) // tree_size, 1)
    splitter.max_leaf_rows = 2 * splitter.subtree_rows
    members = np.arange(len(sample.ids))
    nodes, bounds, _ = build_subtree(
        tree_type, sample, members, splitter, root.nodes, root.bounds[0], 1
    )
    return Tree(tree_type, nodes, bounds)


def build_subtrees(
    tree_type: TreeType,
    rows: Rows,
    row_order: Ints,
    splitter: Splitter,
    roots: Array,
    root_bounds: Floats,
    next_id: int,
) -> list[Subtree]:
    """Build below each of `roots`, which takes as many of the next rows as its size."""
    subtrees: list[Subtree] = []
    for index, members in enumerate(np.split(row_order, np.cumsum(roots["size"]))[:-1]):
        root, bounds = roots[[index]], root_bounds[index]
        subtrees.append(build_subtree(tree_type, rows, members, splitter, root, bounds, next_id))
        next_id += len(subtrees[-1].nodes) - 1
    return subtrees


def build_subtree(
    tree_type: TreeType,
    rows: Rows,
    members: Ints,
    splitter: Splitter,
    root: Array,
    root_bounds: Floats,
    next_id: int,
) -> Subtree:
    """Split the rows `members` breadth first below the one node in `root`, which keeps its id."""
    row_order, root, bounds = members.copy(), root.copy(), tree_type.reset_bounds(root_bounds)
    root["radius"] = fit_bounds(
        tree_type.space, rows.values, members, np.zeros_like(members), bounds
    )
    for name in ("children", "split", "churn", "block", "blocks", "span", "stamp"):
        root[name] = 0
    root["axis"], root["size"] = -1, len(members)
    sibling_groups, all_bounds, row_starts = [root], [bounds], [np.zeros(1, np.int64)]
    for siblings, starts in zip(sibling_groups, row_starts):  # both lists grow during the loop
        for index in np.flatnonzero(siblings["size"] > splitter.max_leaf_rows):
            node = siblings[index]
            node_rows = row_order[starts[index] :][: node["size"]]
            is_coarse = bool(node["section"] == COARSE_SECTION)
            has_coarse_children = is_coarse and len(node_rows) > 2 * splitter.subtree_rows
            split = splitter.split_node(node_rows, int(node["depth"]), has_coarse_children)
            if split is None:
                continue
            node_rows[:] = node_rows[np.argsort(split.assignments.astype(np.uint16), kind="stable")]
            children = _attach_children(node, split, next_id)
            if is_coarse and not has_coarse_children:
                children["section"] = node["id"]
            next_id += len(children)
            sibling_groups.append(children)
            all_bounds.append(split.bounds)
            row_starts.append(starts[index] + np.cumsum(children["size"]) - children["size"])
    nodes = np.concatenate(sibling_groups, dtype=NODE_DTYPE)
    nodes["built"] = nodes["size"]
    new_sections = nodes["section"][nodes["section"] != root["section"]]
    sections, spans = np.unique(new_sections, return_counts=True)
    cells = np.searchsorted(nodes["id"], sections)
    nodes["span"][cells], nodes["stamp"][cells] = spans, generate_id() + np.arange(len(cells))
    is_leaf = nodes["children"] == 0
    leaf_rows = concatenate_ranges(np.concatenate(row_starts)[is_leaf], nodes["size"][is_leaf])
    return Subtree(nodes, np.concatenate(all_bounds), row_order[leaf_rows])


def _attach_children(node: Array, split: Split, first_id: int) -> Array:
    node["children"], node["axis"], node["split"] = len(split.bounds), split.axis, split.value
    children = np.zeros(len(split.bounds), NODE_DTYPE)
    children["id"], children["section"] = first_id + np.arange(len(children)), node["section"]
    children["parent"], children["depth"], children["axis"] = node["id"], node["depth"] + 1, -1
    children["size"], children["radius"] = np.bincount(split.assignments), split.radii
    return children


def expand_ancestor_bounds(
    space: VectorSpace, nodes: Array, bounds: Floats, values: Array, leaf_indices: Ints
) -> None:
    """Expand the bounds of each row's leaf, and of all its ancestors, to contain the row."""
    radii = nodes["radius"].copy()
    for chunk, chunk_leaves in zip(space.split_rows(values), space.split_rows(leaf_indices)):
        row_indices, node_indices = list_ancestors(nodes, chunk_leaves)
        expand_bounds(space.to_points(chunk).take(row_indices, axis=0), node_indices, bounds, radii)
    nodes["radius"] = radii


def needs_rebuild(tree: Tree, changed_row_count: int) -> bool:
    root = tree.nodes[0]
    if tree.size + changed_row_count <= tree.type.max_rebuild_rows:
        return True
    return bool(root["churn"] + changed_row_count > _MAX_ROOT_CHURN * root["built"])


def select_nodes_to_rebuild(tree_type: TreeType, nodes: Array, changed_indices: Ints) -> Ints:
    """Return the inner nodes among `changed_indices` that have too much churn, or only the root."""
    changed = nodes[changed_indices]
    is_degraded = (changed["children"] > 0) & (
        changed["churn"] > _MAX_NODE_CHURN * changed["built"]
    )
    # Churn that concentrates in a few coarse cells is drift, which invalidates the calibration.
    has_drifted = (
        not tree_type.is_exact and (changed["section"][is_degraded] == COARSE_SECTION).any()
    )
    if tree_type.needs_calibration:
        has_drifted = has_drifted or _is_churn_skewed(nodes[0], changed)
    if has_drifted and nodes[0]["churn"] > _MAX_DRIFT_CHURN * nodes[0]["built"]:
        return np.zeros(1, np.int64)
    return changed_indices.compress(is_degraded)


def _is_churn_skewed(root: Array, changed_nodes: Array) -> bool:
    """Return whether much of the churn is in subtrees that change far faster than the whole."""
    cells = changed_nodes[
        (changed_nodes["section"] == COARSE_SECTION) & (changed_nodes["span"] > 0)
    ]
    expected_churn = cells["built"] * (root["churn"] / max(root["built"], 1))
    hot_spots = cells[cells["churn"] > _HOT_SPOT_FACTOR * expected_churn]
    return bool(hot_spots["churn"].sum() > _MAX_HOT_SPOT_SHARE * root["churn"])


@kernel
def count_descendant_rows(nodes: Array, leaf_indices: Ints) -> Ints:
    """Return, for each node, how many of `leaf_indices` are that node or lie below it."""
    counts = np.zeros(len(nodes), np.int64)
    for index in leaf_indices:
        while index >= 0:
            counts[index] += 1
            index = nodes[index].parent_index
    return counts


@kernel
def list_ancestors(nodes: Array, leaf_indices: Ints) -> tuple[Ints, Ints]:
    """Return pairs of a position in `leaf_indices`, and that leaf or one of its ancestors."""
    pair_count = 0
    for index in leaf_indices:
        while index >= 0:
            pair_count, index = pair_count + 1, nodes[index].parent_index
    positions, node_indices = np.empty(pair_count, np.int64), np.empty(pair_count, np.int64)
    for position in range(len(leaf_indices)):
        index = leaf_indices[position]
        while index >= 0:
            pair_count -= 1
            positions[pair_count], node_indices[pair_count] = position, index
            index = nodes[index].parent_index
    return positions, node_indices


@kernel
def find_highest_marked(nodes: Array, marked_indices: Ints) -> Ints:
    """Return, for each loaded node, the highest marked node on its path from the root, or -1."""
    highest = np.full(len(nodes), -1)
    for index in marked_indices:
        highest[index] = index
    for index in range(1, len(nodes)):  # a parent precedes its children
        if nodes[index].depth and highest[nodes[index].parent_index] >= 0:
            highest[index] = highest[nodes[index].parent_index]
    return highest
