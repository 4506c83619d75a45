"""Smoothing, sampling and gradients of float32 images."""

import math
from functools import lru_cache

import numpy as np

from eulerdb.arrays import Floats
from eulerdb.jit import kernel, pixel_kernel

RADIUS = 5
MAX_BLUR_SIGMA = 2.0
f32 = np.float32


@lru_cache(maxsize=64)
def compute_gaussian_taps(sigma: float) -> Floats:
    """Return the centre tap and one side of a normalized Gaussian kernel."""
    taps = np.exp(-0.5 * (np.arange(RADIUS + 1) / max(sigma, 0.1)) ** 2)
    return np.array(taps / (2 * taps.sum() - taps[0]), f32)


def blur_image(image: Floats, sigma: float) -> Floats:
    """Apply a Gaussian blur with replicated borders. `sigma` is at most MAX_BLUR_SIGMA."""
    out = np.empty_like(image)
    blur_into(image, compute_gaussian_taps(sigma), np.empty(image.shape[1] + 2 * RADIUS, f32), out)
    return out


@pixel_kernel
def blur_into(image: Floats, taps: Floats, row_buffer: Floats, out: Floats) -> None:
    height, width = image.shape
    t0, t1, t2, t3, t4, t5 = taps[0], taps[1], taps[2], taps[3], taps[4], taps[5]
    inner, last = row_buffer[RADIUS:], height - 1
    for y in range(height):
        a1, a2, a3 = image[max(y - 1, 0)], image[max(y - 2, 0)], image[max(y - 3, 0)]
        a4, a5, centre = image[max(y - 4, 0)], image[max(y - 5, 0)], image[y]
        b1, b2, b3 = image[min(y + 1, last)], image[min(y + 2, last)], image[min(y + 3, last)]
        b4, b5, row = image[min(y + 4, last)], image[min(y + 5, last)], out[y]
        for x in range(width):
            inner_sum = t0 * centre[x] + t1 * (a1[x] + b1[x]) + t2 * (a2[x] + b2[x])
            inner[x] = (
                inner_sum + t3 * (a3[x] + b3[x]) + t4 * (a4[x] + b4[x]) + t5 * (a5[x] + b5[x])
            )
        for x in range(RADIUS):
            row_buffer[x], inner[width + x] = inner[0], inner[width - 1]
        for x in range(width):
            inner_sum = (
                t0 * row_buffer[x + 5]
                + t1 * (row_buffer[x + 4] + row_buffer[x + 6])
                + t2 * (row_buffer[x + 3] + row_buffer[x + 7])
            )
            outer_sum = t3 * (row_buffer[x + 2] + row_buffer[x + 8]) + t4 * (
                row_buffer[x + 1] + row_buffer[x + 9]
            )
            row[x] = inner_sum + outer_sum + t5 * (row_buffer[x] + row_buffer[x + 10])


@kernel
def halve_image(image: Floats) -> Floats:
    """Average each 2×2 block. An odd last row or column is dropped, unless it is the only one."""
    height, width = image.shape
    out = np.empty((max(height // 2, 1), max(width // 2, 1)), f32)
    step = min(1, width - 1)
    for y in range(len(out)):
        top, bottom = image[2 * y], image[min(2 * y + 1, height - 1)]
        for x in range(out.shape[1]):
            out[y, x] = (
                top[2 * x] + top[2 * x + step] + bottom[2 * x] + bottom[2 * x + step]
            ) * f32(0.25)
    return out


@pixel_kernel
def sample_bilinear(image: Floats, x: np.float32, y: np.float32) -> np.float32:
    """Interpolate at (`x`, `y`), clamped to the image. Pixel centres have integer coordinates."""
    height, width = image.shape
    x, y = min(max(x, f32(0)), f32(width - 1)), min(max(y, f32(0)), f32(height - 1))
    left, top = np.uint32(x), np.uint32(y)
    right = min(np.uint32(left + np.uint32(1)), np.uint32(width - 1))
    bottom = min(np.uint32(top + np.uint32(1)), np.uint32(height - 1))
    x_fraction = x - f32(left)
    upper = image[top, left] + x_fraction * (image[top, right] - image[top, left])
    lower = image[bottom, left] + x_fraction * (image[bottom, right] - image[bottom, left])
    return f32(upper + (y - f32(top)) * (lower - upper))


@pixel_kernel
def compute_direction(dx: np.float32, dy: np.float32) -> np.float32:
    """Return a vector's angle in turns, from 0 to 1, within 0.0003. Unlike atan2, it vectorises."""
    abs_dx, abs_dy = abs(dx), abs(dy)
    slope = min(abs_dx, abs_dy) / (max(abs_dx, abs_dy) + f32(1e-20))
    angle = slope * (f32(0.125) + (f32(1) - slope) * (f32(0.03895) + f32(0.01055) * slope))
    angle = f32(0.25) - angle if abs_dy > abs_dx else angle
    angle = f32(0.5) - angle if dx < 0 else angle
    return f32(f32(1) - angle if dy < 0 else angle)


@pixel_kernel
def compute_gradients(flat: Floats, stride: int, magnitudes: Floats, directions: Floats) -> None:
    """Compute central differences of a flattened image. Entry i is of pixel i + stride + 1."""
    top, middle, bottom = flat[1:], flat[stride:], flat[2 * stride + 1 :]
    for i in range(len(flat) - 2 * stride - 2):
        dx, dy = middle[i + 2] - middle[i], bottom[i] - top[i]
        magnitudes[i], directions[i] = math.sqrt(dx * dx + dy * dy), compute_direction(dx, dy)
