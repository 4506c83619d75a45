"""The copy verifier, without a database."""

import io

import numpy as np
import pytest
from pictures import (
    EDITS,
    PHOTOS,
    add_caption,
    add_watermark,
    draw_text_page,
    make_collage,
    paste_in_screenshot,
    paste_on_background,
    recompress_jpeg,
)
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from skimage.measure import points_in_poly, ransac
from skimage.transform import ProjectiveTransform, warp

from eulerdb.features import keypoints
from eulerdb.features.registry import MAX_KEYPOINTS
from eulerdb.matching import classifier, geometry
from eulerdb.matching.descriptors import count_colocated_keypoints, match_descriptors
from eulerdb.matching.homography import estimate_homography
from eulerdb.matching.image import MatchImage
from eulerdb.matching.originality import estimate_originality, is_pasted
from eulerdb.matching.registration import register_images, warp_image
from eulerdb.matching.verification import match_images
from eulerdb.media.decode import decode_image
from eulerdb.media.sources import read_image_bytes

HOMOGRAPHY = np.array([[0.9, 0.12, 0.03], [-0.08, 1.05, 0.02], [0.2, -0.1, 1]])
PHOTO_NAMES = ["astronaut", "coffee", "chelsea", "camera"]
ASTRONAUT = PHOTOS["astronaut"]


def create_match_image(image, is_stored=False, **exif):
    """The query of a search, or with `is_stored` what the database holds of an image."""
    decoded = decode_image(read_image_bytes(image))
    pixels = Image.open(io.BytesIO(decoded.thumbnail())) if is_stored else decoded.working
    coded = keypoints.unpack_keypoints(keypoints.extract_keypoints(decoded.grey, MAX_KEYPOINTS))
    return MatchImage(pixels.convert("RGB"), (decoded.width, decoded.height), coded, **exif)


def match_with_stored(query, stored):
    match = match_images(create_match_image(query), create_match_image(stored, is_stored=True))
    assert match is None or (match.score >= 0.5) == (match.relation == "copy")
    return match


def get_relation(query, stored):
    match = match_with_stored(query, stored)
    return match and match.relation


def test_match_descriptors_returns_the_mutual_nearest_neighbors():
    rng = np.random.default_rng(0)
    first = rng.integers(2, size=(120, 128), dtype=np.uint8)
    second = rng.permutation(first)[:80] ^ (rng.random((80, 128)) < rng.uniform(0, 0.4, (80, 1)))
    distances = (first[:, None] != second).sum(axis=2)
    expected = {
        (index, other, distances[index, other])
        for index, other in enumerate(distances.argmin(axis=1))
        if distances[:, other].argmin() == index and distances[index, other] <= 40
    }
    codes = [np.packbits(bits, axis=1).view(np.uint64) for bits in (first, second)]
    assert len(expected) > 40
    assert set(map(tuple, match_descriptors(*codes))) == expected
    assert len(match_descriptors(codes[0], codes[1][:0])) == 0


def test_count_colocated_keypoints_agrees_with_a_comparison_of_all_pairs():
    first, second = (
        create_match_image(i).keypoints for i in (ASTRONAUT, recompress_jpeg(ASTRONAUT, 5))
    )
    offsets = np.linalg.norm(first.frames[:, None, :2] - second.frames[:, :2], axis=2)
    distances = np.bitwise_count(first.codes[:, None] ^ second.codes).sum(axis=2)
    ratios = second.frames[:, 2] / first.frames[:, None, 2]
    is_colocated = (offsets < 0.008) & (distances <= 44) & (ratios > 0.7) & (ratios < 1.43)
    assert count_colocated_keypoints(*first, *second) == is_colocated.any(axis=1).sum() > 50


def test_transforms_agree_with_scikit_image():
    points, expected = np.random.default_rng(0).random((50, 2)), ProjectiveTransform(HOMOGRAPHY)
    inverse = geometry.invert_transform(HOMOGRAPHY)
    np.testing.assert_allclose(geometry.transform_points(HOMOGRAPHY, points), expected(points))
    np.testing.assert_allclose(geometry.transform_points(inverse, points), expected.inverse(points))


