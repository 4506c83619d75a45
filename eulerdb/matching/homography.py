"""Robust estimation of a homography from matched keypoint frames (x, y, σ, direction)."""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles
from eulerdb.jit import kernel, leaf_kernel

MIN_INLIERS = 4
_MAX_HYPOTHESES = 48
_AFFINE, _PROJECTIVE = 6, 8  # degrees of freedom
_MIN_PROJECTIVE_INLIERS = 8
_MAX_RELATIVE_ERROR = 0.3  # of a similarity hypothesis, over the distance from its seed
_MAX_SCALE_RATIO = 1.5
_MAX_DIRECTION_ERROR = 0.09  # in turns
_MAX_AREA_RATIO = 2.5


@kernel
def estimate_homography(source: Doubles, target: Doubles) -> tuple[Doubles, int]:
    """Return the 3×3 transform from `source` to `target` frames, and its inlier count.

    1. Each of the first rows gives a similarity hypothesis, from its scale and direction.
    2. The hypothesis with the most support is refitted as an affine transform, with a
       decreasing tolerance (locally optimized RANSAC).
    3. A projective transform replaces it if that has clearly more inliers.

    The count is 0 if no transform has MIN_INLIERS.
    """
    inliers, best_seed, best_support = np.zeros(len(source), np.bool_), 0, 0
    for seed in range(min(_MAX_HYPOTHESES, len(source))):
        support = _mark_similarity_inliers(source, target, seed, inliers)
        if support > best_support:
            best_seed, best_support = seed, support
    if best_support < MIN_INLIERS:
        return np.zeros((3, 3)), 0
    _mark_similarity_inliers(source, target, best_seed, inliers)
    affine, affine_count = _optimize_transform(source, target, inliers, _AFFINE)
    if affine_count >= _MIN_PROJECTIVE_INLIERS:
        mark_inliers(source, target, affine, 4.0, inliers)
        projective, projective_count = _optimize_transform(source, target, inliers, _PROJECTIVE)
        if projective_count > 1.08 * affine_count + 2:
            return projective, projective_count
    return affine, affine_count


@leaf_kernel
def _mark_similarity_inliers(source: Doubles, target: Doubles, seed: int, inliers: Array) -> int:
    scale, turn = target[seed, 2] / source[seed, 2], target[seed, 3] - source[seed, 3]
    cos, sin = scale * math.cos(math.tau * turn), scale * math.sin(math.tau * turn)
    count = 0
    for index in range(len(source)):
        dx, dy = source[index, 0] - source[seed, 0], source[index, 1] - source[seed, 1]
        x, y = target[index, 0] - target[seed, 0], target[index, 1] - target[seed, 1]
        squared_error = (x - cos * dx + sin * dy) ** 2 + (y - sin * dx - cos * dy) ** 2
        scale_ratio = target[index, 2] / (source[index, 2] * scale)
        direction_error = target[index, 3] - source[index, 3] - turn
        inliers[index] = (
            squared_error <= _MAX_RELATIVE_ERROR**2 * (x * x + y * y) + 1e-4
            and 1 / _MAX_SCALE_RATIO < scale_ratio < _MAX_SCALE_RATIO
            and abs(direction_error - round(direction_error)) < _MAX_DIRECTION_ERROR
        )
        count += inliers[index]
    return count


@kernel
def _optimize_transform(
    source: Doubles, target: Doubles, inliers: Array, parameter_count: int
) -> tuple[Doubles, int]:
    transform, count = np.zeros((3, 3)), 0
    for tolerance in (8.0, 4.0, 2.5, 1.5, 1.0, 1.0):
        _fit_transform(source, target, inliers, parameter_count, transform)
        count = mark_inliers(source, target, transform, tolerance, inliers)
        if count < MIN_INLIERS:
            return transform, 0
    return transform, count


@leaf_kernel
def mark_inliers(
    source: Doubles, target: Doubles, h: Doubles, tolerance: float, inliers: Array
) -> int:
    """Mark and count the rows whose position and scale agree with the homography `h`.

    `tolerance` multiplies a keypoint's expected position error, which grows with its σ.
    """
    count = 0
    for index in range(len(source)):
        x, y, sigma = source[index, 0], source[index, 1], target[index, 2]
        w = h[2, 0] * x + h[2, 1] * y + h[2, 2]
        u, v = (h[0, 0] * x + h[0, 1] * y + h[0, 2]) / w, (h[1, 0] * x + h[1, 1] * y + h[1, 2]) / w
        determinant = (h[0, 0] - u * h[2, 0]) * (h[1, 1] - v * h[2, 1])
        determinant -= (h[0, 1] - u * h[2, 1]) * (h[1, 0] - v * h[2, 0])
        area_ratio = determinant * (source[index, 2] / (w * sigma)) ** 2
        squared_error = (u - target[index, 0]) ** 2 + (v - target[index, 1]) ** 2
        inliers[index] = (
            w > 0
            and squared_error < (tolerance * (0.002 + 0.35 * sigma)) ** 2
            and 1 / _MAX_AREA_RATIO < area_ratio < _MAX_AREA_RATIO
        )
        count += inliers[index]
    return count


@kernel
def _fit_transform(
    source: Doubles, target: Doubles, inliers: Array, parameter_count: int, transform: Doubles
) -> None:
    """Weighted linear least squares. Small keypoints are localized best, and weigh most."""
    system, row = np.zeros((8, 9)), np.empty(9)
    for index in range(len(source)):
        x, y = source[index, 0], source[index, 1]
        weight = 1 / (0.006 + target[index, 2]) ** 2
        for axis in range(2 if inliers[index] else 0):
            value = target[index, axis]
            row[:] = 0
            row[3 * axis], row[3 * axis + 1], row[3 * axis + 2] = x, y, 1
            row[6], row[7], row[8] = -value * x, -value * y, value
            for i in range(parameter_count):
                for j in range(9):
                    system[i, j] += weight * row[i] * row[j]
    solve_normal_equations(system, parameter_count)
    for i in range(9):
        transform[i // 3, i % 3] = system[i, 8] if i < parameter_count else 1.0 * (i == 8)


@leaf_kernel
def solve_normal_equations(system: Doubles, parameter_count: int) -> None:
    """Gauss-Jordan elimination in place. The last column becomes the solution, NaN if singular."""
    for pivot in range(parameter_count):
        for i in range(parameter_count):
            factor = 0.0 if i == pivot else system[i, pivot] / system[pivot, pivot]
            for j in range(system.shape[1]):
                system[i, j] -= factor * system[pivot, j]
    for i in range(parameter_count):
        system[i, -1] /= system[i, i]
