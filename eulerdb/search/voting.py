"""Keypoint voting: each keypoint of a query votes for the images of its nearest neighbours."""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles, Ints, split_by_weight
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.features.keypoints import BinaryKeypoints
from eulerdb.index import binary_ivf, blocks, codecs
from eulerdb.index.scan import scan_leaves_batch

_MAX_QUERY_KEYPOINTS = 200  # the best ones, each of which also votes as its mirror image
_SCAN_ROWS_PER_KEYPOINT = 250
_FULL_SCAN_BATCH_BLOCKS = 2048
_BASE_NEIGHBOUR_COUNT = 8
_MAX_EXPECTED_COPIES = 200
_MAX_HAMMING_DISTANCE = 34.0
_VOTE_DISTANCE_SCALE = 18.0


def rank_by_votes(
    reader: IndexReader,
    snapshot: IndexSnapshot,
    keypoints: BinaryKeypoints,
    expected_copies: int,
    full_scan: bool,
) -> tuple[Ints, Ints]:
    """Return `(item_ids, is_mirrored)`, sorted by descending vote score.

    Each keypoint votes for enough neighbours that `expected_copies` of one image all get its vote.
    """
    count = min(len(keypoints.codes), _MAX_QUERY_KEYPOINTS)
    codes = np.concatenate([keypoints.codes[:count], keypoints.mirror_horizontally().codes[:count]])
    neighbour_count = _BASE_NEIGHBOUR_COUNT + min(expected_copies, _MAX_EXPECTED_COPIES)
    ids, distances = _find_neighbours(reader, snapshot, codes, neighbour_count, full_scan)
    # A keypoint that matches many rows carries little information, and votes once for each image.
    weights = np.exp(-((distances / _VOTE_DISTANCE_SCALE) ** 2))
    weights *= np.sqrt(weights / weights.sum(axis=1, keepdims=True))
    votes = 2 * ids + (np.arange(len(ids)) >= count)[:, None]  # the low bit says mirrored
    votes[np.triu(ids[:, :, None] == ids[:, None], 1).any(axis=1)] = 0
    candidates, indices = np.unique(votes, return_inverse=True)
    scores = np.bincount(indices.ravel(), weights.ravel(), len(candidates))
    order = np.argsort(-scores, kind="stable")
    order = order[candidates[order] > 1]  # id 0 marks an unused or repeated neighbour
    return candidates[order] // 2, candidates[order] % 2


def _find_neighbours(
    reader: IndexReader, snapshot: IndexSnapshot, codes: Array, k: int, full_scan: bool
) -> tuple[Ints, Doubles]:
    tree, pending_blocks = snapshot.tree, snapshot.pending_blocks
    points = np.unpackbits(codes.view(np.uint8), axis=1).astype(np.float32)
    ids, distances = (
        np.zeros((len(codes), k), np.int64),
        np.full((len(codes), k), _MAX_HAMMING_DISTANCE),
    )
    probes, max_scan_rows = (
        (codes[:1], math.inf) if full_scan else (codes, float(_SCAN_ROWS_PER_KEYPOINT))
    )
    probed_leaves, leaf_ends = reader.route_query(
        snapshot,
        binary_ivf.probe_leaves_batch,
        tree.coarse_cells,
        tree.leaf_sizes,
        probes,
        max_scan_rows,
    )
    all_leaves, positions = np.unique(probed_leaves, return_inverse=True)
    reader.trace_leaves(snapshot, "scan" if full_scan else "probe", all_leaves)
    # A query reads leaves all over the tree, so a large tree would only flush the cache.
    tree_bytes = tree.size * blocks.get_row_bytes(codecs.BITS, snapshot.space.dim)
    read_leaves = (
        reader.load_leaves if tree_bytes < 2 * reader.leaf_cache_capacity else reader.fetch_leaves
    )
    block_counts = tree.nodes["blocks"][all_leaves]
    for batch in (
        split_by_weight(block_counts, _FULL_SCAN_BATCH_BLOCKS) if full_scan else [slice(None)]
    ):
        leaves = all_leaves[batch]
        data, offsets = read_leaves(snapshot, leaves)
        if full_scan:
            positions = np.tile(np.arange(len(leaves)), len(codes))
            leaf_ends = len(leaves) * np.arange(1, len(codes) + 1)
        scan_leaves_batch(
            data, offsets[positions], tree.nodes, leaves[positions], leaf_ends,
            pending_blocks, snapshot.tombstones, points, snapshot.axis_weights, ids, distances,
        )  # fmt: skip
        pending_blocks = pending_blocks[:0]
    return ids, distances
