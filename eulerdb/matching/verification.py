"""Whether two images are copies of one picture, variants of one scene, or neither."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles
from eulerdb.matching.alignment import Alignment, align_keypoints
from eulerdb.matching.cell_statistics import compute_cell_weights
from eulerdb.matching.classifier import COPY_THRESHOLD, MatchRelation, classify_match
from eulerdb.matching.geometry import (
    compute_area,
    compute_jacobian,
    find_overlap,
    invert_transform,
    transform_points,
)
from eulerdb.matching.image import MatchImage
from eulerdb.matching.photometric import CELL_SIDE
from eulerdb.matching.registration import Registration, register_images
from eulerdb.matching.resized import compute_resize_error
from eulerdb.matching.statistics import MatchStatistics, compute_match_statistics

MIN_VARIANT_INLIERS = 6
_MIN_COPY_OVERLAP = 0.2  # share of the area of at least one of the images
_MIN_TEXTURE = 6.0  # textured cells, below which the classifier has too little evidence of a copy
_MAX_TINY_SIDE = 64  # the classifier is not trained on images this small
_MAX_VARIANT_SCORE = COPY_THRESHOLD - 0.001
_BOUNDS_QUANTILE = 0.02


class Match(NamedTuple):
    """How a first image relates to a second. Coordinates are normalized: see MatchImage.

    `score` is the confidence in `copy`, and is at least 0.5 exactly for copies. `difference` is
    0 for equal pixels and 1 for uncorrelated ones. `transform` leads from the first image to the
    second. `first_polygon` and `second_polygon` are the region that both frames contain, and
    `agreeing_polygon` bounds the part of it whose pixels agree, in the second image.
    """

    relation: MatchRelation
    score: float
    difference: float
    transform: Doubles
    first_polygon: Doubles
    second_polygon: Doubles
    agreeing_polygon: Doubles

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.transform) < 0)

    @property
    def rotation(self) -> int:
        """Degrees counterclockwise by which the first image is the second, after any mirroring."""
        x, y = self.second_polygon.mean(axis=0).tolist()
        ux, uy, vx, vy = compute_jacobian(invert_transform(self.transform), x, y)
        sign = -1 if self.mirrored else 1
        return round(math.degrees(math.atan2(uy - sign * vx, sign * ux + vy))) % 360


def match_images(first: MatchImage, second: MatchImage) -> Match | None:
    """Try the plain and the mirrored alignment, and the comparison without keypoints."""
    alignments = [
        alignment
        for is_mirrored in (False, True)
        for alignment in align_keypoints(first.keypoints, second.keypoints, is_mirrored)
    ]
    return verify_pair(first, second, alignments, try_resized=True)


def verify_pair(
    first: MatchImage, second: MatchImage, alignments: Iterable[Alignment], try_resized: bool
) -> Match | None:
    """Return the first copy among `alignments`, by descending inlier count, or else a variant.

    With `try_resized`, a pair whose texture does not decide is compared by its colours.
    """
    variant, is_tiny = None, min(max(first.size), max(second.size)) <= _MAX_TINY_SIDE
    for alignment in sorted(alignments, key=lambda alignment: -alignment.inlier_count):
        if not (measured := measure_alignment(first, second, alignment)):
            continue
        registration, statistics = measured
        relation, score = classify_match(statistics)
        has_texture = statistics.fine.log_texture >= math.log(_MIN_TEXTURE)
        overlap = registration.overlap
        overlap = overlap.swap_images() if registration.is_swapped else overlap
        first_share = compute_area(overlap.first_polygon) / first.area
        second_share = compute_area(overlap.second_polygon) / second.area
        if relation == "copy" and not (
            has_texture and max(first_share, second_share) >= _MIN_COPY_OVERLAP
        ):
            relation, score = "variant", _MAX_VARIANT_SCORE
        elif relation == "variant" and has_texture and not is_tiny:
            try_resized = False
        if relation == "copy" or (
            relation and not variant and alignment.inlier_count >= MIN_VARIANT_INLIERS
        ):
            match = Match(
                relation,
                score,
                _compute_difference(statistics),
                overlap.transform,
                overlap.first_polygon,
                overlap.second_polygon,
                _bound_agreement(registration),
            )
            if relation == "copy":
                return _apply_capture_times(first, second, match)
            variant = match
    resized = _match_resized(first, second) if try_resized else None
    return _apply_capture_times(first, second, resized) if resized else variant


def measure_alignment(
    first: MatchImage, second: MatchImage, alignment: Alignment
) -> tuple[Registration, MatchStatistics] | None:
    """Return None if the transform is degenerate."""
    overlap = find_overlap(alignment.transform, first.corners, second.extent)
    registration = register_images(first, second, overlap) if overlap else None
    if not registration:
        return None
    return registration, compute_match_statistics(first, second, alignment, registration)


def _match_resized(first: MatchImage, second: MatchImage) -> Match | None:
    error = compute_resize_error(first, second)
    if error > 1:
        return None
    transform = np.diag([*(second.extent / first.extent), 1])
    score, difference = round(1 - error / 2, 3), round(error / 20, 4)
    return Match("copy", score, difference, transform, first.corners, *[second.corners] * 2)


def _apply_capture_times(first: MatchImage, second: MatchImage, copy: Match) -> Match:
    """Two capture times from one camera are two captures, whatever the pixels say."""
    is_same_camera = first.camera and first.camera == second.camera
    if is_same_camera and first.taken and second.taken and first.taken != second.taken:
        return copy._replace(relation="variant", score=0.0)
    return copy


def _compute_difference(statistics: MatchStatistics) -> float:
    level = statistics.medium  # the finest level mostly measures the thumbnail's compression
    differing_share = min(math.exp(level.log_differing_share), 1)
    correlation = max(1 - math.exp(level.error_q50), 0)
    return round(1 - correlation * (1 - differing_share), 4)


def _bound_agreement(registration: Registration) -> Doubles:
    """Return the box that holds nearly all agreeing cells, as a polygon in the second image."""
    weights, limits = compute_cell_weights(registration.levels[0])[0], []
    for axis in (0, 1):
        cumulative = np.cumsum(weights.sum(axis=axis))
        margin = _BOUNDS_QUANTILE * cumulative[-1]
        start, end = cumulative.searchsorted([margin, cumulative[-1] - margin]).tolist()
        limits.append((CELL_SIDE * start - 0.5, CELL_SIDE * (end + 1) - 0.5))
    (left, right), (top, bottom) = limits
    to_second = registration.grid
    if not registration.is_swapped:
        to_second = registration.overlap.transform @ to_second
    box = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    return transform_points(to_second, box)
