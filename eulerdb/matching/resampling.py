"""The resamplers that programs use, and which of them turns one raster into another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.jit import kernel
from eulerdb.matching.differences import Pixels, Plane, compute_luma, sharpen_plane, smooth_plane
from eulerdb.matching.rasters import JPEG_DCT, Box, Raster, compute_rms, split_blocks

type Indices = NDArray[np.int64]
type Size = tuple[int, int]
# Returns the pixels in a box of an image, as resized to a size.
type Resampler = Callable[[Image.Image, Size, Box], Pixels]
# Returns the weights of source pixels at offsets from a target pixel's start, given the scale.
type Filter = Callable[[NDArray[np.float64], float], NDArray[np.floating | np.bool]]

# The unsharp mask that other resamplers amount to. More than this is a blur or a sharpening.
_SHARPENING_RANGE = (-0.6, 0.9)
_GAMMA = 2.2
_LINEAR_LIGHT = np.linspace(0, 1, 256, dtype=np.float32) ** _GAMMA
_MAX_FILTER_RADIUS = 3  # in target pixels
_MAX_RARE_SCALE = 16  # the rare resamplers copy their source box
# Factors on the misfit, so that a near tie goes to the faster and simpler explanation.
_RARE_PENALTY = 1.03
_SHARPENING_PENALTY = 1.02
_EXPLAINED_ERROR_WEIGHT = 0.1
_MAX_EXACT_ERROR = 0.03  # no other resampler is tried


@dataclass(frozen=True, eq=False)
class Resampling:
    """The resampler and unsharp mask that best turn `source` into `target`.

    `predicted_luma` is their result in the `detail_window` of `target`.
    """

    source: Raster
    target: Raster
    resampler: Resampler
    sharpening: float
    predicted_luma: Plane

    @cached_property
    def rms_error(self) -> float:
        return compute_rms(self.target.window_luma - self.predicted_luma)

    @property
    def is_resized(self) -> bool:
        return self.source.image.size != self.target.image.size

    @property
    def is_smooth(self) -> bool:
        """Whether the filter mixes pixels, and so cannot undo a nearest-neighbour enlargement."""
        return self.resampler in _COMMON_RESAMPLERS[: len(_SMOOTH_FILTERS)]

    def resample_box(self, box: Box) -> Pixels:
        if not self.is_resized:
            return self.source.read_pixels(box)
        return self.resampler(self.source.image, self.target.image.size, box)


def _scale_box(image: Image.Image, size: Size, box: Box) -> list[float]:
    return [side * image.size[axis % 2] / size[axis % 2] for axis, side in enumerate(box)]


def _resize_box(method: Image.Resampling, image: Image.Image, size: Size, box: Box) -> Pixels:
    left, top, right, bottom = _scale_box(image, size, box)
    box_size = box[2] - box[0], box[3] - box[1]
    return np.asarray(image.resize(box_size, method, (left, top, right, bottom)))


def _resize_in_linear_light(
    method: Image.Resampling, image: Image.Image, size: Size, box: Box
) -> Pixels:
    source_box = np.array(_scale_box(image, size, box))
    margin = _MAX_FILTER_RADIUS * image.width / size[0]
    left, top = np.maximum(source_box[:2] - margin, 0).astype(int).tolist()
    right, bottom = np.minimum(source_box[2:] + margin + 1, image.size).astype(int).tolist()
    bands = [
        Image.fromarray(_LINEAR_LIGHT.take(np.asarray(band))).resize(
            (box[2] - box[0], box[3] - box[1]),
            method,
            tuple(source_box - (left, top, left, top)),
        )
        for band in image.crop((left, top, right, bottom)).split()
    ]
    light = np.dstack([np.asarray(band) for band in bands]).clip(0, 1)
    return np.asarray(light ** (1 / _GAMMA) * 255 + 0.5, np.uint8)


def _apply_filter(weigh_pixels: Filter, image: Image.Image, size: Size, box: Box) -> Pixels:
    """Resample with a separable filter whose support is at most one target pixel."""
    left, top, right, bottom = _scale_box(image, size, box)
    end = min(int(right) + 1, image.width), min(int(bottom) + 1, image.height)
    pixels = np.asarray(image.crop((int(left), int(top), *end)))
    taps: list[NDArray[Any]] = []
    for axis, origin in ((1, int(top)), (0, int(left))):
        scale = image.size[axis] / size[axis]
        starts = np.arange(box[axis], box[axis + 2])[:, None] * scale
        indices = starts.astype(int) + np.arange(math.ceil(scale) + 1)
        weights = np.maximum(weigh_pixels(indices - starts, scale), 0, dtype=np.float32)
        indices = (indices - origin).clip(0, pixels.shape[1 - axis] - 1)
        taps += [indices, weights / weights.sum(axis=1, keepdims=True)]
    return _sum_taps(pixels, *taps)


@kernel
def _sum_taps(
    pixels: Pixels, rows: Indices, row_weights: Plane, columns: Indices, column_weights: Plane
) -> Pixels:
    """The other arrays have a row for each target row or column, and a column for each tap."""
    output = np.empty((len(rows), len(columns), 3), np.uint8)
    sums = np.empty(3 * pixels.shape[1], np.float32)
    for y in range(len(rows)):
        sums[:] = 0
        for tap in range(rows.shape[1]):
            samples, weight = pixels[rows[y, tap]].ravel(), row_weights[y, tap]
            for index in range(len(sums)):
                sums[index] += weight * np.float32(samples[index])
        for x in range(len(columns)):
            for channel in range(3):
                total = np.float32(0.5)
                for tap in range(columns.shape[1]):
                    total += column_weights[x, tap] * sums[3 * columns[x, tap] + channel]
                output[y, x, channel] = total
    return output


_SMOOTH_FILTERS = Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR
_COMMON_RESAMPLERS: list[Resampler] = [
    partial(_resize_box, method)
    for method in (*_SMOOTH_FILTERS, Image.Resampling.BOX, Image.Resampling.NEAREST)
]
_OPENCV_FILTERS: list[Filter] = [  # INTER_NEAREST, INTER_LINEAR and INTER_AREA
    lambda offsets, scale: offsets <= 0,
    lambda offsets, scale: 1 - np.abs(offsets + 0.5 - scale / 2),
    lambda offsets, scale: np.minimum(offsets + 1, scale) - np.maximum(offsets, 0),
]
_RARE_RESAMPLERS: list[Resampler] = [
    *(partial(_apply_filter, weigh_pixels) for weigh_pixels in _OPENCV_FILTERS),
    *(partial(_resize_in_linear_light, method) for method in _SMOOTH_FILTERS),
]


def fit_sharpening(source: Plane, target: Plane) -> tuple[float, Plane]:
    """Return the least-squares amount of unsharp mask from `source` to `target`, and the mask."""
    mask = source - smooth_plane(source)
    return float(np.vdot(mask, target - source) / (np.vdot(mask, mask) + 1e-6)), mask


def fit_resampling(source: Raster, target: Raster) -> Resampling:
    """Find how `target` would have been made from `source`."""
    if source.image.size == target.image.size:
        luma = compute_luma(source.read_pixels(target.detail_window))
        return Resampling(source, target, _COMMON_RESAMPLERS[0], 0, luma)
    best = _choose_resampler(source, target, _COMMON_RESAMPLERS)
    scale = min(np.divide(source.image.size, target.image.size))
    if 1 < scale <= _MAX_RARE_SCALE and best.unexplained_error > _MAX_EXACT_ERROR:
        rare = _choose_resampler(source, target, _RARE_RESAMPLERS)
        best = rare if _RARE_PENALTY * rare.misfit < best.misfit else best
    luma = compute_luma(best.resampler(source.image, target.image.size, target.detail_window))
    amount = _fit_mild_sharpening(luma, target.window_luma)[0] if best.is_sharpened else 0
    return Resampling(source, target, best.resampler, amount, sharpen_plane(luma, amount))


def _fit_mild_sharpening(source: Plane, target: Plane) -> tuple[float, Plane]:
    amount, mask = fit_sharpening(source, target)
    return min(max(amount, _SHARPENING_RANGE[0]), _SHARPENING_RANGE[1]), mask


class _Trial(NamedTuple):
    misfit: float
    unexplained_error: float  # the RMS beyond a JPEG's quantization steps
    resampler: Resampler
    is_sharpened: bool


def _choose_resampler(source: Raster, target: Raster, resamplers: list[Resampler]) -> _Trial:
    """Try each resampler in the `probe_window` of `target`, without and with an unsharp mask.

    Least squares alone would mistake the detail that quantization removes for a softer filter.
    """
    probe, trials = compute_luma(target.read_pixels(target.probe_window)), []
    for resampler in resamplers:
        luma = compute_luma(resampler(source.image, target.image.size, target.probe_window))
        amount, mask = _fit_mild_sharpening(luma, probe)
        for is_sharpened in (False, True):
            error = luma + np.float32(amount * is_sharpened) * mask - probe
            unexplained = _measure_unexplained_error(error, target)
            misfit = unexplained + _EXPLAINED_ERROR_WEIGHT * compute_rms(error)
            penalty = _SHARPENING_PENALTY if is_sharpened else 1
            trials.append(_Trial(penalty * misfit, unexplained, resampler, is_sharpened))
    return min(trials, key=lambda trial: trial.misfit)


def _measure_unexplained_error(error: Plane, target: Raster) -> float:
    if target.luma_steps is None or target.grid_origin is None:
        return compute_rms(error)
    coefficients = split_blocks(error, target.grid_origin) @ JPEG_DCT
    return compute_rms(np.maximum(np.abs(coefficients) - target.luma_steps.ravel() / 2, 0))
