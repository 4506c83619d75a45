"""Histograms with linear interpolation between bins, and their quantization to bytes."""

import math

import numpy as np

from eulerdb.arrays import Bytes, Floats
from eulerdb.features.filters import f32
from eulerdb.jit import kernel, pixel_kernel


def quantize_histograms(*weighted_histograms: tuple[Floats, float]) -> Bytes:
    """Concatenate the square roots of each normalized histogram, times its weight, as bytes."""
    roots = [
        np.sqrt(bins.ravel() * (weight * weight / (bins.sum() + 1e-6)))
        for bins, weight in weighted_histograms
    ]
    return np.array(np.minimum(np.concatenate(roots) + 0.5, 255), np.uint8)


@kernel
def compute_centre_weights(count: int) -> Floats:
    """Return Gaussian weights along one axis: a photo's subject tends to be near its centre."""
    weights = np.empty(count, f32)
    for index in range(count):
        weights[index] = math.exp(-4 * ((index + 0.5) / count - 0.5) ** 2)
    return weights


@pixel_kernel
def _find_adjacent_bins(
    position: np.float32, count: int
) -> tuple[np.uint32, np.uint32, np.float32]:
    position = min(max(position, f32(0)), f32(count - 1))
    first = np.uint32(position)
    return first, min(np.uint32(first + 1), np.uint32(count - 1)), position - f32(first)


@pixel_kernel
def add_vote(bins: Floats, row: np.float32, column: np.float32, weight: np.float32) -> None:
    """Distribute `weight` bilinearly among the four bins nearest to (`row`, `column`)."""
    top, bottom, y_fraction = _find_adjacent_bins(row, bins.shape[0])
    left, right, x_fraction = _find_adjacent_bins(column, bins.shape[1])
    bottom_weight = weight * y_fraction
    bins[top, left] += (weight - bottom_weight) * (f32(1) - x_fraction)
    bins[top, right] += (weight - bottom_weight) * x_fraction
    bins[bottom, left] += bottom_weight * (f32(1) - x_fraction)
    bins[bottom, right] += bottom_weight * x_fraction


@pixel_kernel
def add_circular_vote(
    bins: Floats, angle: np.float32, row: np.float32, column: np.float32, weight: np.float32
) -> None:
    """Like `add_vote`, with an extra first axis that is circular. `angle` is from 0 to 1."""
    position = angle * f32(len(bins))
    first = np.uint32(position)
    next_weight = weight * (position - f32(first))
    first = first if first < len(bins) else np.uint32(0)
    add_vote(bins[first], row, column, weight - next_weight)
    add_vote(
        bins[np.uint32(first + 1) if first + 1 < len(bins) else np.uint32(0)],
        row,
        column,
        next_weight,
    )