def test_the_overlap_holds_exactly_the_points_inside_both_frames():
    corners, extent = np.array([[0, 0], [1, 0], [1, 0.75], [0, 0.75]]), np.array([0.7, 1])
    overlap = geometry.find_overlap(HOMOGRAPHY, corners, extent)
    points = np.random.default_rng(0).random((20_000, 2)) * corners[2]
    mapped = ProjectiveTransform(HOMOGRAPHY)(points)
    expected = ((mapped > 0) & (mapped < extent)).all(axis=1)
    np.testing.assert_array_equal(points_in_poly(points, overlap.first_polygon), expected)
    area = geometry.compute_area(overlap.first_polygon)
    assert area == pytest.approx(0.75 * expected.mean(), abs=0.01)
    for degenerate in (np.zeros((3, 3)), np.full((3, 3), np.nan), np.eye(3) - 2 * np.eye(3, k=-2)):
        assert geometry.find_overlap(degenerate, corners, extent) is None


@pytest.mark.parametrize("seed", range(3))
def test_estimate_homography_agrees_with_ransac(seed):
    rng, transform = np.random.default_rng(seed), ProjectiveTransform(HOMOGRAPHY)
    source = rng.uniform([0, 0, 0.004, 0], [1, 0.75, 0.012, 1], (150, 4))
    directions = np.stack([np.cos(source[:, 3] * 2 * np.pi), np.sin(source[:, 3] * 2 * np.pi)], 1)
    centers = transform(source[:, :2])
    radii = transform(source[:, :2] + source[:, 2:3] * directions) - centers
    turns = np.arctan2(radii[:, 1], radii[:, 0]) / (2 * np.pi)
    target = np.column_stack([centers + rng.normal(0, 5e-4, (150, 2)), np.hypot(*radii.T), turns])
    target[::3] = rng.permutation(target[::3])
    points = source[:, :2], target[:, :2]
    expected, inliers = ransac(points, ProjectiveTransform, 4, 0.004, max_trials=100, rng=seed)
    estimate, inlier_count = estimate_homography(source, target)
    assert inlier_count == pytest.approx(inliers.sum(), abs=1)
    mapped = geometry.transform_points(estimate, source)
    np.testing.assert_allclose(mapped, expected(source[:, :2]), atol=1e-3)
    assert estimate_homography(source[:3], target[:3])[1] == 0


def test_warp_image_agrees_with_scikit_image():
    pixels, mask = np.array(ASTRONAUT.convert("L"), np.float32), np.ones((96, 128), np.float32)
    transform, extent = HOMOGRAPHY @ np.diag([1 / 100, 1 / 100, 1]), np.array([1, 0.75])
    warped = warp_image(pixels, transform, np.array([480.0, 480.0]), extent, 0.01, mask)
    to_indices = np.array([[480, 0, -0.5], [0, 480, -0.5], [0, 0, 1]]) @ transform
    expected = warp(pixels, to_indices, output_shape=mask.shape, order=1, cval=np.nan, clip=False)
    assert 0.4 < mask.mean() < np.isfinite(expected).mean() < 0.9
    np.testing.assert_allclose(warped[mask > 0], expected[mask > 0], atol=0.05)


def test_registration_corrects_a_transform_to_a_fraction_of_a_pixel():
    expected = np.diag([480, 480, 1]) @ HOMOGRAPHY @ np.diag([1 / 480, 1 / 480, 1])
    coefficients = expected.ravel()[:8].tolist()
    warped = ASTRONAUT.transform(
        (480, 360), Image.Transform.PERSPECTIVE, coefficients, Image.BICUBIC
    )
    first, second = create_match_image(warped), create_match_image(ASTRONAUT, is_stored=True)
    initial = HOMOGRAPHY + np.array([[0.01, 0, 0.004], [0, -0.01, 0], [0.01, 0, 0]])
    overlap = geometry.find_overlap(initial, first.corners, second.extent)
    registration = register_images(first, second, overlap)
    refined = (
        registration.overlap.swap_images() if registration.is_swapped else registration.overlap
    )
    errors = ProjectiveTransform(HOMOGRAPHY)(refined.first_polygon) - refined.second_polygon
    assert 256 * np.abs(errors).max() < 0.25


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_a_copy_in_both_directions(edit):
    edited = EDITS[edit](ASTRONAUT)
    assert (get_relation(edited, ASTRONAUT), get_relation(ASTRONAUT, edited)) == ("copy", "copy")
    assert get_relation(edited, PHOTOS["coffee"]) is None


