"""The Euler vector of Bishnu, Bhunre, Bhattacharya, Kundu, Murthy and Acharya.

Each step is one loop over the whole image, laid out flat with a border of one pixel, so that
narrow images fill the vector registers too.
"""

import numpy as np
from numpy.typing import NDArray

from eulerdb.arrays import Floats
from eulerdb.errors import InputError
from eulerdb.features.filters import blur_image, halve_image
from eulerdb.jit import kernel, popcount

Pixels = NDArray[np.uint8]

_CURVE_SIGMA = 0.7


def euler_vector(grey: Pixels) -> tuple[int, int, int, int]:
    """Return the Euler vector (E7, E6, E5, E4) of a grey image, at the size given.

    The image is filtered by a 3×3 median and a 3×3 mean, with borders replicated, and stretched to
    0–255, each rounding down. Ei is the number of 8-connected objects less the number of holes in
    bit plane i of its Gray code.

    Args:
        grey: A `uint8` array of shape (height, width).

    Raises:
        InputError: `grey` is empty, or has another type or shape.

    Example:
        >>> ring = np.zeros((30, 30), np.uint8)
        >>> ring[5:25, 5:25] = 255
        >>> ring[10:20, 10:20] = 0
        >>> euler_vector(ring)[0]
        0
    """
    grey = np.asarray(grey)
    if grey.dtype != np.uint8 or grey.ndim != 2 or grey.size == 0:
        raise InputError(
            "euler_vector needs a 2-d uint8 array with at least one pixel, "
            f"not {grey.dtype} of shape {grey.shape}"
        )
    return _compute_euler_numbers(grey)[0]


def extract_euler_vector(grey: Pixels) -> Floats:
    return np.array(euler_vector(grey), np.float32)


def extract_euler_curve(grey: Floats) -> Pixels:
    """Return 32 bytes: the signed square roots of the Euler curve's means over 8 grey levels."""
    smoothed = blur_image(halve_image(grey), _CURVE_SIGMA).astype(np.uint8)
    curve = compute_euler_curve(smoothed).reshape(32, 8).mean(axis=1)
    return np.array((128.5 + 6 * np.sign(curve) * np.sqrt(np.abs(curve))).clip(0, 255), np.uint8)


def compute_bit_planes(grey: Pixels) -> list[tuple[NDArray[np.bool_], int]]:
    """Return planes 7 to 4 of the filtered image's Gray code, each with its Euler number."""
    euler_numbers, gray_code = _compute_euler_numbers(grey)
    return [
        (gray_code & (8 >> plane) != 0, euler_number)
        for plane, euler_number in enumerate(euler_numbers)
    ]


def _compute_euler_numbers(grey: Pixels) -> tuple[tuple[int, int, int, int], Pixels]:
    """Return (E7, E6, E5, E4), and the Gray code of each pixel's four high bits."""
    height, width = grey.shape
    # The padding lets the last step read whole 64-bit words.
    size = ((height + 2) * (width + 2) + 15) // 8 * 8
    padded, scratch = np.empty((2, size), np.uint8)
    interior = padded[: (height + 2) * (width + 2)].reshape(height + 2, -1)[1:-1, 1:-1]
    interior[:] = grey
    return _run_euler_passes(padded, scratch, height, width), interior


