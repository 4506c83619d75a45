"""The direction between an original and its re-encodings, where simple evidence misleads."""

import itertools

import numpy as np
import pytest
from originals import (
    add_noise,
    compare_files,
    encode_image,
    find_removable,
    load_photo,
    open_image,
    scale_image,
)
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter
from skimage import transform

from eulerdb.media.decode import decode_image

PHOTO = load_photo("coffee")
PICTURES = {
    "sharp": PHOTO,
    "blurry": PHOTO.filter(ImageFilter.GaussianBlur(2)),
    "dark": add_noise(ImageEnhance.Brightness(PHOTO).enhance(0.12), 1.5),
}


def decode_pixels(data):
    return decode_image(data, None).working


def is_lost(original, other):
    return find_removable(original, other) in ("first", "either")


def reduce_in_linear_light(image):
    bands = [Image.fromarray((np.asarray(band, "f4") / 255) ** 2.2) for band in image.split()]
    light = np.dstack([scale_image(band, 0.45) for band in bands]).clip(0, 1)
    return 255 * light ** (1 / 2.2)


RESAMPLERS = {
    "nearest": lambda image: np.asarray(image)[np.arange(120) * 12 // 5][
        :, np.arange(160) * 12 // 5
    ],
    "linear": lambda image: transform.resize(
        np.asarray(image), (123, 164), order=1, anti_aliasing=False, preserve_range=True
    ),
    "area": lambda image: transform.resize_local_mean(
        np.asarray(image), (201, 268), preserve_range=True, channel_axis=2
    ),
    "linear light": reduce_in_linear_light,
}


@pytest.mark.parametrize("name", RESAMPLERS)
def test_reduction_by_another_library_is_removable(name):
    original = encode_image(PHOTO, quality=92)
    copy = Image.fromarray(RESAMPLERS[name](open_image(original)).round().astype(np.uint8))
    assert find_removable(original, encode_image(copy, quality=90)) == "second"


@pytest.mark.parametrize(
    ("image_format", "quality"),
    [*itertools.product(["JPEG"], [85, 88, 94, 100]), ("WEBP", 85), ("WEBP", 95), ("HEIF", 60)],
)
def test_recompression_at_a_high_quality_is_removable(image_format, quality):
    original = encode_image(PHOTO, quality=90)
    copy = encode_image(open_image(original), image_format, quality=quality)
    assert find_removable(original, copy) == "second"


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("name", PICTURES)
def test_enhanced_enlargement_does_not_replace_the_original(name, image_format):
    original = encode_image(PICTURES[name], image_format, quality=88)
    enlarged = scale_image(open_image(original), 1.8, Image.Resampling.BILINEAR)
    sharpened = enlarged.filter(ImageFilter.UnsharpMask(1.5, 90, 0))
    for image, quality in itertools.product((sharpened, add_noise(enlarged, 4)), (72, 90)):
        assert not compare_files(original, encode_image(image, quality=quality)).is_first_removable


@pytest.mark.parametrize("formats", [*itertools.product(["JPEG", "WEBP"], ["JPEG", "PNG"])])
@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "HEIF"])
def test_copy_of_a_lossy_copy_does_not_replace_the_original(image_format, formats):
    copy = original = encode_image(PHOTO, image_format, quality=88)
    for copy_format, quality in zip(formats, (83, 94)):
        copy = encode_image(decode_pixels(copy), copy_format, quality=quality)
    assert not is_lost(original, copy)


@pytest.mark.parametrize("image_format", ["WEBP", "HEIF"])
def test_lossless_conversion_does_not_replace_the_original(image_format):
    original = encode_image(PICTURES["dark"].convert("L").convert("RGB"), image_format, quality=60)
    pixels = decode_pixels(original)
    for sigma in (0.4, 1):  # another decoder, and dithering
        assert not is_lost(original, encode_image(add_noise(pixels, sigma), "PNG"))
    assert not is_lost(original, encode_image(pixels.quantize(16), "GIF"))


def test_jpeg_that_reproduces_a_flat_png_does_not_replace_it():
    image = Image.new("L", (128, 96), 200)
    ImageDraw.Draw(image).rectangle((16, 32, 63, 79), 40)
    jpeg = encode_image(image, quality=100)
    assert open_image(jpeg).tobytes() == image.convert("RGB").tobytes()
    assert find_removable(encode_image(image, "PNG"), jpeg) == "neither"


def test_corrupt_backup_does_not_replace_the_original():
    original, generator = encode_image(PHOTO, quality=90), np.random.default_rng(0)
    backups = [original[:-300] + b"\xff\xd9", original[:-300] + bytes(298) + b"\xff\xd9"]
    for offset in [8, *range(26, 88, 6), *generator.integers(700, len(original) - 2, 20)]:
        flipped = bytes([original[offset] ^ 2])
        backups.append(original[:offset] + flipped + original[offset + 1 :])
    assert not [index for index, backup in enumerate(backups) if is_lost(original, backup)]


def test_tripod_frames_of_different_quality_both_stay():
    first, second = (add_noise(PHOTO, 3, seed) for seed in (1, 2))
    original = encode_image(first, quality=92)
    for quality in (80, 92, 98):
        assert not is_lost(original, encode_image(second, quality=quality))
        assert not is_lost(encode_image(second, quality=quality), original)
