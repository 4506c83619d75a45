"""How many rows an IVF search must scan to reach a recall, measured with stored rows as queries."""

import math
from typing import Any

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats, Ints
from eulerdb.index.distances import replace_heap_top
from eulerdb.index.ivf import count_coarse_rows, find_distance_cutoff
from eulerdb.index.rows import Rows
from eulerdb.index.subtrees import Subtree
from eulerdb.index.tree import COARSE_SECTION
from eulerdb.index.tree_type import TreeType
from eulerdb.jit import kernel

# Stored as JSON: the tree's `size`, and for each of `ks` the `recalls` at the row counts `budgets`.
Calibration = dict[str, Any]

_QUERY_COUNT = 300
# More queries come from the newest rows. After drift, the mean over all rows hides their recall.
_RECENT_QUERY_COUNT = 100
_RECENT_FRACTION = 1 / 16
# They set the curves if their recall is below _DRIFT_RECALL where the mean is _REFERENCE_RECALL.
_REFERENCE_RECALL, _DRIFT_RECALL = 0.95, 0.92
# After drift, new rows concentrate in one region, which grows faster than the tree.
_DRIFT_GROWTH_RATE, _MAX_DRIFT_GROWTH = 8, 1.5
_CALIBRATED_KS = (10, 100, 1000)
_ROW_COUNT_STEP = 1.15
_MIN_CALIBRATED_ITEMS = 2048
_NON_L2_SHORTLIST = 8 * _CALIBRATED_KS[-1]
_MAX_NODES_PER_QUERY_BATCH = 20_000
# Rows inserted together often come from one photo or document, and find each other too easily.
_MAX_EXCLUDED_ADJACENT_ROWS = 512
# So do near-duplicates: the few neighbours before a jump in distance, or any before a large jump.
_MAX_NEAR_DUPLICATES = 32
_JUMP_RATIO, _LARGE_JUMP_RATIO = 1.25, 30
_MISS_RATE_MARGIN = 0.85  # the fraction of the permitted misses to aim for


def compute_min_scan_rows(tree_size: int) -> float:
    """Return the logarithmic threshold of Radhakrishnan and Anver Muhammed."""
    return 24 * math.log2(tree_size + 2)


def compute_max_scan_rows(
    calibration: Calibration | None, tree_size: int, k: int, recall: float
) -> float:
    """Return how many rows a search for `k` neighbours scans to reach `recall`."""
    if calibration is None:
        return math.inf
    target_recall, log_rows = 1 - _MISS_RATE_MARGIN * (1 - recall), np.log(calibration["budgets"])
    log_rows_by_k = []
    for curve in calibration["recalls"]:
        step = min(int(np.searchsorted(curve, target_recall)), len(curve) - 1)
        segment = slice(max(step - 1, 0), step + 1)
        log_rows_by_k.append(np.interp(target_recall, curve[segment], log_rows[segment]))
    ks = calibration["ks"]
    row_count = math.exp(np.interp(math.log(k), np.log(ks), log_rows_by_k)) * max(1, k / ks[-1])
    growth = max(1, tree_size / calibration["size"])
    if calibration.get("drifted"):
        growth = max(growth, min(1 + _DRIFT_GROWTH_RATE * (growth - 1), _MAX_DRIFT_GROWTH))
    return float(max(row_count * growth, compute_min_scan_rows(tree_size), 2 * k))


