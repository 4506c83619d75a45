"""Resampling two images onto one grid, and refining their homography from the pixels."""

import math
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles, Floats
from eulerdb.features.filters import MAX_BLUR_SIGMA, blur_image, f32, halve_image, sample_bilinear
from eulerdb.jit import kernel, pixel_kernel
from eulerdb.matching.geometry import Overlap, compute_area, find_overlap
from eulerdb.matching.homography import solve_normal_equations
from eulerdb.matching.image import MATTE_TOLERANCE, GreyImage, MatchImage
from eulerdb.matching.photometric import (
    CELL_SIDE,
    FLOW,
    TENSOR,
    find_background_level,
    get_flow_weight,
    measure_cells,
    multiply_flows,
)

_MAX_GRID_PIXELS = 256 * 192
_MIN_GRID_SIDE = 96  # a smaller overlap is upsampled, so that each pyramid level has cells
_GRID_MULTIPLE = 4 * CELL_SIDE
_SMOOTHING = 0.75  # σ of both resampled images, in pixels of the coarser one
_NATIVE_SMOOTHING = 0.4  # σ that any image already has, in its own pixels
_BORDER_MARGIN = 2.0  # grid pixels at each frame's border that are masked out
_MAX_MATTE_SHARE = 0.02  # of a smoothed pixel that still counts as foreground
_MAX_ITERATIONS = 6
_HALF_SIZE_TOLERANCE, _FULL_SIZE_TOLERANCE = 0.15, 0.05  # RMS update, in grid pixels
_MIN_FLOW_WEIGHT = 1.5
_NO_BACKGROUNDS = (-255.0, -255.0)


class Registration(NamedTuple):
    """The cells of an image pair at three pyramid levels, finest first.

    The reference is the image with fewer pixels in the overlap: the second if `is_swapped`.
    `overlap` leads from the reference to the moving image, and `grid` from pixel indices of the
    finest level to the reference. `pixel_count` is the reference's in the overlap.
    """

    is_swapped: bool
    overlap: Overlap
    grid: Doubles
    levels: tuple[Floats, Floats, Floats]
    pixel_count: float
    has_opposite_mattes: bool


class _Sampler(NamedTuple):
    """Smoothed pixels, and the scale from normalized coordinates to them."""

    pixels: Floats
    scale: Doubles
    extent: Doubles

    def halve_pixels(self) -> _Sampler:
        return _Sampler(halve_image(self.pixels), self.scale / 2, self.extent)

    def sample_grid(self, transform: Doubles, margin: float, mask: Floats) -> Floats:
        return warp_image(self.pixels, transform, self.scale, self.extent, margin, mask)


def register_images(first: MatchImage, second: MatchImage, overlap: Overlap) -> Registration | None:
    """Refine `overlap` by Gauss-Newton steps at half size, then at full size, and measure it.

    Return None if the refined transform is degenerate.
    """
    first_count = compute_area(overlap.first_polygon) * max(first.image.size) ** 2
    second_count = compute_area(overlap.second_polygon) * max(second.image.size) ** 2
    is_swapped = second_count <= first_count
    images = reference, moving = (second, first) if is_swapped else (first, second)
    overlap = overlap.swap_images() if is_swapped else overlap
    counts = pixel_count, moving_count = sorted((first_count, second_count))
    resolution = min(pixel_count, _MAX_GRID_PIXELS)
    sigmas = [_SMOOTHING * math.sqrt(count / resolution) for count in counts]
    samplers = [_smooth_image(image.grey, sigma) for image, sigma in zip(images, sigmas)]
    mattes = []
    if reference.matte is not None and moving.matte == 255 - reference.matte:
        mattes = [_smooth_matte(image, 2 * sigma) for image, sigma in zip(images, sigmas)]
    pixel_size = math.sqrt(pixel_count / resolution) / max(reference.image.size)
    moving_pixel_size = math.sqrt(moving_count / resolution) / max(moving.image.size)

    def sample_pair(
        sources: list[_Sampler], grid: Doubles, shape: tuple[int, int], transform: Doubles
    ) -> tuple[Floats, Floats, Floats]:
        mask, moving_grid = np.ones(shape, f32), transform @ grid
        margin = _BORDER_MARGIN if sources is samplers else 1.5 * _BORDER_MARGIN
        reference_pixels = sources[0].sample_grid(grid, margin * pixel_size, mask)
        moving_pixels = sources[1].sample_grid(moving_grid, margin * moving_pixel_size, mask)
        if mattes:  # the outline of a cut-out has opposite gradients on black and on white
            shares = (
                mattes[0].sample_grid(grid, 0.0, mask),
                mattes[1].sample_grid(moving_grid, 0.0, mask),
            )
            mask *= np.minimum(*shares) < _MAX_MATTE_SHARE
        return reference_pixels, moving_pixels, mask

    half_samplers, transform = [sampler.halve_pixels() for sampler in samplers], overlap.transform
    grid, shape = _create_grid(overlap.first_polygon, pixel_size, 2)
    for _ in range(_MAX_ITERATIONS):
        cells = measure_cells(*sample_pair(half_samplers, grid, shape, transform), _NO_BACKGROUNDS)
        transform, update_size = refine_transform(cells, grid, transform)
        if update_size < _HALF_SIZE_TOLERANCE:
            break
    if not (refined := find_overlap(transform, reference.corners, moving.extent)):
        return None

    grid, shape = _create_grid(refined.first_polygon, pixel_size, 1)
    planes = sample_pair(samplers, grid, shape, transform)
    backgrounds = (
        find_background_level(planes[0], planes[2]),
        find_background_level(planes[1], planes[2]),
    )
    fine = measure_cells(*planes, backgrounds)
    transform, update_size = refine_transform(fine, grid, transform)
    if update_size > _FULL_SIZE_TOLERANCE:
        planes = sample_pair(samplers, grid, shape, transform)
        fine = measure_cells(*planes, backgrounds)
    if not (refined := find_overlap(transform, reference.corners, moving.extent)):
        return None
    planes = _halve_planes(*planes)
    medium = measure_cells(*planes, backgrounds)
    coarse = measure_cells(*_halve_planes(*planes), backgrounds)
    levels = (fine, medium, coarse)
    return Registration(is_swapped, refined, grid, levels, pixel_count, bool(mattes))


