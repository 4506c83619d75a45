"""The IVF index: a hierarchical k-means tree, whose leaves are the inverted lists.

A node's bounds are its centroid, and the column `radius` makes them a ball. The coarse quantizer
has about √leaves cells, and each cell's subtree is clustered into leaves.
"""

import math

import numpy as np

from eulerdb.arrays import Array, Floats, Ints
from eulerdb.index.blocks import count_rows_per_block
from eulerdb.index.distances import compute_centroid_distance
from eulerdb.index.routing import RoutingResult, to_int_array
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.index.tree_type import Split, Splitter, TreeType, fit_bounds
from eulerdb.jit import kernel, summing_kernel

_MIN_LEAF_ROWS, _MAX_LEAF_ROWS = 32, 64  # the target size of a leaf is a page, within these limits
_MIN_LEAVES_PER_SUBTREE = 32
_KMEANS_ITERATIONS = 6
_TRAINING_ROWS_PER_CENTROID = 128
_ROOT_SAMPLE_ROWS = 1024
_COARSE_ROWS_PER_SCANNED_ROW = 16
_FLOAT32_INFINITY_BITS = 0x7F800000


class IVF(TreeType):
    is_exact = False
    needs_calibration = True
    max_rebuild_rows = 0

    def __init__(self, space: VectorSpace) -> None:
        super().__init__(space)
        self.bounds_width = space.dim

    def create_splitter(self, rows: Rows, tree_size: int) -> Splitter:
        leaf_rows = min(max(count_rows_per_block(self.space, rows), _MIN_LEAF_ROWS), _MAX_LEAF_ROWS)
        return KMeansSplitter(self.space, rows, leaf_rows, math.isqrt(tree_size * leaf_rows))

    def reset_bounds(self, bounds: Floats) -> Floats:
        """A rebuilt node keeps its centroid, on which the routing of its siblings depends."""
        return bounds[None].copy()

    def to_routing_radius(self, radius: float) -> float:
        return self.space.metric.compute_max_l2(radius, self.space.dim)

    def create_root_bounds(self, sample: Rows) -> Floats:
        if not len(sample.ids):
            return super().create_root_bounds(sample)
        values = sample.values[:: 1 + len(sample.ids) // _ROOT_SAMPLE_ROWS]
        centroid: Floats = self.space.to_points(values).mean(axis=0, keepdims=True)
        return centroid


class KMeansSplitter:
    """Splits a coarse node into subtrees of `subtree_rows`, and any other node into leaves."""

    def __init__(self, space: VectorSpace, rows: Rows, leaf_rows: int, subtree_rows: int) -> None:
        self._space, self._values, self._leaf_rows = space, rows.values, leaf_rows
        self._rng = np.random.default_rng(0)
        self.max_leaf_rows = 2 * leaf_rows
        self.subtree_rows = max(_MIN_LEAVES_PER_SUBTREE * leaf_rows, subtree_rows)

    def split_node(self, members: Ints, depth: int, is_coarse: bool) -> Split | None:
        child_rows = self.subtree_rows if is_coarse else self._leaf_rows
        child_count = max(2, round(len(members) / child_rows))
        centroids = self._train_centroids(self._rng.permutation(members), child_count)
        assignments = self._assign_rows(members, centroids)
        if assignments.min() == assignments.max():  # nearly all rows are equal
            centroids = self._get_points(members[[0, self._find_furthest_row(members)]])
            assignments = self._assign_rows(members, centroids)
            if assignments.min() == assignments.max():
                return None
        is_used = np.bincount(assignments, minlength=len(centroids)) > 0
        assignments, centroids = (np.cumsum(is_used) - 1)[assignments], centroids[is_used]
        radii = fit_bounds(self._space, self._values, members, assignments, centroids)
        return Split(assignments, centroids, radii)

    def _get_points(self, members: Ints) -> Floats:
        return self._space.to_points(self._values.take(members, axis=0))

    def _find_furthest_row(self, members: Ints) -> int:
        first_point, chunks = self._get_points(members[:1]), self._space.split_rows(members)
        distances = [np.abs(self._get_points(chunk) - first_point).max(axis=1) for chunk in chunks]
        return int(np.concatenate(distances).argmax())

    def _train_centroids(self, shuffled_members: Ints, count: int) -> Floats:
        sample = self._get_points(shuffled_members[: _TRAINING_ROWS_PER_CENTROID * count])
        origin: Floats = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
        sample -= origin  # dot products lose small differences between large numbers
        centroids = sample[:count].copy()
        for _ in range(_KMEANS_ITERATIONS):
            _update_centroids(sample, _assign_points(sample, centroids), centroids)
        return centroids + origin

    def _assign_rows(self, members: Ints, centroids: Floats) -> Ints:
        assignments, shifted_centroids = [], centroids - centroids[0]
        for chunk in self._space.split_rows(members):
            points = self._get_points(chunk)
            points -= centroids[0]
            assignments.append(_assign_points(points, shifted_centroids))
        return np.concatenate(assignments)


def _assign_points(points: Floats, centroids: Floats) -> Ints:
    scores = points @ centroids.T
    scores -= np.einsum("ij,ij->i", centroids, centroids) / 2
    assignments: Ints = scores.argmax(axis=1)
    return assignments


@kernel
def _update_centroids(points: Floats, assignments: Ints, centroids: Floats) -> None:
    sums, counts = np.zeros(centroids.shape, np.float32), np.zeros(len(centroids), np.float32)
    for row in range(len(points)):
        cluster = assignments[row]
        counts[cluster] += 1
        for axis in range(points.shape[1]):
            sums[cluster, axis] += points[row, axis]
    for cluster in range(len(centroids)):
        for axis in range(points.shape[1] if counts[cluster] else 0):
            centroids[cluster, axis] = sums[cluster, axis] / counts[cluster]


@summing_kernel
def find_distance_cutoff(distances: Floats, sizes: Floats, row_count: float) -> np.float32:
    """Return the minimum distance within which `sizes` sum to `row_count`, or infinity."""
    # Non-negative floats sort like their bit patterns, so this bisects the bit patterns.
    bits = distances.view(np.int32)
    cutoff = np.empty(1, np.int32)
    low, high = 0, _FLOAT32_INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        middle_bits, total = np.int32(middle), np.float32(0)
        for index in range(len(bits)):
            total += sizes[index] if bits[index] <= middle_bits else np.float32(0)
        low, high = (low, middle) if total >= row_count else (middle + 1, high)
    cutoff[0] = high
    return np.float32(cutoff.view(np.float32)[0])


@kernel
def count_coarse_rows(max_scan_rows: float, tree_size: int, cell_count: int) -> float:
    """Return how many rows the probed coarse cells must hold, to choose `max_scan_rows` from."""
    return max(_COARSE_ROWS_PER_SCANNED_ROW * max_scan_rows, 2.0 * tree_size / cell_count)


@kernel
def _measure_nodes(
    nodes: Array, centroids: Floats, indices: Ints, query: Floats
) -> tuple[Floats, Floats]:
    """Return the squared distances to the centroids of the nodes `indices`, and their sizes."""
    distances, sizes = np.empty(len(indices), np.float32), np.empty(len(indices), np.float32)
    for position in range(len(indices)):
        distances[position] = compute_centroid_distance(centroids, indices[position], query)
        sizes[position] = nodes[indices[position]].size
    return distances, sizes


@kernel
def probe_leaves(
    nodes: Array, centroids: Floats, coarse_cells: Ints, query: Floats, max_scan_rows: float
) -> RoutingResult:
    """Find the nearest leaves of the nearest coarse cells, until they hold `max_scan_rows`."""
    distances, sizes = _measure_nodes(nodes, centroids, coarse_cells, query)
    coarse_rows = count_coarse_rows(max_scan_rows, nodes[0].size, len(coarse_cells))
    cutoff = find_distance_cutoff(distances, sizes, coarse_rows)
    leaf_list, unloaded_roots = [0][:0], [0][:0]
    for position in range(len(coarse_cells)):
        cell = nodes[coarse_cells[position]]
        if distances[position] > cutoff:
            continue
        if cell.span and cell.first_child < 0:
            unloaded_roots.append(coarse_cells[position])
            continue
        first_node = cell.first_child if cell.span else coarse_cells[position]
        for node in range(first_node, first_node + max(cell.span, 1)):
            if nodes[node].blocks:
                leaf_list.append(node)
    leaves = to_int_array(leaf_list)
    distances, sizes = _measure_nodes(nodes, centroids, leaves, query)
    cutoff = find_distance_cutoff(distances, sizes, max_scan_rows)
    probed = to_int_array([leaves[i] for i in range(len(leaves)) if distances[i] <= cutoff])
    return probed, np.zeros(len(probed)), to_int_array(unloaded_roots)
