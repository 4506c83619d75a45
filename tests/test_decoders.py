"""Truncated, corrupt, high-depth and large files, and the memory limit of decoding."""

import io
import struct
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import encode_image
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps
from skimage import data as samples

from eulerdb import ImageError
from eulerdb.media.decode import DECODER_VERSION, decode_image, needs_redecoding
from eulerdb.media.limits import WeightedSemaphore

PHOTO = Image.fromarray(samples.astronaut()[:150, 100:300])
RGB = np.asarray(PHOTO)
ALPHA = np.broadcast_to(np.linspace(0, 255, 200).astype(np.uint8), RGB.shape[:2])
PNG_HEADER_LENGTH = 33
TIMEOUT = 30


@pytest.fixture(params=[False, True], ids=["default", "load_truncated"])
def host_setting(request, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", request.param)
    yield
    assert ImageFile.LOAD_TRUNCATED_IMAGES is request.param


def decode_pixels(data, **options):
    return np.asarray(decode_image(data, **options).working, int)


def assert_same_pixels(data, expected_data, tolerance=0):
    np.testing.assert_allclose(decode_pixels(data), decode_pixels(expected_data), 0, tolerance)


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def encode_heic(image, **options):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


def encode_tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def encode_chunk(chunk_type, payload, crc_error=0):
    crc = zlib.crc32(chunk_type + payload) ^ crc_error
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", crc)


def insert_chunk(png, chunk, offset=PNG_HEADER_LENGTH):
    return png[:offset] + chunk + png[offset:]


def encode_16_bit_png(array):
    height, width, channel_count = array.shape
    colour_type = {2: 4, 3: 2, 4: 6}[channel_count]
    rows = np.pad(array.astype(">u2").view("u1").reshape(height, -1), ((0, 0), (1, 0)))
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", struct.pack(">2I5B", width, height, 16, colour_type, 0, 0, 0))
        + encode_chunk(b"IDAT", zlib.compress(rows.tobytes()))
        + encode_chunk(b"IEND", b"")
    )


def widen_samples(array, bit_depth):
    return np.rint(array * ((2**bit_depth - 1) / 255)).astype(np.uint16)


JPEG_OPTIONS = [
    {},
    {"progressive": True},
    {"restart_marker_rows": 1},
    {"progressive": True, "restart_marker_rows": 1},
]


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_without_end_marker_loads(host_setting, mode, options):
    data = encode_image(PHOTO.convert(mode), "JPEG", **options)
    for incomplete in (data[:-1], data[:-2], data[:-2] + bytes(100)):
        assert_same_pixels(incomplete, data)


