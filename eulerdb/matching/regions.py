"""The regions in which two related images differ, apart from a global change of tone."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
lazy from skimage import measure

from eulerdb.matching.differences import (
    CELL_SIDE,
    CellDifferences,
    Pixels,
    measure_differences,
    pool_extremes,
)
from eulerdb.matching.equivalence import (
    calibrate_limits,
    changes_tone,
    concatenate_differences,
    find_changed_cells,
    have_same_aspect,
    iter_differences,
    order_rasters,
    sample_differences,
)
from eulerdb.matching.rasters import Box, Raster
from eulerdb.matching.resampling import fit_resampling

type Mask = NDArray[np.bool]

_MAX_WARPED_SIDE = 1024  # keypoints align no more finely than this
# The limits of a warped pair at pyramid level 2, which tolerate a pixel of misalignment.
_WARPED_LIMIT = 10.0
_WARPED_LIMIT_PER_CONTRAST = 0.15
_IDENTITY_TOLERANCE = 5e-4  # of the long side; half a pixel at `_MAX_WARPED_SIDE`
_MERGE_DISTANCE = 0.01  # of the long side
_TONE_SAMPLE_COUNT = 20_000
_TONE_ITERATION_COUNT = 6
_TONE_ERROR_SCALE = 4.0
_MAX_LOCAL_SHARE = 0.25  # of the cells; more suggests a global change


def find_changed_regions(
    first: Raster, second: Raster, homography: NDArray[np.floating] | None = None
) -> list[Box]:
    """Return (left, top, right, bottom) boxes in the pixels of `first`, in reading order.

    `homography` maps `first` to `second`, in units of each image's long side. Without it, the two
    frames coincide. Parts of `first` that `second` does not show are not reported.
    """
    # The unwarped comparison is finer, and finds one changed digit.
    is_unwarped = homography is None or _is_identity(homography)
    is_aligned = is_unwarped and have_same_aspect(first.image.size, second.image.size)
    if is_aligned and (regions := _compare_aligned(first, second)) is not None:
        return regions
    if homography is None:
        first_extent, second_extent = (
            np.divide(raster.image.size, max(raster.image.size)) for raster in (first, second)
        )
        homography = np.diag([*(second_extent / first_extent), 1])
    return _compare_warped(first.image, second.image, np.asarray(homography, float))


def _is_identity(homography: NDArray[np.floating]) -> bool:
    return np.allclose(homography / homography[2, 2], np.eye(3), rtol=0, atol=_IDENTITY_TOLERANCE)


def _compare_aligned(first: Raster, second: Raster) -> list[Box] | None:
    """Apply the limits of equivalence. Return None after a global change of tone."""
    target, source = order_rasters(first, second)
    resampling = fit_resampling(source, target)
    # Two passes, so that only one strip's differences are in memory.
    sample = concatenate_differences(
        [sample_differences(strip, resampling) for strip in iter_differences(resampling)]
    )
    if changes_tone(sample, resampling) and _is_widespread(sample):
        return None
    is_exact = first.is_lossless and second.is_lossless and not resampling.is_resized
    limits = calibrate_limits(sample, resampling)
    masks = [
        (strip.luma[0] > 0) | (strip.chroma[0] > 0)
        if is_exact
        else find_changed_cells(strip, resampling, limits)
        for strip in iter_differences(resampling)
    ]
    return _label_regions(np.concatenate(masks), target.image.size, first.image.size)


def _is_widespread(differences: CellDifferences) -> bool:
    """A large caption also correlates with tone, but leaves most cells as they were."""
    is_shifted = np.maximum(differences.luma[3], differences.chroma[1]) > 1
    return bool(is_shifted.mean() > _MAX_LOCAL_SHARE)


def _compare_warped(
    first: Image.Image, second: Image.Image, homography: NDArray[np.floating]
) -> list[Box]:
    centre = np.append(np.divide(first.size, 2 * max(first.size)), 1)
    # The local scale of a homography is sqrt(det / w³).
    zoom = np.sqrt(abs(np.linalg.det(homography) / (homography[2] @ centre) ** 3))
    if not 0 < zoom < np.inf:
        raise ValueError("homography must be a finite, invertible 3×3 matrix")
    side = min(max(first.size), max(second.size) * zoom, _MAX_WARPED_SIDE)
    reference, other = _shrink_to_side(first, side), _shrink_to_side(second, side / zoom)
    matrix = (
        np.diag([*np.divide(other.size, second.size) * max(second.size), 1])
        @ homography
        @ np.diag([*np.divide(first.size, reference.size) / max(first.size), 1])
    )
    warped = np.asarray(
        other.convert("RGBA").transform(
            reference.size,
            Image.Transform.PERSPECTIVE,
            (matrix / matrix[2, 2]).ravel()[:8].tolist(),
            Image.Resampling.BICUBIC,
        )
    )
    is_visible = warped[..., 3] == 255
    if not is_visible.any():
        return []
    # Either image may be the one that lost colour or range, so the better fit decides.
    pixels = np.asarray(reference), np.ascontiguousarray(warped[..., :3])
    masks = [_compare_toned(*pair, is_visible) for pair in (pixels, pixels[::-1])]
    return _label_regions(min(masks, key=np.sum), reference.size, first.size)


def _shrink_to_side(image: Image.Image, side: float) -> Image.Image:
    scale = min(1, side / max(image.size))
    size = [max(1, round(length * scale)) for length in image.size]
    return image.resize(size, Image.Resampling.LANCZOS)


def _compare_toned(source: Pixels, target: Pixels, is_visible: Mask) -> Mask:
    matched = _match_tone(source, target, is_visible)
    # The outermost pixels are interpolated from beyond the edge of the image.
    is_inside = pool_extremes(is_visible.astype(np.float32), 1, 2)[0] > 0
    differences = measure_differences(np.where(is_inside[..., None], matched, target), target)
    limits = _WARPED_LIMIT + _WARPED_LIMIT_PER_CONTRAST * differences.contrast
    return np.asarray((differences.luma[2] > limits[0]) | (differences.chroma[0] > limits[1]))


def _match_tone(source: Pixels, target: Pixels, is_visible: Mask) -> Pixels:
    """Map `source` to the colours of `target` with a cubic curve and a channel mix.

    Iteratively reweighted least squares, with Cauchy weights, ignores local changes.
    """
    colours = source.astype(np.float32) / 128 - 1
    terms = np.dstack([np.ones(source.shape[:2], np.float32), colours, colours**2, colours**3])
    stride = max(1, int(is_visible.sum()) // _TONE_SAMPLE_COUNT)
    samples, expected = (array[is_visible][::stride].astype(float) for array in (terms, target))

    def fit_curve(errors: NDArray[np.floating]) -> tuple[float, NDArray[np.floating]]:
        for _ in range(_TONE_ITERATION_COUNT):
            weights = 1 / np.hypot(1, errors / _TONE_ERROR_SCALE)
            solution = np.linalg.lstsq(samples * weights, expected * weights, rcond=1e-4)[0]
            errors = np.abs(samples @ solution - expected).mean(axis=1, keepdims=True)
        return float(np.median(errors)), solution

    # From equal weights, the curve can converge on a caption whose colours the picture lacks.
    identity_errors = np.abs(source[is_visible][::stride] - expected).mean(axis=1, keepdims=True)
    fits = map(fit_curve, (np.zeros_like(identity_errors), identity_errors))
    _, solution = min(fits, key=lambda fit: fit[0])
    return np.asarray((terms @ solution.astype(np.float32)).round().clip(0, 255), np.uint8)


def _label_regions(
    is_changed: Mask, compared_size: tuple[int, int], size: tuple[int, int]
) -> list[Box]:
    """Merge nearby cells, such as the letters of a caption, and scale their boxes to `size`."""
    if not is_changed.any():
        return []
    margin = max(1, round(_MERGE_DISTANCE * max(is_changed.shape)))
    is_near_change = pool_extremes(is_changed.astype(np.float32), 1, margin)[1] > 0
    labels = measure.label(is_near_change) * is_changed  # type: ignore[no-untyped-call]
    regions = measure.regionprops(labels)  # type: ignore[no-untyped-call]
    x_scale, y_scale = np.divide(size, compared_size) * CELL_SIDE
    bounds = sorted(region.bbox for region in regions)
    return [
        (
            int(left * x_scale),
            int(top * y_scale),
            min(int(np.ceil(right * x_scale)), size[0]),
            min(int(np.ceil(bottom * y_scale)), size[1]),
        )
        for top, left, bottom, right in bounds
    ]
