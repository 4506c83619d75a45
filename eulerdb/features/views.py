"""The resized and converted forms of one image that extractors share."""

from functools import cached_property

import numpy as np
from PIL import Image

from eulerdb.arrays import Bytes, Floats
from eulerdb.features import colour, texture
from eulerdb.media.decode import DecodedImage

_MIN_SIDE = 24


class ImageViews:
    """Each view is computed on first use. The small ones have one size for every image."""

    def __init__(self, image: DecodedImage) -> None:
        self._image = image

    @property
    def working_grey(self) -> Bytes:
        return self._image.grey

    @cached_property
    def small_rgb(self) -> Bytes:
        return _resize_long_side(self._image.small, colour.SIDE)

    @cached_property
    def small_grey(self) -> Floats:
        return _resize_long_side(self._image.small.convert("L"), texture.SIDE).astype(np.float32)

    @cached_property
    def structures(self) -> list[texture.Structure]:
        return texture.compute_structures(self.small_grey)


def _resize_long_side(image: Image.Image, side: int) -> Bytes:
    scale = side / max(image.size)
    width, height = (max(_MIN_SIDE, round(length * scale)) for length in image.size)
    if scale == 1 and (width, height) == image.size:
        return np.asarray(image)
    method = Image.Resampling.BOX if scale < 1 else Image.Resampling.BILINEAR
    return np.asarray(image.resize((width, height), method))
