"""Whether two originals are the same upright picture, apart from encoding and resolution.

1. The aspect ratios must agree within a pixel.
2. The larger image is resampled to the size of the smaller, with the filter that fits best.
3. No cell may differ by more than the encodings and the resampling explain, at any scale.
4. The difference as a whole must not be a change of tone or sharpness, or sensor noise.

Equivalence is not transitive: one thumbnail can be equivalent to two screenshots.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.matching.differences import (
    CELL_SIDE,
    LEVEL_SIGMAS,
    CellDifferences,
    Pixels,
    Plane,
    measure_differences,
    pool_extremes,
    smooth_plane,
)
from eulerdb.matching.rasters import BLOCK_SIDE, Box, Raster, compute_rms
from eulerdb.matching.resampling import Resampling, Size, fit_resampling, fit_sharpening

# The terms of a cell's limit, in 8-bit levels: luma at pyramid levels 0 to 3, chroma at 2 and 3.
_COARSE_LEVELS = (3, 5)  # an edge affects cells beyond those in which it counts as contrast
_ROUNDING_ERROR = np.array([2.0, 1.2, 1.0, 1.0, 1.5, 1.2])
_JPEG_NOISE_FACTOR = np.array([4.0, 4.5, 5.0, 5.0, 4.0, 4.0])
_OTHER_CODEC_ERROR = np.array([10.0, 4.5, 2.5, 1.5, 4.0, 2.0])
_RINGING_PER_CONTRAST = np.array([0.03, 0.018, 0.01, 0.006, 0.004, 0.002])
_RESAMPLING_PER_CONTRAST = np.array([0.11, 0.035, 0.01, 0.004, 0.0, 0.0])
_SUBSAMPLING_PER_CHROMA_CONTRAST = np.array([0.07, 0.06, 0.055, 0.03, 0.11, 0.07])
# Those limits cover the worst encoders. The errors along the pair's own edges tighten them.
_MIN_EDGE_CONTRAST = 24
_MIN_EDGE_CELL_COUNT = 100
_EDGE_ERROR_QUANTILE = 0.9
_EDGE_ERROR_FACTOR = 3.0
_MIN_CALIBRATED_LIMIT = np.array([4.0, 2.5, 2.0, 2.0, 2.5, 2.5])
_CHROMA_ERROR_QUANTILE = 0.99
_CHROMA_ERROR_FACTOR = 1.7
# Ringing that is clipped at black or white shifts the local mean, which smoothing does not reduce.
_CLIPPING_PER_NOISE = np.array([0.0, 1.0, 1.0, 1.0, 0.5, 0.5])
_MIN_CLIPPING_CONTRAST = 192

_MAX_TONE_SHIFT = np.array([0.7, 1.0])  # luma, chroma
_OTHER_CODEC_TONE_SHIFT = np.array([0.5, 0.5])
_MAX_FLAT_CONTRAST = 6
_MIN_VISIBLE_CHROMA = 0.3  # RMS
_MAX_CHROMA_RATIO = 3.0
_MAX_UNCLIPPED_OFFSET = 120  # from mid-grey
_MIN_UNCLIPPED_SHARE = 0.1
_MAX_SHARPNESS_CHANGE = 0.5
_MAX_SHARPNESS_SHARE = 0.75
_MAX_NOISE_RATIO = 1.6
_MAX_RELATIVE_ERROR = 0.15
_PALETTE_ERROR_FACTOR = 1.5  # quantizers do not always choose the nearest colour
_MAX_PALETTE_ERROR = 24.0
_MIN_RESIZED_SIDE = 32  # a smaller image matches too many pictures

_STRIP_PIXEL_COUNT = 750_000
_STRIP_OVERLAP = 16
_SAMPLE_CELL_COUNT = 10_000

PREVIEW_SIDE = 32
_MAX_PREVIEW_MEAN_ERROR = 3.0
_MAX_PREVIEW_ERROR = 16.0


class Equivalence(NamedTuple):
    first: Raster
    second: Raster
    resampling: Resampling | None  # from the larger to the smaller; None if the pixels are equal


def have_same_aspect(size: Size, other_size: Size) -> bool:
    return bool(match_aspects(np.array(size), np.array(other_size)))


def match_aspects(size: NDArray[np.int64], other_sizes: NDArray[np.int64]) -> NDArray[np.bool]:
    """Return whether one scale factor gives both sides of the smaller size, each rounded."""
    error = np.abs(size[0] * other_sizes[..., 1] - size[1] * other_sizes[..., 0])
    return np.asarray(error < np.maximum(size.sum(), other_sizes.sum(axis=-1)))


def make_preview(image: Image.Image | Pixels) -> Plane:
    """Return a tiny luma plane for `match_previews`."""
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    luma = image.convert("L").resize((PREVIEW_SIDE,) * 2, Image.Resampling.BILINEAR)
    return np.asarray(luma, np.float32)


def match_previews(preview: Plane, other_previews: Plane) -> NDArray[np.bool]:
    """Return whether `preview` may be equivalent to another, or to each of a stack of others."""
    # The border is left out: transparent corners may be flattened on black or on white.
    errors = np.abs(other_previews - preview)[..., 2:-2, 2:-2]
    is_close = errors.mean(axis=(-2, -1)) <= _MAX_PREVIEW_MEAN_ERROR
    return np.asarray(is_close & (errors.max(axis=(-2, -1)) <= _MAX_PREVIEW_ERROR))


def order_rasters(first: Raster, second: Raster) -> list[Raster]:
    """Return `[target, source]`: the smaller raster first or, at one size, that with a palette."""
    return sorted([first, second], key=lambda raster: (raster.pixel_count, not raster.has_palette))


def have_same_pixels(first: Raster, second: Raster) -> bool:
    if first.image.size != second.image.size:
        return False
    boxes = first.detail_window, *_iter_strips(first, second)
    return all(np.array_equal(first.read_pixels(box), second.read_pixels(box)) for box in boxes)


def match_rasters(first: Raster, second: Raster) -> Equivalence | None:
    """Compare at the full resolution of the smaller raster. Return None if the pictures differ."""
    if not have_same_aspect(first.image.size, second.image.size):
        return None
    smaller, larger = order_rasters(first, second)
    if first.image.size == second.image.size:
        if have_same_pixels(smaller, larger):
            return Equivalence(first, second, None)
        if (first.is_lossless and second.is_lossless) or (first.has_palette and second.has_palette):
            return None
    elif max(smaller.image.size) < _MIN_RESIZED_SIDE:
        return None
    resampling = fit_resampling(larger, smaller)
    return Equivalence(first, second, resampling) if explains_target(resampling) else None


def explains_target(resampling: Resampling) -> bool:
    """Whether the resampled source differs from the target only by encoding."""
    if _changes_sharpness(resampling) or _exceeds_jpeg_noise(resampling):
        return False
    samples, peak_errors = [], []
    for differences in iter_differences(resampling):
        if _compute_excess(differences, resampling).max() > 1:
            return False
        samples.append(sample_differences(differences, resampling))
        peak_errors.append(_discount_subsampling(differences).max(axis=(1, 2)))
    sample = concatenate_differences(samples)
    return not (
        (peak_errors > calibrate_limits(sample, resampling)).any()
        or changes_tone(sample, resampling)
        or _exceeds_content(sample)
    )


def iter_differences(resampling: Resampling) -> Iterator[CellDifferences]:
    """Yield the differences in horizontal strips of the target, which bounds the memory in use."""
    target = resampling.target
    for _, top, width, bottom in _iter_strips(target, resampling.source):
        start = max(0, top - _STRIP_OVERLAP)
        box = 0, start, width, min(bottom + _STRIP_OVERLAP, target.image.height)
        pixels = resampling.resample_box(box)
        differences = measure_differences(pixels, target.read_pixels(box), resampling.sharpening)
        if target.has_palette:
            _subtract_palette_error(differences, pixels, target.image)
        rows = slice((top - start) // CELL_SIDE, -((start - bottom) // CELL_SIDE))
        yield differences.select_rows(rows)


def _subtract_palette_error(
    differences: CellDifferences, pixels: Pixels, image: Image.Image
) -> None:
    """Discount the error that reducing `pixels` to the colours of `image` causes in each cell."""
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.array([colour for _, colour in image.getcolors() or ()], "u1").tobytes())
    reduced = Image.fromarray(pixels).quantize(palette=palette, dither=Image.Dither.NONE)
    expected = measure_differences(pixels, np.asarray(reduced.convert("RGB")))
    # Where the error goes depends on the quantizer, but its size does not.
    nearby_error = pool_extremes(np.hypot(expected.luma[1], expected.chroma[0]), 1, 1)[1]
    allowance = np.minimum(_PALETTE_ERROR_FACTOR * nearby_error, _MAX_PALETTE_ERROR)
    for errors in (differences.luma, differences.chroma):
        np.maximum(errors - allowance, 0, out=errors)


def sample_differences(differences: CellDifferences, resampling: Resampling) -> CellDifferences:
    """Return a strip's share of the sample of cells from which global statistics are computed."""
    stride = resampling.target.pixel_count // CELL_SIDE**2 // _SAMPLE_CELL_COUNT
    return differences.sample_cells(stride | 1)  # an odd stride meets each phase of a block grid


