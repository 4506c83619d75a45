import hashlib

import numpy as np
import pytest
from helpers import generate_image
from PIL import Image
from scipy import ndimage
from skimage import data as samples
from skimage import measure

from eulerdb.features import filters, keypoints
from eulerdb.features.euler import compute_euler_curve
from eulerdb.features.registry import IMAGE_FEATURES, MAX_KEYPOINTS, extract_features
from eulerdb.features.sift import extract_sift
from eulerdb.media.decode import decode_image
from eulerdb.media.sources import read_image_bytes

CAMERA = samples.camera()[:385, :385]


def extract_from_image(image, names=IMAGE_FEATURES):
    return extract_features(decode_image(read_image_bytes(image)), names)


@pytest.mark.parametrize("shape", [(1, 1), (3, 40), (37, 50)])
def test_blur_matches_scipy(shape):
    image = np.random.default_rng(0).random(shape, "f4")
    expected = ndimage.gaussian_filter(image, 1.4, mode="nearest", radius=filters.RADIUS)
    np.testing.assert_allclose(filters.blur_image(image, 1.4), expected, atol=1e-5)


def test_directions_match_arctan():
    for angle in np.linspace(0.001, 0.999, 300):
        dx, dy = np.float32([np.cos(2 * np.pi * angle), np.sin(2 * np.pi * angle)])
        assert filters.compute_direction(dx, dy) == pytest.approx(angle, abs=3e-4)


def test_the_euler_curve_matches_scikit_image():
    grey = CAMERA[::6, ::5]
    assert compute_euler_curve(grey).tolist() == [
        measure.euler_number(grey >= level, 2) for level in range(256)
    ]


@pytest.mark.parametrize(
    ("x", "y", "sigma", "sign"), [(60.3, 50.7, 2.5, 1), (70.5, 61.2, 4, -1), (64, 66.6, 9, 1)]
)
def test_a_blob_is_located_with_subpixel_accuracy(x, y, sigma, sign):
    rows, columns = np.indices((128, 140))
    blob = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
    frame = extract_sift((128 + sign * 120 * blob).round().astype("u1"), 1).frames[0]
    assert frame[:2] == pytest.approx([x, y], abs=0.05 * sigma)
    assert frame[2] == pytest.approx(sigma, rel=0.1)


def compute_reference_descriptor(grey, x, y, sigma, direction):
    """Implement section 3.2 of the second paper."""
    offsets = np.arange(18) - 8.5
    sample_points = complex(x, y) + (offsets + 1j * offsets[:, None]) * 0.85 * sigma * np.exp(
        2j * np.pi * direction
    )
    patch = ndimage.map_coordinates(
        ndimage.gaussian_filter(grey / 1.0, sigma),
        [sample_points.imag, sample_points.real],
        order=1,
        mode="nearest",
    )
    dy, dx = (gradient[1:-1, 1:-1] for gradient in np.gradient(patch))
    weights = np.hypot(dx, dy) * np.exp(
        -(offsets[1:-1] ** 2 + offsets[1:-1, None] ** 2) / (2 * 8**2)
    )
    cells = (1 - np.abs(offsets[1:-1] - np.array([-6, -2, 2, 6])[:, None]) / 4).clip(0)
    angle_offsets = (np.arctan2(dy, dx)[..., None] * 4 / np.pi - np.arange(8) + 4) % 8 - 4
    vector = np.einsum(
        "ry,cx,yx,yxo->rco", cells, cells, weights, (1 - np.abs(angle_offsets)).clip(0)
    ).ravel()
    vector = np.minimum(vector / np.linalg.norm(vector), 0.2)
    return 512 * vector / np.linalg.norm(vector)


def test_descriptors_match_the_reference_implementation():
    errors = [
        np.linalg.norm(compute_reference_descriptor(CAMERA, *frame) - descriptor)
        for frame, descriptor in zip(*extract_sift(CAMERA, 40))
    ]
    assert np.median(errors) < 0.06 * 512


def test_keypoints_rotate_with_the_image():
    frames, descriptors = extract_sift(CAMERA, 100)
    rotated_frames, rotated_descriptors = extract_sift(np.rot90(CAMERA), 300)
    nearest = np.linalg.norm(descriptors[:, None] / 1.0 - rotated_descriptors, axis=2).argmin(
        axis=1
    )
    expected = np.stack(
        [frames[:, 1], 384 - frames[:, 0], frames[:, 2], (frames[:, 3] - 0.25) % 1], axis=1
    )
    assert (np.abs(rotated_frames[nearest] - expected).max(axis=1) < 0.05).mean() > 0.9


def test_mirrored_codes_match_the_codes_of_the_mirrored_image():
    mirrored = keypoints.unpack_keypoints(
        keypoints.extract_keypoints(CAMERA, MAX_KEYPOINTS)
    ).mirror_horizontally()
    expected = keypoints.unpack_keypoints(
        keypoints.extract_keypoints(CAMERA[:, ::-1], MAX_KEYPOINTS)
    )
    distances = np.bitwise_count(mirrored.codes[:, None] ^ expected.codes).sum(axis=2)
    assert np.median(distances.min(axis=1)) <= 2
    frame_offsets = expected.frames[distances.argmin(axis=1)] - mirrored.frames
    assert np.median(np.abs(frame_offsets - frame_offsets.round())) < 0.001


@pytest.mark.parametrize(("contrast_divisor", "min_fraction"), [(1, 0.4), (4, 0.25)])
def test_a_high_contrast_corner_cannot_take_all_keypoints(contrast_divisor, min_fraction):
    """The photo keeps 41% of the keypoints at full contrast, and 26% at a quarter of it.

    A cell's quota is soft: a blob beyond it competes with a penalty, and strength grows with the
    square of contrast. A hard quota would change the stored values of `sift` version 1.
    """
    grey = samples.astronaut()[:385, :385, 1] // contrast_divisor + (
        contrast_divisor > 1
    ) * np.uint8(100)
    grey[:190, :190] = np.kron(
        np.random.default_rng(0).integers(0, 2, (38, 38)), np.full((5, 5), 255)
    )
    assert (extract_sift(grey, 320).frames[:, :2].max(axis=1) > 195).mean() > min_fraction


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (500, 1), (13, 500), (3000, 40), (251, 251)])
def test_every_feature_is_extracted_at_any_image_size(size):
    for image in (generate_image(0, size), Image.new("L", size)):
        for name, vector in extract_from_image(image).items():
            assert vector.shape[-1] == (22 if name == "sift" else IMAGE_FEATURES[name].dim)


def test_values_of_version_1():
    """Stored values must stay comparable. If this fails, the feature needs a new version."""
    vectors = extract_from_image(samples.astronaut())
    assert vectors.pop("euler").tolist() == [11, -103, -161, -1197]
    assert keypoints.unpack_keypoints(vectors.pop("sift")).frames[0] == pytest.approx(
        [0.701, 0.865, 0.021, 0.043], abs=0.005
    )
    assert hashlib.sha256(keypoints.PROJECTION.read_bytes()).hexdigest()[:12] == "10da19eb10ef"
    expected = {
        "euler_curve": [115, 110, 111, 107, 155, 156, 157, 145],
        "colour": [90, 11, 4, 0, 5, 50, 2, 49],
        "texture": [143, 17, 18, 24, 30, 35, 30, 53],
        "edges": [58, 92, 106, 15, 17, 13, 14, 21],
    }
    for name, vector in vectors.items():
        assert vector[:: len(vector) // 8][:8].tolist() == pytest.approx(expected[name], abs=1)
