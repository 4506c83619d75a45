import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import encode_image, generate_image
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageOps
from skimage import data as samples

import eulerdb
from eulerdb.media.decode import decode_image
from eulerdb.media.detect import has_image_extension, is_image_candidate
from eulerdb.media.sources import read_image_bytes

PHOTO = Image.fromarray(samples.astronaut()[:300, :400])
GREY = np.asarray(PHOTO.convert("L"))


def decode_pixels(source):
    return np.asarray(decode_image(read_image_bytes(source)).working, int)


def assert_pixels_close(source, expected, tolerance=0.0):
    actual_pixels, expected_pixels = decode_pixels(source), decode_pixels(expected)
    assert actual_pixels.shape == expected_pixels.shape
    assert np.abs(actual_pixels - expected_pixels).mean() <= tolerance


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(image_format, orientation):
    tagged = PHOTO.copy()
    tagged.info["exif"] = create_exif(orientation).tobytes()
    upright = ImageOps.exif_transpose(tagged)
    data = encode_image(
        PHOTO,
        image_format,
        exif=create_exif(orientation),
        **({"speed": 10} if image_format == "AVIF" else {}),
    )
    assert_pixels_close(data, upright, 5)
    assert_pixels_close(Image.open(io.BytesIO(data)), upright, 5)
    assert (decode_image(data).width, decode_image(data).height) == upright.size


def test_heic_rotation_is_applied_once():
    buffer = io.BytesIO()
    pillow_heif.from_pillow(PHOTO).save(buffer, quality=90, exif=create_exif(6).tobytes())
    assert_pixels_close(buffer, PHOTO.transpose(Image.Transpose.ROTATE_270), 5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0MM\0*\xff\xff\xff\xff", b"Exif\0\0rubbish", create_exif(77).tobytes()]
)
def test_corrupt_exif_is_ignored(exif):
    assert_pixels_close(encode_image(PHOTO, "JPEG", exif=exif), encode_image(PHOTO, "JPEG"))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_colours_under_transparent_pixels_are_ignored(mode):
    alpha = Image.new("L", PHOTO.size)
    ImageDraw.Draw(alpha).ellipse((50, 50, 300, 250), 255)
    versions = [
        Image.composite(PHOTO, generate_image(seed, PHOTO.size), alpha).convert(mode)
        for seed in (1, 2)
    ]
    for version in versions:
        version.putalpha(alpha)
    assert_pixels_close(*versions)


@pytest.mark.parametrize("stroke_level", [0, 255])
@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_a_drawing_on_transparency_stays_visible(stroke_level, image_format):
    drawing = Image.new("RGBA", (80, 80), (stroke_level, stroke_level, stroke_level, 0))
    ImageDraw.Draw(drawing).rectangle(
        (20, 20, 60, 60), (stroke_level, stroke_level, stroke_level, 255)
    )
    pixels = decode_pixels(encode_image(drawing, image_format))
    assert (pixels[40, 40, 0], pixels[5, 5, 0]) == (stroke_level, 255 - stroke_level)


@pytest.mark.parametrize(
    ("high_depth", "image_format"),
    [
        (GREY.astype("u2") * 257, "PNG"),
        (GREY.astype("u2") * 257, "TIFF"),
        (np.rint(GREY * (4095 / 255)).astype("u2"), "PNG"),
        (GREY.astype("f4") / 255, "TIFF"),
        (GREY.astype("f4"), "TIFF"),
    ],
)
def test_high_depth_grey_matches_its_8_bit_copy(high_depth, image_format):
    assert_pixels_close(encode_image(Image.fromarray(high_depth), image_format), GREY)
    assert_pixels_close(high_depth, GREY)


def test_other_encodings_match_their_srgb_copy():
    assert_pixels_close(encode_image(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO, 3)
    assert_pixels_close(encode_image(PHOTO, "JPEG", progressive=True), encode_image(PHOTO, "JPEG"))
    assert_pixels_close(encode_image(PHOTO.convert("1")), PHOTO.convert("1").convert("RGB"))


def test_an_icc_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    stored = Image.fromarray(np.asarray(PHOTO)[..., ::-1])
    assert_pixels_close(encode_image(stored, icc_profile=swapped), PHOTO, 1)
    assert_pixels_close(encode_image(PHOTO, icc_profile=b"corrupt"), PHOTO)


def test_only_the_first_frame_is_decoded():
    assert_pixels_close(
        encode_image(PHOTO, "TIFF", save_all=True, append_images=[generate_image(1)]), PHOTO
    )


def test_only_large_images_are_downscaled():
    large = PHOTO.resize((4000, 3000))
    assert decode_pixels(encode_image(large, "JPEG")).shape == (375, 500, 3)
    assert_pixels_close(encode_image(large, "JPEG", quality=95), encode_image(large, "BMP"), 2)
    assert decode_pixels(Image.new("L", (1, 1))).shape == (1, 1, 3)
    assert decode_pixels(Image.new("L", (30_000, 2))).shape == (1, 500, 3)


def test_every_source_type_decodes(tmp_path):
    PHOTO.save(path := tmp_path / "photo", "PNG")
    with path.open("rb") as file:
        for source in (
            path,
            str(path),
            path.read_bytes(),
            file,
            file,
            np.asarray(PHOTO),
            np.asarray(PHOTO) / 255,
        ):
            assert_pixels_close(source, PHOTO)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_public_sample_decodes(data_directory):
    paths = [
        path for path in (data_directory / "formats").rglob("*") if has_image_extension(path.name)
    ]
    assert len(paths) > 150
    for path in paths:
        assert is_image_candidate(str(path))
        assert Image.open(io.BytesIO(decode_image(path.read_bytes()).thumbnail())).format == "JPEG"


def encode_oversized_png():
    header = b"IHDR" + struct.pack(">2I5B", 20_000, 20_000, 8, 0, 0, 0, 0)
    small = encode_image(Image.new("L", (1, 1)))
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (encode_image(PHOTO, "JPEG")[:5000], "truncated"),
        (encode_image(PHOTO)[:5000], "truncated"),
        (encode_oversized_png(), "past the limit"),
        ("/no/such/file.jpg", "No such file"),
        (np.zeros((2, 2, 7)), "shape"),
        (17, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_reports_its_cause(source, reason):
    with pytest.raises(eulerdb.ImageError, match=reason):
        decode_pixels(source)