def concatenate_differences(samples: list[CellDifferences]) -> CellDifferences:
    arrays = zip(*(vars(sample).values() for sample in samples))
    return CellDifferences(*(np.concatenate(parts, axis=2) for parts in arrays))


def calibrate_limits(sample: CellDifferences, resampling: Resampling) -> NDArray[np.float64]:
    """Return the limit of each of `_stack_errors` that the pair's own typical errors imply."""
    limits = np.full(len(_MIN_CALIBRATED_LIMIT), np.inf)
    if resampling.target.has_palette:
        return limits
    is_edge = sample.contrast[0] > _MIN_EDGE_CONTRAST
    if is_edge.sum() >= _MIN_EDGE_CELL_COUNT:
        edge_errors = np.quantile(sample.luma[:, is_edge], _EDGE_ERROR_QUANTILE, axis=1)
        limits[: len(sample.luma)] = _EDGE_ERROR_FACTOR * edge_errors
    chroma_error = np.quantile(sample.chroma[0], _CHROMA_ERROR_QUANTILE)
    limits[len(sample.luma)] = _CHROMA_ERROR_FACTOR * chroma_error
    return np.asarray(_MIN_CALIBRATED_LIMIT + limits)


def find_changed_cells(
    differences: CellDifferences, resampling: Resampling, calibrated_limits: NDArray[np.float64]
) -> NDArray[np.bool]:
    is_outlier = _discount_subsampling(differences) > calibrated_limits[:, None, None]
    return np.asarray(is_outlier.any(axis=0) | (_compute_excess(differences, resampling) > 1))


