import doctest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import ndimage
from skimage import data as samples
from skimage import measure

import eulerdb
from eulerdb.features import euler


def compute_reference_vector(grey):
    median = ndimage.median_filter(grey, 3, mode="nearest").astype(int)
    mean = ndimage.correlate(median, np.ones((3, 3), int), mode="nearest") // 9
    levels = (mean - mean.min()) * 255 // max(np.ptp(mean), 1)
    gray_code = levels ^ (levels >> 1)
    return tuple(measure.euler_number(gray_code >> bit & 1, connectivity=2) for bit in (7, 6, 5, 4))


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=24), fill=st.nothing()))
def test_any_small_image_matches_the_oracle(grey):
    assert eulerdb.euler_vector(grey) == compute_reference_vector(grey)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (2, 2), (67, 131)])
@pytest.mark.parametrize("levels", [(0, 0), (255, 255), (100, 103), (0, 255)])
def test_constant_thin_and_low_contrast_images_match_the_oracle(shape, levels):
    grey = np.random.default_rng(0).integers(*levels, shape, np.uint8, endpoint=True)
    assert eulerdb.euler_vector(grey) == compute_reference_vector(grey)


def test_every_contrast_range_matches_the_oracle():
    photo = samples.camera()[::8, ::8].astype(int)
    for span in range(1, 256):
        grey = (photo * span // 255).astype(np.uint8)
        assert eulerdb.euler_vector(grey) == compute_reference_vector(grey)


def test_strided_views_of_a_photo_match_the_oracle():
    photo = samples.astronaut()[..., 1]
    for grey in (photo, photo.T, photo[::-2, ::3]):
        assert eulerdb.euler_vector(grey) == compute_reference_vector(grey)


@pytest.mark.parametrize(
    ("object_id", "vector"),
    [
        (16, (2, -1, -15, -89)),
        (17, (-1, -3, -17, -43)),
        (18, (3, -8, -32, -72)),
        (19, (0, 0, -5, -112)),
        (20, (6, -11, -43, -73)),
    ],
)
def test_coil_objects_have_the_expected_vectors(data_directory, coil_collection, object_id, vector):
    path = data_directory / "coil20" / f"obj{object_id}__0.png"
    assert eulerdb.euler_vector(np.asarray(Image.open(path))) == vector
    assert tuple(coil_collection.get(path).vectors["euler"]) == vector


@pytest.mark.parametrize(
    "invalid_array", [np.zeros((4, 4)), np.zeros((4, 4, 3), "u1"), np.zeros((0, 4), "u1")]
)
def test_invalid_arrays_are_refused(invalid_array):
    with pytest.raises(eulerdb.InputError, match="2-d uint8"):
        eulerdb.euler_vector(invalid_array)


def test_docstring():
    assert doctest.testmod(euler) == (0, 4)


def test_bit_planes_match_their_euler_numbers():
    grey = samples.camera()[:200, :300]
    planes = euler.compute_bit_planes(grey)
    assert tuple(euler_number for _, euler_number in planes) == eulerdb.euler_vector(grey)
    assert [measure.euler_number(plane, 2) for plane, _ in planes] == [
        euler_number for _, euler_number in planes
    ]
