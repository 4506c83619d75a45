"""SIFT descriptors at determinant-of-Hessian keypoints."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eulerdb.arrays import Floats
from eulerdb.features.filters import compute_gradients, f32, sample_bilinear
from eulerdb.features.hessian import detect_blobs, get_level
from eulerdb.jit import kernel, pixel_kernel

_DESCRIPTOR_GRID = 16
_SAMPLE_SPACING = 0.85  # in σ
_ORIENTATION_GRID = 12
_ORIENTATION_BINS = 36
_ORIENTATION_SIGMA = 2.8  # in samples
_MIN_ORIENTATION_WEIGHT = 0.09  # truncates the window to a disc, which favours no direction
_SMOOTHING_PASSES = 5  # over the orientation histogram
_MAX_COMPONENT = 0.2  # of a descriptor, relative to its norm


def _create_window(side: int, sigma: float) -> Floats:
    """Return Gaussian weights laid out like `compute_gradients`, with two unused entries a row."""
    offsets = np.arange(side) - (side - 1) / 2
    weights = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (2 * sigma**2))
    return np.array(np.pad(weights, ((0, 0), (0, 2))).ravel(), f32)


_DESCRIPTOR_WINDOW = _create_window(_DESCRIPTOR_GRID, _DESCRIPTOR_GRID / 2)
_ORIENTATION_WINDOW = _create_window(_ORIENTATION_GRID, _ORIENTATION_SIGMA)
_ORIENTATION_WINDOW[_ORIENTATION_WINDOW < _MIN_ORIENTATION_WEIGHT] = 0


class SiftKeypoints(NamedTuple):
    """`frames` holds x, y, σ in pixels, and the direction in turns from the x axis towards y."""

    frames: Floats
    descriptors: NDArray[np.uint8]


def extract_sift(grey: NDArray[np.uint8], max_count: int) -> SiftKeypoints:
    """Return up to `max_count` keypoints, best first, each with a descriptor of 4×4×8 bytes."""
    blobs, space = detect_blobs(grey, max_count)
    return SiftKeypoints(
        *_compute_descriptors(
            blobs, space.pixels, space.octaves, _ORIENTATION_WINDOW, _DESCRIPTOR_WINDOW
        )
    )


@kernel
def _compute_descriptors(
    blobs: Floats,
    pixels: Floats,
    octaves: NDArray[np.int64],
    orientation_window: Floats,
    window: Floats,
) -> tuple[Floats, NDArray[np.uint8]]:
    frames, descriptors = np.empty((len(blobs), 4), f32), np.empty((len(blobs), 128), np.uint8)
    patch, magnitudes, directions = np.zeros((3, (_DESCRIPTOR_GRID + 2) ** 2), f32)
    bins = np.empty(6 * 6 * 10 + 128, f32)
    for index in range(len(blobs)):
        x, y, sigma, octave, level, _ = blobs[index]
        image, octave_scale = get_level(pixels, octaves, int(octave), int(level)), f32(0.5**octave)
        step = f32(_SAMPLE_SPACING) * sigma * octave_scale
        _sample_gradients(
            image,
            x * octave_scale,
            y * octave_scale,
            step,
            f32(0),
            _ORIENTATION_GRID + 2,
            patch,
            magnitudes,
            directions,
        )
        direction = _find_dominant_direction(magnitudes, directions, orientation_window, bins)
        cos, sin = (
            f32(step * math.cos(math.tau * direction)),
            f32(step * math.sin(math.tau * direction)),
        )
        _sample_gradients(
            image,
            x * octave_scale,
            y * octave_scale,
            cos,
            sin,
            _DESCRIPTOR_GRID + 2,
            patch,
            magnitudes,
            directions,
        )
        _build_descriptor(magnitudes, directions, window, bins, descriptors[index])
        frames[index, 0], frames[index, 1], frames[index, 2], frames[index, 3] = (
            x,
            y,
            sigma,
            direction,
        )
    return frames, descriptors


@pixel_kernel
def _sample_gradients(
    image: Floats,
    x: np.float32,
    y: np.float32,
    cos: np.float32,
    sin: np.float32,
    side: int,
    patch: Floats,
    magnitudes: Floats,
    directions: Floats,
) -> None:
    """Compute the gradients of a rotated square patch, in the patch's own coordinates."""
    half = f32(side - 1) / f32(2)
    for row in range(side):
        for column in range(side):
            magnitudes[row * side + column], directions[row * side + column] = (
                f32(column) - half,
                f32(row) - half,
            )
    for index in range(side * side):
        u, v = magnitudes[index], directions[index]
        patch[index] = sample_bilinear(image, x + u * cos - v * sin, y + u * sin + v * cos)
    compute_gradients(patch[: side * side], side, magnitudes, directions)


