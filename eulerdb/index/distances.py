"""Kernels for the distances from one point to many rows."""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats, Ints
from eulerdb.features.spec import MAX_KDTREE_DIM
from eulerdb.jit import kernel, leaf_kernel, popcount, prefetch, summing_kernel

_MIN_FLOAT32_SQUARE = 1e-25  # a smaller sum of squares has lost digits to underflow
_PREFETCH_DISTANCE_BYTES = 2048
_MAX_INTEGER_POWER = 64


@leaf_kernel
def prefetch_rows(rows: Array, row: int) -> None:
    """Leaves are too short for the hardware prefetcher to detect a sequential read."""
    row_bytes = rows.shape[1] * rows.itemsize
    for line in range(0, row_bytes, 64):
        prefetch(rows, row * row_bytes + line + _PREFETCH_DISTANCE_BYTES)


@summing_kernel
def compute_squared_l2(rows: Array, row: int, point: Floats) -> np.float32:
    total = np.float32(0)
    for axis in range(len(point)):
        difference = np.float32(rows[row, axis]) - point[axis]
        total += difference * difference
    return total


@leaf_kernel
def compute_centroid_distance(centroids: Floats, row: int, point: Floats) -> np.float32:
    """Return the squared L2 distance, which for packed 128-bit points is the Hamming distance."""
    if point.itemsize == 8:
        low, high = np.uint64(centroids[row, 0]), np.uint64(centroids[row, 1])
        bit_count = popcount(low ^ np.uint64(point[0])) + popcount(high ^ np.uint64(point[1]))
        return np.float32(bit_count)
    return compute_squared_l2(centroids, row, point)


@leaf_kernel
def find_nearest_centroid(centroids: Floats, point: Floats) -> int:
    """Return the index of the nearest centroid, and the lowest index in a tie."""
    if point.itemsize == 8:
        words, best = centroids.reshape(centroids.size), 1 << 62
        low, high = np.uint64(point[0]), np.uint64(point[1])
        for row in range(len(centroids)):  # a plain minimum over a fixed width vectorises
            low_bits = popcount(np.uint64(words[2 * row]) ^ low)
            best = min(
                best, (low_bits + popcount(np.uint64(words[2 * row + 1]) ^ high)) << 32 | row
            )
        return best & 0xFFFFFFFF
    best, min_distance = 0, np.float32(np.inf)
    for row in range(len(centroids)):
        distance = compute_squared_l2(centroids, row, point)
        if distance < min_distance:
            best, min_distance = row, distance
    return best


@summing_kernel
def _compute_l1(rows: Array, row: int, point: Floats) -> np.float32:
    total = np.float32(0)
    for axis in range(len(point)):
        total += abs(np.float32(rows[row, axis]) - point[axis])
    return total


@leaf_kernel
def compute_weighted_lp(rows: Array, row: int, point: Floats, weights: Doubles, p: float) -> float:
    """Return the weighted Lp distance of one row, in double precision."""
    maximum = total = square_sum = 0.0
    for axis in range(len(point)):
        difference = abs(np.float64(rows[row, axis]) - point[axis]) * weights[axis]
        maximum, total = max(maximum, difference), total + difference
        square_sum += difference * difference
    if p == 2:
        return math.sqrt(square_sum)
    if p == 1 or maximum == 0:
        return total
    if p == math.inf:
        return maximum
    total = 0.0
    for axis in range(len(point)):  # relative to the maximum, so that no power overflows
        ratio = abs(np.float64(rows[row, axis]) - point[axis]) * weights[axis] / maximum
        total += ratio ** int(p) if p < _MAX_INTEGER_POWER and p == int(p) else ratio**p
    return float(maximum * total ** (1 / p))


