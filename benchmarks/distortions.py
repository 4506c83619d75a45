"""Non-rigid edits that only training uses, so that it sees more than one kind of local warp."""

import math

import numpy as np
from edits import choose, generate_field, pixel_edit, remap_image


@pixel_edit
def warp_elastically(image, rng):
    ys, xs = np.indices(image.size[::-1], np.float32)
    amplitude, cell_count = max(image.size) * rng.uniform(0.002, 0.008), int(rng.integers(3, 12))
    x_field, y_field = (generate_field(rng, image.size, cell_count) for _ in range(2))
    return remap_image(image, xs + amplitude * x_field, ys + amplitude * y_field)


@pixel_edit
def swirl(image, rng):
    ys, xs = np.indices(image.size[::-1], np.float32)
    x, y = rng.uniform(0.3, 0.7, 2) * image.size
    radius = max(image.size) * rng.uniform(0.08, 0.3)
    falloff = np.exp(-((xs - x) ** 2 + (ys - y) ** 2) / radius**2)
    angles = choose(rng, [-1, 1]) * rng.uniform(0.08, 0.4) * falloff
    cos, sin = np.cos(angles), np.sin(angles)
    return remap_image(
        image, x + cos * (xs - x) - sin * (ys - y), y + sin * (xs - x) + cos * (ys - y)
    )


@pixel_edit
def stretch_unevenly(image, rng):
    """The middle and the edges are scaled differently, as when a video is fitted to a screen."""
    ys, xs = np.indices(image.size[::-1], np.float32)
    strength = choose(rng, [-1, 1]) * rng.uniform(0.004, 0.02)
    x_share, y_share = choose(rng, [(1, 0), (0, 1), (1, 1)])
    xs += x_share * strength * image.width * np.sin(math.tau * xs / image.width)
    ys += y_share * strength * image.height * np.sin(math.tau * ys / image.height)
    return remap_image(image, xs, ys)


DISTORTION_KINDS = ["warp_elastically", "swirl", "stretch_unevenly"]