@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_jpeg_with_truncated_scan_data_is_refused(host_setting, options):
    data = encode_image(PHOTO.resize((1100, 800)), "JPEG", **options)
    last_scan = data.rindex(b"\xff\xda")
    last_table = data.rindex(b"\xff\xc4")
    for length in (len(data) // 2, last_table, last_scan, last_scan + 5, -200, -4, -3):
        with pytest.raises(ImageError):
            decode_image(data[:length])
        assert needs_redecoding(data[:length], 1)


ENCODERS = {
    **{
        name: lambda name=name: encode_image(PHOTO, name)
        for name in ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "JPEG2000", "PPM", "ICO")
    },
    "ICO with BMP": lambda: encode_image(PHOTO, "ICO", bitmap_format="bmp", sizes=[(64, 64)]),
    "TIFF with deflate": lambda: encode_tiff(RGB, compression="zlib"),
    "TIFF with tiles": lambda: encode_tiff(RGB, tile=(32, 32)),
    "AVIF": lambda: encode_image(PHOTO, "AVIF", speed=10),
    "HEIC": lambda: encode_heic(PHOTO),
    "HEIC with tiles": lambda: encode_heic(PHOTO, tile_size=64),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_truncated_file_is_refused(host_setting, name):
    data = ENCODERS[name]()
    decode_image(data)
    assert not needs_redecoding(data, 1)
    for fraction in (0.3, 0.6, 0.95):
        truncated = data[: int(len(data) * fraction)]
        with pytest.raises(ImageError):
            decode_image(truncated)
        assert needs_redecoding(truncated, 1)
        assert not needs_redecoding(truncated, DECODER_VERSION)


def test_corrupt_pixel_data_is_refused(host_setting):
    data = encode_image(PHOTO)
    with pytest.raises(ImageError):
        decode_image(data[:2000] + b"\xff" * 2000 + data[4000:])


def test_truncated_camera_heic_is_refused(data_directory):
    heic = (data_directory / "formats/camera/IMG_5195.HEIC").read_bytes()
    for length in (90_000, len(heic) - 1):
        with pytest.raises(ImageError, match="truncated"):
            decode_image(heic[:length])


def test_heif_brands_come_from_the_ftyp_box():
    for format_name, data in (("HEIF", ENCODERS["HEIC"]()), ("AVIF", ENCODERS["AVIF"]())):
        trailer = struct.pack(">I", 36) + b"free" + b"avif " * 4  # one is aligned; the box is short
        assert decode_image(data[:8] + b"mif1" + data[12:] + trailer).format == format_name


def test_avif_ignores_the_host_pixel_limit(monkeypatch):
    data = ENCODERS["AVIF"]()
    expected = decode_pixels(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    np.testing.assert_array_equal(decode_pixels(data), expected)


def test_large_arithmetic_jpeg_loads(data_directory, host_setting):
    jpeg = (data_directory / "formats/arithmetic/134067.jpg").read_bytes()
    original = (data_directory / "bsds500/test/134067.jpg").read_bytes()
    assert len(jpeg) > 2**16
    assert np.abs(decode_pixels(jpeg) - decode_pixels(original)).mean() < 2
    with pytest.raises(ImageError, match="truncated"):
        decode_image(jpeg[:90_000])


def test_dng_has_the_size_of_its_raw_data(data_directory):
    data = (data_directory / "formats/raw/canon_eos_6d.dng").read_bytes()
    decoded = decode_image(data)
    assert (decoded.width, decoded.height) == (1224, 816)
    assert needs_redecoding(data, 1)


@pytest.mark.parametrize(
    ("preview_shape", "orientation", "expected"),
    [((40, 60), 1, (300, 200)), ((40, 60), 6, (200, 300)), ((45, 60), 1, (60, 45))],
)
def test_tiff_preview_stands_for_its_full_image(preview_shape, orientation, expected):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        tags = [(ExifTags.Base.Orientation, "H", 1, orientation)]
        writer.write(np.zeros(preview_shape, np.uint8), subfiletype=1, subifds=1, extratags=tags)
        writer.write(np.zeros((200, 300), np.uint16), subfiletype=0)
    decoded = decode_image(buffer.getvalue())
    assert (decoded.width, decoded.height) == expected


def test_nearly_square_jpeg_swaps_width_and_height():
    data = encode_image(PHOTO.resize((1002, 1001)), "JPEG", exif=create_exif(6))
    image = decode_image(data)
    assert (image.width, image.height) == (1001, 1002)
    assert needs_redecoding(data, 1)


ENCODERS_16_BIT = {
    "PNG": encode_16_bit_png,
    "TIFF": encode_tiff,
    "big-endian TIFF": lambda array: encode_tiff(array, byteorder=">"),
    "deflate TIFF": lambda array: encode_tiff(array, compression="zlib", predictor=True),
    "planar TIFF": lambda array: encode_tiff(
        np.moveaxis(array, 2, 0), photometric="rgb", planarconfig="separate"
    ),
    "PPM": lambda array: b"P6 200 150 65535\n" + array.astype(">u2").tobytes(),
    "plain PPM": lambda array: b"P3 200 150 65535\n" + " ".join(map(str, array.flat)).encode(),
}


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ENCODERS_16_BIT)
def test_16_bit_colour_matches_its_8_bit_copy(name, bit_depth):
    data = ENCODERS_16_BIT[name](widen_samples(RGB, bit_depth))
    assert_same_pixels(data, encode_image(PHOTO))
    assert needs_redecoding(data, 1)


@pytest.mark.parametrize("alpha_depth", [10, 16])
@pytest.mark.parametrize(
    ("name", "colours"), [("PNG", RGB), ("PNG", RGB[..., 1]), ("TIFF", RGB)], ids=["", "grey", ""]
)
def test_10_bit_colour_with_alpha_matches_its_8_bit_copy(name, colours, alpha_depth):
    array = np.dstack([widen_samples(colours, 10), widen_samples(ALPHA, alpha_depth)])
    expected = encode_image(Image.fromarray(np.dstack([colours, ALPHA])))
    assert_same_pixels(ENCODERS_16_BIT[name](array), expected)


def test_10_bit_colour_keeps_its_transparent_colour():
    array = widen_samples(RGB, 10)
    chunk = encode_chunk(b"tRNS", array[0, 0].astype(">u2").tobytes())
    expected = encode_image(PHOTO, transparency=PHOTO.getpixel((0, 0)))
    assert_same_pixels(insert_chunk(encode_16_bit_png(array), chunk), expected)


def test_dark_8_bit_image_saved_with_16_bits_stays_dark():
    dark = RGB // 8
    assert_same_pixels(
        encode_16_bit_png(widen_samples(dark, 16)), encode_image(Image.fromarray(dark))
    )


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}], ids=str)
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_white_is_zero_tiff_is_inverted(bit_depth, options):
    grey = RGB[..., 1]
    data = encode_tiff(widen_samples(255 - grey, bit_depth), photometric="miniswhite", **options)
    assert_same_pixels(data, encode_image(Image.fromarray(grey)))
    assert needs_redecoding(data, 1)


