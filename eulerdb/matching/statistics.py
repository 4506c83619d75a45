"""The named statistics of an aligned pair, which are the classifier's input."""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles, Ints
from eulerdb.jit import kernel, leaf_kernel
from eulerdb.matching.alignment import MIRROR, Alignment
from eulerdb.matching.cell_statistics import (
    LevelStatistics,
    RegionStatistics,
    compute_cell_weights,
    sample_chroma,
    summarize_level,
    summarize_regions,
)
from eulerdb.matching.geometry import Overlap, compute_area, compute_jacobian, transform_points
from eulerdb.matching.homography import mark_inliers
from eulerdb.matching.image import MatchImage
from eulerdb.matching.registration import Registration

_DISTINCTIVE_DISTANCE = 22  # a Hamming distance that unrelated keypoints seldom reach
_FRAME_TOLERANCE = 0.01


class GeometryStatistics(NamedTuple):
    """An edit's transform is usually exact: a crop, a scale or a rotation. A camera's is not."""

    log_rotation: float  # from the nearest right angle, in radians
    log_shear: float
    log_anisotropy: float
    log_perspective: float
    log_camera_error: float  # distance from any homography of a rotating camera
    log_centre_offset: float  # an editor rotates about the centre
    log_outside_min: float  # share of each frame that lies outside the other
    log_outside_max: float
    log_pixel_count: float
    has_opposite_mattes: float


class KeypointStatistics(NamedTuple):
    log_inliers: float
    log_hypothesis_inliers: float  # before the transform was refined
    inlier_share: float  # of the matches
    log_repeatability: float  # inliers over the keypoints in the overlap
    inlier_distance: float
    log_displaced: float  # distinctive matches that are outliers: content that has moved
    log_displaced_share: float
    log_keypoints_outside_min: float  # share of each image's keypoints outside the other's frame
    log_keypoints_outside_max: float


class RatioStatistics(NamedTuple):
    """Differences of other statistics, which a tree's axis-parallel splits cannot form."""

    camera_error_to_perspective: float
    outside_imbalance: float
    peak_to_median_error: float
    fine_error_spread: float
    medium_error_spread: float
    fine_to_medium_error: float
    medium_to_coarse_error: float
    fine_to_medium_high_error: float
    faint_to_median_error: float
    coherent_flow_to_error: float
    fine_to_coarse_gain: float
    added_imbalance: float
    added_to_replaced_peak: float
    differing_contrast_imbalance: float
    differing_to_agreeing_contrast: float
    centre_to_border_agreement: float
    chroma_bias_to_shift: float


class MatchStatistics(NamedTuple):
    geometry: GeometryStatistics
    keypoints: KeypointStatistics
    fine: LevelStatistics
    medium: LevelStatistics
    coarse: LevelStatistics
    regions: RegionStatistics
    ratios: RatioStatistics

    def to_vector(self) -> Doubles:
        return np.fromiter(chain.from_iterable(self), np.float64)


def compute_match_statistics(
    first: MatchImage, second: MatchImage, alignment: Alignment, registration: Registration
) -> MatchStatistics:
    overlap, grid = registration.overlap, registration.grid
    reference, moving = (second, first) if registration.is_swapped else (first, second)
    forward = overlap.swap_images() if registration.is_swapped else overlap
    fine, medium, coarse = registration.levels
    keypoints = _summarize_keypoints(
        alignment.source,
        alignment.target,
        alignment.distances,
        forward.transform @ MIRROR if alignment.is_mirrored else forward.transform,
        alignment.inlier_count,
        _count_inside(first.keypoints.frames, forward.transform, second.extent),
        _count_inside(second.keypoints.frames, forward.inverse, first.extent),
    )
    regions = summarize_regions(
        fine,
        compute_cell_weights(fine),
        sample_chroma(fine, reference.colours, reference.extent, grid),
        sample_chroma(fine, moving.colours, moving.extent, overlap.transform @ grid),
    )
    geometry = _summarize_geometry(reference, moving, overlap, registration)
    levels = summarize_level(fine), summarize_level(medium), summarize_level(coarse)
    ratios = _compute_ratios(geometry, *levels, regions)
    return MatchStatistics(geometry, keypoints, *levels, regions, ratios)


def _compute_ratios(
    geometry: GeometryStatistics,
    fine: LevelStatistics,
    medium: LevelStatistics,
    coarse: LevelStatistics,
    regions: RegionStatistics,
) -> RatioStatistics:
    return RatioStatistics(
        geometry.log_camera_error - geometry.log_perspective,
        geometry.log_outside_max - geometry.log_outside_min,
        fine.error_q98 - fine.error_q50,
        fine.error_q90 - fine.error_q30,
        medium.error_q90 - medium.error_q30,
        fine.error_q50 - medium.error_q50,
        medium.error_q50 - coarse.error_q50,
        fine.error_q90 - medium.error_q90,
        medium.faint_error_q50 - medium.compensated_error_q50,
        fine.log_coherent_flow - fine.error_q30,
        fine.gain - coarse.gain,
        fine.log_added_max - fine.log_added_min,
        fine.log_peak_added_max - fine.log_peak_replaced,
        regions.log_contrast_differing_max - regions.log_contrast_differing_min,
        regions.log_contrast_differing_max - regions.log_contrast_agreeing,
        regions.centre_agreement - regions.border_agreement,
        regions.log_differing_chroma_bias - regions.log_differing_chroma_shift,
    )


