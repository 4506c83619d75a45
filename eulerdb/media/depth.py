"""Scaling of 16-bit, 32-bit and float samples to 8 bits.

Files do not declare how many of their bits are in use, so the scale is that of the least common
bit depth that holds the values.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.media.tiles import Box, iter_boxes

type SampleRange = tuple[float, float]  # the values of black and white

_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_MAX_14_BIT_HIGH_BYTE = 64  # 63, unless the reader rounds
_MIN_RANGE_FRACTION = 1 / 16  # values that fill less of their bit depth are stretched


def find_sample_range(arrays: Iterable[NDArray[Any]]) -> SampleRange:
    extrema = [(float(values.min()), float(values.max())) for values in map(_to_float32, arrays)]
    black = min(0.0, *(minimum for minimum, _ in extrema))
    maximum = max(maximum for _, maximum in extrema)
    white = next((level for level in _WHITE_LEVELS if maximum <= level), maximum)
    return black, maximum if black < 0 or maximum < white * _MIN_RANGE_FRACTION else white


def scale_to_8_bits(samples: NDArray[Any], sample_range: SampleRange) -> NDArray[np.uint8]:
    black, white = sample_range
    scaled = _to_float32(samples)
    scaled -= black
    scaled *= 255 / ((white - black) or 1)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def uses_full_range(high_bytes: Image.Image) -> bool:
    """Whether a 16-bit RGB or RGBA image is represented by the high bytes that Pillow keeps."""
    histograms = np.reshape(high_bytes.histogram(), (-1, 256))
    return bool(histograms[:3, _MAX_14_BIT_HIGH_BYTE + 1 :].any())


def rescale_colour(image: Image.Image, read_samples: Callable[[Box], NDArray[Any]]) -> None:
    """Overwrite the RGB or RGBA `image` with its 16-bit samples, scaled to 8 bits.

    `read_samples(box)` returns an array of shape (height, width, 3 or 4). It is not called for a
    box after that box has been overwritten.
    """
    boxes = list(iter_boxes(image.size))
    colour_maximum = alpha_maximum = 0
    is_widened = True
    for samples in map(read_samples, boxes):
        colours = samples[..., :3]
        colour_maximum = max(colour_maximum, int(colours.max()))
        alpha_maximum = max(alpha_maximum, int(samples[..., 3:].max(initial=0)))
        is_widened = is_widened and not (colours % 257).any()
    if colour_maximum >= 2**14:
        return
    if is_widened and alpha_maximum % 257 == 0:  # a dark 8-bit image, saved with 16 bits
        return
    colour_range = find_sample_range([np.array(colour_maximum)])
    # Alpha has its own bit depth: 10-bit colour often comes with an opaque value of 65535.
    alpha_range = find_sample_range([np.array(max(colour_maximum, alpha_maximum))])
    transparent_colour = image.info.pop("transparency", None)
    if transparent_colour is not None:
        image.putalpha(255)
    for box in boxes:
        samples = read_samples(box)
        channels = [scale_to_8_bits(samples[..., :3], colour_range)]
        if transparent_colour is not None:
            channels.append((samples[..., :3] != transparent_colour).any(axis=2) * np.uint8(255))
        elif image.mode == "RGBA":
            channels.append(scale_to_8_bits(samples[..., 3], alpha_range))
        image.paste(Image.fromarray(np.dstack(channels)), box)


def _to_float32(samples: NDArray[Any]) -> NDArray[np.float32]:
    return np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
