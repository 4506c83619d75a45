"""One image of a pair, with the derived arrays that verification reuses."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from eulerdb.arrays import Bytes, Doubles, Floats
from eulerdb.features.filters import f32
from eulerdb.features.keypoints import BinaryKeypoints

MATTE_TOLERANCE = 12  # grey levels from pure black or white
_MIN_MATTE_SHARE = 0.5  # of the border pixels


class GreyImage(NamedTuple):
    """Luma from 0 to 255, and the image's (width, height) in normalized coordinates."""

    pixels: Floats
    extent: Doubles


@dataclass
class MatchImage:
    """An RGB `image`, which may be a reduction of an original of `size` (width, height) pixels.

    `taken` and `camera` are the EXIF capture time and camera model. Keypoints, transforms and
    polygons use normalized coordinates, in which the image's long side has length 1.
    """

    image: Image.Image
    size: tuple[int, int]
    keypoints: BinaryKeypoints
    taken: str | None = None
    camera: str | None = None

    @cached_property
    def extent(self) -> Doubles:
        return np.array(self.size, np.float64) / max(self.size)

    @cached_property
    def area(self) -> float:
        return min(self.size) / max(self.size)

    @cached_property
    def corners(self) -> Doubles:
        width, height = self.extent
        return np.array([[0, 0], [width, 0], [width, height], [0, height]])

    @cached_property
    def grey(self) -> GreyImage:
        return GreyImage(np.asarray(self.image.convert("L")).astype(f32), self.extent)

    @cached_property
    def colours(self) -> Bytes:
        """RGB on a 32×32 grid. Each value is the mean of 3×3 samples."""
        return np.asarray(self.image.resize((96, 96), Image.Resampling.NEAREST).reduce(3))

    @cached_property
    def matte(self) -> int | None:
        """0 or 255 if most of the border is black or white, as around flattened transparency."""
        pixels = self.grey.pixels
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        for level in (0, 255):
            matte_count = np.count_nonzero(np.abs(border - level) <= MATTE_TOLERANCE)
            if matte_count > _MIN_MATTE_SHARE * len(border):
                return level
        return None

    def compute_region(self, polygon: Doubles) -> tuple[int, int, int, int]:
        """Return the bounding box (left, top, right, bottom) in the original's pixels."""
        box = np.concatenate([polygon.min(axis=0), polygon.max(axis=0)]) * max(self.size)
        left, top, right, bottom = box.round().clip(0, self.size * 2).astype(int).tolist()
        return left, top, right, bottom
