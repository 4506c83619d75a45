"""An original at full size, with its transparency and colour profile not yet applied."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from eulerdb.media.decode import run_decoder
from eulerdb.media.decoders.base import Decoder
from eulerdb.media.exif import read_transpose
from eulerdb.media.normalize import normalize_image
from eulerdb.media.properties import FileProperties, read_properties

_MAX_PROFILE_ERROR = 1  # the mean, in 8-bit levels, between two editions of one profile


@dataclass(frozen=True, eq=False)
class DecodedOriginal:
    """`colours` is upright RGB in the colour space of `profile`, and `alpha` is upright too.

    `profile` is None for sRGB. `is_converted` says that `colours` are not the stored values.
    """

    colours: Image.Image
    alpha: Image.Image | None
    profile: bytes | None
    is_grey: bool
    is_converted: bool
    transpose: Image.Transpose | None
    properties: FileProperties

    @property
    def size(self) -> tuple[int, int]:
        return self.colours.size

    def render_image(self, background: str, *, to_srgb: bool) -> Image.Image:
        """Return opaque RGB pixels. Transparency is composited on `background`."""
        image = self.colours
        if to_srgb and self.profile is not None:
            image = _apply_profile(image, self.profile, self.is_grey)
        if self.alpha is None:
            return image
        return Image.composite(image, Image.new("RGB", self.size, background), self.alpha)

    def resize(self, size: tuple[int, int]) -> DecodedOriginal:
        colours, alpha = (
            image and image.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
            for image in (self.colours, self.alpha)
        )
        assert colours is not None
        return replace(self, colours=colours, alpha=alpha)

    def has_same_profile(self, other: DecodedOriginal) -> bool:
        return self.profile == other.profile or _have_same_effect(
            (self.profile, self.is_grey), (other.profile, other.is_grey)
        )


def decode_original(data: bytes) -> DecodedOriginal:
    """Decode the first frame at full size, and inspect the remainder of the file."""
    return run_decoder(data, None, _create_original)


def _create_original(decoder: Decoder) -> DecodedOriginal:
    image: Image.Image = decoder.image
    transpose, alpha = read_transpose(image), None
    is_grey = Image.getmodebase(image.mode) == "L" and image.mode not in ("P", "PA")
    is_converted = image.mode in ("CMYK", "LAB")
    profile = None if is_converted else image.info.pop("icc_profile", None)
    if not isinstance(profile, bytes) or _have_same_effect((profile, is_grey), (None, is_grey)):
        profile = None
    if image.has_transparency_data and not image.mode.startswith("I"):
        image = image.convert("RGBA")
        if (channel := image.getchannel("A")).getextrema() != (255, 255):
            alpha = channel if transpose is None else channel.transpose(transpose)
        image = image.convert("RGB")
        image.info = {}
    colours = normalize_image(image, transpose, None, white_is_zero=decoder.is_white_zero())
    properties = read_properties(decoder.data, decoder.image, has_transparency=alpha is not None)
    return DecodedOriginal(colours, alpha, profile, is_grey, is_converted, transpose, properties)


def _apply_profile(image: Image.Image, profile: bytes | None, is_grey: bool) -> Image.Image:
    tagged = image.convert("L" if is_grey else "RGB")  # always a copy
    tagged.info = {"icc_profile": profile}
    return normalize_image(tagged, None, None)


def _have_same_effect(*profiles: tuple[bytes | None, bool]) -> bool:
    """Whether two `(profile, is_grey)` pairs map a grid of colours alike."""
    grid = Image.fromarray((np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8))
    first, second = (np.asarray(_apply_profile(grid, *profile), int) for profile in profiles)
    return bool(np.abs(first - second).mean() <= _MAX_PROFILE_ERROR)
