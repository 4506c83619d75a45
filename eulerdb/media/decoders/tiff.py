"""TIFF: WhiteIsZero samples, 16-bit colour, previews of RAW data, and memory estimates."""

import io
import math
from contextlib import suppress
from functools import partial
from typing import IO, Any, cast, override

from PIL.ExifTags import Base as Tag
lazy from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from eulerdb.media.decoders.base import TruncatedImageError
from eulerdb.media.decoders.two_pass import TwoPassDecoder
from eulerdb.media.exif import read_transpose

_WHITE_IS_ZERO = 0
_REDUCED_RESOLUTION = 1  # of NewSubfileType; the full image has 0
_BIG_TIFF_VERSION = 43
_MAX_SUB_IFD_COUNT = 16
_ASPECT_TOLERANCE = 0.02
_MIN_BUFFER_BITS_PER_PIXEL = 32  # libtiff converts YCbCr through RGBA


class TiffDecoder(TwoPassDecoder):
    @override
    def estimate_peak_bytes(self) -> int:
        width, height = self._get_tag(Tag.ImageWidth), self._get_tag(Tag.ImageLength)
        row_count = min(height, self._get_tag(Tag.RowsPerStrip) or height)
        strip_pixel_count = self._get_tag(Tag.TileWidth, width) * self._get_tag(
            Tag.TileLength, row_count
        )
        bits_per_pixel = max(
            _MIN_BUFFER_BITS_PER_PIXEL,
            self._get_tag(Tag.BitsPerSample, (1,))[0] * self._get_tag(Tag.SamplesPerPixel, 1),
        )
        strip_bytes = int(strip_pixel_count * bits_per_pixel // 8)
        transpose_bytes = 0 if read_transpose(self.image) is None else self.compute_image_bytes()
        return super().estimate_peak_bytes() + strip_bytes + transpose_bytes

    @override
    def load_single_pass(self) -> None:
        # This reader has its own `load`. libtiff always reports errors, and for uncompressed
        # data the only error is the end of the file.
        assert self.image.fp is not None
        vars(self.image)["load_read"] = partial(_read_or_raise, self.image.fp)
        self.image.load()

    @override
    def get_original_size(self) -> tuple[int, int]:
        """A preview stands for the full image, unless it is padded to another aspect ratio."""
        width, height = self.image.size
        if full_size := self._read_full_size():
            for size in (full_size, full_size[::-1]):
                if math.isclose(size[0] * height, size[1] * width, rel_tol=_ASPECT_TOLERANCE):
                    return size
        return width, height

    @override
    def is_white_zero(self) -> bool:
        # Pillow itself inverts samples of up to 8 bits.
        photometric = self._get_tag(Tag.PhotometricInterpretation)
        return photometric == _WHITE_IS_ZERO and self.image.mode not in ("1", "L")

    @override
    def may_differ_from_version_1(self) -> bool:
        offsets = self._get_tag(Tag.StripOffsets) or self._get_tag(Tag.TileOffsets, ())
        lengths = self._get_tag(Tag.StripByteCounts) or self._get_tag(Tag.TileByteCounts, ())
        is_truncated = any(
            start + length > len(self.data) for start, length in zip(offsets, lengths)
        )
        is_preview = self._read_full_size() is not None
        return is_truncated or is_preview or self.has_16_bit_colour() or self.is_white_zero()

    def _read_full_size(self) -> tuple[int, int] | None:
        """If the first image is a preview, as in a DNG file, return the size of the full image."""
        if self._get_tag(Tag.NewSubfileType) != _REDUCED_RESOLUTION:
            return None
        header = self.data[: 16 if _BIG_TIFF_VERSION in self.data[2:4] else 8]
        with io.BytesIO(self.data) as file, suppress(TypeError, ValueError):  # corrupt tags
            for offset in self._get_tag(Tag.SubIFDs, ())[:_MAX_SUB_IFD_COUNT]:
                file.seek(offset)
                (tags := ImageFileDirectory_v2(header)).load(file)
                if tags.get(Tag.NewSubfileType, 0) == 0:
                    stored_size = tags.get(Tag.ImageWidth), tags.get(Tag.ImageLength)
                    width, height = map(int, tags.get(Tag.DefaultCropSize, stored_size))
                    return (width, height) if min(width, height) > 0 else None
        return None

    def _get_tag(self, tag: int, default: object = None) -> Any:
        return cast("TiffImageFile", self.image).tag_v2.get(tag, default)


def _read_or_raise(file: IO[bytes], byte_count: int) -> bytes:
    if block := file.read(byte_count):
        return block
    raise TruncatedImageError
