"""The metadata that a user could miss: EXIF, GPS, XMP, IPTC and comments.

Fields that only describe the encoding (size, orientation, resolution, software) are left out,
since every re-encoding changes them.
"""

import hashlib
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
lazy from xml.etree import ElementTree

from PIL import ExifTags, Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag


class MetadataField(NamedTuple):
    kind: str  # in words for a user, such as "GPS data"
    name: str
    value: str


EXIF, GPS, XMP, IPTC, COMMENT = "EXIF data", "GPS data", "XMP data", "IPTC data", "a comment"

_ENCODING_NAMES = re.compile(
    r"""(New)?SubfileType|(Exif|Related)?Image(Width|Length|Height)|Pixel[XY]Dimension|Orientation
    |(Compressed)?BitsPer(Sample|Pixel)|Compression|PhotometricInterpretation|FillOrder|Predictor
    |(Strip|Tile)\w+|RowsPerStrip|SamplesPerPixel|S?M(in|ax)SampleValue|SampleFormat|ExtraSamples
    |[XY]Resolution|ResolutionUnit|PlanarConfiguration|T[46]Options|PageNumber|Color(Map|Space|Mode)
    |J(PEG|peg)\w+|YCbCr\w+|ReferenceBlackWhite|WhitePoint|PrimaryChromaticities|Gamma
    |InterColorProfile|ICCProfile|XMLPacket|ImageResources|(Processing)?Software|HostComputer
    |Exif(Version|Offset|InteroperabilityOffset)|Flash[pP]ixVersion|GPS(Info|VersionID)|Padding
    |ComponentsConfiguration|OffsetSchema|SubsecTime|OffsetTime|CreatorTool|(Modify|Metadata)Date
    |(Original)?(Document|Instance)ID|(Native|LegacyIPTC)Digest|format|about|xmptk|lang|parseType""",
    re.VERBOSE,
)
_ENCODER_COMMENT = re.compile(
    r"""CREATOR:\ gd-jpeg|Lavc\d|Created\ with\ (The\ )?GIMP|Compressed\ by\ jpeg-recompress
    |AppleMark|Intel\(R\)\ (IPP\ )?JPEG|LEAD\ Technologies|Optimized\ by\ JPEGmini
    |File\ written\ by\ Adobe""",
    re.VERBOSE,
)
_ENCODING_TEXT_KEY = re.compile(
    r"Software|date:\w+|XML:com\.adobe\.xmp|exif|Raw profile type (exif|APP1|icc|icm)"
)
_RDF_NAMESPACE = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_IPTC_RESOURCE = 0x0404
_PATH_RESOURCES = range(2000, 2999)
_MAX_VALUE_LENGTH = 64


def read_metadata(data: bytes, image: Image.Image) -> frozenset[MetadataField]:
    """Return the fields of `data`, loaded in `image`. Unparsable metadata are one opaque field."""
    fields = set(_iter_text_fields(image))
    for kind, raw_value, iter_fields in (
        (EXIF, image.info.get("exif"), _iter_exif_fields),
        (XMP, image.info.get("xmp"), _iter_xmp_fields),
        (IPTC, image.info.get("photoshop"), _iter_photoshop_fields),
    ):
        try:
            fields.update(iter_fields(image))
        except Exception:  # the parsers raise many exception types
            fingerprint = compute_fingerprint(repr(raw_value).encode() if raw_value else data)
            fields.add(MetadataField(kind, "unparsable", fingerprint))
    return frozenset(field for field in fields if field.value)


def compute_fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _format_value(value: object) -> str:
    """Return text that is equal for the ways in which programs write one value."""
    if isinstance(value, tuple | list):
        text = " ".join(map(_format_value, value))
    elif isinstance(value, numbers.Real):
        text = f"{float(value):.10g}"
    else:
        text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    text = text.strip("\0 \t\r\n")
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return compute_fingerprint(text.encode(errors="backslashreplace"))


def _iter_exif_fields(image: Image.Image) -> Iterator[MetadataField]:
    exif = image.getexif()
    tags = {**exif, **exif.get_ifd(IFD.Exif)}
    # DateTime is the time of the last save, unless the file has no other date and no editor.
    if Tag.DateTimeOriginal in tags or Tag.Software in tags:
        tags.pop(Tag.DateTime, None)
    if isinstance(tags.get(Tag.MakerNote), bytes):  # its offsets change whenever EXIF is rewritten
        tags[Tag.MakerNote] = len(tags[Tag.MakerNote])
    if isinstance(comment := tags.get(Tag.UserComment), bytes):
        tags[Tag.UserComment] = comment[8:]  # after the name of the character set
    for kind, names, values in (
        (EXIF, ExifTags.TAGS, tags),
        (GPS, ExifTags.GPSTAGS, exif.get_ifd(IFD.GPSInfo)),
    ):
        for tag, value in values.items():
            if not _ENCODING_NAMES.fullmatch(name := names.get(tag, str(tag))):
                yield MetadataField(kind, name, _format_value(value))


def _iter_xmp_fields(image: Image.Image) -> Iterator[MetadataField]:
    if packet := image.info.get("xmp"):
        packet = packet.encode() if isinstance(packet, str) else bytes(packet)
        yield from _iter_xmp_properties(ElementTree.fromstring(packet.strip(b"\0 \r\n")), "")


def _iter_xmp_properties(element: ElementTree.Element, path: str) -> Iterator[MetadataField]:
    """A property is an attribute or an element. Each item of a list is a field of its own."""
    name = element.tag.rpartition("}")[2]
    if _ENCODING_NAMES.fullmatch(name):
        return
    if not element.tag.startswith(_RDF_NAMESPACE) and name not in ("xmpmeta", "xapmeta"):
        path = f"{path}/{name}"
    yield MetadataField(XMP, path, _format_value(element.text or ""))
    for attribute, value in element.attrib.items():
        if not _ENCODING_NAMES.fullmatch(name := attribute.rpartition("}")[2]):
            yield MetadataField(XMP, f"{path}/{name}", _format_value(value))
    for child in element:
        yield from _iter_xmp_properties(child, path)


def _iter_photoshop_fields(image: Image.Image) -> Iterator[MetadataField]:
    resources: Mapping[int, Any] = image.info.get("photoshop", {})
    if image.format == "TIFF":
        resources = {
            code: block["data"]
            for code, block in image.get_photoshop_blocks().items()  # type: ignore[attr-defined]
        }
    for code in resources.keys() & _PATH_RESOURCES:
        yield MetadataField("a clipping path", str(code), _format_value(resources[code]))
    records = resources.get(_IPTC_RESOURCE, b"")
    offset = 0
    while records[offset : offset + 1] == b"\x1c":
        record, dataset = records[offset + 1 : offset + 3]
        end = offset + 5 + int.from_bytes(records[offset + 3 : offset + 5])
        if record == 2 and dataset != 0:  # the application record, without its version
            yield MetadataField(IPTC, str(dataset), _format_value(records[offset + 5 : end]))
        offset = end


def _iter_text_fields(image: Image.Image) -> Iterator[MetadataField]:
    texts = [("comment", image.info.get("comment", ""))]
    texts += [("comment", text) for name, text in getattr(image, "applist", ()) if name == "COM"]
    texts += (getattr(image, "_text", None) or {}).items()  # `text` would decode every PNG frame
    for key, value in texts:
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        if not (_ENCODING_TEXT_KEY.fullmatch(key) or _ENCODER_COMMENT.match(text)):
            yield MetadataField(COMMENT, key.lower(), _format_value(value))
