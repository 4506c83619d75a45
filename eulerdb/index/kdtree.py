"""The k-d tree. A node's bounds are the low and the high corner of its bounding box.

It follows Bishnu et al., "Content Based Image Retrieval: Related Issues Using Euler Vector".
"""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats, Ints
from eulerdb.index import moments
from eulerdb.index.blocks import count_rows_per_block
from eulerdb.index.routing import compute_box_distance, select_child
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.index.tree_type import Split, Splitter, TreeType, expand_bounds
from eulerdb.jit import kernel

_MIN_RELATIVE_AXIS_WIDTH = 0.2
_MIN_LEAVES_PER_SUBTREE = 64
_RADIUS_PER_CUBE_DIAGONAL = 0.45


class KDTree(TreeType):
    is_exact = True
    needs_calibration = False
    max_rebuild_rows = 4096

    def __init__(self, space: VectorSpace) -> None:
        super().__init__(space)
        self.bounds_width = 2 * space.dim

    def create_splitter(self, rows: Rows, tree_size: int) -> Splitter:
        return MedianSplitter(self.space, rows, tree_size)

    def reset_bounds(self, bounds: Floats) -> Floats:
        return _create_empty_boxes(1, self.space.dim)

    def to_routing_radius(self, radius: float) -> float:
        return radius

    def has_valid_splits(self, nodes: Array) -> bool:
        has_axis = (nodes["axis"] >= 0) & (nodes["axis"] < self.space.dim)
        return bool(((nodes["children"] == 0) | ((nodes["children"] == 2) & has_axis)).all())

    def compute_moments(self, rows: Rows) -> Array:
        return moments.compute_moments(self.space, rows)


class MedianSplitter:
    """Splits at the median of the axes in turn, unless the paper's merge step would undo it."""

    def __init__(self, space: VectorSpace, rows: Rows, tree_size: int) -> None:
        self._space, self._values = space, rows.values
        feature = space.feature
        page_rows = max(count_rows_per_block(space, rows), feature.min_size or 0)
        self._max_size = feature.max_size or page_rows
        self._dist_threshold = feature.dist_threshold
        # Under unweighted distances, a split on a much narrower axis than the others prunes little.
        follows_paper = space.traits.is_standardized or feature.tree_settings
        self._min_relative_width = 0 if follows_paper else _MIN_RELATIVE_AXIS_WIDTH
        min_size = feature.min_size or self._max_size // 2
        always_merges = self._dist_threshold is None
        self.max_leaf_rows = self._max_size if always_merges else max(min_size - 1, 1)
        self.subtree_rows = max(
            _MIN_LEAVES_PER_SUBTREE * self._max_size, math.isqrt(tree_size * self._max_size)
        )

    def split_node(self, members: Ints, depth: int, is_coarse: bool) -> Split | None:
        points, dim = self._space.to_points(self._values.take(members, axis=0)), self._space.dim
        box = _create_empty_boxes(1, dim)
        expand_bounds(points, np.zeros(len(points), np.int64), box, np.zeros(1))
        widths = box[0, dim:] - box[0, :dim]
        wide_axes = np.flatnonzero(
            np.roll(widths > self._min_relative_width * widths.max(), -depth)
        )
        if not len(wide_axes):
            return None
        axis = int(depth + wide_axes[0]) % dim
        column = np.ascontiguousarray(points[:, axis])
        middle = (len(column) - 1) // 2
        median = np.partition(column, middle)[middle]
        is_right = column > median if median < column.max() else column == median
        if (
            self._dist_threshold is not None
            and len(members) <= self._max_size
            and compute_cluster_distance(points[~is_right], points[is_right]) < self._dist_threshold
        ):
            return None
        assignments, boxes, radii = (
            is_right.astype(np.int64),
            _create_empty_boxes(2, dim),
            np.zeros(2),
        )
        expand_bounds(points, assignments, boxes, radii)
        midpoint = (float(boxes[0, dim + axis]) + float(boxes[1, axis])) / 2
        return Split(assignments, boxes, radii, axis, midpoint)


def compute_cluster_distance(left: Floats, right: Floats) -> float:
    """Return the paper's measure: the minimum median distance from a point to the other cluster."""
    return min(
        float(np.median(np.linalg.norm(others - point, axis=1)))
        for points, others in ((left, right.astype(float)), (right, left.astype(float)))
        for point in points
    )


def _create_empty_boxes(count: int, dim: int) -> Floats:
    return np.tile(np.repeat(np.array([np.inf, -np.inf], np.float32), dim), (count, 1))


@kernel
def estimate_knn_radius(
    nodes: Array, boxes: Floats, query: Floats, weights_and_box: Doubles, p: float, k: int
) -> float:
    """Estimate the distance of the `k`-th neighbour, so that one fetch usually suffices.

    Return NaN if the subtree that contains `query` is not loaded.
    """
    node, dim = 0, len(query)
    while nodes[node].children:
        if nodes[node].first_child < 0:
            return math.nan
        child = select_child(nodes, boxes, node, query)
        if nodes[child].size < k:
            break
        node = child
    if nodes[node].size <= k and node == 0:
        return math.inf
    # Find the cube that would hold k rows of a uniformly filled box, ignoring narrower sides.
    sides = [
        (np.float64(boxes[node, dim + axis]) - boxes[node, axis]) * weights_and_box[0, axis]
        for axis in range(dim)
    ]
    cube_side = 0.0
    for _ in range(dim):
        log_volume, wide_count = math.log(k / nodes[node].size), 0
        for side in sides:
            if side > cube_side:
                log_volume, wide_count = log_volume + math.log(side), wide_count + 1
        cube_side = math.exp(log_volume / wide_count) if wide_count else cube_side
    scratch = np.empty((1, dim), np.float32)
    box_distance = compute_box_distance(boxes, node, query, weights_and_box, p, scratch)
    radius = box_distance + _RADIUS_PER_CUBE_DIAGONAL * cube_side * dim ** (1 / p)
    return radius if radius >= 0 else math.inf
