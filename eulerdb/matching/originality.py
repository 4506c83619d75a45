"""Which of two copies is the whole, unedited picture."""

import math
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Array, Doubles
from eulerdb.matching.cell_statistics import compute_cell_weights, sample_chroma
from eulerdb.matching.classifier import load_model, to_probability
from eulerdb.matching.geometry import Overlap, compute_area, invert_transform, transform_points
from eulerdb.matching.image import MatchImage
from eulerdb.matching.photometric import BACKGROUND, CLIPPED, CONTRAST, COVERAGE, MEAN
from eulerdb.matching.registration import Registration, register_images
from eulerdb.matching.verification import Match

_MIN_SEAM_STRENGTH = 0.5
_MIN_SEAM_LENGTH = 16  # pixels
_SEAM_SURROUNDINGS = 4  # pixels on each side
_SEAM_NOISE = 2.0  # grey levels
_SAMPLE_STEP = 4


class ExtentStatistics(NamedTuple):
    """Of what one image shows outside the overlap. A crop's original continues without a seam."""

    log_outside_share: float
    seam_min: float
    seam_mean: float
    seam_max: float
    outside_flat_share: float
    outside_clipped_share: float
    inside_flat_share: float
    log_aspect: float


class ContentStatistics(NamedTuple):
    """Of what one image shows inside the overlap."""

    log_fine_contrast: float
    log_medium_contrast: float
    log_coarse_contrast: float
    log_smooth_contrast: float  # in the smoothest cells, where noise shows
    mean_level: float
    level_deviation: float
    log_clipped_share: float
    log_differing_contrast: float  # in the cells where the images differ
    differing_clipped_share: float
    differing_background_share: float
    log_excess_share: float  # of the cells that differ and have more contrast in this image
    log_peak_excess: float  # the largest such excess
    differing_level_offset: float  # distance of the differing cells' grey levels from the mean
    log_differing_saturation: float
    log_saturation: float
    log_hue_spread: float
    warmth: float
    greenness: float


def estimate_originality(first: MatchImage, second: MatchImage, match: Match) -> float:
    """Return the probability that `first`, rather than `second`, is the unedited image.

    Swapping the images gives the complement. Pixel counts and metadata are not considered, so
    the result is near 0.5 for a resized, mirrored or well re-encoded copy.
    """
    inverse = invert_transform(match.transform)
    overlap = Overlap(match.transform, inverse, match.first_polygon, match.second_polygon)
    rows = compute_originality_statistics(first, second, overlap)
    if rows is None:
        return 0.5
    forward, backward = map(load_model("originality").compute_log_odds, rows)
    return to_probability((forward - backward) / 2)


def compute_originality_statistics(
    first: MatchImage, second: MatchImage, overlap: Overlap
) -> Doubles | None:
    """Return the model's input for the pair in both orders, or None if it cannot be aligned."""
    if not (registration := register_images(first, second, overlap)):
        return None
    rows = []
    for index, (image, other) in enumerate(((first, second), (second, first))):
        side = index ^ registration.is_swapped
        oriented = overlap.swap_images() if index else overlap
        content = _summarize_content(image, oriented.first_polygon, registration, side)
        rows.append(np.array([*_summarize_extent(image, other, oriented), *content]))
    return np.array([np.concatenate([a, b, a - b]) for a, b in (rows, rows[::-1])])


def is_pasted(image: MatchImage, polygon: Doubles, max_offset: int = 1) -> bool:
    """Whether seams run along `polygon`, as around a part of a collage but not around a crop.

    A seam may lie up to `max_offset` pixels from the polygon's side.
    """
    strengths = measure_seams(image, polygon, max_offset)
    return bool(strengths) and float(np.mean(strengths)) > _MIN_SEAM_STRENGTH


def measure_seams(image: MatchImage, polygon: Doubles, max_offset: int = 1) -> list[float]:
    """For each side of `polygon` that is not on the image's border, return the log ratio of the
    median step in grey level across it to that across the parallel lines beside it.
    """
    pixels, vertices = image.grey.pixels, polygon * image.image.size / image.extent
    reach = max_offset + _SEAM_SURROUNDINGS + 1
    offsets, strengths = np.arange(-reach, reach + 1), []
    for start, end in zip(vertices, np.roll(vertices, -1, axis=0)):
        length = math.dist(start, end)
        normal = np.array([end[1] - start[1], start[0] - end[0]]) / max(length, 1)
        points = np.linspace(start, end, int(length))[:, None] + offsets[:, None] * normal
        is_inside = ((points >= 0) & (points < image.image.size)).all(axis=2)
        is_interior = is_inside[:, reach - max_offset - 1] & is_inside[:, reach + max_offset + 1]
        if is_interior.sum() > _MIN_SEAM_LENGTH:
            indices = points[is_interior].astype(int).clip(0, np.subtract(image.image.size, 1))
            profiles = pixels[indices[..., 1], indices[..., 0]]
            steps = np.median(np.abs(profiles[:, 2:] - profiles[:, :-2]), axis=0) + _SEAM_NOISE
            before, after = steps[:_SEAM_SURROUNDINGS], steps[-_SEAM_SURROUNDINGS:]
            peak = steps[_SEAM_SURROUNDINGS:-_SEAM_SURROUNDINGS].max()
            strengths.append(math.log(peak / max(np.median(before), np.median(after))))
    return strengths


