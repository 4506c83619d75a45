"""Measurements of two registered images in square cells: contrast, correlation and flow."""

import math

import numpy as np

from eulerdb.arrays import Floats
from eulerdb.features.filters import f32
from eulerdb.jit import kernel, pixel_kernel

CELL_SIDE = 8
# Indices into a cell's last axis. The first four are pairs: the reference image, then the moving.
MEAN = 0
CONTRAST = 2  # RMS gradient, in grey levels per pixel
BACKGROUND = 4  # share of pixels at the image's background level
CLIPPED = 6  # share of pixels that are nearly black or white
COVERAGE = 8  # share of pixels inside the mask
CORRELATION = 9  # of the gradients
AXIS_CORRELATION = 10  # of the less correlated gradient component
FLOW = 11  # Lucas-Kanade displacement (x, y) from the reference to the moving image, in pixels
TENSOR = 13  # structure tensor (xx, xy, yy), with a trace of at most 1
FLOW_CORRELATION = 16  # of the intensities, after compensating for the flow to first order
_FIELD_COUNT = 17

FULL_CONTRAST = 4.0  # a cell with this CONTRAST has full weight
_CELL_AREA = CELL_SIDE**2
_MIN_CELL_PIXELS = 12
_BACKGROUND_TOLERANCE = 10
_MIN_BACKGROUND_SHARE = 0.12
_CLIPPING_MARGIN = 24
_FLOW_DAMPING = 0.03


@kernel
def find_background_level(image: Floats, mask: Floats) -> float:
    """Return the grey level of a flat background, as in a document, or -255 if there is none."""
    counts, total = np.zeros(260), 0.0
    for y in range(0, image.shape[0], 2):
        for x in range(0, image.shape[1], 2):
            counts[min(max(int(image[y, x]), 0), 255) + 2] += mask[y, x]
            total += mask[y, x]
    best_level, best_count = -255.0, _MIN_BACKGROUND_SHARE * total
    for level in range(256):
        count = 0.0
        for offset in range(5):
            count += counts[level + offset]
        if count > best_count:
            best_level, best_count = float(level), count
    return best_level


