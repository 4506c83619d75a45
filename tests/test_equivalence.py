"""Equivalence of two originals, and the regions in which they differ."""

import itertools

import numpy as np
import pytest
from originals import (
    compare_files,
    draw_invoice,
    draw_text,
    encode_image,
    load_photo,
    open_image,
    scale_image,
)
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import ndimage
from skimage import color, measure

from eulerdb.duplicates.keeper import locate_changes
from eulerdb.matching import differences, equivalence
from eulerdb.media.decode import decode_image
from eulerdb.media.originals import decode_original


def clone_patch(image):
    image = image.copy()
    image.paste(image.crop((200, 60, 212, 72)), (195, 95))
    return image


def recolour_spot(image):
    pixels = np.array(image)
    pixels[95:100, 196:201, 0] //= 3
    return Image.fromarray(pixels)


REENCODINGS = {
    "quality 40": lambda image: encode_image(image, quality=40),
    "progressive 4:4:4": lambda image: encode_image(image, progressive=True, subsampling=0),
    "webp": lambda image: encode_image(image, "WEBP", quality=60),
    "avif": lambda image: encode_image(image, "AVIF", quality=70, speed=10, max_threads=1),
    "heic": lambda image: encode_image(image, "HEIF", quality=60),
    "gif": lambda image: encode_image(image, "GIF"),
    **{
        f"reduced with {method.name}": lambda image, method=method: encode_image(
            scale_image(image, 0.57, method), quality=85
        )
        for method in Image.Resampling
    },
}
EDITS = {
    "date stamp": lambda image: draw_text(image, "7", (20, 200), 11),
    "faint watermark": lambda image: draw_text(image, "(c) ann", (20, 60), 18, (255, 255, 255, 50)),
    "retouch": clone_patch,
    "red eye": recolour_spot,
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(1.03),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.95),
    "saturation": lambda image: ImageEnhance.Color(image).enhance(1.15),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(0.8)),
    "sharpening": lambda image: image.filter(ImageFilter.UnsharpMask(1.5, 70, 0)),
    "crop": lambda image: image.crop((2, 2, image.width - 2, image.height - 1)),
    "mirror": ImageOps.mirror,
}


def test_kernels_match_their_oracles():
    pixels = np.random.default_rng(0).integers(0, 256, (23, 37, 3), np.uint8)
    luma, expected = differences.compute_luma(pixels), color.rgb2ypbpr(pixels) * 255
    np.testing.assert_allclose(luma, expected[..., 0], atol=1e-3)
    whole_cells = expected[np.r_[:20, 19:23]][:, np.r_[:36, 33:37]]
    cells = measure.block_reduce(whole_cells, (4, 4, 1), np.mean).transpose(2, 0, 1)
    np.testing.assert_allclose(differences._compute_cell_colours(pixels), cells, atol=1e-2)
    smoothed = ndimage.convolve(luma, np.outer([1, 2, 1], [1, 2, 1]) / 16, mode="nearest")
    np.testing.assert_allclose(differences.smooth_plane(luma), smoothed, atol=1e-3)
    halved = measure.block_reduce(luma, 2, np.nanmean, np.nan)
    np.testing.assert_allclose(differences._halve_plane(luma), halved, atol=1e-3)
    luma -= 128
    minima, maxima = differences.pool_extremes(luma, 4, 2)
    for actual, apply_filter, reduce in (
        (minima, ndimage.minimum_filter, np.nanmin),
        (maxima, ndimage.maximum_filter, np.nanmax),
    ):
        expected = measure.block_reduce(apply_filter(luma, 5, mode="nearest"), 4, reduce, np.nan)
        np.testing.assert_array_equal(actual, expected)
    planes = pixels.reshape(23, -1)
    errors = np.abs(planes[[5, 2]].astype(int) - planes[0])
    distances = differences.measure_distances(planes[0], planes, np.array([5, 2]))
    np.testing.assert_allclose(distances, errors.max(axis=1) + errors.mean(axis=1), rtol=1e-6)