def test_a_match_reports_its_geometry_and_difference():
    crop = ImageOps.mirror(ASTRONAUT.crop((100, 50, 400, 300))).rotate(90, expand=True)
    match = match_with_stored(crop, ASTRONAUT)
    assert (match.mirrored, match.rotation) == (True, 90)
    assert create_match_image(ASTRONAUT).compute_region(match.second_polygon) == (100, 50, 400, 300)
    assert match.difference < 0.05 < match_with_stored(add_caption(ASTRONAUT), ASTRONAUT).difference


@pytest.mark.parametrize("name", PHOTO_NAMES)
def test_a_change_of_perspective_is_a_copy(name):
    corners = np.array([[0, 0], [480, 0], [480, 360], [0, 360]])
    for offsets in np.random.default_rng(0).uniform(-60, 60, (3, 4, 2)):
        transform = ProjectiveTransform.from_estimate(corners, corners + offsets)
        warped = warp(np.asarray(PHOTOS[name]), transform, preserve_range=True).astype(np.uint8)
        assert get_relation(warped, PHOTOS[name]) == "copy"


def tile_watermark(image):
    mask = Image.new("L", (720, 720))
    for y in range(0, 720, 48):
        ImageDraw.Draw(mask).text((-y % 90, y), "sample  " * 9, 150, ImageFont.load_default(30))
    tiled = image.copy()
    tiled.paste("white", mask=mask.rotate(30).crop((120, 180, 600, 540)))
    return tiled


@pytest.mark.parametrize("name", PHOTO_NAMES)
def test_a_tiled_watermark_does_not_hide_a_copy(name):
    assert get_relation(tile_watermark(PHOTOS[name]), PHOTOS[name]) == "copy"


@pytest.mark.parametrize(
    "overlay",
    [tile_watermark, add_watermark, add_caption, paste_on_background, paste_in_screenshot],
)
def test_a_shared_overlay_does_not_make_a_copy(overlay):
    for name, other in zip(PHOTO_NAMES, [*PHOTO_NAMES[1:], "rocket"]):
        assert get_relation(overlay(PHOTOS[name]), overlay(PHOTOS[other])) != "copy"


@pytest.mark.parametrize(("side", "diameter"), [(96, 88), (200, 120), (600, 150)])
def test_a_cut_out_on_transparency_matches_its_jpeg_on_black(side, diameter):
    def cut_out(name):
        image, mask = Image.new("RGBA", (side, side)), Image.new("L", (diameter, diameter))
        ImageDraw.Draw(mask).ellipse((0, 0, diameter, diameter), 255)
        subject = PHOTOS[name].crop((110, 20, 370, 280)).resize(mask.size)
        image.paste(subject, ((side - diameter) // 2,) * 2, mask)
        return image

    for name in ("astronaut", "coffee"):
        on_black = recompress_jpeg(cut_out(name).convert("RGB"), 85)
        assert get_relation(cut_out(name), on_black) == "copy"
        assert get_relation(on_black, cut_out(name)) == "copy"
        assert get_relation(cut_out("chelsea"), on_black) != "copy"


def test_plain_wallpapers_match_only_their_own_resized_copies():
    originals, resized = [], []
    for side_count, color in enumerate(["red", "blue", "white", "green", "orange", "gray"], 3):
        image = Image.new("RGB", (1280, 720))
        ImageDraw.Draw(image).regular_polygon((640, 360, 20), side_count, fill=color)
        originals.append(create_match_image(image, is_stored=True))
        resized.append(create_match_image(image.reduce(2)))
    matches = [[match_images(first, second) for second in originals] for first in resized]
    is_copy = [[bool(match and match.relation == "copy") for match in row] for row in matches]
    np.testing.assert_array_equal(is_copy, np.eye(6, dtype=bool))


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2), (9, 7), (40, 30)])
def test_tiny_images_match_their_enlargements(size):
    image = ASTRONAUT.resize(size)
    assert get_relation(image.resize((3 * size[0], 3 * size[1])), image) == "copy"
    assert get_relation(PHOTOS["rocket"].resize(size), image) != "copy"


