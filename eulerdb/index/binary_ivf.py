"""The IVF index of keypoints. Its centroids are 128-bit codes, so that routing only counts bits."""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats, Ints
from eulerdb.index.blocks import count_rows_per_block
from eulerdb.index.distances import compute_hamming_distances, find_nearest_centroid
from eulerdb.index.ivf import IVF, KMeansSplitter, count_coarse_rows
from eulerdb.index.routing import to_int_array
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.index.tree_type import Splitter, TreeType
from eulerdb.jit import kernel, leaf_kernel

_CODE_WORDS = 2
_DISTANCE_COUNT = 64 * _CODE_WORDS + 1
_KMAJORITY_ITERATIONS = 4
_TRAINING_ROWS_PER_CENTROID = 64
# A query has hundreds of keypoints, and a new client must read the subtree of each.
_SUBTREE_SIZE_DIVISOR = 4


class BinaryIVF(IVF):
    needs_calibration = False

    def __init__(self, space: VectorSpace) -> None:
        super().__init__(space)
        self.bounds_width = _CODE_WORDS

    def create_splitter(self, rows: Rows, tree_size: int) -> Splitter:
        # A few matched keypoints identify an image, so leaves can be larger than for vectors.
        leaf_rows = count_rows_per_block(self.space, rows) // 2
        subtree_rows = math.isqrt(tree_size * leaf_rows) // _SUBTREE_SIZE_DIVISOR
        return KMajoritySplitter(self.space, rows, leaf_rows, subtree_rows)

    def create_root_bounds(self, sample: Rows) -> Floats:
        return TreeType.create_root_bounds(self, sample)


class KMajoritySplitter(KMeansSplitter):
    """k-means for packed codes: each bit of a centroid is the majority bit of its rows."""

    def _train_centroids(self, shuffled_members: Ints, count: int) -> Floats:
        sample = self._get_points(shuffled_members[: _TRAINING_ROWS_PER_CENTROID * count])
        centroids = sample[:count].copy()
        for _ in range(_KMAJORITY_ITERATIONS):
            _update_centroids(sample, _assign_codes(sample, centroids), centroids)
        return centroids

    def _assign_rows(self, members: Ints, centroids: Floats) -> Ints:
        return _assign_codes(self._get_points(members), centroids)


@kernel
def _assign_codes(codes: Array, centroids: Array) -> Ints:
    assignments = np.empty(len(codes), np.int64)
    for row in range(len(codes)):
        assignments[row] = find_nearest_centroid(centroids, codes[row])
    return assignments


@kernel
def _update_centroids(codes: Array, assignments: Ints, centroids: Array) -> None:
    votes, low_bit = np.zeros((len(centroids), _CODE_WORDS, 64), np.int64), np.uint64(1)
    for row in range(len(codes)):
        for word in range(_CODE_WORDS):
            code, word_votes = codes[row, word], votes[assignments[row], word]
            for bit in range(64):
                word_votes[bit] += 2 * np.int64(code >> np.uint64(bit) & low_bit) - 1
    for cluster in range(len(centroids)):
        for word in range(_CODE_WORDS):
            for bit in range(64):
                mask, margin = low_bit << np.uint64(bit), votes[cluster, word, bit]
                if margin and (margin > 0) != bool(centroids[cluster, word] & mask):
                    centroids[cluster, word] ^= mask


@kernel
def probe_leaves_batch(
    nodes: Array,
    centroids: Array,
    coarse_cells: Ints,
    leaf_sizes: Floats,
    queries: Array,
    max_scan_rows: float,
) -> tuple[Ints, Ints, Ints]:
    """`ivf.probe_leaves` for many codes.

    Return the concatenated leaves, the end of each query's leaves, and the unloaded roots.
    `leaf_sizes` repeats a column of `nodes`, whose wide records would fill the CPU cache.
    """
    cell_count = len(coarse_cells)
    cell_centroids = np.empty((cell_count, _CODE_WORDS), centroids.dtype)
    cell_sizes = np.empty(cell_count, np.float32)
    for cell, index in enumerate(coarse_cells):
        cell_centroids[cell, 0], cell_centroids[cell, 1] = centroids[index, 0], centroids[index, 1]
        cell_sizes[cell] = nodes[index].size
    coarse_rows = count_coarse_rows(max_scan_rows, nodes[0].size, cell_count)
    leaves, leaf_ends = [0][:0], np.empty(len(queries), np.int64)
    is_unloaded, histogram = np.zeros(cell_count, np.bool_), np.empty(_DISTANCE_COUNT)
    cell_distances, distances = np.empty(cell_count), np.empty(len(nodes))
    for query_index, query in enumerate(queries):
        compute_hamming_distances(cell_centroids, query, cell_distances)
        histogram[:] = 0
        _add_to_histogram(cell_distances, cell_sizes, histogram)
        cutoff, position, node_ranges = _find_cutoff(histogram, coarse_rows), 0, [(0, 0)][:0]
        histogram[:] = 0
        for cell in range(cell_count):
            if cell_distances[cell] <= cutoff:
                node = nodes[coarse_cells[cell]]
                if node.span and node.first_child < 0:
                    is_unloaded[cell] = True
                    continue
                start = node.first_child if node.span else coarse_cells[cell]
                end = start + max(node.span, 1)
                compute_hamming_distances(centroids[start:end], query, distances[position:])
                _add_to_histogram(distances[position:], leaf_sizes[start:end], histogram)
                node_ranges.append((start, end))
                position += end - start
        cutoff, position = _find_cutoff(histogram, max_scan_rows), 0
        for start, end in node_ranges:
            for index in range(start, end):
                if distances[position] <= cutoff and leaf_sizes[index]:
                    leaves.append(index)
                position += 1
        leaf_ends[query_index] = len(leaves)
    unloaded_roots = [coarse_cells[cell] for cell in range(cell_count) if is_unloaded[cell]]
    return to_int_array(leaves), leaf_ends, to_int_array(unloaded_roots)


@leaf_kernel
def _add_to_histogram(distances: Doubles, sizes: Floats, histogram: Doubles) -> None:
    for index in range(len(sizes)):
        histogram[np.uint8(distances[index])] += sizes[index]


@leaf_kernel
def _find_cutoff(histogram: Doubles, row_count: float) -> int:
    """`ivf.find_distance_cutoff`, from a histogram of row counts by integer distance."""
    total = 0.0
    for distance in range(len(histogram)):
        total += histogram[distance]
        if total >= row_count:
            return distance
    return len(histogram)