class RecallCalibrator:
    """Receives a new tree one part at a time, and then measures its recall curves."""

    def __init__(self, tree_type: TreeType, item_ids: Ints, sample: Rows, origin: Floats) -> None:
        """`item_ids` are all ids, sorted. Points are shifted by `origin` to keep float32 digits."""
        self._space, self._item_ids, self._origin = tree_type.space, item_ids, origin
        is_needed = tree_type.needs_calibration and len(item_ids) >= _MIN_CALIBRATED_ITEMS
        self._ks = [k for k in _CALIBRATED_KS if is_needed and k <= len(item_ids) // 8]
        rng, row_count = np.random.default_rng(0), len(sample.ids) if is_needed else 0
        uniform_rows = rng.permutation(row_count)[:_QUERY_COUNT]
        recent_rows = row_count - 1 - rng.permutation(math.ceil(_RECENT_FRACTION * row_count))
        query_rows = np.append(uniform_rows, recent_rows[:_RECENT_QUERY_COUNT])
        self._uniform_count = len(uniform_rows)
        self._queries = self._space.to_points(sample.values[query_rows])
        # An item's position in `item_ids` is its insertion order.
        self._query_positions = item_ids.searchsorted(sample.ids[query_rows])
        self._excluded_span = min(_MAX_EXCLUDED_ADJACENT_ROWS, len(item_ids) // 100)
        # A row for each query, and a column for each of its nearest neighbours so far.
        self._distances: Array = np.empty((len(query_rows), 0))
        self._leaf_ids: Array = np.empty((len(query_rows), 0), np.int64)
        self._positions: Array = np.empty((len(query_rows), 0), np.int64)
        self._nodes: list[Array] = []
        self._centroids: list[Floats] = []

    def add_subtree(self, rows: Rows, subtree: Subtree) -> None:
        if not self._ks:
            return
        self._nodes.append(subtree.nodes)
        self._centroids.append(subtree.bounds)
        if not len(rows.ids):
            return
        leaves, leaf_ids = subtree.nodes[subtree.nodes["children"] == 0], np.empty_like(rows.ids)
        leaf_ids[subtree.row_order] = np.repeat(leaves["id"], leaves["size"])
        distances, neighbours = self._find_neighbours(rows)
        tables = (
            np.hstack([self._distances, distances]),
            np.hstack([self._leaf_ids, leaf_ids[neighbours]]),
            np.hstack([self._positions, self._item_ids.searchsorted(rows.ids[neighbours])]),
        )
        nearest = tables[0].argsort(axis=1)[:, : self._ks[-1]]
        self._distances, self._leaf_ids, self._positions = (
            np.take_along_axis(table, nearest, 1) for table in tables
        )

    def compute_calibration(self) -> Calibration | None:
        """Return None if the tree is exact, or so small that a search scans it whole."""
        if not self._ks:
            return None
        size, nodes = len(self._item_ids), np.concatenate(self._nodes)
        order = nodes["id"].argsort()  # a new tree's ids count from 0, so they become indices
        nodes, centroids = nodes[order], np.concatenate(self._centroids)[order]
        centroids -= self._origin
        is_coarse, is_leaf = nodes["section"] == COARSE_SECTION, nodes["children"] == 0
        leaves = np.flatnonzero(is_leaf)
        cells = np.flatnonzero(is_coarse & ((nodes["span"] > 0) | is_leaf))
        leaf_cells = cells.searchsorted(np.where(is_coarse, nodes["id"], nodes["section"])[leaves])
        min_rows, sizes = compute_min_scan_rows(size), nodes["size"].astype(np.float32)
        step_count = math.ceil(math.log(size / min_rows, _ROW_COUNT_STEP)) + 1
        row_counts = min_rows * _ROW_COUNT_STEP ** np.arange(step_count)
        neighbour_leaves = leaves.searchsorted(self._exclude_near_duplicates())

        def measure_recalls(queries: Ints) -> Doubles:
            """Return the mean recall of `queries`, of shape (len(ks), len(row_counts))."""
            hit_counts = np.zeros((step_count, self._ks[-1]))
            for batch in np.array_split(queries, 1 + len(nodes) // _MAX_NODES_PER_QUERY_BATCH):
                distances = _compute_squared_distances(
                    self._queries[batch] - self._origin, centroids
                )
                hit_counts += _count_hits(
                    distances.take(cells, axis=1), sizes[cells],
                    distances.take(leaves, axis=1), sizes[leaves],
                    leaf_cells, neighbour_leaves[batch], row_counts, size,
                )  # fmt: skip
            return np.array([hit_counts[:, :k].mean(axis=1) / len(queries) for k in self._ks])

        query_sets = np.split(np.arange(len(self._queries)), [self._uniform_count])
        curves, recent_curves = map(measure_recalls, query_sets)
        has_drifted = np.interp(_REFERENCE_RECALL, curves[0], recent_curves[0]) < _DRIFT_RECALL
        if has_drifted:
            curves = np.minimum(curves, recent_curves)
        return {
            "size": size,
            "drifted": bool(has_drifted),
            "ks": self._ks,
            "budgets": row_counts.round().tolist(),
            "recalls": [np.maximum.accumulate(curve).round(4).tolist() for curve in curves],
        }

    def _exclude_near_duplicates(self) -> Ints:
        """Return the neighbours' leaf ids, without near-duplicates and the rows adjacent to them.

        A new query would have no such neighbours. The last remaining leaf pads each row.
        """
        all_leaf_ids = self._leaf_ids.copy()
        for distances, positions, leaf_ids in zip(self._distances, self._positions, all_leaf_ids):
            jumps = np.flatnonzero(distances[1:] > _JUMP_RATIO * distances[:-1]) + 1
            is_large = distances[jumps] > _LARGE_JUMP_RATIO * distances[jumps - 1]
            jumps = jumps[(jumps <= _MAX_NEAR_DUPLICATES) | is_large]
            if len(jumps):
                separations = np.abs(positions[:, None] - positions[: jumps[-1]]).min(axis=1)
                if len(remaining := leaf_ids[separations > self._excluded_span]):
                    leaf_ids[:] = np.pad(remaining, (0, len(leaf_ids) - len(remaining)), "edge")
        return all_leaf_ids

    def _find_neighbours(self, rows: Rows) -> tuple[Doubles, Ints]:
        """Matrix products find the nearest in L2. Other metrics re-rank a longer L2 shortlist."""
        space, metric = self._space, self._space.metric
        shortlist_size = (
            self._ks[-1]
            if metric.ranks_like_l2
            else min(_NON_L2_SHORTLIST, len(self._item_ids) // 2)
        )
        heaps = np.full((len(self._queries), shortlist_size), np.inf)
        heap_rows, positions = (
            np.zeros(heaps.shape, np.int64),
            self._item_ids.searchsorted(rows.ids),
        )
        scaled_queries, first_row = -2 * (self._queries - self._origin), 0
        for chunk in space.split_rows(rows.values):
            points = space.to_points(chunk)
            points -= self._origin
            _push_neighbours(
                scaled_queries @ points.T, np.einsum("ij,ij->i", points, points), first_row,
                positions, self._query_positions, self._excluded_span, heaps, heap_rows,
            )  # fmt: skip
            first_row += len(chunk)
        if metric.ranks_like_l2:
            query_norms = np.square(scaled_queries / 2).sum(axis=1)
            return np.sqrt(np.abs(heaps + query_norms[:, None])), heap_rows
        for heap, neighbours, query in zip(heaps, heap_rows, self._queries):
            distances = metric.compute_distances(rows.values[neighbours], query, np.ones(space.dim))
            heap[:] = np.where(heap < np.inf, distances, np.inf)
        return heaps, heap_rows


def _compute_squared_distances(queries: Floats, points: Floats) -> Floats:
    distances: Floats = (-2 * queries) @ points.T
    distances += np.einsum("ij,ij->i", points, points)
    distances += np.einsum("ij,ij->i", queries, queries)[:, None]
    np.abs(distances, out=distances)
    return distances


@kernel
def _push_neighbours(
    products: Floats,
    squared_norms: Floats,
    first_row: int,
    positions: Ints,
    query_positions: Ints,
    excluded_span: int,
    heaps: Doubles,
    heap_rows: Ints,
) -> None:
    for query in range(len(query_positions)):
        heap, rows, query_products = heaps[query], heap_rows[query], products[query]
        limit = np.float32(heap[0])
        for column in range(len(squared_norms)):
            distance, row = query_products[column] + squared_norms[column], first_row + column
            if distance < limit and abs(positions[row] - query_positions[query]) > excluded_span:
                replace_heap_top(heap, rows, np.float64(distance), row)
                limit = np.float32(heap[0])


@kernel
def _count_hits(
    cell_distances: Floats,
    cell_sizes: Floats,
    leaf_distances: Floats,
    leaf_sizes: Floats,
    leaf_cells: Ints,
    neighbour_leaves: Ints,
    row_counts: Doubles,
    tree_size: int,
) -> Ints:
    """Return, for each row count and rank, how many queries probe the leaf of that neighbour."""
    hit_counts = np.zeros((len(row_counts), neighbour_leaves.shape[1]), np.int64)
    distances, sizes = np.empty_like(leaf_sizes), np.empty_like(leaf_sizes)
    for query in range(len(neighbour_leaves)):
        is_complete = False
        for step in range(len(row_counts)):
            cell_cutoff = leaf_cutoff = np.float32(np.inf)
            if not is_complete:
                coarse_rows = count_coarse_rows(row_counts[step], tree_size, len(cell_sizes))
                cell_cutoff = find_distance_cutoff(cell_distances[query], cell_sizes, coarse_rows)
                count = 0
                for leaf in range(len(leaf_sizes)):
                    distances[count], sizes[count] = leaf_distances[query, leaf], leaf_sizes[leaf]
                    count += cell_distances[query, leaf_cells[leaf]] <= cell_cutoff
                leaf_cutoff = find_distance_cutoff(
                    distances[:count], sizes[:count], row_counts[step]
                )
            is_complete = True
            for rank in range(neighbour_leaves.shape[1]):
                leaf = neighbour_leaves[query, rank]
                is_probed = (
                    cell_distances[query, leaf_cells[leaf]] <= cell_cutoff
                    and leaf_distances[query, leaf] <= leaf_cutoff
                )
                hit_counts[step, rank] += is_probed
                is_complete = is_complete and is_probed
    return hit_counts
