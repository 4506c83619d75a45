"""What a file holds beyond its first picture."""

import numpy as np
import pytest
from originals import create_exif, create_wide_profile, encode_image, load_photo
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import Base as Tag

from eulerdb.media.originals import decode_original

PHOTO = load_photo().resize((64, 48))
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="Toolkit">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:CreatorTool="Editor"
 xmlns:dc="http://purl.org/dc/elements/1.1/">{}</rdf:Description></rdf:RDF></x:xmpmeta>"""


def read_properties(image_format="JPEG", image=PHOTO, trailer=b"", **options):
    return decode_original(encode_image(image, image_format, **options) + trailer).properties


def list_kinds(properties):
    return sorted({item.kind for item in properties.metadata | properties.payloads})


@pytest.mark.parametrize(
    ("image_format", "options", "is_lossless"),
    [
        ("JPEG", {"dpi": (300, 300), "comment": "CREATOR: gd-jpeg v1.0"}, False),
        ("JPEG", {"xmp": XMP.format("").encode(), "trailer": bytes(500)}, False),
        ("PNG", {}, True),
        ("GIF", {}, True),
        ("BMP", {}, True),
        ("PPM", {}, True),
        ("TIFF", {"compression": "tiff_lzw"}, True),
        ("TIFF", {"compression": "jpeg"}, False),
        ("WEBP", {"lossless": True}, True),
        ("WEBP", {}, False),
        ("AVIF", {}, False),
        ("HEIF", {}, False),
    ],
)
def test_plain_file_holds_nothing_more(image_format, options, is_lossless):
    properties = read_properties(image_format, **options)
    assert list_kinds(properties) == []
    assert (properties.is_lossless, properties.is_corrupt) == (is_lossless, False)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_is_the_same_in_every_format(image_format):
    exif = create_exif(has_gps=True)
    expected = read_properties(exif=exif)
    assert list_kinds(expected) == ["EXIF data", "GPS data"]
    assert read_properties(image_format, exif=exif).metadata == expected.metadata


def test_user_text_is_found():
    def read_keywords(*words):
        items = "".join(f"<rdf:li>{word}</rdf:li>" for word in words)
        subject = f"<dc:subject><rdf:Bag>{items}</rdf:Bag></dc:subject>"
        return read_properties(xmp=XMP.format(subject).encode()).metadata

    assert frozenset() < read_keywords("cat") < read_keywords("dog", "cat")
    assert list_kinds(read_properties(xmp=b"<unclosed")) == ["XMP data"]
    assert list_kinds(read_properties(comment="Ann at the lake")) == ["a comment"]
    text = PngImagePlugin.PngInfo()
    text.add_text("parameters", "a cat, in oil")
    assert list_kinds(read_properties("PNG", pnginfo=text)) == ["a comment"]
    resource = b"Photoshop 3.0\0" + b"8BIM\x04\x04\0\0\0\0\0\x08" + b"\x1c\x02\x78\0\x03Ann"
    segment = b"\xff\xed" + (len(resource) + 2).to_bytes(2) + resource
    assert list_kinds(read_properties(extra=segment)) == ["IPTC data"]


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_further_frames_are_found(image_format):
    properties = read_properties(image_format, save_all=True, append_images=[PHOTO.rotate(180)])
    assert "further pages or frames" in list_kinds(properties)


def test_payloads_are_found():
    assert list_kinds(read_properties(trailer=b"\0\0\0\x18ftypmp42" * 3)) == ["a video"]
    gain_map = encode_image(PHOTO, xmp=b"http://ns.adobe.com/hdr-gain-map/1.0/")
    assert list_kinds(read_properties(trailer=gain_map)) == ["an HDR gain map"]
    assert list_kinds(read_properties(extra=b"\xff\xe4\0\x07depth")) == ["other embedded data"]
    dng = read_properties("TIFF", tiffinfo={Tag.DNGVersion: b"\1\4\0\0"})
    assert "RAW data" in list_kinds(dng)
    deep = Image.fromarray(np.asarray(PHOTO.convert("L"), np.uint16) * 250)
    for image_format in ("PNG", "TIFF", "PPM"):
        assert list_kinds(read_properties(image_format, deep)) == ["more than 8 bits a sample"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("raw/canon_eos_6d.dng", {"RAW data"}),
        ("phone/samsung-one-ui-6.heic", {"a video", "EXIF data"}),
        ("phone/10bit-HDR-P3-nclx.avif", {"more than 8 bits a sample", "HDR"}),
        ("pillow/tiff_16bit_RGB.tiff", {"more than 8 bits a sample"}),
        ("pngsuite/basn2c16.png", {"more than 8 bits a sample"}),
    ],
)
def test_payloads_of_public_files(data_directory, name, expected):
    original = decode_original((data_directory / "formats" / name).read_bytes())
    assert expected <= set(list_kinds(original.properties))


def test_only_real_transparency_and_real_profiles_count():
    image = PHOTO.convert("RGBA")
    assert not read_properties("PNG", image).has_transparency
    image.putpixel((0, 0), (0, 0, 0, 254))
    assert read_properties("PNG", image).has_transparency
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert decode_original(encode_image(PHOTO, icc_profile=srgb)).profile is None
    assert decode_original(encode_image(PHOTO, icc_profile=create_wide_profile())).profile


@pytest.mark.parametrize("quality", [30, 75, 95])
def test_jpeg_quality(quality):
    assert read_properties(quality=quality).jpeg_quality == pytest.approx(quality, abs=1)


def test_subseconds_tell_captures_apart():
    first, padded, later = (read_properties(exif=create_exif(text)) for text in ("1", "100", "35"))
    assert first.is_other_capture(later)
    assert not first.is_other_capture(padded)
    assert not first.is_other_capture(read_properties())
