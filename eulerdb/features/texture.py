"""The features "texture" and "edges": histograms of local patterns, curvature and gradients."""

import math
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Bytes, Floats
from eulerdb.features.colour import compute_colour_gradients
from eulerdb.features.filters import blur_image, compute_direction, f32, halve_image
from eulerdb.features.histograms import (
    add_circular_vote,
    add_vote,
    compute_centre_weights,
    quantize_histograms,
)
from eulerdb.jit import kernel, pixel_kernel

SIDE = 256
_GRADIENT_SIGMA, _TENSOR_SIGMA = 0.7, 1.5  # the blurs before and after the gradients' products
_PATTERN_THRESHOLD = 1  # grey levels by which a neighbour must be lighter or darker
_NEIGHBOURS = ((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))
_PATTERN_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_IS_UNIFORM = (np.roll(_PATTERN_BITS, 1, axis=1) != _PATTERN_BITS).sum(axis=1) <= 2
_PATTERN_BINS = np.where(_IS_UNIFORM, np.cumsum(_IS_UNIFORM) - 1, 58)


class Structure(NamedTuple):
    """Histograms of a grey image at one scale."""

    patterns: Floats  # local ternary patterns of 8 neighbours
    coherence: Floats  # of the structure tensor, by gradient magnitude
    curvature: Floats  # the shape index, by curvedness
    directions: Floats  # gradient orientations, by coherence
    layout: Floats  # directions in a 4×4 grid


def compute_structures(grey: Floats) -> list[Structure]:
    """Return the histograms at three scales, for a grey image whose long side is SIDE."""
    structures = []
    for stride in (3, 2, 1):
        structures.append(_compute_structure(grey, stride))
        grey = halve_image(grey)
    return structures


def extract_texture(scales: list[Structure], rgb: Bytes) -> Bytes:
    """Return 279 bytes, from the result of `compute_structures` and `extract_colour`'s image."""
    fine, middle, coarse = scales
    colour_edges = np.zeros((2, 7, 4), f32)
    _accumulate_colour_edges(
        rgb,
        compute_centre_weights(rgb.shape[0]),
        compute_centre_weights(rgb.shape[1]),
        colour_edges,
    )
    patterns = [np.bincount(_PATTERN_BINS, scale.patterns).astype(f32) for scale in (fine, coarse)]
    return quantize_histograms(
        (patterns[0], 300),
        (patterns[1], 160),
        (fine.coherence, 300),
        (middle.coherence, 150),
        (fine.curvature, 180),
        (colour_edges, 220),
    )


def extract_edges(scales: list[Structure]) -> Bytes:
    return quantize_histograms((scales[0].directions, 600), (scales[1].layout, 220))


def _compute_structure(grey: Floats, stride: int) -> Structure:
    structure = Structure(
        *(np.zeros(shape, f32) for shape in (256, (5, 6), (9, 5), (16, 3, 1), (8, 4, 4)))
    )
    smoothed = blur_image(grey, _GRADIENT_SIGMA)
    xx, yy, xy = (
        blur_image(product, _TENSOR_SIGMA) for product in _compute_gradient_products(smoothed)
    )
    _accumulate_histograms(
        grey,
        smoothed,
        xx,
        yy,
        xy,
        stride,
        compute_centre_weights(len(grey)),
        compute_centre_weights(grey.shape[1]),
        *structure,
    )
    return structure


@kernel
def _compute_gradient_products(image: Floats) -> Floats:
    out = np.zeros((3, image.shape[0], image.shape[1]), f32)
    for y in range(1, len(image) - 1):
        top, middle, bottom = image[y - 1, 1:], image[y], image[y + 1, 1:]
        xx, yy, xy = out[0, y, 1:], out[1, y, 1:], out[2, y, 1:]
        for x in range(image.shape[1] - 2):
            dx, dy = (middle[x + 2] - middle[x]) / f32(2), (bottom[x] - top[x]) / f32(2)
            xx[x], yy[x], xy[x] = dx * dx, dy * dy, dx * dy
    return out


@pixel_kernel
def _accumulate_histograms(
    grey: Floats, smoothed: Floats, xx: Floats, yy: Floats, xy: Floats, stride: int,
    row_weights: Floats, column_weights: Floats,
    patterns: Floats, coherence: Floats, curvature: Floats, directions: Floats, layout: Floats,
) -> None:  # fmt: skip
    height, width = grey.shape
    for y in range(2, height - 2, stride):
        for x in range(2, width - 2, stride):
            weight, lighter, darker = row_weights[y] * column_weights[x], 0, 0
            for y_offset, x_offset in _NEIGHBOURS:
                difference = grey[y + y_offset, x + x_offset] - grey[y, x]
                lighter, darker = (
                    2 * lighter + (difference > _PATTERN_THRESHOLD),
                    2 * darker + (difference < -_PATTERN_THRESHOLD),
                )
            patterns[lighter] += weight
            patterns[darker] += weight

            dx, dy = (
                smoothed[y, x + 1] - smoothed[y, x - 1],
                smoothed[y + 1, x] - smoothed[y - 1, x],
            )
            strength, angle = f32(math.sqrt(dx * dx + dy * dy)) / f32(2), compute_direction(dx, dy)
            local_coherence = ((xx[y, x] - yy[y, x]) ** 2 + (f32(2) * xy[y, x]) ** 2) / (
                xx[y, x] + yy[y, x] + f32(0.5)
            ) ** 2
            add_vote(
                coherence, f32(4) * local_coherence, _compress_log(strength) * f32(1.1), weight
            )
            strength = f32(math.sqrt(strength)) + f32(1e-4)
            orientation = f32(2) * angle - f32(angle >= 0.5)
            add_circular_vote(
                directions, orientation, f32(2) * local_coherence, f32(0), weight * strength
            )
            add_circular_vote(
                layout, angle, f32(4 * y / height - 0.5), f32(4 * x / width - 0.5), strength
            )

            double_centre = f32(2) * smoothed[y, x]
            dxx, dyy = (
                smoothed[y, x - 2] + smoothed[y, x + 2] - double_centre,
                smoothed[y - 2, x] + smoothed[y + 2, x] - double_centre,
            )
            dxy = (
                smoothed[y - 1, x - 1]
                - smoothed[y - 1, x + 1]
                - smoothed[y + 1, x - 1]
                + smoothed[y + 1, x + 1]
            )
            anisotropy = f32(math.sqrt((dxx - dyy) ** 2 + (f32(2) * dxy) ** 2))
            curvedness = f32(math.sqrt(dxx * dxx + dyy * dyy + f32(2) * dxy * dxy)) / f32(4)
            add_vote(
                curvature,
                f32(16) * compute_direction(dxx + dyy, anisotropy),
                _compress_log(curvedness) * f32(1.2),
                weight,
            )


@pixel_kernel
def _compress_log(strength: np.float32) -> np.float32:
    return f32(np.log2(f32(1) + strength))


@pixel_kernel
def _accumulate_colour_edges(
    rgb: Bytes, row_weights: Floats, column_weights: Floats, bins: Floats
) -> None:
    for y in range(len(rgb)):
        for x in range(y % 2, rgb.shape[1], 2):
            edge, red_green, yellow_blue = compute_colour_gradients(rgb, y, x)
            add_vote(
                bins[0],
                _compress_log(red_green) * f32(1.3),
                edge * f32(3),
                row_weights[y] * column_weights[x],
            )
            add_vote(
                bins[1],
                _compress_log(yellow_blue) * f32(1.3),
                edge * f32(3),
                row_weights[y] * column_weights[x],
            )
