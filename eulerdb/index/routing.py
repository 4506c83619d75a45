"""Traversals that serve every kind of tree.

A traversal stops at the root of a subtree that is not loaded. Its last result lists those roots,
which the caller loads before it routes again.
"""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats, Ints
from eulerdb.index.distances import compute_squared_l2, compute_weighted_lp, find_nearest_centroid
from eulerdb.jit import kernel

RoutingResult = tuple[Ints, Doubles, Ints]  # leaves, their minimum distances, unloaded roots


@kernel
def to_int_array(values: list[int]) -> Ints:
    """`np.array` of a list would take numba longer to compile."""
    out = np.empty(len(values), np.int64)
    for index in range(len(values)):
        out[index] = values[index]
    return out


@kernel
def select_child(nodes: Array, node_bounds: Floats, node_index: int, point: Floats) -> int:
    node = nodes[node_index]
    if node.axis >= 0:
        return int(node.first_child + (point[node.axis] > node.split))
    centroids = node_bounds[node.first_child :][: node.children]
    return int(node.first_child + find_nearest_centroid(centroids, point))


@kernel
def assign_leaves(nodes: Array, node_bounds: Floats, points: Floats) -> tuple[Ints, bool]:
    """Return each point's leaf, or the unloaded root above it; and whether all are leaves."""
    indices, all_are_leaves = np.zeros(len(points), np.int64), True
    for row in range(len(points)):
        while nodes[indices[row]].first_child >= 0:
            indices[row] = select_child(nodes, node_bounds, indices[row], points[row])
        all_are_leaves = all_are_leaves and nodes[indices[row]].children == 0
    return indices, all_are_leaves


@kernel
def compute_box_distance(
    boxes: Floats, node: int, query: Floats, weights_and_box: Doubles, p: float, scratch: Floats
) -> float:
    """Return a lower bound on the distance to a node's box, or NaN if it misses the query's box."""
    dim, has_box = len(query), len(weights_and_box) > 1
    for axis in range(dim):
        low, high = boxes[node, axis], boxes[node, dim + axis]
        if has_box and (high < weights_and_box[1, axis] or low > weights_and_box[2, axis]):
            return math.nan
        scratch[0, axis] = min(max(query[axis], low), high)
    return compute_weighted_lp(scratch, 0, query, weights_and_box[0], p) * (1 - 1e-12)


@kernel
def route_within(
    nodes: Array,
    node_bounds: Floats,
    query: Floats,
    weights_and_box: Doubles,
    p: float,
    radius: float,
) -> RoutingResult:
    """Find every leaf that can hold a row within `radius`.

    If the bounds are balls, `radius` is an L2 distance, and the minimum distances are zero.
    """
    has_boxes = node_bounds.shape[1] > len(query)
    scratch = np.empty((1, len(query)), np.float32)
    stack, leaves, unloaded_roots, distances = [0], [0][:0], [0][:0], [0.0][:0]
    while len(stack):
        index = stack.pop()
        node = nodes[index]
        if has_boxes:
            distance = compute_box_distance(node_bounds, index, query, weights_and_box, p, scratch)
        else:  # with margins for float32 rounding
            centroid_distance = math.sqrt(compute_squared_l2(node_bounds, index, query))
            distance = centroid_distance * 0.9999 - node.radius * 1.0001 - 1e-15
        if node.size == 0 or not distance <= radius:
            continue
        if node.children == 0:
            leaves.append(index)
            distances.append(distance if has_boxes else 0.0)
        elif node.first_child < 0:
            unloaded_roots.append(index)
        else:  # the query's own side is popped first, which tightens the scan's radius early
            is_right = has_boxes and query[node.axis] > node.split
            for child in range(node.children):
                stack.append(node.first_child + (child if is_right else node.children - 1 - child))
    min_distances = np.empty(len(distances))
    for index in range(len(distances)):
        min_distances[index] = distances[index]
    return to_int_array(leaves), min_distances, to_int_array(unloaded_roots)