def _summarize_extent(image: MatchImage, other: MatchImage, overlap: Overlap) -> ExtentStatistics:
    pixels, step = image.grey.pixels, _SAMPLE_STEP
    levels = pixels[:-1:step, :-1:step].ravel()
    slopes = np.abs(pixels[1::step, 1::step].ravel() - levels)
    rows, columns = np.mgrid[: pixels.shape[0] - 1 : step, : pixels.shape[1] - 1 : step]
    points = (np.column_stack([columns.ravel(), rows.ravel()]) + 0.5) / max(pixels.shape)
    mapped = transform_points(overlap.transform, points)
    is_outside = ((mapped < 0) | (mapped > other.extent)).any(axis=1)
    seams = measure_seams(image, overlap.first_polygon) or [0.0]
    outside_share = 1 - compute_area(overlap.first_polygon) / image.area
    return ExtentStatistics(
        math.log(max(outside_share, 0) + 0.01),
        min(seams),
        sum(seams) / len(seams),
        max(seams),
        _compute_mean(slopes < 1, is_outside, 20),
        _compute_mean(np.abs(levels - 127.5) > 120, is_outside, 20),
        _compute_mean(slopes < 1, ~is_outside, 20),
        -math.log(image.area),
    )


def _summarize_content(
    image: MatchImage, polygon: Doubles, registration: Registration, side: int
) -> ContentStatistics:
    """`side` is 0 if `image` is the registration's reference, and otherwise 1."""
    levels, cells = registration.levels, registration.levels[0]
    grid = registration.overlap.transform @ registration.grid if side else registration.grid
    coverage, contrast = cells[..., COVERAGE], cells[..., CONTRAST + side]
    agreeing, differing = compute_cell_weights(cells)
    mean_level = _compute_mean(cells[..., MEAN + side], coverage)
    contrasts = cells[..., CONTRAST : CONTRAST + 2].transpose(2, 0, 1)
    normalized = [values / _compute_mean(values + 0.1, agreeing + 1e-3) for values in contrasts]
    excess = differing * (normalized[side] - normalized[1 - side])
    saturation = np.abs(sample_chroma(cells, image.colours, image.extent, grid)).sum(axis=2)
    size = len(image.colours)
    left, top = (polygon.min(axis=0) / image.extent * size).clip(0, size - 1).astype(int)
    right, bottom = (polygon.max(axis=0) / image.extent * size).clip(0).astype(int) + 1
    colours = image.colours[top:bottom, left:right].reshape(-1, 3).astype(np.float64)
    chroma = colours[:, ::2] - colours[:, 1:2]
    fine, medium, coarse = (
        math.log(_compute_mean(level[..., CONTRAST + side], level[..., COVERAGE]) + 0.1)
        for level in levels
    )
    return ContentStatistics(
        fine - medium,
        medium - coarse,
        coarse,
        -math.log(_compute_mean(1 / (contrast + 0.3), coverage) + 0.01),
        mean_level / 128,
        math.sqrt(_compute_mean((cells[..., MEAN + side] - mean_level) ** 2, coverage)) / 64,
        math.log(_compute_mean(cells[..., CLIPPED + side], coverage) + 0.02),
        math.log(_compute_mean(contrast, differing, 1) + 1),
        _compute_mean(cells[..., CLIPPED + side], differing, 1),
        _compute_mean(cells[..., BACKGROUND + side], differing, 1),
        math.log(_compute_mean(differing * (excess > 0), coverage) + 0.003),
        math.log(max(excess.max(), 0) + 0.1),
        _compute_mean(np.abs(cells[..., MEAN + side] - mean_level), differing, 1) / 64,
        math.log(_compute_mean(saturation, differing, 1) + 3),
        math.log(np.abs(chroma).mean() + 1),
        math.log(math.sqrt(max(np.linalg.eigvalsh(chroma.T @ chroma / len(chroma))[0], 0)) + 1),
        float((chroma[:, 0] - chroma[:, 1]).mean()) / 64,
        float(-chroma.mean()) / 32,
    )


def _compute_mean(values: Array, weights: Array, prior_weight: float = 1e-6) -> float:
    """A weighted mean, with `prior_weight` on the value 0."""
    return float((values * weights).sum() / (weights.sum() + prior_weight))
