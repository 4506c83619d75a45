"""Synthetic images for benchmarks, cached between runs."""

import os
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from common import CACHE

_SIZE = (384, 256)
_ELLIPSES = 500


def ensure_cached_files(name, count, write_file):
    """Return `count` cached paths. `write_file(index, path)` writes each missing file."""
    paths = [CACHE / name / f"{index // 1000:03}" / f"{index:06}.jpg" for index in range(count)]

    def ensure_file(index):
        if not (path := paths[index]).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(index, temporary_path := CACHE / f"draft-{name}-{index}.jpg")
            temporary_path.rename(path)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(ensure_file, range(count)))
    return paths


def write_dead_leaves(index, path):
    """Write a dead-leaves image: overlapping ellipses and fractal noise, with photo statistics."""
    rng, canvas = np.random.default_rng(index), np.zeros((*_SIZE[::-1], 3), np.uint8)
    radii = np.sort(4 / rng.random(_ELLIPSES) ** 0.6)[::-1].clip(max=300)
    colours = rng.integers(0, 256, (5, 3))[rng.integers(5, size=_ELLIPSES)]
    colours = (colours * rng.uniform(0.3, 1.3, (_ELLIPSES, 1))).clip(0, 255)
    axes = np.stack([radii, radii * rng.uniform(0.2, 1, _ELLIPSES)], 1).astype(int)
    centres, angles = rng.integers(0, _SIZE, (_ELLIPSES, 2)), rng.uniform(0, 180, _ELLIPSES)
    canvas[:] = colours[0]
    for centre, axis, angle, colour in zip(
        *(array.tolist() for array in (centres, axes, angles, colours))
    ):
        cv2.ellipse(canvas, centre, axis, angle, 0, 360, colour, -1)
    noise, strength = np.zeros((2, 3), np.float32), rng.uniform(3, 14)
    for divisor in (32, 16, 8, 4, 2):
        noise = cv2.resize(noise, (_SIZE[0] // divisor, _SIZE[1] // divisor))
        noise += strength * rng.standard_normal(noise.shape, np.float32)
    noise = cv2.cvtColor(cv2.resize(noise, _SIZE), cv2.COLOR_GRAY2BGR)
    image = cv2.add(cv2.blur(canvas, (2, 2)), noise, dtype=cv2.CV_8U)
    cv2.imwrite(str(path), image, [cv2.IMWRITE_JPEG_QUALITY, 85])
