"""Local differences between two aligned RGB images, at several scales.

The difference is smoothed with a binomial pyramid, which averages out encoding noise, and is then
reduced to cells by its maximum, never its mean: one changed digit must count.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eulerdb.jit import kernel

type Plane = NDArray[np.float32]
type Pixels = NDArray[np.uint8]

CELL_SIDE = 4
# The Gaussian sigma, in pixels, that each level of the pyramid amounts to.
LEVEL_SIGMAS = (0.71, 1.66, 3.43, 6.91)
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = np.array([0.299, 0.587, 0.114], np.float32)
_MAX_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class CellDifferences:
    """Arrays whose last two axes are the rows and columns of cells of CELL_SIDE pixels."""

    luma: Plane  # (4, ...): the maximum absolute luma difference at each level
    chroma: Plane  # (2, ...): the chroma distance at levels 2 and 3
    contrast: Plane  # (2, ...): the lesser local range of the two images, in luma and in chroma
    first_colours: Plane  # (3, ...): Y, Cb and Cr at level 2
    second_colours: Plane

    def select_rows(self, rows: slice) -> CellDifferences:
        return CellDifferences(*(array[:, rows] for array in vars(self).values()))

    def sample_cells(self, stride: int) -> CellDifferences:
        """Return a copy of every `stride`-th cell, as one row."""
        rows = (array.reshape(len(array), 1, -1) for array in vars(self).values())
        return CellDifferences(*(row[..., ::stride].copy() for row in rows))


# The inner loops index whole rows from 0, in float32, so that they compile to SIMD instructions.
@kernel
def compute_luma(pixels: Pixels) -> Plane:
    """Return JPEG's (BT.601) luma of `pixels`, of shape (height, width, 3), without rounding."""
    height, width, _ = pixels.shape
    samples, luma = pixels.ravel(), np.empty(height * width, np.float32)
    for index in range(len(luma)):
        luma[index] = (
            _RED_WEIGHT * np.float32(samples[3 * index])
            + _GREEN_WEIGHT * np.float32(samples[3 * index + 1])
            + _BLUE_WEIGHT * np.float32(samples[3 * index + 2])
        )
    return luma.reshape(height, width)