def _halve_planes(reference: Floats, moving: Floats, mask: Floats) -> tuple[Floats, Floats, Floats]:
    return halve_image(reference), halve_image(moving), np.floor(halve_image(mask))


def _create_grid(polygon: Doubles, pixel_size: float, step: int) -> tuple[Doubles, tuple[int, int]]:
    """Return the transform from pixel indices, and the shape, of a grid that covers `polygon`."""
    xs, ys = polygon.T.tolist()
    left, top = (round(min(values) / pixel_size) * pixel_size for values in (xs, ys))
    width, height = max(xs) - left, max(ys) - top
    spacing = min(pixel_size, max(width, height, pixel_size) / _MIN_GRID_SIDE)
    rows, columns = (
        max(math.ceil((length / spacing - 2) / _GRID_MULTIPLE), 1) * _GRID_MULTIPLE // step
        for length in (height, width)
    )
    spacing *= step
    grid = [[spacing, 0, left + spacing / 2], [0, spacing, top + spacing / 2], [0, 0, 1]]
    return np.array(grid), (rows, columns)


def _smooth_image(image: GreyImage, sigma: float) -> _Sampler:
    pixels, scale = image.pixels, image.pixels.shape[::-1] / image.extent
    while sigma > MAX_BLUR_SIGMA:
        pixels, sigma, scale = halve_image(pixels), sigma / 2, scale / 2
    added_sigma = round(math.sqrt(sigma**2 - _NATIVE_SMOOTHING**2), 1)
    return _Sampler(blur_image(pixels, added_sigma), scale, image.extent)


def _smooth_matte(image: MatchImage, sigma: float) -> _Sampler:
    is_matte = np.abs(image.grey.pixels - (image.matte or 0)) <= MATTE_TOLERANCE
    return _smooth_image(GreyImage(is_matte.astype(f32), image.extent), sigma)


@kernel
def warp_image(
    pixels: Floats, transform: Doubles, scale: Doubles, extent: Doubles, margin: float, mask: Floats
) -> Floats:
    """Sample `pixels` bilinearly on a grid of the shape of `mask`.

    `transform` maps grid indices to normalized coordinates, and `scale` those to `pixels`.
    `mask` is zeroed where a sample is not at least `margin` inside a frame of size `extent`.
    """
    h, limits = np.empty((3, 3), f32), np.empty((2, 2), f32)
    for axis in range(2):
        for column in range(3):
            h[2, column] = transform[2, column]
            h[axis, column] = scale[axis] * transform[axis, column] - 0.5 * transform[2, column]
        inset = min(margin, extent[axis] / 12)
        limits[axis, 0] = scale[axis] * inset - 0.5
        limits[axis, 1] = scale[axis] * (extent[axis] - inset) - 0.5
    warped = np.empty_like(mask)
    _warp_rows(pixels, h, limits, np.empty((2, mask.shape[1]), f32), warped, mask)
    return warped


