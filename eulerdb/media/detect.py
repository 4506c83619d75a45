"""The table of file formats, and recognition by content and by extension.

To support a format, add an entry to `FILE_FORMATS`.
"""

import io
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from PIL.ImageFile import ImageFile

from eulerdb.errors import ImageError
from eulerdb.media.decoders import heif, jpeg, png, simple, tiff
from eulerdb.media.decoders.base import Decoder

_SIGNATURE_BYTES = 64
_APPLE_DOUBLE_SIGNATURE = b"\x00\x05\x16\x07"  # macOS writes these beside photos, as ._name.jpg


@dataclass(frozen=True)
class FileFormat:
    """One file format.

    `reader` names a Pillow `ImageFile` class, which is imported on first use. It is called
    directly: `Image.open` would apply the host application's pixel limit, and would need HEIF
    registered for the whole process.
    """

    extensions: str  # separated by spaces; `export` uses the first
    matches: Callable[[bytes], object]  # takes the file, or its first `_SIGNATURE_BYTES`
    reader: str
    decoder_class: type[Decoder] = Decoder

    @cached_property
    def _reader_class(self) -> Callable[[io.BytesIO], ImageFile]:
        return cast("type[ImageFile]", pkgutil.resolve_name(self.reader))

    def open_image(self, data: bytes) -> ImageFile:
        return self._reader_class(io.BytesIO(data))

    def create_decoder(self, data: bytes) -> Decoder:
        return self.decoder_class(data, self.open_image)


def _compile_signature(pattern: bytes) -> Callable[[bytes], object]:
    return re.compile(pattern, re.DOTALL).match


FILE_FORMATS = (  # the first match wins
    FileFormat(
        "jpg jpeg jpe jfif",
        _compile_signature(rb"\xff\xd8\xff"),
        "PIL.JpegImagePlugin:JpegImageFile",
        jpeg.JpegDecoder,
    ),
    FileFormat(
        "png apng",
        _compile_signature(rb"\x89PNG\r\n\x1a\n"),
        "PIL.PngImagePlugin:PngImageFile",
        png.PngDecoder,
    ),
    FileFormat(
        "gif",
        _compile_signature(rb"GIF8[79]a"),
        "PIL.GifImagePlugin:GifImageFile",
        simple.GifDecoder,
    ),
    FileFormat(
        "webp",
        _compile_signature(rb"RIFF....WEBP"),
        "PIL.WebPImagePlugin:WebPImageFile",
        simple.WebPDecoder,
    ),
    FileFormat(
        "tif tiff",
        _compile_signature(rb"II[*+]\0|MM\0[*+]"),
        "PIL.TiffImagePlugin:TiffImageFile",
        tiff.TiffDecoder,
    ),
    FileFormat("avif", heif.has_avif_brand, "PIL.AvifImagePlugin:AvifImageFile", heif.AvifDecoder),
    FileFormat(
        "heic heif hif",
        _compile_signature(rb"....ftyp(he[iv][cxms]|m[is]f1)"),
        "pillow_heif:HeifImageFile",
        heif.HeicDecoder,
    ),
    FileFormat(
        "bmp",
        _compile_signature(rb"BM.{12}[\x0c-\x7c]\0\0\0"),
        "PIL.BmpImagePlugin:BmpImageFile",
        simple.BmpDecoder,
    ),
    FileFormat(
        "jp2 j2k",
        _compile_signature(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
        "PIL.Jpeg2KImagePlugin:Jpeg2KImageFile",
        simple.Jpeg2000Decoder,
    ),
    FileFormat(
        "ppm pbm pgm pnm",
        _compile_signature(rb"P[1-6]\s+(#|\d+\s+\d+\s)"),
        "PIL.PpmImagePlugin:PpmImageFile",
        simple.PnmDecoder,
    ),
    FileFormat(
        "ico",
        _compile_signature(rb"\0\0\x01\0[^\0]\0...\0[\0\x01]\0"),
        "PIL.IcoImagePlugin:IcoImageFile",
        simple.IcoDecoder,
    ),
)
_SUFFIXES = tuple(
    f".{extension}" for file_format in FILE_FORMATS for extension in file_format.extensions.split()
)


def detect_format(data: bytes) -> FileFormat:
    """Return the format of a file, by its content alone."""
    for file_format in FILE_FORMATS:
        if file_format.matches(data):
            return file_format
    raise ImageError("not an image in a supported format" if data else "the file is empty")


def has_image_extension(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def is_image_candidate(path: str) -> bool:
    """Whether a regular file has an image's signature or extension."""
    try:
        with open(path, "rb", buffering=0) as file:
            header = file.read(_SIGNATURE_BYTES)
    except OSError:
        header = b""
    if any(file_format.matches(header) for file_format in FILE_FORMATS):
        return True
    return has_image_extension(path) and not header.startswith(_APPLE_DOUBLE_SIGNATURE)