def _discount_subsampling(differences: CellDifferences) -> Plane:
    """Return the errors, less those that subsampled chroma causes."""
    factors = _SUBSAMPLING_PER_CHROMA_CONTRAST[:, None, None].astype(np.float32)
    return np.asarray(_stack_errors(differences) - factors * differences.contrast[1])


def _stack_errors(differences: CellDifferences) -> Plane:
    return np.concatenate([differences.luma, differences.chroma])


def _iter_strips(target: Raster, source: Raster) -> Iterator[Box]:
    width, height = target.image.size
    strip_count = -(-max(target.pixel_count, source.pixel_count // 8) // _STRIP_PIXEL_COUNT)
    strip_height = -(-height // strip_count // _STRIP_OVERLAP) * _STRIP_OVERLAP
    for top in range(0, height, strip_height):
        yield 0, top, width, min(top + strip_height, height)


def _compute_excess(differences: CellDifferences, resampling: Resampling) -> Plane:
    """Return each cell's largest ratio of error to the limit that its encodings set."""
    source, target = resampling.source, resampling.target
    scale = source.image.width / target.image.width
    noise = np.hypot(_predict_jpeg_noise(source, scale), _predict_jpeg_noise(target, 1))
    other_codec_share = max(source.has_other_codec / max(scale, 1), target.has_other_codec)
    luma_contrast, chroma_contrast = differences.contrast
    clipping = np.minimum((luma_contrast + chroma_contrast) / _MIN_CLIPPING_CONTRAST, 1) ** 2
    factors = [
        _ROUNDING_ERROR + _JPEG_NOISE_FACTOR * noise + other_codec_share * _OTHER_CODEC_ERROR,
        _RINGING_PER_CONTRAST + resampling.is_resized * _RESAMPLING_PER_CONTRAST,
        _SUBSAMPLING_PER_CHROMA_CONTRAST,
        _CLIPPING_PER_NOISE * noise[0],
    ]
    terms = np.stack([np.ones_like(clipping), luma_contrast, chroma_contrast, clipping])
    limits = np.tensordot(np.array(factors, np.float32).T, terms, 1)
    for level in _COARSE_LEVELS:
        limits[level] = pool_extremes(limits[level], 1, 2)[1]
    return np.asarray((_stack_errors(differences) / limits).max(axis=0))


def _predict_jpeg_noise(raster: Raster, scale: float) -> NDArray[np.float64]:
    """Return the RMS quantization error at each level, after a reduction by `scale`."""
    if raster.luma_steps is None or raster.chroma_steps is None:
        return np.zeros(len(_ROUNDING_ERROR))
    sigmas = np.array(LEVEL_SIGMAS) * scale
    # Chroma is usually subsampled by 2.
    return np.append(
        _smooth_noise(raster.luma_steps, sigmas), _smooth_noise(raster.chroma_steps, sigmas[2:] / 2)
    )


def _smooth_noise(steps: Plane, sigmas: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the RMS of uniform errors within the DCT's `steps`, after each Gaussian."""
    power = np.exp(-(np.outer(sigmas, np.arange(BLOCK_SIDE) * np.pi / BLOCK_SIDE) ** 2))
    power[:, 0] = np.minimum(1, BLOCK_SIDE / (2 * np.sqrt(np.pi) * sigmas))  # blocks average
    return np.asarray(np.sqrt((power @ steps**2 * power).sum(axis=1) / steps.size / 12))


def _changes_sharpness(resampling: Resampling) -> bool:
    """A blur or a sharpening is a linear filter, which explains most of the error. No codec is."""
    source = smooth_plane(resampling.predicted_luma)
    target = smooth_plane(resampling.target.window_luma)
    amount, mask = fit_sharpening(source, target)
    explained = abs(amount) * compute_rms(mask)
    is_linear = explained > _MAX_SHARPNESS_SHARE * compute_rms(target - source)
    return is_linear and abs(amount) > _MAX_SHARPNESS_CHANGE


def _exceeds_jpeg_noise(resampling: Resampling) -> bool:
    """Two exposures from a tripod differ only by sensor noise, which is nowhere an outlier."""
    source, target = resampling.source, resampling.target
    if resampling.is_resized or source.has_other_codec or target.has_other_codec:
        return False
    noise = np.hypot(_predict_jpeg_noise(source, 1)[0], _predict_jpeg_noise(target, 1)[0])
    error = compute_rms(smooth_plane(target.window_luma - resampling.predicted_luma))
    return bool(error > _MAX_NOISE_RATIO * noise + _ROUNDING_ERROR[0] / 5)


def _exceeds_content(differences: CellDifferences) -> bool:
    """In an almost black or blank picture, a faint difference is all of the content."""
    content = max(differences.first_colours[0].std(), compute_rms(differences.contrast[0]) / 4)
    return bool(compute_rms(differences.luma[1]) > _MAX_RELATIVE_ERROR * content)


def changes_tone(sample: CellDifferences, resampling: Resampling) -> bool:
    """Whether the colour difference is a function of the colour, as after a global adjustment."""
    source, target = resampling.source, resampling.target
    first, second, contrast = (
        array[:, 0].astype(float)
        for array in (sample.first_colours, sample.second_colours, sample.contrast)
    )
    min_chroma, max_chroma = sorted(compute_rms(colours[1:]) for colours in (first, second))
    if max_chroma > max(_MIN_VISIBLE_CHROMA, _MAX_CHROMA_RATIO * min_chroma):
        return True  # a black-and-white version of an almost grey picture
    limits = _MAX_TONE_SHIFT.copy()
    if target.has_other_codec or (source.has_other_codec and not resampling.is_resized):
        limits += _OTHER_CODEC_TONE_SHIFT
    # A flat background shifts as a whole, by up to half of a DC step.
    dc_steps = [
        (raster.luma_steps[0, 0], raster.chroma_steps[0, 0])
        for raster in (source, target)
        if raster.luma_steps is not None and raster.chroma_steps is not None
    ]
    flat_share = np.mean(contrast[0] < _MAX_FLAT_CONTRAST)
    dc_errors = np.max([(0, 0), *dc_steps], axis=0) / (2 * BLOCK_SIDE)
    limits += dc_errors * (min(1, 2 * np.sqrt(flat_share)), 1)
    # Clipped ringing shifts the tone along edges, so the first fit favours smooth cells. Those
    # may all be black or white, which no adjustment changes, so the second takes unclipped cells.
    colours, shifts = (first + second) / 2, first - second
    weightings = [1 / (1 + contrast.sum(axis=0) / (2 * _MIN_EDGE_CONTRAST))]
    is_unclipped = (
        np.abs(colours[0] - 127.5) + contrast[0] / 2 + contrast[1] < _MAX_UNCLIPPED_OFFSET
    )
    if is_unclipped.mean() > _MIN_UNCLIPPED_SHARE:
        weightings.append(is_unclipped.astype(float))
    return any((_fit_tone_shift(colours, shifts, weights) > limits).any() for weights in weightings)


def _fit_tone_shift(
    colours: NDArray[np.float64], shifts: NDArray[np.float64], weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the RMS in luma and in chroma of the part of `shifts` that `colours` predict."""
    weights = weights / compute_rms(weights)
    luma, blue, red = colours / 128
    terms = (np.stack([np.ones_like(luma), luma, luma * luma, blue, red]) * weights).T
    fitted = terms @ np.linalg.lstsq(terms.T @ terms, terms.T @ (shifts * weights).T)[0]
    return np.array([compute_rms(fitted[:, 0]), math.sqrt(2) * compute_rms(fitted[:, 1:])])
