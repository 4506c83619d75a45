"""16-bit colour through Pillow, whose RGB modes keep only the high byte of each sample.

A second pass with the opposite byte order yields the low bytes.
"""

import sys
from contextlib import closing
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from eulerdb.media.decoders.base import Decoder
from eulerdb.media.depth import rescale_colour, uses_full_range
from eulerdb.media.tiles import Box, crop_tile

_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_GREY_ALPHA = "LA;16B"
_LOW_BYTE_RAW_MODES = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX", "R", "G", "B", "A")
    for order, opposite in _OPPOSITE_BYTE_ORDER.items()
} | {_GREY_ALPHA: "RGBA"}  # LA;16L does not exist, but RGBA yields all four bytes


class TwoPassDecoder(Decoder):
    """Decodes the low bytes too, if a 16-bit colour image uses at most 14 bits."""

    def has_16_bit_colour(self) -> bool:
        """Call this before loading, which clears the tile list."""
        tiles = self.image.tile
        return bool(tiles) and all(
            _get_raw_mode(tile.args) in _LOW_BYTE_RAW_MODES for tile in tiles
        )

    def load_single_pass(self) -> None:
        super().load_pixels()

    @override
    def estimate_peak_bytes(self) -> int:
        low_bytes_size = self.compute_image_bytes() if self.has_16_bit_colour() else 0
        return super().estimate_peak_bytes() + low_bytes_size

    @override
    def load_pixels(self) -> None:
        has_16_bit_colour = self.has_16_bit_colour()
        self.load_single_pass()
        if not has_16_bit_colour or uses_full_range(self.image):
            return
        with closing(type(self)(self.data, self.open_image)) as second_pass:
            low_bytes = second_pass.image
            is_grey_alpha = _get_raw_mode(low_bytes.tile[0].args) == _GREY_ALPHA
            low_bytes.tile = [
                tile._replace(args=_select_low_bytes(tile.args)) for tile in low_bytes.tile
            ]
            second_pass.load_single_pass()
            bands = [1, 1, 1, 3] if is_grey_alpha else list(range(len(low_bytes.mode)))

            def read_samples(box: Box) -> NDArray[Any]:
                high = np.asarray(crop_tile(self.image, box), np.uint16)[..., : len(bands)]
                low = np.asarray(crop_tile(low_bytes, box), np.uint8)[..., bands]
                return high << 8 | low

            rescale_colour(self.image, read_samples)

    @override
    def may_differ_from_version_1(self) -> bool:
        return self.has_16_bit_colour()


def _get_raw_mode(tile_args: Any) -> str:
    return str(tile_args[0] if isinstance(tile_args, tuple) else tile_args)


def _select_low_bytes(tile_args: Any) -> tuple[Any, ...]:
    other_args = tile_args[1:] if isinstance(tile_args, tuple) else ()
    return _LOW_BYTE_RAW_MODES[_get_raw_mode(tile_args)], *other_args
