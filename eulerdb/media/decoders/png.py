"""PNG: removal of the corrupt or large ancillary chunks for which Pillow rejects a file."""

import zlib
from collections.abc import Iterator
from typing import override

from PIL.ImageFile import ImageFile
lazy from PIL import PngImagePlugin

from eulerdb.media.decoders.two_pass import TwoPassDecoder

_SIGNATURE_LENGTH = 8
_MAX_INFLATED_BYTES = 16 * 2**20  # of one metadata chunk; the remainder is ignored
_MIN_PAYLOAD_LENGTHS = {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1, b"pHYs": 9, b"acTL": 8, b"fcTL": 26}
_KEYWORD_CHUNK_TYPES = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")


class PngDecoder(TwoPassDecoder):
    @override
    def read_header(self) -> ImageFile:
        data = memoryview(self.data)
        kept_parts, kept_from = [], 0
        large_metadata: dict[str, bytes | str] = {}
        text_length = 0
        self._has_end_chunk = False
        for chunk_type, start, end in iter_chunks(self.data):
            self._has_end_chunk = chunk_type == b"IEND"
            if chunk_type[:1].isupper() or chunk_type == b"fdAT":  # critical, or frame data
                continue
            try:
                keyword, content = _parse_ancillary_chunk(chunk_type, data[start:end])
            except ValueError, IndexError, zlib.error:
                pass
            else:
                if not content or (
                    len(content) < PngImagePlugin.MAX_TEXT_CHUNK
                    and text_length + len(content) <= PngImagePlugin.MAX_TEXT_MEMORY
                ):
                    text_length += len(content)
                    continue
                large_metadata |= _convert_to_info(chunk_type, keyword, content)
            kept_parts.append(data[kept_from:start])
            kept_from = end
        self._has_removed_chunks = bool(kept_parts)
        image = self.open_image(
            b"".join([*kept_parts, data[kept_from:]]) if kept_parts else self.data
        )
        image.info.update(large_metadata.items())
        return image

    @override
    def may_differ_from_version_1(self) -> bool:
        return self.has_16_bit_colour() or self._has_removed_chunks or not self._has_end_chunk


def iter_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield `(chunk_type, start, end)` up to IEND. The last `end` may exceed the file's length."""
    start, chunk_type = _SIGNATURE_LENGTH, b""
    while chunk_type != b"IEND" and (chunk_type := data[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(data[start : start + 4])
        yield chunk_type, start, end
        start = end


def _parse_ancillary_chunk(chunk_type: bytes, chunk: memoryview) -> tuple[bytes, bytes]:
    """Return `(keyword, content)`, both empty for a type with no keyword. Raise if corrupt."""
    payload = chunk[8:-4]
    if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
        raise ValueError("CRC mismatch")
    if len(payload) < _MIN_PAYLOAD_LENGTHS.get(chunk_type, 0):
        raise ValueError("short payload")
    if chunk_type not in _KEYWORD_CHUNK_TYPES:
        return b"", b""
    keyword, _, content = bytes(payload[:_MAX_INFLATED_BYTES]).partition(b"\0")
    if chunk_type == b"tEXt":
        return keyword, content
    if chunk_type == b"iTXt":
        is_compressed, method = content[:2]
        _language, _translated_keyword, content = content[2:].split(b"\0", 2)
    else:
        is_compressed, method, content = 1, content[0], content[1:]
    if not is_compressed:
        return keyword, content
    if method != 0:
        raise ValueError(f"unknown compression method {method}")
    return keyword, zlib.decompressobj().decompress(content, _MAX_INFLATED_BYTES)


def _convert_to_info(chunk_type: bytes, keyword: bytes, content: bytes) -> dict[str, bytes | str]:
    """Return the entry of `Image.info` for a chunk that affects colour or orientation."""
    if chunk_type == b"iCCP":
        return {"icc_profile": content}
    if keyword == b"XML:com.adobe.xmp":
        return {"xmp": content}
    if keyword == b"Raw profile type exif":
        return {"Raw profile type exif": content.decode("latin-1")}
    return {"exif": content} if keyword == b"exif" else {}