def _summarize_geometry(
    reference: MatchImage, moving: MatchImage, overlap: Overlap, registration: Registration
) -> GeometryStatistics:
    h, area = overlap.transform, compute_area(overlap.first_polygon)
    x, y = overlap.first_polygon.mean(axis=0).tolist()
    ux, uy, vx, vy = compute_jacobian(h, x, y)
    angles = [math.remainder(math.atan2(v, u), math.pi / 2) for u, v in ((ux, vx), (uy, vy))]
    perspective = math.hypot(h[2, 0], h[2, 1]) / abs(h[2, 0] * x + h[2, 1] * y + h[2, 2])
    (centre,) = transform_points(h, reference.extent[None] / 2)
    outside = sorted(
        (1 - area / reference.area, 1 - compute_area(overlap.second_polygon) / moving.area)
    )
    return GeometryStatistics(
        math.log(min(abs(angles[0]), abs(angles[1])) + 5e-4),
        math.log(abs(math.remainder(angles[0] - angles[1], math.pi / 2)) + 5e-4),
        math.log(abs(math.log(math.hypot(ux, vx) / math.hypot(uy, vy))) + 2e-3),
        math.log(perspective * math.sqrt(area) + 1e-3),
        math.log(_compute_camera_error(h, reference.extent, moving.extent) + 1e-3),
        math.log(math.dist(centre, moving.extent / 2) + 1e-3),
        math.log(max(outside[0], 0) + 4e-3),
        math.log(max(outside[1], 0) + 4e-3),
        math.log(registration.pixel_count),
        float(registration.has_opposite_mattes),
    )


@kernel
def _compute_camera_error(h: Doubles, source_extent: Doubles, target_extent: Doubles) -> float:
    """The least non-orthogonality of K₂⁻¹ H K₁ over the focal lengths, with centred cameras."""
    centred = h.copy()
    for row in range(3):
        centred[row, 2] += (h[row, 0] * source_extent[0] + h[row, 1] * source_extent[1]) / 2
    for index in range(6):
        row, column = index // 3, index % 3
        centred[row, column] -= centred[2, column] * target_extent[row] / 2
    best_error, gram = math.inf, np.empty((3, 3))
    for step in range(64):
        squared_focal_length = (0.5 * 1.04**step) ** 2
        for i in range(3):
            for j in range(3):
                gram[i, j] = centred[i, 0] * centred[j, 0] + centred[i, 1] * centred[j, 1]
                gram[i, j] += centred[i, 2] * centred[j, 2] / squared_focal_length
        error = ((gram[0, 0] - gram[1, 1]) / (gram[0, 0] + gram[1, 1])) ** 2
        for i, j in ((0, 1), (0, 2), (1, 2)):
            error += gram[i, j] ** 2 / (gram[i, i] * gram[j, j])
        best_error = min(best_error, error)
    return math.sqrt(best_error)


@kernel
def _count_inside(frames: Doubles, transform: Doubles, extent: Doubles) -> tuple[int, int]:
    """Return how many keypoints `transform` maps inside a frame of size `extent`, and the total."""
    points, count = transform_points(transform, frames), 0
    for index in range(len(points)):
        count += _is_inside(points[index, 0], extent[0]) and _is_inside(points[index, 1], extent[1])
    return count, len(points)


@leaf_kernel
def _is_inside(coordinate: float, length: float) -> bool:
    return -_FRAME_TOLERANCE < coordinate < length + _FRAME_TOLERANCE


@kernel
def _summarize_keypoints(
    source: Doubles,
    target: Doubles,
    distances: Ints,
    transform: Doubles,
    hypothesis_inliers: int,
    first_counts: tuple[int, int],
    second_counts: tuple[int, int],
) -> KeypointStatistics:
    inliers = np.zeros(len(source), np.bool_)
    inlier_count = mark_inliers(source, target, transform, 1.0, inliers)
    distance_sum = distinctive = displaced = 0
    for index in range(len(source)):
        distance_sum += distances[index] * inliers[index]
        if distances[index] <= _DISTINCTIVE_DISTANCE:
            distinctive += 1
            displaced += not inliers[index]
    first_outside = 1 - first_counts[0] / max(first_counts[1], 1)
    second_outside = 1 - second_counts[0] / max(second_counts[1], 1)
    return KeypointStatistics(
        math.log(inlier_count + 1),
        math.log(hypothesis_inliers + 1),
        inlier_count / (len(source) + 1),
        math.log((inlier_count + 1) / (min(first_counts[0], second_counts[0]) + 2)),
        (distance_sum + 30) / (inlier_count + 1),
        math.log(displaced + 1),
        math.log((displaced + 0.5) / (distinctive + 2)),
        math.log(min(first_outside, second_outside) + 0.01),
        math.log(max(first_outside, second_outside) + 0.01),
    )
