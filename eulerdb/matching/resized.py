"""Verification of resized copies by their colours, for images with too little texture to align."""

import numpy as np
from PIL import Image

from eulerdb.arrays import Floats
from eulerdb.features.filters import f32
from eulerdb.matching.image import MatchImage

_MAX_ASPECT_ERROR = 0.03
_MIN_GRID_SIDE, _MAX_GRID_SIDE = 24, 96
_REDUCTION = 3  # pixels of the smaller image per grid cell, which hides the resampling filter
# Tolerances are (grey levels, share of the local range of grey levels).
_MEAN_TOLERANCE = (2.2, 0.1)
_PEAK_TOLERANCE = (16.0, 0.25)


def compute_resize_error(first: MatchImage, second: MatchImage) -> float:
    """Return the colour difference over its tolerance: at most 1 for one image at two sizes.

    The largest local difference counts as well as the mean, so a small shape on a plain
    background must be the same shape.
    """
    (width, height), (other_width, other_height) = first.size, second.size
    rounding = max(*first.size, *second.size)
    aspect_error = abs(width * other_height - height * other_width) - rounding
    if aspect_error > _MAX_ASPECT_ERROR * width * other_height:
        return np.inf
    columns, rows = (
        min(max(length // _REDUCTION, min((length + 1) // 2, _MIN_GRID_SIDE)), _MAX_GRID_SIDE)
        for length in map(min, first.image.size, second.image.size, strict=True)
    )
    pixels, other_pixels = (
        np.asarray(image.image.resize((columns, rows), Image.Resampling.BILINEAR), f32)
        for image in (first, second)
    )
    differences = np.abs(pixels - other_pixels)
    ranges = _compute_local_ranges((pixels + other_pixels) / 2).max(axis=2, keepdims=True)
    mean_tolerance = _MEAN_TOLERANCE[0] + _MEAN_TOLERANCE[1] * ranges.mean()
    peak_errors = differences / (_PEAK_TOLERANCE[0] + _PEAK_TOLERANCE[1] * ranges)
    return float(max(differences.mean(axis=(0, 1)).max() / mean_tolerance, peak_errors.max()))


def _compute_local_ranges(pixels: Floats) -> Floats:
    """The maximum minus the minimum of each 3×3 neighbourhood."""
    highs = lows = np.pad(pixels, ((1, 1), (1, 1), (0, 0)), "edge")
    for _ in range(2):
        highs = np.maximum(np.maximum(highs[:-2], highs[2:]), highs[1:-1]).swapaxes(0, 1)
        lows = np.minimum(np.minimum(lows[:-2], lows[2:]), lows[1:-1]).swapaxes(0, 1)
    return highs - lows