@kernel
def _compute_cell_colours(pixels: Pixels) -> Plane:
    """Return the mean Y, Cb and Cr of each cell. Neutral chroma is 0.

    The last cells overlap their neighbours: a single row would show the error of subsampling.
    """
    height, width, _ = pixels.shape
    colours = np.empty((3, -(-height // CELL_SIDE), -(-width // CELL_SIDE)), np.float32)
    sums = np.empty(3 * width, np.float32)
    weight = np.float32(1 / (min(height, CELL_SIDE) * min(width, CELL_SIDE)))
    for row in range(colours.shape[1]):
        sums[:] = 0
        bottom = min((row + 1) * CELL_SIDE, height)
        for y in range(max(bottom - CELL_SIDE, 0), bottom):
            samples = pixels[y].ravel()
            for index in range(len(sums)):
                sums[index] += weight * np.float32(samples[index])
        for column in range(colours.shape[2]):
            red = green = blue = np.float32(0)
            right = min((column + 1) * CELL_SIDE, width)
            for x in range(max(right - CELL_SIDE, 0), right):
                red += sums[3 * x]
                green += sums[3 * x + 1]
                blue += sums[3 * x + 2]
            luma = _RED_WEIGHT * red + _GREEN_WEIGHT * green + _BLUE_WEIGHT * blue
            colours[0, row, column] = luma
            colours[1, row, column] = (blue - luma) * np.float32(1 / 1.772)
            colours[2, row, column] = (red - luma) * np.float32(1 / 1.402)
    return colours


@kernel
def smooth_plane(plane: Plane) -> Plane:
    """Convolve both axes with [1, 2, 1] / 4, repeating the border pixels."""
    height, width = plane.shape
    smoothed = np.empty((height, width), np.float32)
    sums = np.empty(width + 2, np.float32)
    for y in range(height):
        above, centre, below = plane[max(y - 1, 0)], plane[y], plane[min(y + 1, height - 1)]
        for x in range(width):
            sums[x + 1] = above[x] + centre[x] + centre[x] + below[x]
        sums[0], sums[width + 1] = sums[1], sums[width]
        output = smoothed[y]
        for x in range(width):
            output[x] = (sums[x] + sums[x + 1] + sums[x + 1] + sums[x + 2]) * np.float32(1 / 16)
    return smoothed


@kernel
def _halve_plane(plane: Plane) -> Plane:
    height, width = plane.shape
    halved = np.empty(((height + 1) // 2, (width + 1) // 2), np.float32)
    for row in range(len(halved)):
        upper, lower, output = plane[2 * row], plane[min(2 * row + 1, height - 1)], halved[row]
        output[-1] = (upper[-1] + lower[-1]) / 2
        for x in range(width // 2):
            total = upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]
            output[x] = total * np.float32(1 / 4)
    return halved


@kernel
def _toggle_order(bits: int) -> np.int32:
    """Map a float's bits to an integer of the same order, or back. Integer minima use SIMD."""
    return np.int32(bits ^ (bits >> 31 & _MAX_INTEGER))


@kernel
def pool_extremes(plane: Plane, side: int, margin: int) -> tuple[Plane, Plane]:
    """Return the minimum and maximum of each block of `side` pixels, widened by `margin`."""
    height, width = plane.shape
    row_count, column_count, span = -(-height // side), -(-width // side), side + 2 * margin
    minima = np.empty((row_count, column_count), np.int32)
    maxima = np.empty((row_count, column_count), np.int32)
    lows, highs = np.empty(width + span, np.int32), np.empty(width + span, np.int32)
    window_lows, window_highs = np.empty(width, np.int32), np.empty(width, np.int32)
    bits = np.ascontiguousarray(plane).view(np.int32)
    for row in range(row_count):
        for x in range(width + span):
            lows[x], highs[x] = _MAX_INTEGER, -_MAX_INTEGER
        inner_lows, inner_highs = lows[margin:], highs[margin:]
        for y in range(max(row * side - margin, 0), min((row + 1) * side + margin, height)):
            for x in range(width):
                value = _toggle_order(bits[y, x])
                inner_lows[x], inner_highs[x] = (
                    min(inner_lows[x], value),
                    max(inner_highs[x], value),
                )
        for x in range(width):
            window_lows[x], window_highs[x] = lows[x], highs[x]
        for offset in range(1, span):
            shifted_lows, shifted_highs = lows[offset:], highs[offset:]
            for x in range(width):
                window_lows[x] = min(window_lows[x], shifted_lows[x])
                window_highs[x] = max(window_highs[x], shifted_highs[x])
        for column in range(column_count):
            minima[row, column] = _toggle_order(window_lows[column * side])
            maxima[row, column] = _toggle_order(window_highs[column * side])
    return minima.view(np.float32), maxima.view(np.float32)


@kernel
def measure_distances(plane: Pixels, planes: Pixels, rows: NDArray[np.int64]) -> Plane:
    """Return the maximum plus the mean absolute difference from `plane` to each `planes[row]`."""
    distances = np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        other, peak, total = planes[row], np.uint8(0), np.uint32(0)
        for x in range(len(plane)):
            error = np.uint8(max(plane[x], other[x]) - min(plane[x], other[x]))
            peak, total = max(peak, error), np.uint32(total + error)
        distances[index] = peak + total / len(plane)
    return distances


def _pool_magnitude(plane: Plane, side: int) -> Plane:
    minima, maxima = pool_extremes(plane, side, 0)
    return np.maximum(-minima, maxima)


def _pool_range(plane: Plane, side: int, margin: int) -> Plane:
    """Return the range of values in each block of `side` pixels and `margin` blocks around it."""
    if side == 1:
        minima, maxima = pool_extremes(plane, 1, margin)
        return maxima - minima
    minima, maxima = pool_extremes(plane, side, 0)
    return pool_extremes(maxima, 1, margin)[1] - pool_extremes(minima, 1, margin)[0]


def _smooth_next_level(plane: Plane) -> Plane:
    """Return the next level of the pyramid, at the resolution of `plane`."""
    level = smooth_plane(_halve_plane(plane))
    return level.repeat(2, axis=0).repeat(2, axis=1)[: plane.shape[0], : plane.shape[1]]


def sharpen_plane(plane: Plane, amount: float) -> Plane:
    """Apply an unsharp mask. A negative `amount` blurs."""
    return plane + np.float32(amount) * (plane - smooth_plane(plane)) if amount else plane


def measure_differences(first: Pixels, second: Pixels, sharpening: float = 0) -> CellDifferences:
    """Compare two RGB arrays of one shape, after sharpening the luma of `first`."""
    first_luma, second_luma = sharpen_plane(compute_luma(first), sharpening), compute_luma(second)
    level_0 = smooth_plane(first_luma - second_luma)
    level_1 = smooth_plane(_halve_plane(level_0))
    level_2 = smooth_plane(_halve_plane(level_1))
    luma = [
        _pool_magnitude(level_0, CELL_SIDE),
        _pool_magnitude(level_1, CELL_SIDE // 2),
        np.abs(level_2),
        np.abs(_smooth_next_level(level_2)),
    ]
    cell_colours = [_compute_cell_colours(pixels) for pixels in (first, second)]
    first_colours, second_colours = (
        np.stack([smooth_plane(plane) for plane in colours]) for colours in cell_colours
    )
    blue, red = first_colours[1:] - second_colours[1:]
    chroma = [
        np.sqrt(blue**2 + red**2),
        np.sqrt(_smooth_next_level(blue) ** 2 + _smooth_next_level(red) ** 2),
    ]
    contrast = [
        np.minimum(*(_pool_range(plane, CELL_SIDE, 1) for plane in (first_luma, second_luma))),
        np.minimum(*(_pool_range(c[1], 1, 2) + _pool_range(c[2], 1, 2) for c in cell_colours)),
    ]
    return CellDifferences(
        np.stack(luma), np.stack(chroma), np.stack(contrast), first_colours, second_colours
    )