@pixel_kernel
def _find_dominant_direction(
    magnitudes: Floats, directions: Floats, window: Floats, bins: Floats
) -> float:
    bin_count = _ORIENTATION_BINS
    for index in range(bin_count + 2):
        bins[index] = 0
    for index in range(len(window) - 2):
        weight, position = magnitudes[index] * window[index], directions[index] * f32(bin_count)
        first = np.uint32(position)
        next_weight = weight * (position - f32(first))
        bins[first] += weight - next_weight
        bins[first + np.uint32(1)] += next_weight
    bins[0] += bins[bin_count]
    for _ in range(_SMOOTHING_PASSES):
        previous, bins[bin_count] = bins[bin_count - 1], bins[0]
        for index in range(bin_count):
            previous, bins[index] = bins[index], previous + bins[index] + bins[index + 1]
    peak = 0
    for index in range(bin_count):
        peak = index if bins[index] > bins[peak] else peak
    left, right = bins[(peak + bin_count - 1) % bin_count], bins[(peak + 1) % bin_count]
    offset = (right - left) / (2 * (2 * bins[peak] - left - right) + 1e-20)
    return float((peak + offset) / bin_count % 1)


@pixel_kernel
def _build_descriptor(
    magnitudes: Floats, directions: Floats, window: Floats, bins: Floats, out: NDArray[np.uint8]
) -> None:
    """Vote trilinearly into 4×4×8 bins, padded to 6×6×10 to avoid bounds checks, and normalize."""
    for index in range(360):
        bins[index] = 0
    for row in range(_DESCRIPTOR_GRID):
        y_fraction = f32((row + 2) % 4) / f32(4) + f32(0.125)
        for column in range(_DESCRIPTOR_GRID):
            x_fraction = f32((column + 2) % 4) / f32(4) + f32(0.125)
            index = row * (_DESCRIPTOR_GRID + 2) + column
            weight, position = magnitudes[index] * window[index], directions[index] * f32(8)
            first = np.uint32(position)
            next_weight = weight * (position - f32(first))
            cell = bins[np.uint32((row + 2) // 4 * 60 + (column + 2) // 4 * 10) + first :]
            for step, vote in ((0, weight - next_weight), (1, next_weight)):
                cell[step] += vote * (f32(1) - y_fraction) * (f32(1) - x_fraction)
                cell[step + 10] += vote * (f32(1) - y_fraction) * x_fraction
                cell[step + 60] += vote * y_fraction * (f32(1) - x_fraction)
                cell[step + 70] += vote * y_fraction * x_fraction
    vector = bins[360:]
    for cell_index in range(16):
        cell = bins[(cell_index // 4 + 1) * 60 + (cell_index % 4 + 1) * 10 :]
        cell[0] += cell[8]
        for index in range(8):
            vector[8 * cell_index + index] = cell[index]
    limit = f32(_MAX_COMPONENT) * _compute_norm(vector)
    for index in range(128):
        vector[index] = min(vector[index], limit)
    scale = f32(512) / _compute_norm(vector)
    for index in range(128):
        out[index] = np.uint8(min(vector[index] * scale + f32(0.5), f32(255)))


@pixel_kernel
def _compute_norm(vector: Floats) -> np.float32:
    total = f32(1e-20)
    for index in range(128):
        total += vector[index] * vector[index]
    return f32(math.sqrt(total))
