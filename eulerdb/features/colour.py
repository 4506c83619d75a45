"""The feature "colour": HSV histograms of an image's edges, and of three horizontal bands."""

import math

import numpy as np

from eulerdb.arrays import Bytes, Floats
from eulerdb.features.filters import compute_direction, f32
from eulerdb.features.histograms import (
    add_circular_vote,
    add_vote,
    compute_centre_weights,
    quantize_histograms,
)
from eulerdb.jit import pixel_kernel

SIDE = 96
_EDGE_WEIGHT, _BAND_WEIGHT, _LIGHTNESS_WEIGHT = 400, 230, 200  # of each histogram in the distance
_LIGHTNESS_OFFSET, _VALUE_OFFSET = 40, 20  # added to divisors, to suppress noise in dark pixels
_MIN_EDGE_VOTE = 0.002  # so that a uniform image has a histogram too


def extract_colour(rgb: Bytes) -> Bytes:
    """Return 349 bytes for an RGB image whose long side is SIDE."""
    edge_bins, band_bins, lightness_bins = (
        np.zeros((12, 4, 4), f32),
        np.zeros((3, 8, 3, 3), f32),
        np.zeros((16, 3), f32),
    )
    _accumulate_histograms(
        rgb,
        compute_centre_weights(rgb.shape[0]),
        compute_centre_weights(rgb.shape[1]),
        edge_bins,
        band_bins,
        lightness_bins,
    )
    return quantize_histograms(
        (_pool_grey_bins(edge_bins[None]), _EDGE_WEIGHT),
        (_pool_grey_bins(band_bins), _BAND_WEIGHT),
        (lightness_bins, _LIGHTNESS_WEIGHT),
    )


def _pool_grey_bins(bins: Floats) -> Floats:
    """Flatten `bins` (band, hue, saturation, value), summing over hue at zero saturation."""
    return np.concatenate([bins[:, :, 0].sum(axis=1).ravel(), bins[:, :, 1:].ravel()])


@pixel_kernel
def to_opponent_colours(rgb: Bytes, y: int, x: int) -> tuple[np.float32, np.float32, np.float32]:
    """Return a pixel's lightness, red-green and yellow-blue components."""
    red, green, blue = f32(rgb[y, x, 0]), f32(rgb[y, x, 1]), f32(rgb[y, x, 2])
    return (red + green + blue) / f32(3), (red - green) * f32(0.866), (red + green) / f32(2) - blue


@pixel_kernel
def compute_colour_gradients(
    rgb: Bytes, y: int, x: int
) -> tuple[np.float32, np.float32, np.float32]:
    """Return the lightness edge strength (0 to 1), and the two chroma gradients' magnitudes."""
    left, right = (
        to_opponent_colours(rgb, y, max(x - 1, 0)),
        to_opponent_colours(rgb, y, min(x + 1, rgb.shape[1] - 1)),
    )
    above, below = (
        to_opponent_colours(rgb, max(y - 1, 0), x),
        to_opponent_colours(rgb, min(y + 1, len(rgb) - 1), x),
    )
    lightness_gradient = math.sqrt((right[0] - left[0]) ** 2 + (below[0] - above[0]) ** 2)
    red_green_gradient = math.sqrt((right[1] - left[1]) ** 2 + (below[1] - above[1]) ** 2)
    yellow_blue_gradient = math.sqrt((right[2] - left[2]) ** 2 + (below[2] - above[2]) ** 2)
    edge = math.sqrt(
        f32(6) * lightness_gradient / (to_opponent_colours(rgb, y, x)[0] + f32(_LIGHTNESS_OFFSET))
    )
    return (
        min(f32(edge), f32(1)),
        f32(red_green_gradient) / f32(2),
        f32(yellow_blue_gradient) / f32(2),
    )


@pixel_kernel
def _accumulate_histograms(
    rgb: Bytes,
    row_weights: Floats,
    column_weights: Floats,
    edge_bins: Floats,
    band_bins: Floats,
    lightness_bins: Floats,
) -> None:
    for y in range(len(rgb)):
        band = f32(2 * (y + 0.5) / len(rgb))
        upper = band_bins[int(band)]
        lower, band_fraction = band_bins[int(band) + 1], f32(band - int(band))
        for x in range(y % 2, rgb.shape[1], 2):  # sample a checkerboard
            lightness, red_green, yellow_blue = to_opponent_colours(rgb, y, x)
            value = f32(max(rgb[y, x, 0], rgb[y, x, 1], rgb[y, x, 2]))
            saturation = f32(
                math.sqrt(
                    math.sqrt(red_green * red_green + yellow_blue * yellow_blue)
                    / (value + f32(_VALUE_OFFSET))
                )
            )
            hue, edge, weight = (
                compute_direction(yellow_blue, red_green),
                compute_colour_gradients(rgb, y, x)[0],
                row_weights[y] * column_weights[x],
            )
            value /= f32(255)
            add_circular_vote(
                edge_bins,
                hue,
                saturation * f32(4.2) - f32(0.7),
                value * f32(3),
                weight * (edge * edge + f32(_MIN_EDGE_VOTE)),
            )
            add_circular_vote(
                upper, hue, saturation * f32(3.2) - f32(0.7), value * f32(2), f32(1) - band_fraction
            )
            add_circular_vote(
                lower, hue, saturation * f32(3.2) - f32(0.7), value * f32(2), band_fraction
            )
            add_vote(lightness_bins, lightness / f32(17), edge * f32(2), weight)
