"""Points and convex polygons under a homography."""

import math
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles
from eulerdb.jit import kernel, leaf_kernel

_MIN_DEPTH_RATIO = 0.1  # between a frame's corners; at 0 one of them maps to infinity
_MIN_OVERLAP_AREA = 1e-3
_MAX_VERTICES = 12


class Overlap(NamedTuple):
    """A `transform` from the first image to the second, and the region that both show."""

    transform: Doubles
    inverse: Doubles
    first_polygon: Doubles
    second_polygon: Doubles

    def swap_images(self) -> Overlap:
        return Overlap(self.inverse, self.transform, self.second_polygon, self.first_polygon)


def find_overlap(
    transform: Doubles, first_corners: Doubles, second_extent: Doubles
) -> Overlap | None:
    """Return None if `transform` is degenerate, or the two frames hardly intersect."""
    polygon = _intersect_frames(transform, first_corners, second_extent)
    if not compute_area(polygon) > _MIN_OVERLAP_AREA:
        return None
    inverse = invert_transform(transform)
    return Overlap(transform, inverse, transform_points(inverse, polygon), polygon)


@kernel
def transform_points(h: Doubles, points: Doubles) -> Doubles:
    """Apply the homography `h` to the first two columns of `points`."""
    mapped = np.empty((len(points), 2))
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        w = h[2, 0] * x + h[2, 1] * y + h[2, 2]
        for axis in range(2):
            mapped[index, axis] = (h[axis, 0] * x + h[axis, 1] * y + h[axis, 2]) / w
    return mapped


@kernel
def invert_transform(h: Doubles) -> Doubles:
    inverse = np.empty((3, 3))
    for row in range(3):
        for column in range(3):
            a, b, c, d = (column + 1) % 3, (column + 2) % 3, (row + 1) % 3, (row + 2) % 3
            inverse[row, column] = h[a, c] * h[b, d] - h[a, d] * h[b, c]
    determinant = h[0, 0] * inverse[0, 0] + h[0, 1] * inverse[1, 0] + h[0, 2] * inverse[2, 0]
    for index in range(9):
        inverse[index // 3, index % 3] /= determinant
    return inverse


@leaf_kernel
def compute_area(polygon: Doubles) -> float:
    total = 0.0
    for index in range(len(polygon)):
        total += polygon[index - 1, 0] * polygon[index, 1]
        total -= polygon[index, 0] * polygon[index - 1, 1]
    return abs(total) / 2


@leaf_kernel
def compute_jacobian(h: Doubles, x: float, y: float) -> tuple[float, float, float, float]:
    """Return (∂u/∂x, ∂u/∂y, ∂v/∂x, ∂v/∂y) of the homography `h` at a point."""
    w = h[2, 0] * x + h[2, 1] * y + h[2, 2]
    u, v = (h[0, 0] * x + h[0, 1] * y + h[0, 2]) / w, (h[1, 0] * x + h[1, 1] * y + h[1, 2]) / w
    return (
        (h[0, 0] - u * h[2, 0]) / w,
        (h[0, 1] - u * h[2, 1]) / w,
        (h[1, 0] - v * h[2, 0]) / w,
        (h[1, 1] - v * h[2, 1]) / w,
    )


@kernel
def _intersect_frames(h: Doubles, corners: Doubles, extent: Doubles) -> Doubles:
    """Clip the transformed `corners` to a frame of size `extent` (Sutherland-Hodgman)."""
    min_depth, max_depth = math.inf, 0.0
    for index in range(4):
        depth = h[2, 0] * corners[index, 0] + h[2, 1] * corners[index, 1] + h[2, 2]
        min_depth, max_depth = min(min_depth, depth), max(max_depth, depth)
    polygon = transform_points(h, corners)
    count = 4 if min_depth > _MIN_DEPTH_RATIO * max_depth else 0
    for side in range(4):
        axis, sign = side % 2, 1 if side < 2 else -1
        limit = 0.0 if side < 2 else extent[axis]
        clipped, clipped_count = np.empty((_MAX_VERTICES, 2)), 0
        for index in range(count):
            start, end = polygon[index], polygon[(index + 1) % count]
            start_offset, end_offset = sign * (start[axis] - limit), sign * (end[axis] - limit)
            if start_offset >= 0:
                clipped[clipped_count, 0], clipped[clipped_count, 1] = start[0], start[1]
                clipped_count += 1
            if start_offset * end_offset < 0:
                share = start_offset / (start_offset - end_offset)
                for i in range(2):
                    clipped[clipped_count, i] = start[i] + share * (end[i] - start[i])
                clipped_count += 1
        polygon, count = clipped, clipped_count
    return polygon[:count].copy()