@kernel
def build_power_table(query: Floats, p: float) -> Doubles:
    """Return Radhakrishnan's lookup table of |a − b|^p, or an empty one where it would not help."""
    is_usable = 1 < p < _MAX_INTEGER_POWER and p != 2 and len(query) > MAX_KDTREE_DIM
    for value in query:
        is_usable = is_usable and 0 <= value <= 255 and value == int(value)
    table = np.empty(256 if is_usable else 0)
    for difference in range(len(table)):
        table[difference] = float(difference) ** p
    return table


@leaf_kernel
def compute_lp_distances(
    rows: Array, query: Floats, weights: Doubles, p: float, power_table: Doubles, out: Doubles
) -> None:
    """Write each row's distance to `out`. Above MAX_KDTREE_DIM dimensions, `weights` must be 1."""
    is_wide = len(query) > MAX_KDTREE_DIM
    if is_wide and p == 2:
        for row in range(len(rows)):
            prefetch_rows(rows, row)
            out[row] = compute_squared_l2(rows, row, query)
        for row in range(len(rows)):
            if out[row] < _MIN_FLOAT32_SQUARE:
                out[row] = compute_weighted_lp(rows, row, query, weights, p)
            else:
                out[row] = math.sqrt(out[row])
    elif p == 2:
        for row in range(len(rows)):
            out[row] = 0
        for axis in range(len(query)):
            for row in range(len(rows)):
                difference = (np.float64(rows[row, axis]) - query[axis]) * weights[axis]
                out[row] += difference * difference
        for row in range(len(rows)):
            out[row] = math.sqrt(out[row])
    elif is_wide and p == 1:
        for row in range(len(rows)):
            out[row] = _compute_l1(rows, row, query)
    elif len(power_table) and rows.itemsize == 1:
        for row in range(len(rows)):
            total = 0.0
            for axis in range(len(query)):
                total += power_table[abs(np.int64(rows[row, axis]) - np.int64(query[axis]))]
            out[row] = total ** (1 / p)
    else:
        for row in range(len(rows)):
            out[row] = compute_weighted_lp(rows, row, query, weights, p)


@leaf_kernel
def exclude_outside_box(rows: Array, weights_and_box: Doubles, distances: Doubles) -> None:
    """Set the distance of each row outside the box to NaN, if `weights_and_box` has a box."""
    for row in range(len(rows) if len(weights_and_box) > 1 else 0):
        is_inside = True
        for axis in range(weights_and_box.shape[1]):
            value = rows[row, axis]
            is_inside &= (weights_and_box[1, axis] <= value) & (value <= weights_and_box[2, axis])
        distances[row] = distances[row] if is_inside else math.nan


@kernel
def pack_bits(point: Floats) -> Array:
    packed = np.zeros((len(point) + 63) // 64 * 8, np.uint8)
    for axis in range(len(point)):
        packed[axis >> 3] |= (128 >> (axis & 7)) * (point[axis] != 0)
    return packed.view(np.uint64)


@leaf_kernel
def compute_hamming_distances(rows: Array, query_words: Array, out: Doubles) -> None:
    if len(query_words) == 2:  # keypoints: a fixed width lets the loop over rows vectorise
        words, low, high = rows.reshape(rows.size), query_words[0], query_words[1]
        for row in range(len(rows)):
            out[row] = popcount(words[2 * row] ^ low) + popcount(words[2 * row + 1] ^ high)
        return
    for row in range(len(rows)):
        total = 0
        for word in range(len(query_words)):
            total += popcount(rows[row, word] ^ query_words[word])
        out[row] = total


@leaf_kernel
def replace_heap_top(distances: Doubles, ids: Ints, distance: float, row_id: int) -> None:
    """Replace the largest entry of a max-heap, which is held in two parallel arrays."""
    index = 0
    while 2 * index + 1 < len(distances):
        child = 2 * index + 1
        if child + 1 < len(distances) and distances[child + 1] > distances[child]:
            child += 1
        if distances[child] <= distance:
            break
        distances[index], ids[index] = distances[child], ids[child]
        index = child
    distances[index], ids[index] = distance, row_id