@kernel
def measure_cells(
    reference: Floats, moving: Floats, mask: Floats, backgrounds: tuple[float, float]
) -> Floats:
    """Return an array of shape (rows, columns, fields). Cells outside `mask` are all zero."""
    shape = (mask.shape[0] // CELL_SIDE, mask.shape[1] // CELL_SIDE, _FIELD_COUNT)
    cells, samples = np.zeros(shape, f32), np.empty((7, _CELL_AREA), f32)
    for row in range(shape[0]):
        for column in range(shape[1]):
            _gather_samples(reference, moving, mask, row * CELL_SIDE, column * CELL_SIDE, samples)
            _measure_cell(samples, f32(backgrounds[0]), f32(backgrounds[1]), cells[row, column])
    return cells


@pixel_kernel
def _gather_samples(
    reference: Floats, moving: Floats, mask: Floats, top: int, left: int, samples: Floats
) -> None:
    """Copy a cell's mask, intensities and gradients into contiguous rows, which vectorize."""
    last_row, last_column = mask.shape[0] - 1, mask.shape[1] - 1
    for row in range(CELL_SIDE):
        y = np.uint32(top + row)
        above, below = np.uint32(max(top + row - 1, 0)), np.uint32(min(top + row + 1, last_row))
        for column in range(CELL_SIDE):
            x, index = np.uint32(left + column), np.uint32(row * CELL_SIDE + column)
            before = np.uint32(max(left + column - 1, 0))
            after = np.uint32(min(left + column + 1, last_column))
            half = f32(0.5) * mask[y, x]
            samples[0, index] = mask[y, x]
            samples[1, index], samples[2, index] = reference[y, x], moving[y, x]
            samples[3, index] = half * (reference[y, after] - reference[y, before])
            samples[4, index] = half * (reference[below, x] - reference[above, x])
            samples[5, index] = half * (moving[y, after] - moving[y, before])
            samples[6, index] = half * (moving[below, x] - moving[above, x])


@pixel_kernel
def _measure_cell(
    samples: Floats, background_a: np.float32, background_b: np.float32, cell: Floats
) -> None:
    """`a` is the reference image and `b` the moving one. Each is normalized by its contrast."""
    mask, a, b = samples[0], samples[1], samples[2]
    ax, ay, bx, by = samples[3], samples[4], samples[5], samples[6]
    count = sum_a = sum_b = axx = ayy = bxx = byy = cross_x = cross_y = f32(0)
    for i in range(len(mask)):
        count, sum_a, sum_b = count + mask[i], sum_a + mask[i] * a[i], sum_b + mask[i] * b[i]
        axx, ayy, cross_x = axx + ax[i] * ax[i], ayy + ay[i] * ay[i], cross_x + ax[i] * bx[i]
        bxx, byy, cross_y = bxx + bx[i] * bx[i], byy + by[i] * by[i], cross_y + ay[i] * by[i]
    if count < _MIN_CELL_PIXELS:
        return
    for side in range(2):
        values, background = samples[1 + side], background_b if side else background_a
        flat = clipped = f32(0)
        for i in range(len(mask)):
            flat += mask[i] * f32(abs(values[i] - background) < f32(_BACKGROUND_TOLERANCE))
            clipped += mask[i] * f32(abs(values[i] - f32(127.5)) > f32(127.5 - _CLIPPING_MARGIN))
        cell[BACKGROUND + side], cell[CLIPPED + side] = flat / count, clipped / count
    energy_a, energy_b = axx + ayy + f32(0.01), bxx + byy + f32(0.01)
    mean_a, mean_b = sum_a / count, sum_b / count
    gain_a, gain_b = f32(1) / np.sqrt(energy_a), f32(1) / np.sqrt(energy_b)
    correlation = axis_correlation = (cross_x + cross_y) * gain_a * gain_b
    # Lines of different text correlate across the lines, but not along them.
    if min(axx, bxx) > count / 2:
        axis_correlation = min(axis_correlation, cross_x / np.sqrt(axx * bxx))
    if min(ayy, byy) > count / 2:
        axis_correlation = min(axis_correlation, cross_y / np.sqrt(ayy * byy))

    xx = xy = yy = sum_x = sum_y = error_x = error_y = error = variance = f32(0)
    for i in range(len(mask)):
        value_a, value_b = mask[i] * gain_a * (a[i] - mean_a), mask[i] * gain_b * (b[i] - mean_b)
        gx = f32(0.5) * (gain_a * ax[i] + gain_b * bx[i])
        gy = f32(0.5) * (gain_a * ay[i] + gain_b * by[i])
        difference = value_a - value_b
        xx, xy, yy, sum_x, sum_y = xx + gx * gx, xy + gx * gy, yy + gy * gy, sum_x + gx, sum_y + gy
        error_x, error_y = error_x + gx * difference, error_y + gy * difference
        error += difference * difference
        variance += value_a * value_a + value_b * value_b
    # The means were subtracted, so a constant gradient carries no information on the flow.
    xx, yy = xx - sum_x * sum_x / count, yy - sum_y * sum_y / count
    xy -= sum_x * sum_y / count
    damped_xx, damped_yy = xx + f32(_FLOW_DAMPING), yy + f32(_FLOW_DAMPING)
    determinant = damped_xx * damped_yy - xy * xy
    flow_x = (damped_yy * error_x - xy * error_y) / determinant
    flow_y = (damped_xx * error_y - xy * error_x) / determinant

    cell[MEAN], cell[MEAN + 1] = mean_a, mean_b
    cell[CONTRAST], cell[CONTRAST + 1] = math.sqrt(energy_a / count), math.sqrt(energy_b / count)
    cell[COVERAGE] = count / _CELL_AREA
    cell[CORRELATION], cell[AXIS_CORRELATION] = correlation, axis_correlation
    cell[FLOW], cell[FLOW + 1] = flow_x, flow_y
    cell[TENSOR], cell[TENSOR + 1], cell[TENSOR + 2] = xx, xy, yy
    residual = error - flow_x * error_x - flow_y * error_y
    cell[FLOW_CORRELATION] = 1 - (residual + 1e-3) / (variance + 1e-3)


@pixel_kernel
def get_joint_weight(cell: Floats) -> float:
    """The weight of a cell as evidence that needs texture in both images."""
    contrast = min(cell[CONTRAST], cell[CONTRAST + 1])
    return float(cell[COVERAGE] * min(contrast / FULL_CONTRAST, 1.0) ** 2)


@pixel_kernel
def get_union_weight(cell: Floats) -> float:
    """The weight of a cell as evidence that needs texture in either image."""
    contrast = max(cell[CONTRAST], cell[CONTRAST + 1])
    return float(cell[COVERAGE] * min(contrast / FULL_CONTRAST, 1.0) ** 2)


@pixel_kernel
def get_agreement(cell: Floats) -> float:
    """A ramp from 0, at a gradient correlation of 0.55, to 1 at 0.85."""
    return float(min(max((cell[CORRELATION] - 0.55) / 0.3, 0.0), 1.0))


@pixel_kernel
def get_flow_weight(cell: Floats) -> float:
    """The reliability of a cell's flow: high if it is textured and a displacement explains it."""
    fit = min(max((cell[FLOW_CORRELATION] - 0.6) / 0.35, 0.0), 1.0)
    return float(get_joint_weight(cell) * fit * fit * (cell[CORRELATION] > 0.2))


@pixel_kernel
def multiply_flows(cell: Floats, x: float, y: float, other_x: float, other_y: float) -> float:
    """The inner product of two vectors under the cell's tensor, which ignores flow along edges."""
    return float(
        cell[TENSOR] * x * other_x
        + cell[TENSOR + 1] * (x * other_y + y * other_x)
        + cell[TENSOR + 2] * y * other_y
    )
