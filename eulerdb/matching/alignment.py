"""Transform hypotheses for a pair of images, from their keypoints alone."""

from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles, Ints
from eulerdb.features.keypoints import BinaryKeypoints
from eulerdb.matching.descriptors import count_colocated_keypoints, gather_frames, match_descriptors
from eulerdb.matching.homography import estimate_homography

MIRROR = np.diag([-1.0, 1, 1])
_MIN_INLIERS = 5
_MIN_COLOCATED = 4
_IDENTITY_TOLERANCE = 0.02


class Alignment(NamedTuple):
    """A `transform` from the first image to the second, which includes any mirroring.

    `source` and `target` are the frames of all descriptor matches, outliers included, and
    `distances` their Hamming distances. If `is_mirrored`, `source` has x negated.
    """

    transform: Doubles
    inlier_count: int
    is_mirrored: bool
    source: Doubles
    target: Doubles
    distances: Ints


def align_keypoints(
    first: BinaryKeypoints, second: BinaryKeypoints, is_mirrored: bool
) -> list[Alignment]:
    """Return the hypotheses worth verifying: the consensus of the matches, and the identity."""
    keypoints = first.mirror_horizontally() if is_mirrored else first
    matches = match_descriptors(keypoints.codes, second.codes)
    source = gather_frames(keypoints.frames, matches, 0)
    target = gather_frames(second.frames, matches, 1)
    transform, inlier_count = estimate_homography(source, target)
    hypotheses = []
    if inlier_count >= _MIN_INLIERS:
        hypotheses.append((transform @ MIRROR if is_mirrored else transform, inlier_count))
    if not is_mirrored and not np.abs(transform - np.eye(3)).max() < _IDENTITY_TOLERANCE:
        colocated_count = count_colocated_keypoints(*first, *second)
        if colocated_count >= max(_MIN_COLOCATED, inlier_count // 4):
            hypotheses.append((np.eye(3), colocated_count))
    distances = matches[:, 2].copy()
    return [
        Alignment(hypothesis, count, is_mirrored, source, target, distances)
        for hypothesis, count in hypotheses
    ]
