"""The determinant-of-Hessian detector over a Gaussian scale space."""

import math
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eulerdb.arrays import Floats
from eulerdb.features.filters import RADIUS, blur_into, compute_gaussian_taps, f32
from eulerdb.jit import kernel, pixel_kernel

_LEVELS_PER_OCTAVE = 3
_BASE_SIGMA = 1.25
_LEVEL_COUNT = _LEVELS_PER_OCTAVE + 2
_SIGMAS = _BASE_SIGMA * 2 ** (np.arange(_LEVEL_COUNT) / _LEVELS_PER_OCTAVE)
_TAPS = np.stack(
    [compute_gaussian_taps(step) for step in np.sqrt(np.diff(_SIGMAS**2, prepend=0.25))]
)
_MIN_OCTAVE_SIDE = 12
_MIN_RESPONSE = 1.0  # a blob with a contrast of four grey levels
_DENSITY_PENALTY = 4.0
_CELL_QUOTA = 0.8  # per cell and octave, as a fraction of max_count / _CELL_COUNT
_CELL_COUNT = 20
_scratch = threading.local()


class ScaleSpace(NamedTuple):
    """Octave o starts at `pixels[octaves[o, 0]]`, and has the height and width that follow."""

    pixels: Floats
    octaves: NDArray[np.int64]


def detect_blobs(grey: NDArray[np.uint8], max_count: int) -> tuple[Floats, ScaleSpace]:
    """Return up to `max_count` blobs, best first, as rows of x, y, σ, octave, level and response.

    The scale space is valid until this thread's next call.
    """
    height, width = grey.shape
    # Fresh memory for every image would cost more than the filters do.
    required_size = (2 * _LEVEL_COUNT + 2) * grey.size + 2 * (width + RADIUS)
    if len(getattr(_scratch, "pixels", ())) < required_size:
        _scratch.pixels = np.empty(required_size, f32)
    pixels = _scratch.pixels
    pixels[required_size - grey.size : required_size].reshape(grey.shape)[:] = grey
    blobs, octaves = _find_blobs(pixels[:required_size], height, width, _TAPS)
    blobs = blobs[np.argsort(-blobs[:, 5], kind="stable")]
    costs = _compute_selection_costs(blobs, height, width, _CELL_QUOTA * max_count / _CELL_COUNT)
    return blobs[np.argsort(costs, kind="stable")[:max_count]], ScaleSpace(pixels, octaves)


@kernel
def _compute_selection_costs(blobs: Floats, height: int, width: int, quota: float) -> Floats:
    """Lower the cost of a cell's first blobs in each octave, and raise it beyond `quota`.

    Otherwise a caption, whose responses are far stronger than a photo's, would get all keypoints.
    """
    costs, cell_counts = np.empty(len(blobs), f32), np.zeros((16, 32, 32), np.int32)
    for index in range(len(blobs)):
        x, y, _, octave, _, response = blobs[index]
        side = math.sqrt(height * width / _CELL_COUNT * 2**octave)
        columns, rows = min(max(round(width / side), 1), 32), min(max(round(height / side), 1), 32)
        cell = (
            min(int(octave), 15),
            min(int(y / height * rows), rows - 1),
            min(int(x / width * columns), columns - 1),
        )
        cell_counts[cell] += 1
        density = math.log(max(cell_counts[cell], quota)) - (cell_counts[cell] <= quota / 3)
        costs[index] = _DENSITY_PENALTY * density - math.log(response)
    return costs


@kernel
def get_level(pixels: Floats, octaves: NDArray[np.int64], octave: int, level: int) -> Floats:
    start, height, width = octaves[octave, 0], octaves[octave, 1], octaves[octave, 2]
    return pixels[start + level * height * width :][: height * width].reshape(height, width)