@pytest.mark.parametrize("name", REENCODINGS)
def test_reencoding_is_equivalent(name):
    original = encode_image(load_photo(), quality=92)
    copy = REENCODINGS[name](open_image(original))
    assert compare_files(original, copy).relation == "equivalent"
    assert locate_changes(decode_original(original), decode_original(copy)) == []
    thumbnails = (open_image(decode_image(data).thumbnail()) for data in (original, copy))
    assert equivalence.match_previews(*map(equivalence.make_preview, thumbnails))


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP"])
@pytest.mark.parametrize("name", EDITS)
def test_subtle_edit_is_not_equivalent(name, image_format):
    original = encode_image(load_photo(), quality=92)
    edited = encode_image(EDITS[name](open_image(original)), image_format, quality=80)
    assert not compare_files(original, edited).relation


def test_candidate_test_rejects_other_pictures_and_aspects():
    photo, other = load_photo(), load_photo("coffee")
    assert not equivalence.match_previews(*map(equivalence.make_preview, (photo, other)))
    assert not equivalence.have_same_aspect((4000, 3000), (4000, 2996))
    assert equivalence.have_same_aspect((4000, 3000), (333, 249))


def test_black_and_white_version_of_an_almost_grey_photo_is_not_equivalent():
    original = encode_image(ImageEnhance.Color(load_photo()).enhance(0.06), quality=92)
    grey = ImageOps.grayscale(open_image(original))
    for image_format in ("JPEG", "WEBP"):
        assert not compare_files(original, encode_image(grey, image_format, quality=60)).relation


@pytest.mark.parametrize("size", [(1, 1), (3, 7), (40, 2), (9, 900), (2000, 17)])
def test_extreme_sizes_get_a_verdict(size):
    original = encode_image(load_photo().resize(size), "PNG")
    for factor, image_format in itertools.product((0.6, 1, 2), ("JPEG", "WEBP", "GIF")):
        resized = open_image(original).resize([max(1, round(side * factor)) for side in size])
        verdict = compare_files(original, encode_image(resized, image_format))
        assert verdict.is_second_removable or not verdict.is_first_removable


@pytest.mark.parametrize("other_total", ["18.50", "13,50"])
def test_one_character_in_a_large_scan_counts(other_total):
    first, second = (
        decode_original(encode_image(draw_invoice(total, (1400, 4000)), quality=75))
        for total in ("13.50", other_total)
    )
    [(left, top, right, bottom)] = locate_changes(first, second)
    assert 1240 < left < right < 1320
    assert 3930 < top < bottom < 3970


def test_lossless_files_of_one_size_allow_no_error():
    pixels = np.array(load_photo())
    pixels[100, 200, 2] ^= 1
    first, second = (
        encode_image(image, "PNG") for image in (load_photo(), Image.fromarray(pixels))
    )
    assert not compare_files(first, second).relation
    [(left, top, right, bottom)] = locate_changes(decode_original(first), decode_original(second))
    assert left <= 200 < right
    assert top <= 100 < bottom


@pytest.mark.parametrize("brightness", [1, 0.03])
def test_exposures_that_differ_by_sensor_noise_are_not_equivalent(brightness):
    scene, generator = np.asarray(load_photo()) * brightness + 4, np.random.default_rng(0)
    shots = (scene + generator.normal(0, 3, (*scene.shape[:2], 1)) for _ in range(2))
    files = (Image.fromarray(shot.clip(0, 255).astype(np.uint8)) for shot in shots)
    assert not compare_files(*(encode_image(image, quality=92) for image in files)).relation


def test_caption_is_located_on_a_toned_and_resized_crop():
    photo = load_photo()
    captioned = draw_text(photo, "HELLO", (150, 190), 30, "blue")
    crop = scale_image(
        ImageEnhance.Brightness(captioned).enhance(0.7).crop((60, 40, 360, 260)), 0.8
    )
    # From the photo's long side (384) to the crop's (300), with an error of half a pixel.
    homography = np.array([[384, 0, -60.5], [0, 384, -40], [0, 0, 300]])
    first, second = (decode_original(encode_image(image)) for image in (photo, crop))
    [box] = locate_changes(first, second, homography)
    np.testing.assert_allclose(box, (150, 196, 240, 222), atol=12)


@pytest.mark.parametrize("edit", [ImageOps.grayscale, EDITS["brightness"]])
def test_global_tone_change_has_no_region(edit):
    first, second = (decode_original(encode_image(i)) for i in (load_photo(), edit(load_photo())))
    assert locate_changes(first, second) == locate_changes(second, first) == []