@pixel_kernel
def _warp_rows(
    pixels: Floats, h: Floats, limits: Floats, positions: Floats, warped: Floats, mask: Floats
) -> None:
    left, right, top, bottom = limits[0, 0], limits[0, 1], limits[1, 0], limits[1, 1]
    xs, ys, x_step, y_step, w_step = positions[0], positions[1], h[0, 0], h[1, 0], h[2, 0]
    for row in range(mask.shape[0]):
        x_start, y_start = h[0, 1] * f32(row) + h[0, 2], h[1, 1] * f32(row) + h[1, 2]
        w_start, mask_row, warped_row = h[2, 1] * f32(row) + h[2, 2], mask[row], warped[row]
        for column in range(len(xs)):
            w = max(w_start + w_step * f32(column), f32(1e-6))
            x, y = (x_start + x_step * f32(column)) / w, (y_start + y_step * f32(column)) / w
            xs[column], ys[column] = x, y
            mask_row[column] *= f32((left < x) & (x < right) & (top < y) & (y < bottom))
        for column in range(len(xs)):
            warped_row[column] = sample_bilinear(pixels, xs[column], ys[column])


def refine_transform(cells: Floats, grid: Doubles, transform: Doubles) -> tuple[Doubles, float]:
    """Compose `transform` with the homography that fits the cells' flow.

    Also return the update's RMS displacement, in pixels of `grid`.
    """
    update, update_size = _fit_flow(cells)
    radius = CELL_SIDE * max(cells.shape[:2]) / 2
    spacing, left, top = grid[0, 0], grid[0, 2], grid[1, 2]
    scale = spacing * radius
    x, y = (
        left + spacing * (CELL_SIDE * cells.shape[1] - 1) / 2,
        top + spacing * (CELL_SIDE * cells.shape[0] - 1) / 2,
    )
    from_centred = np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])
    to_centred = np.array([[1 / scale, 0, -x / scale], [0, 1 / scale, -y / scale], [0, 0, 1]])
    return transform @ from_centred @ update @ to_centred, update_size


@kernel
def _fit_flow(cells: Floats) -> tuple[Doubles, float]:
    """Iteratively reweighted least squares, in coordinates from -1 to 1 along the long side."""
    rows, columns = cells.shape[:2]
    half_side = max(rows, columns) / 2
    parameters, basis = np.zeros(8), np.zeros((2, 8))
    update, squared_size, total_weight = np.zeros((3, 3)), 0.0, 0.0
    for iteration, outlier_scale in enumerate((2.0, 0.5, 0.25, 0.0)):
        system, squared_size, total_weight = np.zeros((8, 9)), 0.0, 0.0
        for row in range(rows):
            for column in range(columns):
                cell = cells[row, column]
                weight = get_flow_weight(cell)
                if weight < 0.05:
                    continue
                x, y = (column + 0.5 - columns / 2) / half_side, (row + 0.5 - rows / 2) / half_side
                basis[0, 0], basis[0, 1], basis[0, 2] = x, y, 1
                basis[1, 3], basis[1, 4], basis[1, 5] = x, y, 1
                basis[0, 6], basis[0, 7], basis[1, 6], basis[1, 7] = -x * x, -x * y, -x * y, -y * y
                fit_x = fit_y = 0.0
                for i in range(8):
                    fit_x += basis[0, i] * parameters[i]
                    fit_y += basis[1, i] * parameters[i]
                squared_size += weight * (fit_x * fit_x + fit_y * fit_y)
                total_weight += weight
                if iteration == 3:  # this pass only measures the update
                    continue
                dx, dy = cell[FLOW] - fit_x, cell[FLOW + 1] - fit_y
                weight /= 1 + multiply_flows(cell, dx, dy, dx, dy) / outlier_scale**2
                for i in range(8):
                    along_x = weight * (cell[TENSOR] * basis[0, i] + cell[TENSOR + 1] * basis[1, i])
                    along_y = cell[TENSOR + 1] * basis[0, i] + cell[TENSOR + 2] * basis[1, i]
                    along_y *= weight
                    for j in range(8):
                        system[i, j] += along_x * basis[0, j] + along_y * basis[1, j]
                    system[i, 8] += along_x * cell[FLOW] + along_y * cell[FLOW + 1]
        if total_weight < _MIN_FLOW_WEIGHT or iteration == 3:
            break
        for i in range(8):  # Tikhonov damping, for parameters that the cells leave undetermined
            system[i, i] += 0.02
        solve_normal_equations(system, 8)
        for i in range(8):
            parameters[i] = system[i, 8]
    for i in range(8):
        update[i // 3, i % 3] = parameters[i] / (half_side * CELL_SIDE)
    for i in range(3):
        update[i, i] += 1
    return update, math.sqrt(squared_size / (total_weight + 1e-9))
