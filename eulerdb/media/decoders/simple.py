"""Formats that need little beyond their Pillow reader."""

import re
from typing import Any, override

import numpy as np

from eulerdb.media.decoders.base import Decoder, TruncatedImageError, load_strictly
from eulerdb.media.depth import rescale_colour, uses_full_range


class GifDecoder(Decoder):
    @override
    def may_differ_from_version_1(self) -> bool:
        return not self.data.endswith(b"\0;")


class WebPDecoder(Decoder):
    buffer_bytes_per_pixel = 12  # two canvases in libwebp, and a copy of one


class BmpDecoder(Decoder):
    buffer_bytes_per_pixel = 2  # Pillow expands run-length encoding in Python

    @override
    def may_differ_from_version_1(self) -> bool:
        return int.from_bytes(self.data[2:6], "little") > len(self.data)


class Jpeg2000Decoder(Decoder):
    buffer_bytes_per_pixel = 24  # for each of 4 components, 32 bits in OpenJPEG and a 16-bit copy

    @override
    def may_differ_from_version_1(self) -> bool:
        return not self.data.endswith(b"\xff\xd9")


class IcoDecoder(Decoder):
    @override
    def load_pixels(self) -> None:
        image: Any = self.image
        if self._is_truncated():
            raise TruncatedImageError
        load_strictly(image._ico_image)  # the embedded PNG or BMP
        image.load()

    @override
    def may_differ_from_version_1(self) -> bool:
        return self._is_truncated()

    def _is_truncated(self) -> bool:
        entry = vars(self.image)["ico"].entry[0]
        return bool(entry.offset + entry.size > len(self.data))


class PnmDecoder(Decoder):
    buffer_bytes_per_pixel = 8  # Pillow scales samples in Python, and copies the result

    @override
    def load_pixels(self) -> None:
        tile, has_16_bit_colour = self.image.tile[0], self._has_16_bit_colour()
        super().load_pixels()
        if not has_16_bit_colour or uses_full_range(self.image):
            return
        width, height = self.image.size
        count = width * height * 3
        if tile.codec_name == "ppm_plain":
            text = re.sub(rb"#[^\r\n]*", b"", self.data[tile.offset :])
            values = np.fromstring(text, np.uint16, count, sep=" ")
        else:
            values = np.frombuffer(self.data, ">u2", count, tile.offset)
        samples = values.reshape(height, width, 3)
        rescale_colour(self.image, lambda box: samples[box[1] : box[3], box[0] : box[2]])

    @override
    def may_differ_from_version_1(self) -> bool:
        tile, (width, height) = self.image.tile[0], self.image.size
        sample_size = {"1": 1 / 8, "I": 2}.get(self.image.mode, 1)
        end = tile.offset + width * height * len(self.image.getbands()) * sample_size
        return end > len(self.data) or self._has_16_bit_colour()

    def _has_16_bit_colour(self) -> bool:
        """Any lower maximum value in the header declares the bit depth, and Pillow applies it."""
        return self.image.tile[0].args == ("RGB", 65535)
