"""HEIC and AVIF, which share the HEIF container (ISO/IEC 23008-12)."""

import io
from collections.abc import Iterator
from typing import Any, override

from PIL.ImageFile import ImageFile

from eulerdb.media.decoders.base import Decoder, TruncatedImageError
from eulerdb.media.limits import MAX_PIXELS

_AVIF_BRANDS = (b"avif", b"avis")
_GENERIC_BRANDS = (b"mif1", b"msf1")
_MAX_FTYP_BYTES = 4096
_FILE_OFFSET_METHOD = 0  # the `construction_method` whose extents are file offsets


class _HeifDecoder(Decoder):
    buffer_bytes_per_pixel = 12  # YUV planes of up to 16 bits, and interleaved copies

    @override
    def read_header(self) -> ImageFile:
        # libheif decodes a grid with missing tiles without an error.
        if _is_truncated(self.data):
            raise TruncatedImageError
        return super().read_header()


class HeicDecoder(_HeifDecoder):
    @override
    def load_pixels(self) -> None:
        # `load` ignores decoder errors if the host has set LOAD_TRUNCATED_IMAGES. Decoding the
        # frame first raises them, and `load` reuses the result.
        image: Any = self.image
        image._heif_file[image.tell()].load()
        image.load()


class AvifDecoder(_HeifDecoder):
    @override
    def load_pixels(self) -> None:
        # `load` would limit the frame to half of the host's `Image.MAX_IMAGE_PIXELS`.
        pixels = vars(self.image).pop("_decoder").get_frame(0, MAX_PIXELS)[0]
        self.image.load_prepare()
        self.image.frombytes(pixels)


def has_avif_brand(data: bytes) -> bool:
    """Whether the `ftyp` box has AVIF as its major brand, or beside a generic major brand."""
    if data[4:8] != b"ftyp":
        return False
    box = data[: min(int.from_bytes(data[:4]), _MAX_FTYP_BYTES)]
    if data[8:12] in _GENERIC_BRANDS:
        return any(box[start : start + 4] in _AVIF_BRANDS for start in range(16, len(box), 4))
    return data[8:12] in _AVIF_BRANDS


def _is_truncated(data: bytes) -> bool:
    """Whether image data lie beyond the end of the file. Vendors' trailers do not count."""
    boxes = find_boxes(data, 0, len(data))
    # Sequences locate their frames in `moov`, and still images theirs in `meta`.
    required_types = (b"meta", b"moov", b"mdat") if b"moov" in boxes else (b"meta",)
    if any(boxes[box_type][1] > len(data) for box_type in required_types if box_type in boxes):
        return True
    if b"meta" not in boxes:
        return False
    start, end = boxes[b"meta"]
    start, end = find_boxes(data, start + 4, end).get(b"iloc", (0, 0))
    return any(extent_end > len(data) for extent_end in _iter_extent_ends(data[start:end]))


def find_boxes(data: bytes, start: int, end: int) -> dict[bytes, tuple[int, int]]:
    """Return the payload's `(start, end)` for the first box of each type in `data[start:end]`."""
    boxes: dict[bytes, tuple[int, int]] = {}
    while start + 8 <= end:
        size, header_size = int.from_bytes(data[start : start + 4]) or end - start, 8
        if size == 1:
            size, header_size = int.from_bytes(data[start + 8 : start + 16]), 16
        if size < header_size:
            break
        boxes.setdefault(data[start + 4 : start + 8], (start + header_size, start + size))
        start += size
    return boxes


def _iter_extent_ends(payload: bytes) -> Iterator[int]:
    """Yield the file offset at which each extent in the payload of an `iloc` box ends."""
    stream = io.BytesIO(payload)

    def read_integer(byte_count: int) -> int:
        return int.from_bytes(stream.read(byte_count))

    version = read_integer(4) >> 24
    offset_size, length_size = divmod(read_integer(1), 16)
    base_offset_size, index_size = divmod(read_integer(1), 16)
    id_size = 2 if version < 2 else 4
    for _ in range(read_integer(id_size)):
        if not stream.read(id_size):
            return
        method = read_integer(2) & 15 if version else _FILE_OFFSET_METHOD
        is_in_this_file = read_integer(2) == 0
        base_offset = read_integer(base_offset_size)
        for _ in range(read_integer(2)):
            extent_start = stream.tell()
            read_integer(index_size if version else 0)
            extent_end = base_offset + read_integer(offset_size) + read_integer(length_size)
            if method == _FILE_OFFSET_METHOD and is_in_this_file:
                yield extent_end
            if stream.tell() == extent_start:  # any further extents would be the same
                break
