"""What a file holds beyond the 8-bit pixels of its first picture, and how those are encoded."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from eulerdb.media.decoders import heif, jpeg, png
from eulerdb.media.metadata import EXIF, MetadataField, compute_fingerprint, read_metadata

type QuantizationTable = tuple[int, ...]  # 64 steps, row by row


class Payload(NamedTuple):
    """Content that the comparison of pixels does not see."""

    kind: str  # in words for a user, such as "a video"
    fingerprint: str | None = None  # None: no other file counts as holding the same


RAW_DATA = Payload("RAW data")
FURTHER_FRAMES = Payload("further pages or frames")
HIGH_BIT_DEPTH = Payload("more than 8 bits a sample")
_VIDEO, _GAIN_MAP = "a video", "an HDR gain map"
_AUXILIARY_IMAGE, _OTHER_DATA = "a depth map or another auxiliary image", "other embedded data"

_MIN_TRAILER_BYTES = 16
_MIN_FULL_PALETTE_SIZE = 64  # an image with fewer colours was probably drawn with them
_STANDARD_LUMA_STEP_SUM = 3688  # of the table in annex K of the JPEG standard
_JFIF_HEADER = b"\xff\xd8\xff\xe0\x00\x10"  # up to its identifier
_KNOWN_JPEG_SEGMENT = re.compile(
    rb"JFIF|JFXX|Exif\0|http://ns\.adobe\.com/xap/|ICC_PROFILE|MPF\0|Photoshop 3|Adobe|Ducky|AMPF"
)
_KNOWN_PNG_CHUNK = re.compile(
    rb"[A-Z]...|tRNS|gAMA|cHRM|sRGB|iCCP|sBIT|bKGD|hIST|pHYs|sPLT|tIME|eXIf|[tzi][ET]Xt|iDOT|vpAg"
    rb"|orNT|caNv|acTL|fcTL|fdAT"
)
_KNOWN_HEIF_BOXES = (b"ftyp", b"meta", b"mdat", b"free", b"skip")
_SRGB_PRIMARIES = (1, 2, 5, 6)  # code points of ITU-T H.273 that mean sRGB in practice
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_RAW_TAGS = (Tag.DNGVersion, Tag.CFAPattern, Tag.CFARepeatPatternDim)
_PHOTOSHOP_LAYERS_TAG = 37724
_LOSSY_TIFF_COMPRESSIONS = ("jpeg", "tiff_jpeg", "webp")


@dataclass(frozen=True)
class FileProperties:
    format: str
    is_lossless: bool
    palette_size: int  # the colours in use, or 0 without a palette
    has_transparency: bool  # some pixel is not opaque
    is_corrupt: bool  # it decodes, but with errors
    quantization: tuple[QuantizationTable, QuantizationTable] | None  # a JPEG's luma and chroma
    metadata: frozenset[MetadataField]
    payloads: frozenset[Payload]

    @property
    def has_full_palette(self) -> bool:
        return self.palette_size >= _MIN_FULL_PALETTE_SIZE

    @property
    def jpeg_quality(self) -> int | None:
        """The libjpeg quality setting that gives luma steps of about this size."""
        if self.quantization is None:
            return None
        percentage = 100 * sum(self.quantization[0]) / _STANDARD_LUMA_STEP_SUM
        return max(1, round(100 - percentage / 2 if percentage <= 100 else 5000 / percentage))

    def get_exif_value(self, name: str) -> str | None:
        return next(
            (field.value for field in self.metadata if (field.kind, field.name) == (EXIF, name)),
            None,
        )

    @property
    def capture_key(self) -> NDArray[np.int64]:
        """Hashes of the camera model, the capture time and its subseconds, or 0 for none."""
        model, time, subseconds = map(
            self.get_exif_value, ("Model", "DateTimeOriginal", "SubsecTimeOriginal")
        )
        texts = model, time and re.sub(r"\D", "", time), subseconds and f".{subseconds.rstrip('0')}"
        return np.array([hash(text) if text else 0 for text in texts])

    def is_other_capture(self, other: FileProperties) -> bool:
        return bool(are_other_captures(self.capture_key, other.capture_key))


def are_other_captures(key: NDArray[np.int64], other_keys: NDArray[np.int64]) -> NDArray[np.bool]:
    """Return whether one camera took two pictures at different times, given `capture_key`s."""
    model, time, subseconds = ((key != other_keys) & (key != 0) & (other_keys != 0)).T
    return np.asarray(~model & (time | subseconds))


def read_properties(data: bytes, image: Image.Image, has_transparency: bool) -> FileProperties:
    """Inspect the file `data`, whose first frame is loaded in `image`."""
    metadata = read_metadata(data, image)
    is_palette = image.mode in ("P", "PA")
    palette_size = int(np.count_nonzero(image.histogram()[:256])) if is_palette else 0
    payloads: set[Payload] = set()
    try:
        payloads.update(
            _PAYLOAD_READERS.get(str(image.format), _iter_unknown_payloads)(data, image)
        )
        if image.mode == "F" or image.mode.startswith("I"):
            payloads.add(HIGH_BIT_DEPTH)
        if getattr(image, "is_animated", False):
            payloads.add(FURTHER_FRAMES)
    except Exception:  # a corrupt structure after the first frame may hide anything
        payloads.add(Payload(_OTHER_DATA))
    return FileProperties(
        format=str(image.format),
        is_lossless=_is_lossless(data, image),
        palette_size=palette_size,
        has_transparency=has_transparency,
        is_corrupt=_is_corrupt(data, image),
        quantization=_read_quantization(image),
        metadata=metadata,
        payloads=frozenset(payloads),
    )


def _is_lossless(data: bytes, image: Image.Image) -> bool:
    if image.format == "WEBP":
        return any(name == b"VP8L" for name, _ in _iter_riff_chunks(data))
    if image.format == "TIFF":
        return image.info.get("compression") not in _LOSSY_TIFF_COMPRESSIONS
    return image.format in ("PNG", "GIF", "BMP", "PPM", "ICO")


def _is_corrupt(data: bytes, image: Image.Image) -> bool:
    if image.format == "JPEG":
        if data.startswith(_JFIF_HEADER) and not data.startswith(
            (b"JFIF", b"AVI1"), len(_JFIF_HEADER)
        ):
            return True
        return _find_jpeg_end(data) is None or not jpeg.has_complete_scan_data(data)
    if image.format == "PNG":
        *_, (chunk_type, _, end) = png.iter_chunks(data)
        return chunk_type != b"IEND" or end > len(data)
    return False


def _read_quantization(image: Any) -> tuple[QuantizationTable, QuantizationTable] | None:
    if image.format != "JPEG":
        return None
    tables = [image.quantization.get(layer[3]) for layer in image.layer]
    if not all(tables):
        return None
    return tuple(tables[0]), tuple(tables[1] if len(tables) > 1 else [1] * 64)


def _find_jpeg_end(data: bytes) -> int | None:
    return next((end for marker, end, _ in jpeg.iter_segments(data) if marker == jpeg.EOI), None)


def _iter_trailer(trailer: bytes) -> Iterator[Payload]:
    """Phones append videos, gain maps and further JPEGs (MPO) to a complete file."""
    if len(trailer.strip(b"\0\xff \r\n")) < _MIN_TRAILER_BYTES:
        return
    if re.search(rb"\0\0\0.ftyp", trailer, re.DOTALL):
        kind = _VIDEO
    elif re.search(rb"hdr-?gain-?map|iso:ts:21496", trailer, re.IGNORECASE):
        kind = _GAIN_MAP
    else:
        kind = FURTHER_FRAMES.kind if b"\xff\xd8\xff" in trailer else _OTHER_DATA
    yield Payload(kind, compute_fingerprint(trailer))


def _iter_jpeg_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    yield from _iter_trailer(data[_find_jpeg_end(data) or len(data) :])
    for name, segment in image.applist:
        if name != "COM" and segment.strip(b"\0") and not _KNOWN_JPEG_SEGMENT.match(segment):
            yield Payload(_OTHER_DATA, compute_fingerprint(segment))
    if image.mode == "CMYK":
        yield Payload("CMYK separations")


def _iter_png_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    for chunk_type, start, end in png.iter_chunks(data):
        if chunk_type == b"IHDR" and data[start + 16] > 8:
            yield HIGH_BIT_DEPTH
        elif chunk_type == b"cICP":
            yield from _iter_colour_payloads(data[start + 8], data[start + 9])
        elif chunk_type == b"IEND":
            yield from _iter_trailer(data[end:])
        elif not _KNOWN_PNG_CHUNK.fullmatch(chunk_type):
            yield Payload(_OTHER_DATA, compute_fingerprint(data[start:end]))


def _iter_colour_payloads(primaries: int, transfer: int) -> Iterator[Payload]:
    if primaries not in _SRGB_PRIMARIES:
        yield Payload("a wide colour gamut", str(primaries))
    if transfer in _HDR_TRANSFERS:
        yield Payload("HDR", str(transfer))


def _iter_riff_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start, end = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while start + 8 <= end:
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        yield data[start : start + 4], data[start + 8 : start + 8 + size]
        start += 8 + size + size % 2


def _iter_webp_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    yield from _iter_trailer(data[8 + int.from_bytes(data[4:8], "little") :])
    for name, chunk in _iter_riff_chunks(data):
        if not re.fullmatch(rb"VP8[ LX]|ALPH|ANIM|ANMF|ICCP|EXIF|XMP ", name):
            yield Payload(_OTHER_DATA, compute_fingerprint(chunk))


def _iter_heif_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    boxes = heif.find_boxes(data, 0, len(data))
    for name, (start, end) in boxes.items():
        if name not in _KNOWN_HEIF_BOXES:
            yield Payload(_VIDEO) if name == b"moov" else Payload(_OTHER_DATA)
            yield from _iter_trailer(data[start:end])
    start, end = boxes.get(b"meta", (0, 0))
    meta = data[start:end]
    for auxiliary_type in re.findall(rb"auxC\0{4}([^\0]*)", meta):
        if b"gainmap" in auxiliary_type:
            yield Payload(_GAIN_MAP)
        elif not auxiliary_type.endswith((b":alpha", b":auxid:1")):
            yield Payload(_AUXILIARY_IMAGE)
    if re.search(rb"infe.{8,10}tmap", meta, re.DOTALL):
        yield Payload(_GAIN_MAP)
    # Bit 6 of the third byte of an AV1 configuration is `high_bitdepth`.
    av1_flags = re.findall(rb"av1C\x81.(.)", meta, re.DOTALL)
    if image.info.get("bit_depth", 8) > 8 or any(flags[0] & 0x40 for flags in av1_flags):
        yield HIGH_BIT_DEPTH
    for primaries, transfer in re.findall(rb"colrnclx\0(.)\0(.)", meta, re.DOTALL):
        yield from _iter_colour_payloads(primaries[0], transfer[0])


def _iter_tiff_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    tags = image.tag_v2
    is_preview = tags.get(Tag.NewSubfileType, 0) & 1
    if data[8:10] == b"CR" or any(tag in tags for tag in _RAW_TAGS):
        yield RAW_DATA
    elif Tag.SubIFDs in tags or is_preview:  # NEF, ARW and others keep the sensor data there
        yield RAW_DATA if Tag.Make in tags else FURTHER_FRAMES
    if max(tags.get(Tag.BitsPerSample, (1,))) > 8:
        yield HIGH_BIT_DEPTH
    if _PHOTOSHOP_LAYERS_TAG in tags:
        yield Payload("layers")
    if tags.get(Tag.SamplesPerPixel, 1) > len(image.getbands()):
        yield Payload("further channels")
    if image.mode == "CMYK":
        yield Payload("CMYK separations")


def _iter_pnm_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    header = re.sub(rb"#[^\r\n]*", b"", data[:1024]).split(maxsplit=4)
    if image.mode != "1" and int(header[3]) > 255:
        yield HIGH_BIT_DEPTH


def _iter_unknown_payloads(data: bytes, image: Any) -> Iterator[Payload]:
    """A format without a reader here may hold anything, so its files are never removable."""
    yield Payload(f"{image.format} data that cannot be compared")


_PAYLOAD_READERS: dict[str, Callable[[bytes, Any], Iterator[Payload]]] = {
    "JPEG": _iter_jpeg_payloads,
    "PNG": _iter_png_payloads,
    "WEBP": _iter_webp_payloads,
    "AVIF": _iter_heif_payloads,
    "HEIF": _iter_heif_payloads,
    "TIFF": _iter_tiff_payloads,
    "PPM": _iter_pnm_payloads,
    "GIF": lambda data, image: iter(()),
    "BMP": lambda data, image: iter(()),
}