@kernel
def _find_blobs(
    pixels: Floats, height: int, width: int, taps: Floats
) -> tuple[Floats, NDArray[np.int64]]:
    """`pixels` ends with the image. The levels are written at its start, followed by responses."""
    area, row_buffer, is_candidate = (
        height * width,
        np.empty(width + 2 * RADIUS, f32),
        np.zeros(width + 16, np.uint8),
    )
    octaves, blobs = np.zeros((16, 3), np.int64), np.empty((area // 12 + 1, 6), f32)
    octave = start = count = 0
    while min(height, width) >= _MIN_OCTAVE_SIDE and octave < len(octaves):
        octaves[octave, 0], octaves[octave, 1], octaves[octave, 2] = start, height, width
        base = get_level(pixels, octaves, octave, 0)
        if octave == 0:
            blur_into(
                pixels[len(pixels) - area :].reshape(height, width), taps[0], row_buffer, base
            )
        else:
            finer = get_level(pixels, octaves, octave - 1, _LEVELS_PER_OCTAVE)
            for y in range(height):
                for x in range(width):
                    base[y, x] = finer[2 * y, 2 * x]
        start += _LEVEL_COUNT * height * width
        responses = pixels[start : start + 3 * height * width].reshape(3, height, width)
        for level in range(_LEVEL_COUNT):
            image = get_level(pixels, octaves, octave, level)
            if level:
                blur_into(
                    get_level(pixels, octaves, octave, level - 1), taps[level], row_buffer, image
                )
            _compute_responses(
                image,
                f32((_BASE_SIGMA * 2 ** (level / _LEVELS_PER_OCTAVE)) ** 4),
                responses[level % 3],
            )
            if level >= 2:
                below, current, above = (
                    responses[(level - 2) % 3],
                    responses[(level - 1) % 3],
                    responses[level % 3],
                )
                count = _find_maxima(
                    below, current, above, octave, level - 1, is_candidate, blobs, count
                )
        octave, height, width = octave + 1, (height + 1) // 2, (width + 1) // 2
    return blobs[:count], octaves


@pixel_kernel
def _compute_responses(image: Floats, norm: np.float32, out: Floats) -> None:
    """Compute σ⁴ (Ixx·Iyy − Ixy²) for all pixels but the border."""
    for y in range(1, len(image) - 1):
        top, middle, bottom, row = image[y - 1], image[y], image[y + 1], out[y, 1:]
        for x in range(image.shape[1] - 2):
            double_centre = f32(2) * middle[x + 1]
            xx, yy = (
                middle[x] + middle[x + 2] - double_centre,
                top[x + 1] + bottom[x + 1] - double_centre,
            )
            xy = f32(0.25) * (top[x] - top[x + 2] - bottom[x] + bottom[x + 2])
            row[x] = norm * (xx * yy - xy * xy)


@pixel_kernel
def _find_maxima(
    below: Floats,
    current: Floats,
    above: Floats,
    octave: int,
    level: int,
    is_candidate: NDArray[np.uint8],
    blobs: Floats,
    count: int,
) -> int:
    height, width = current.shape
    words = is_candidate[: len(is_candidate) // 8 * 8].view(np.uint64)
    for word in range(len(words)):
        words[word] = 0
    for y in range(2, height - 2):
        top, middle, bottom = current[y - 1, 1:], current[y, 1:], current[y + 1, 1:]
        below_row, above_row = below[y, 2:], above[y, 2:]
        for x in range(width - 4):
            max_neighbour = max(
                max(top[x], top[x + 1], top[x + 2]), max(bottom[x], bottom[x + 1], bottom[x + 2])
            )
            max_neighbour = max(
                max_neighbour,
                max(middle[x], middle[x + 2]),
                max(below_row[x], above_row[x]),
                f32(_MIN_RESPONSE),
            )
            is_candidate[x] = middle[x + 1] > max_neighbour
        for word in range((width + 3) // 8):
            for x in range(8 * word + 2, 8 * word + 10 if words[word] else 0):
                if is_candidate[x - 2] and count < len(blobs):
                    count += _refine_peak(below, current, above, x, y, octave, level, blobs[count])
    return count


@pixel_kernel
def _refine_peak(
    below: Floats,
    current: Floats,
    above: Floats,
    x: int,
    y: int,
    octave: int,
    level: int,
    blob: Floats,
) -> bool:
    """Fit a parabola to the peak, in space and in scale."""
    peak, lower, upper = current[y, x], below[y, x], above[y, x]
    for row in range(y - 1, y + 2):
        for column in range(x - 1, x + 2):
            lower, upper = max(lower, below[row, column]), max(upper, above[row, column])
    dx, dy = (
        (current[y, x + 1] - current[y, x - 1]) / 2,
        (current[y + 1, x] - current[y - 1, x]) / 2,
    )
    xx, yy = (
        current[y, x + 1] + current[y, x - 1] - 2 * peak,
        current[y + 1, x] + current[y - 1, x] - 2 * peak,
    )
    xy = (
        current[y + 1, x + 1]
        - current[y + 1, x - 1]
        - current[y - 1, x + 1]
        + current[y - 1, x - 1]
    ) / 4
    determinant = xx * yy - xy * xy
    if max(lower, upper) >= peak or determinant <= 0:
        return False
    x_offset, y_offset = (xy * dy - yy * dx) / determinant, (xy * dx - xx * dy) / determinant
    if max(abs(x_offset), abs(y_offset)) > 1:
        return False
    level_offset = (upper - lower) / (2 * (2 * peak - lower - upper))
    blob[0], blob[1] = (x + x_offset) * 2**octave, (y + y_offset) * 2**octave
    blob[2] = _BASE_SIGMA * 2 ** (octave + (level + level_offset) / _LEVELS_PER_OCTAVE)
    blob[3], blob[4], blob[5] = octave, level, peak + (dx * x_offset + dy * y_offset) / 2
    return True
