"""Correspondences between two images' binary keypoint descriptors."""

import numpy as np

from eulerdb.arrays import Array, Doubles, Ints
from eulerdb.jit import kernel, popcount

_CODE_BITS = 128
_MAX_DISTANCE = 40  # Hamming distance, in bits
_RATIO_BINS = 16
_INDEX_MASK = 0xFFFF


@kernel
def match_descriptors(first_codes: Array, second_codes: Array) -> Ints:
    """Return a row (first index, second index, distance) for each mutual nearest neighbour.

    Rows are sorted by the ratio of the nearest distance to the second nearest, ascending.
    """
    low_words, high_words = second_codes[:, 0].copy(), second_codes[:, 1].copy()
    # Entries are `distance << 16 | index`, so that the argmin is a vectorizable minimum.
    forward = np.empty(len(first_codes), np.int64)
    backward = np.full(len(second_codes), 1 << 30)
    ratio_bins = np.full(len(first_codes), -1)
    for index in range(len(first_codes)):
        nearest = 1 << 30
        low, high = first_codes[index, 0], first_codes[index, 1]
        for other in range(len(low_words)):
            shifted = popcount(low ^ low_words[other]) + popcount(high ^ high_words[other]) << 16
            nearest = min(nearest, shifted | other)
            backward[other] = min(backward[other], shifted | index)
        forward[index] = nearest
        if nearest >> 16 <= _MAX_DISTANCE:
            runner_up = _CODE_BITS
            for other in range(len(low_words)):
                distance = popcount(low ^ low_words[other]) + popcount(high ^ high_words[other])
                is_nearest = other == nearest & _INDEX_MASK
                runner_up = min(runner_up, _CODE_BITS if is_nearest else distance)
            ratio_bins[index] = _RATIO_BINS * ((nearest >> 16) + 4) // (runner_up + 4)
    matches, count = np.empty((len(first_codes), 3), np.int64), 0
    for ratio_bin in range(_RATIO_BINS + 1):
        for index in range(len(first_codes)):
            other = forward[index] & _INDEX_MASK
            if ratio_bins[index] == ratio_bin and backward[other] & _INDEX_MASK == index:
                matches[count, 0], matches[count, 1] = index, other
                matches[count, 2] = forward[index] >> 16
                count += 1
    return matches[:count]


@kernel
def gather_frames(frames: Doubles, matches: Ints, column: int) -> Doubles:
    """Return `frames[matches[:, column]]`, which numba is slow to compile."""
    gathered = np.empty((len(matches), 4))
    for index in range(len(matches)):
        for field in range(4):
            gathered[index, field] = frames[matches[index, column], field]
    return gathered


@kernel
def count_colocated_keypoints(
    first_frames: Doubles,
    first_codes: Array,
    second_frames: Doubles,
    second_codes: Array,
    max_offset: float = 0.008,
    max_distance: int = 44,
) -> int:
    """Count the first image's keypoints that recur at the same position and scale in the second.

    The position is known, so a descriptor need not be the nearest one. This finds copies whose
    descriptors are degraded everywhere, as by a tiled watermark or a replaced background.
    Coordinates must be from 0 to 1, as stored keypoints are.
    """
    # A linked list of the second image's keypoints for each vertical strip of width `max_offset`.
    heads, links = np.full(int(1 / max_offset) + 3, -1), np.empty(len(second_frames), np.int64)
    for other in range(len(second_frames)):
        strip = int(second_frames[other, 0] / max_offset) + 1
        links[other], heads[strip] = heads[strip], other
    count = 0
    for index in range(len(first_frames)):
        x, y, sigma = first_frames[index, 0], first_frames[index, 1], first_frames[index, 2]
        is_colocated = False
        for strip in range(int(x / max_offset), int(x / max_offset) + 3):
            other = heads[strip]
            while other >= 0 and not is_colocated:
                dx, dy = second_frames[other, 0] - x, second_frames[other, 1] - y
                if dx * dx + dy * dy < max_offset**2:
                    distance = popcount(first_codes[index, 0] ^ second_codes[other, 0])
                    distance += popcount(first_codes[index, 1] ^ second_codes[other, 1])
                    scale_ratio = second_frames[other, 2] / sigma
                    is_colocated = distance <= max_distance and 0.7 < scale_ratio < 1.43
                other = links[other]
        count += is_colocated
    return count
