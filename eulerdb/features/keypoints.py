"""Keypoints as they are stored: a 128-bit code of the descriptor, then six bytes of frame."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.arrays import Floats
from eulerdb.features.filters import f32
from eulerdb.features.sift import extract_sift
from eulerdb.jit import pixel_kernel

ROW_DTYPE = np.dtype(
    [("code", "<u8", 2), ("x", "<u2"), ("y", "<u2"), ("sigma", "u1"), ("direction", "u1")]
)
PROJECTION = Path(__file__).with_name("sift_projection.npy")
_MAX_UPSCALED_SIDE = 250
_SIGMA_STEPS_PER_OCTAVE = 24


class BinaryKeypoints(NamedTuple):
    """`frames` holds x, y and σ in units of the image's long side, and the direction in turns."""

    frames: NDArray[np.float64]
    codes: NDArray[np.uint64]

    def mirror_horizontally(self) -> BinaryKeypoints:
        """As if x were −x. Mirroring keeps a code's first word, and inverts its second."""
        xor_mask = np.array([0, 2**64 - 1], np.uint64)
        return BinaryKeypoints(self.frames * [-1, 1, 1, -1] + [0, 0, 0, 0.5], self.codes ^ xor_mask)


def _upscale_if_small(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Double a small image, which has too few blobs at the detector's scales."""
    if max(grey.shape) > _MAX_UPSCALED_SIDE:
        return grey
    size = (2 * grey.shape[1], 2 * grey.shape[0])
    return np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.BICUBIC))


def extract_keypoints(grey: NDArray[np.uint8], max_count: int) -> NDArray[np.uint8]:
    """Return up to `max_count` keypoints of a grey image, each as the bytes of a ROW_DTYPE."""
    grey = _upscale_if_small(grey)
    frames, descriptors = extract_sift(grey, max_count)
    rows, side = np.empty(len(frames), ROW_DTYPE), max(grey.shape)
    projected = np.empty((len(frames), 128), f32)
    _project_descriptors(descriptors, _load_projection(), projected)
    rows["code"] = np.packbits(projected > 0, axis=1).view(np.uint64)
    rows["x"], rows["y"] = ((frames[:, :2] + 0.5) * (65535 / side)).T
    rows["sigma"] = np.minimum(0.5 - _SIGMA_STEPS_PER_OCTAVE * np.log2(frames[:, 2] / side), 255)
    rows["direction"] = (frames[:, 3] * 256 + 0.5) % 256
    return rows.view(np.uint8).reshape(len(rows), ROW_DTYPE.itemsize)


def unpack_keypoints(stored: NDArray[np.uint8]) -> BinaryKeypoints:
    rows = np.ascontiguousarray(stored).view(ROW_DTYPE)[:, 0]
    frames = np.empty((len(rows), 4))
    frames[:, 0], frames[:, 1] = rows["x"] / 65535, rows["y"] / 65535
    frames[:, 2], frames[:, 3] = (
        0.5 ** (rows["sigma"] / _SIGMA_STEPS_PER_OCTAVE),
        rows["direction"] / 256,
    )
    return BinaryKeypoints(frames, rows["code"].copy())


@cache
def _load_projection() -> Floats:
    """Return 128 rows of weights and one of offsets, from benchmarks/learn_projection.py."""
    return np.array(np.load(PROJECTION), f32)


@pixel_kernel
def _project_descriptors(descriptors: NDArray[np.uint8], projection: Floats, out: Floats) -> None:
    """Apply `projection` to the RootSIFT form of each descriptor, up to a positive factor."""
    for keypoint in range(len(descriptors)):
        total, row = f32(0), out[keypoint]
        for dim in range(128):
            total += descriptors[keypoint, dim]
        for bit in range(128):
            row[bit] = projection[128, bit] * np.sqrt(total)
        for dim in range(0, 128, 4):
            a, b = (
                np.sqrt(f32(descriptors[keypoint, dim])),
                np.sqrt(f32(descriptors[keypoint, dim + 1])),
            )
            c, d = (
                np.sqrt(f32(descriptors[keypoint, dim + 2])),
                np.sqrt(f32(descriptors[keypoint, dim + 3])),
            )
            for bit in range(128):
                row[bit] += (
                    a * projection[dim, bit]
                    + b * projection[dim + 1, bit]
                    + c * projection[dim + 2, bit]
                    + d * projection[dim + 3, bit]
                )
