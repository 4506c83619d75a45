"""JPEG: scaled decoding, arithmetic coding, and files without an end-of-image (EOI) marker."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import override

from PIL import Image
from PIL.ImageFile import ImageFile
lazy import simplejpeg

from eulerdb.media.decoders.base import Decoder, TruncatedImageError, load_strictly
from eulerdb.media.exif import read_transpose
from eulerdb.media.limits import MAX_JPEG_PIXELS, check_pixel_count
from eulerdb.media.normalize import compute_reduction_factor
from eulerdb.media.tiles import swaps_axes

_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")  # all but SOI and the restart markers
_SOS, EOI = 0xDA, 0xD9
_EOI_BYTES = b"\xff\xd9"
_FRAME_MARKERS = b"\xc0\xc1\xc2\xc3\xc5\xc6\xc7\xc9\xca\xcb\xcd\xce\xcf"
_PROGRESSIVE_MARKERS = b"\xc2\xc6\xca\xce"
_ARITHMETIC_MARKERS = b"\xc9\xca\xcb\xcd\xce\xcf"
_BLOCK_SIDE = 8
_BYTES_PER_COEFFICIENT = 2


class JpegDecoder(Decoder):
    @override
    def read_header(self) -> ImageFile:
        data, segments = self.data, iter_segments(self.data)
        self._frame_marker, offset, self._frame = next(
            (segment for segment in segments if segment[0] in _FRAME_MARKERS), (0, 0, b"")
        )
        self._first_scan = next(_iter_scan_headers(segments), b"")
        height, width = int.from_bytes(self._frame[1:3]), int.from_bytes(self._frame[3:5])
        self._original_size = width, height
        if width * height <= (Image.MAX_IMAGE_PIXELS or MAX_JPEG_PIXELS):
            image = self.open_image(data)
            self._original_size = image.size
            return image
        # Pillow's limit counts full-size pixels, which we do not decode, so it gets a size of 1×1.
        image = self.open_image(data[: offset + 1] + b"\0\1\0\1" + data[offset + 5 :])
        image.fp, image._size = io.BytesIO(data), (width, height)
        image.tile = [
            tile._replace(extents=tile.extents and (0, 0, width, height)) for tile in image.tile
        ]
        return image

    @override
    def request_size(self, max_side: int | None) -> None:
        width, height = self._original_size
        check_pixel_count((width, height), MAX_JPEG_PIXELS)
        factor = compute_reduction_factor((width, height), max_side)
        if factor > 1:
            self.image.draft(None, (max(1, width // factor), max(1, height // factor)))

    @override
    def estimate_peak_bytes(self) -> int:
        """With more than one scan, libjpeg keeps every coefficient of the full-size image."""
        scan_has_all_components = self._first_scan[:1] == self._frame[5:6]
        if scan_has_all_components and self._frame_marker not in _PROGRESSIVE_MARKERS:
            return super().estimate_peak_bytes()
        sampling = [(factors >> 4, factors & 15) for factors in self._frame[7::3]]
        width, height = self._original_size
        pixels_per_unit = max(x for x, _ in sampling) * max(y for _, y in sampling)
        sample_count = width * height * sum(x * y for x, y in sampling) // (pixels_per_unit or 1)
        return super().estimate_peak_bytes() + sample_count * _BYTES_PER_COEFFICIENT

    @override
    def load_pixels(self) -> None:
        if self._frame_marker in _ARITHMETIC_MARKERS:
            # Arithmetic-coded data may end anywhere, so only EOI shows that a scan is complete.
            if not self._has_end_marker():
                raise TruncatedImageError
            self.image.decodermaxblock = len(self.data)  # this decoder cannot suspend for input
        try:
            self._load_from(self.data)
        except OSError as error:
            if self._has_end_marker():
                raise
            failure = error.with_traceback(None)
        else:
            return
        terminated = self.data + _EOI_BYTES
        if not (self._has_all_scans() and has_complete_scan_data(terminated)):
            raise TruncatedImageError from failure
        self._load_from(terminated)

    @override
    def get_original_size(self) -> tuple[int, int]:
        return self._original_size

    @override
    def may_differ_from_version_1(self) -> bool:
        width, height = self._original_size
        may_scale_to_square = 0 < abs(width - height) < _BLOCK_SIDE
        return (
            (may_scale_to_square and swaps_axes(read_transpose(self.image)))
            or self._frame_marker in _ARITHMETIC_MARKERS
            or not (self.data.endswith(_EOI_BYTES) or self._has_end_marker())
        )

    def _load_from(self, data: bytes) -> None:
        self.image.fp = io.BytesIO(data)
        # The reader's own `load_read` appends EOI if the host has set LOAD_TRUNCATED_IMAGES.
        vars(self.image)["load_read"] = self.image.fp.read
        load_strictly(self.image)

    def _has_end_marker(self) -> bool:
        return any(marker == EOI for marker, _, _ in iter_segments(self.data))

    def _has_all_scans(self) -> bool:
        """Whether the scan headers cover the lowest bit of every coefficient of every component."""
        all_coefficients = range(_BLOCK_SIDE**2)
        missing = set(itertools.product(self._frame[6::3], all_coefficients))
        for header in _iter_scan_headers(iter_segments(self.data)):
            if not header or len(header) != 2 * header[0] + 4:
                return False
            first, last, approximation = header[-3:]
            if self._frame_marker not in _PROGRESSIVE_MARKERS:
                missing -= set(itertools.product(header[1:-3:2], all_coefficients))
            elif approximation & 15 == 0:
                missing -= set(itertools.product(header[1:-3:2], range(first, last + 1)))
        return not missing


def iter_segments(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield `(marker, payload_offset, payload)` up to EOI, skipping the entropy-coded data."""
    offset = 2
    while match := _MARKER.search(data, offset):
        marker, start = match[1][0], match.end() + 2
        if marker == EOI:
            yield marker, match.end(), b""
            return
        offset = match.end() + int.from_bytes(data[match.end() : start])
        yield marker, start, data[start:offset]


def _iter_scan_headers(segments: Iterator[tuple[int, int, bytes]]) -> Iterator[bytes]:
    return (payload for marker, _, payload in segments if marker == _SOS)


def has_complete_scan_data(data: bytes) -> bool:
    """libjpeg fills a short scan with zeros and warns. Pillow discards that warning."""
    colourspace = "CMYK"
    try:
        if simplejpeg.decode_jpeg_header(data)[2] not in ("CMYK", "YCCK"):
            colourspace = "GRAY"
        simplejpeg.decode_jpeg(data, colourspace, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return "extraneous bytes before marker 0xd9" in str(error)  # padding after the last scan
    return True
