"""Scanning the blocks of leaves for the rows nearest to a query."""

from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Array, Bytes, Doubles, Floats, Ints
from eulerdb.index import blocks, codecs
from eulerdb.index.distances import (
    build_power_table,
    compute_lp_distances,
    pack_bits,
    replace_heap_top,
)
from eulerdb.index.rows import MAX_INLINE_KEY_BYTES
from eulerdb.jit import kernel, leaf_kernel, prefetch

_NEXT_LEAF_PREFETCH_BYTES = 1536


class Candidates(NamedTuple):
    """Rows that may belong to a result. Each exact distance lies between `lower` and `upper`."""

    ids: Ints
    lower: Doubles
    upper: Doubles
    inline_keys: Bytes  # one row each, padded with NUL

    def concatenate(self, other: Candidates) -> Candidates:
        columns: tuple[Array, ...] = self
        other_columns: tuple[Array, ...] = other
        return Candidates(*(np.concatenate(pair) for pair in zip(columns, other_columns)))

    def take(self, selection: Array | slice) -> Candidates:
        ids, lower, upper, inline_keys = self
        return Candidates(
            ids[selection], lower[selection], upper[selection], inline_keys[selection]
        )


@kernel
def scan_leaves(
    leaf_data: Bytes,
    leaf_offsets: Ints,
    nodes: Array,
    node_bounds: Floats,
    leaves: Ints,
    min_distances: Doubles,
    pending_blocks: Bytes,
    tombstones: Ints,
    query: Floats,
    weights_and_box: Doubles,
    p: float,
    k: int,
    radius: float,
    error_factor: float,
) -> tuple[Ints, Doubles, Doubles, Bytes, bool]:
    """Find the rows that may be among the `k` nearest within `radius`. `k=0` sets no limit.

    Leaf `leaves[i]` starts at `leaf_data[leaf_offsets[i]]`, and none of its rows is nearer than
    `min_distances[i]`. The sorted ids `tombstones` are skipped in leaves, but not in
    `pending_blocks`. `weights_and_box` holds the weight of each axis, optionally followed by the
    two corners of a box that rows must lie in. The distance to a lossy code is assumed to be
    within `error_factor` times its reconstruction error.

    Return the fields of `Candidates`, and whether all distances are exact.
    """
    dim, weights = len(query), weights_and_box[0]
    heap, heap_ids = np.full(max(k, 1), radius), np.empty(max(k, 1), np.int64)
    power_table, query_words = build_power_table(query, p), pack_bits(query)
    distances, errors = np.empty((2, blocks.MAX_BLOCK_BYTES // 8))
    scratch = np.empty((2, dim), np.float32)
    matches = [(0, 0.0, 0.0, 0, 0, 0)][:0]  # an empty list whose type numba can infer
    for index in range(-1 if len(pending_blocks) else 0, len(leaves)):  # -1: the pending blocks
        if index >= 0 and min_distances[index] > heap[0]:
            continue
        if 0 <= index < len(leaves) - 1:
            for line in range(0, _NEXT_LEAF_PREFETCH_BYTES, 64):
                prefetch(leaf_data, leaf_offsets[index + 1] + line)
        data = pending_blocks if index < 0 else leaf_data
        leaf = 0 if index < 0 else leaves[index]
        offset = 0 if index < 0 else leaf_offsets[index]
        for _ in range(len(pending_blocks) if index < 0 else nodes[leaf].blocks):
            if offset == len(data):
                break
            row_count, codec_id, parameters, codes_offset, key_lengths, end = blocks.read_layout(
                data, offset, dim
            )
            is_lossy = codecs.is_lossy(codec_id)
            code_bytes = codecs.get_code_bytes(codec_id, dim)
            codes = data[codes_offset:key_lengths].reshape(row_count, code_bytes)
            if is_lossy:
                codecs.estimate_code_distances(
                    codes, codec_id, data[parameters:codes_offset].view(np.float32),
                    node_bounds[leaf], query, weights, p, error_factor, scratch, distances, errors,
                )  # fmt: skip
            else:
                codecs.compute_code_distances(
                    codes, codec_id, query, query_words, weights_and_box, p, power_table, distances
                )
            if not _has_row_within(distances, errors, row_count, is_lossy, heap[0]):
                offset = end
                continue
            vectors_offset = blocks.read_full_precision_offset(data, offset) if is_lossy else 0
            key_end = key_lengths + row_count
            for row in range(row_count):
                error = errors[row] if is_lossy else 0.0
                key_length = int(np.int64(data[key_lengths + row]))
                key_end += key_length
                lower, upper = distances[row] - error, distances[row] + error
                if lower <= heap[0]:
                    item_id = blocks.read_item_id(data, offset, row)
                    if index >= 0 and _contains_sorted(tombstones, item_id):
                        continue
                    # A negated offset refers to the pending blocks.
                    key_offset = key_length - key_end if index < 0 else key_end - key_length
                    vector_offset = vectors_offset + 4 * dim * row if vectors_offset else 0
                    matches.append((item_id, lower, upper, key_offset, key_length, vector_offset))
                    if k and upper < heap[0]:
                        replace_heap_top(heap, heap_ids, upper, item_id)
            offset = end
    if k:
        matches = [match for match in matches if match[1] <= heap[0]]
    ids = np.empty(len(matches), np.int64)
    inline_keys = np.zeros((len(matches), MAX_INLINE_KEY_BYTES), np.uint8)
    lowers, uppers, is_exact = np.empty(len(matches)), np.empty(len(matches)), True
    for row in range(len(matches)):
        ids[row], lowers[row], uppers[row], key_offset, key_length, vector_offset = matches[row]
        if vector_offset:
            vector = leaf_data[vector_offset : vector_offset + 4 * dim].view(np.float32)
            compute_lp_distances(vector.reshape(1, dim), query, weights, p, power_table, distances)
            lowers[row] = uppers[row] = distances[0]
        is_exact = is_exact and lowers[row] == uppers[row]
        for byte in range(key_length):
            inline_keys[row, byte] = (
                pending_blocks[byte - key_offset]
                if key_offset < 0
                else leaf_data[key_offset + byte]
            )
    return ids, lowers, uppers, inline_keys, is_exact


@kernel
def scan_leaves_batch(
    leaf_data: Bytes,
    leaf_offsets: Ints,
    nodes: Array,
    leaves: Ints,
    leaf_ends: Ints,
    pending_blocks: Bytes,
    tombstones: Ints,
    queries: Floats,
    weights: Doubles,
    heap_ids: Ints,
    heaps: Doubles,
) -> None:
    """Push the nearest binary codes of query i into the max-heap `heaps[i]`, `heap_ids[i]`.

    The leaves of query i are `leaves[leaf_ends[i - 1] : leaf_ends[i]]`.
    """
    min_distances, no_bounds = np.zeros(len(leaves)), np.empty((0, 0), np.float32)
    for index in range(len(queries)):
        part = slice(leaf_ends[index - 1] if index else 0, leaf_ends[index])
        ids, distances, _, _, _ = scan_leaves(
            leaf_data, leaf_offsets[part], nodes, no_bounds, leaves[part], min_distances,
            pending_blocks, tombstones, queries[index], weights, 1.0, heap_ids.shape[1],
            heaps[index, 0], 1.0,
        )  # fmt: skip
        for row in range(len(ids)):
            if distances[row] < heaps[index, 0]:
                replace_heap_top(heaps[index], heap_ids[index], distances[row], ids[row])


@kernel
def select_top_k(
    order: Ints, ids: Ints, distances: Doubles, inline_keys: Bytes, k: int, radius: float
) -> tuple[Ints, Doubles, Bytes, bool]:
    """Select the first `k` rows of `order` within `radius`, breaking ties by ascending id.

    Return their ids, their distances, their inline keys joined by NUL, and whether each has one.
    """
    count = 0
    while count < (min(k, len(order)) if k else len(order)) and distances[order[count]] <= radius:
        tie_end = count + 1
        while tie_end < len(order) and distances[order[tie_end]] == distances[order[count]]:
            tie_end += 1
        stride = tie_end - count
        while stride > 1:  # Shellsort
            stride = max(1, stride * 4 // 9)
            for unsorted in range(count + stride, tie_end):
                row, index = order[unsorted], unsorted
                while index >= count + stride and ids[order[index - stride]] > ids[row]:
                    order[index] = order[index - stride]
                    index -= stride
                order[index] = row
        count = min(tie_end, k) if k else tie_end
    top_ids, top_distances = np.empty(count, np.int64), np.empty(count)
    joined_keys = np.empty(count * (inline_keys.shape[1] + 1), np.uint8)
    used_bytes, has_all_keys = 0, True
    for index in range(count):
        row, length = order[index], 0
        top_ids[index], top_distances[index] = ids[row], distances[row]
        while length < inline_keys.shape[1] and inline_keys[row, length]:
            joined_keys[used_bytes + length] = inline_keys[row, length]
            length += 1
        joined_keys[used_bytes + length] = 0
        used_bytes, has_all_keys = used_bytes + length + 1, has_all_keys and length > 0
    return top_ids, top_distances, joined_keys[: max(used_bytes - 1, 0)], has_all_keys


@kernel
def _has_row_within(
    distances: Doubles, errors: Doubles, row_count: int, is_lossy: bool, radius: float
) -> bool:
    has_row = False
    for row in range(row_count):
        has_row |= (distances[row] - errors[row] if is_lossy else distances[row]) <= radius
    return has_row


@leaf_kernel
def _contains_sorted(values: Ints, value: int) -> bool:
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if values[middle] < value else (low, middle)
    return bool(low < len(values) and values[low] == value)