CORRUPT_CHUNKS = {
    "EXIF CRC": encode_chunk(b"eXIf", create_exif(6).tobytes()[6:], crc_error=1),
    "EXIF content": encode_chunk(b"eXIf", b"not EXIF"),
    "ICC CRC": encode_chunk(b"iCCP", b"name\0\0" + zlib.compress(b"profile"), crc_error=1),
    "ICC stream": encode_chunk(b"iCCP", b"name\0\0not zlib"),
    "ICC method": encode_chunk(b"iCCP", b"name\0\7" + zlib.compress(b"profile")),
    "ICC length": encode_chunk(b"iCCP", b""),
    "text method": encode_chunk(b"zTXt", b"name\0\7text"),
    "text size": encode_chunk(b"zTXt", b"name\0\0" + zlib.compress(bytes(2**25))),
    "resolution length": encode_chunk(b"pHYs", b"\0"),
}


@pytest.mark.parametrize("offset", [PNG_HEADER_LENGTH, -12], ids=["before IDAT", "after IDAT"])
@pytest.mark.parametrize("name", CORRUPT_CHUNKS)
def test_corrupt_png_metadata_is_ignored(host_setting, name, offset):
    png = encode_image(PHOTO)
    assert_same_pixels(insert_chunk(png, CORRUPT_CHUNKS[name], offset), png)


def test_large_png_metadata_is_applied(host_setting):
    xmp = b'<x tiff:Orientation="6"/>' + b" " * 2**21
    chunk = encode_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(xmp))
    assert_same_pixels(
        insert_chunk(encode_image(PHOTO), chunk), encode_image(PHOTO, exif=create_exif(6))
    )
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    padded = bgr + bytes(2**21)
    assert_same_pixels(
        encode_image(PHOTO, icc_profile=padded), encode_image(PHOTO, icc_profile=bgr)
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiled_normalization_equals_whole_image_operations(orientation):
    rgba = np.random.default_rng(orientation).integers(0, 256, (1031, 1203, 4), np.uint8)
    data = encode_image(Image.fromarray(rgba), exif=create_exif(orientation), compress_level=0)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    opaque = Image.new("RGB", upright.size, "white")
    opaque.paste(upright, mask=upright)
    np.testing.assert_array_equal(decode_pixels(data, max_side=None), opaque)
    working = decode_image(data).working
    assert max(working.size) == 500
    np.testing.assert_array_equal(working, opaque.reduce(2).resize(working.size))


@pytest.mark.parametrize("format_name", ["JPEG", "BMP"])
def test_max_side_selects_the_resolution(format_name):
    data = encode_image(PHOTO.resize((2000, 1000)), format_name)
    for max_side, size in ((1600, (1600, 800)), (4000, (2000, 1000)), (None, (2000, 1000))):
        image = decode_image(data, max_side)
        assert (image.working.size, image.width, image.height) == (size, 2000, 1000)


def test_semaphore_bounds_the_total_weight():
    semaphore, active_weights, snapshots = WeightedSemaphore(10), [], []

    def hold_weight(weight):
        with semaphore.acquire(weight):
            active_weights.append(weight)
            threading.Event().wait(0.001)
            snapshots.append(active_weights.copy())
            active_weights.remove(weight)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(hold_weight, [3, 4, 25, 6, 1, 10] * 20, timeout=TIMEOUT))
    assert all(sum(weights) <= 10 or weights == [25] for weights in snapshots)
    with pytest.raises(KeyError), semaphore.acquire(10):
        raise KeyError
    with semaphore.acquire(4), semaphore.acquire(6):  # would block if a weight had leaked
        pass


MEMORY_SCRIPT = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from eulerdb.media import decode, limits

def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

limits.decode_memory.capacity = 150_000_000
data, baseline = sys.stdin.buffer.read(), read_peak_bytes()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(decode.decode_image, [data] * 4))
print(read_peak_bytes() - baseline)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_concurrent_decodes_stay_within_the_memory_limit():
    image = Image.new("RGBA", (5000, 4000), (10, 20, 30, 40))  # 80 MB when decoded
    data = encode_image(image, exif=create_exif(6), compress_level=1)
    output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT], input=data)
    assert 80_000_000 < int(output) < 150_000_000