def test_the_seven_and_the_eight_of_hearts_are_variants(data_directory):
    seven, eight = (
        data_directory / "distinct" / "cards" / f"{rank}_of_hearts.png" for rank in (7, 8)
    )
    assert (get_relation(seven, eight), get_relation(eight, seven)) == ("variant", "variant")


def draw_receipt(seed):
    rng, image = np.random.default_rng(seed), Image.new("RGB", (360, 560), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(20)
    draw.text((30, 20), "CORNER GROCERY", "black", ImageFont.load_default(34))
    for row, label in enumerate(
        ["Date", "Till", "Bread", "Milk", "Apples", "Coffee", "Rice", "Tax", "Total", "Cash"]
    ):
        draw.text((30, 100 + 42 * row), label, "black", font)
        draw.text((330, 100 + 42 * row), f"{rng.uniform(1, 900):.2f}", "black", font, "ra")
    return image


def test_two_receipts_of_one_shop_are_variants_and_an_edited_receipt_is_a_copy():
    receipt = draw_receipt(0)
    assert get_relation(draw_receipt(1), receipt) == "variant"
    assert get_relation(draw_text_page(1), draw_text_page(2)) != "copy"
    for edited in (
        recompress_jpeg(receipt, 30),
        receipt.crop((10, 0, 350, 440)),
        add_caption(receipt),
    ):
        assert get_relation(edited, receipt) == "copy"


@pytest.mark.parametrize("image", [ASTRONAUT, Image.new("RGB", (90, 60), "navy")])
def test_two_capture_times_of_one_camera_are_never_a_copy(image):
    first = create_match_image(image, taken="2024-05-01T10:00:00", camera="A")
    for taken, camera, expected in (
        ("2024-05-01T10:00:01", "A", "variant"),
        ("2024-05-01T10:00:00", "A", "copy"),
        ("2024-05-01T10:00:01", "B", "copy"),
        (None, "A", "copy"),
    ):
        match = match_images(first, create_match_image(image, taken=taken, camera=camera))
        assert (match.relation, match.score >= 0.5) == (expected, expected == "copy")


@pytest.mark.parametrize(
    "edit",
    [
        *(
            EDITS[name]
            for name in ("cropped", "bordered", "captioned", "watermarked", "screenshot")
        ),
        lambda image: image.convert("L"),
        lambda image: image.filter(ImageFilter.GaussianBlur(2)),
        lambda image: make_collage(image, PHOTOS["rocket"]),
    ],
)
def test_the_unedited_image_is_the_more_original(edit):
    for name in ("astronaut", "coffee", "chelsea"):
        original, edited = (create_match_image(i, True) for i in (PHOTOS[name], edit(PHOTOS[name])))
        forward = estimate_originality(original, edited, match_images(original, edited))
        backward = estimate_originality(edited, original, match_images(edited, original))
        assert forward > 0.5 > backward


def test_a_part_of_a_collage_is_pasted_and_a_crop_is_not():
    for whole, part, expected in (
        (make_collage(ASTRONAUT, PHOTOS["coffee"]), ASTRONAUT, True),
        (ASTRONAUT, EDITS["cropped"](ASTRONAUT), False),
    ):
        polygon = match_with_stored(part, whole).second_polygon
        assert is_pasted(create_match_image(whole, is_stored=True), polygon) == expected


def test_the_models_are_small():
    assert classifier.MODELS_PATH.stat().st_size < 300_000