@kernel
def _run_euler_passes(
    image: Pixels, scratch: Pixels, height: int, width: int
) -> tuple[int, int, int, int]:
    stride = width + 2
    pixel_count = height * stride - 2
    _replicate_border(image, height, stride)
    _apply_median_filter(image, scratch[stride + 1 :], stride, pixel_count)
    _replicate_border(scratch, height, stride)
    _apply_mean_filter(scratch, image[stride + 1 :], stride, pixel_count)
    _replicate_border(image, height, stride)
    _stretch_to_gray_code(image[stride : stride + pixel_count + 2])
    _clear_border(image, height, stride)
    quad_count = (height + 1) * stride - 1
    _mark_corners(image, scratch, stride, quad_count)
    scratch[quad_count : quad_count + 8] = 0
    return _count_corners(scratch[: (quad_count + 7) // 8 * 8].view(np.uint64))


@kernel
def _replicate_border(image: Pixels, height: int, stride: int) -> None:
    for start in range(stride, (height + 1) * stride, stride):
        image[start] = image[start + 1]
        image[start + stride - 1] = image[start + stride - 2]
    top, last = image[stride:], image[height * stride :]
    below = last[stride:]
    for x in range(stride):
        image[x] = top[x]
        below[x] = last[x]


@kernel
def _clear_border(image: Pixels, height: int, stride: int) -> None:
    image[:stride] = 0
    image[(height + 1) * stride :] = 0
    for start in range(stride, (height + 1) * stride, stride):
        image[start] = image[start + stride - 1] = 0


@kernel
def _sort_three(a: int, b: int, c: int) -> tuple[int, int, int]:
    low, high = min(a, b), max(a, b)
    return min(low, c), max(low, min(high, c)), max(high, c)


@kernel
def _apply_median_filter(image: Pixels, out: Pixels, stride: int, count: int) -> None:
    middle, bottom = image[stride:], image[2 * stride :]
    for i in range(count):
        low0, mid0, high0 = _sort_three(image[i], middle[i], bottom[i])
        low1, mid1, high1 = _sort_three(image[i + 1], middle[i + 1], bottom[i + 1])
        low2, mid2, high2 = _sort_three(image[i + 2], middle[i + 2], bottom[i + 2])
        mid = _sort_three(mid0, mid1, mid2)[1]
        out[i] = _sort_three(max(low0, low1, low2), mid, min(high0, high1, high2))[1]


@kernel
def _apply_mean_filter(image: Pixels, out: Pixels, stride: int, count: int) -> None:
    middle, bottom = image[stride:], image[2 * stride :]
    for i in range(count):
        left = image[i] + middle[i] + bottom[i]
        centre = image[i + 1] + middle[i + 1] + bottom[i + 1]
        right = image[i + 2] + middle[i + 2] + bottom[i + 2]
        out[i] = np.uint16(left + centre + right) // np.uint16(9)


@kernel
def _stretch_to_gray_code(image: Pixels) -> None:
    low = high = image[0]
    for i in range(len(image)):
        low, high = min(low, image[i]), max(high, image[i])
    # Rounded up in 16 fractional bits, the product floors exactly as the division would.
    span = max(np.int64(high) - np.int64(low), np.int64(1))
    factor = np.uint32((255 * 65536 + span - 1) // span)
    for i in range(len(image)):
        top_bits = np.uint8(np.uint32(np.uint8(image[i] - low) * factor) >> np.uint32(20))
        image[i] = top_bits ^ (top_bits >> np.uint8(1))


@kernel
def _mark_corners(planes: Pixels, out: Pixels, stride: int, count: int) -> None:
    """An Euler number is the count of 2×2 quads 10/00 less the count of quads *1/10."""
    below = planes[stride:]
    for i in range(count):
        a, b, c, d = planes[i], planes[i + 1], below[i], below[i + 1]
        out[i] = (a & ~(b | c | d)) | np.uint8((b & c & ~d) << np.uint8(4))


@kernel
def _count_corners(words: NDArray[np.uint64]) -> tuple[int, int, int, int]:
    e7 = e6 = e5 = e4 = 0
    for i in range(len(words)):
        e7 += _count_net_corners(words[i], 3)
        e6 += _count_net_corners(words[i], 2)
        e5 += _count_net_corners(words[i], 1)
        e4 += _count_net_corners(words[i], 0)
    return e7, e6, e5, e4


@kernel
def _count_net_corners(word: np.uint64, bit: int) -> int:
    mask = np.uint64(0x0101010101010101) << np.uint64(bit)
    return popcount(word & mask) - popcount(word & (mask << np.uint64(4)))


def compute_euler_curve(grey: Pixels) -> NDArray[np.int64]:
    """For each threshold t from 0 to 255, the Euler number of the 8-connected pixels ≥ t."""
    steps = np.zeros(257, np.int64)
    _accumulate_corner_ranges(np.pad(grey.astype(np.int16) + 1, 1), steps)
    return steps.cumsum()[:256]


@kernel
def _accumulate_corner_ranges(levels: NDArray[np.int16], steps: NDArray[np.int64]) -> None:
    """Each quad is one of the two corners that `_mark_corners` counts for a range of thresholds."""
    for y in range(len(levels) - 1):
        top, bottom = levels[y], levels[y + 1]
        for x in range(len(top) - 1):
            a, b, c, d = top[x], top[x + 1], bottom[x], bottom[x + 1]
            steps[min(max(b, c, d), a)] += 1
            steps[a] -= 1
            steps[d] -= 1
            steps[max(min(b, c), d)] += 1
