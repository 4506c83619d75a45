"""A decoded original with its encoding's error model."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.matching.differences import Pixels, Plane, compute_luma, smooth_plane

type Box = tuple[int, int, int, int]

BLOCK_SIDE = 8
_WINDOW_SIDE = 256
_WINDOW_STRIDE = 32
_PROBE_SIDE = 64
_SAMPLES_PER_STRIDE = 4


@dataclass(frozen=True, eq=False)
class Raster:
    """An upright, opaque RGB image at full resolution.

    A JPEG has `luma_steps` and `chroma_steps`, its 8×8 quantization tables as they apply to the
    upright image, and `grid_origin`, the (x, y) of its first whole block. `grid_origin` is None
    if the pixels were converted after decoding, and so are not multiples of the steps.
    """

    image: Image.Image
    format: str
    is_lossless: bool = False
    luma_steps: NDArray[np.float32] | None = None
    chroma_steps: NDArray[np.float32] | None = None
    grid_origin: tuple[int, int] | None = None
    is_indexed: bool = False  # any palette
    has_palette: bool = False  # a full palette, to which the colours may have been reduced
    has_capture_time: bool = False

    @property
    def pixel_count(self) -> int:
        return self.image.width * self.image.height

    @property
    def has_other_codec(self) -> bool:
        """Whether the encoding is lossy and states no error bound: WebP, AVIF, HEIC, a palette."""
        return not self.is_lossless and self.luma_steps is None

    @cached_property
    def detail_window(self) -> Box:
        """The window with the most edges. Global statistics are measured in it, for speed."""
        width, height = self.image.size
        if width * height <= 1.5 * _WINDOW_SIDE**2:
            return 0, 0, width, height
        size = [max(1, side // _WINDOW_STRIDE) * _SAMPLES_PER_STRIDE for side in (width, height)]
        luma = compute_luma(np.asarray(self.image.resize(size, Image.Resampling.NEAREST)))
        corner = _locate_detail(luma, _SAMPLES_PER_STRIDE, _WINDOW_SIDE // _WINDOW_STRIDE)
        left, top = (index * _WINDOW_STRIDE for index in corner)
        return left, top, min(left + _WINDOW_SIDE, width), min(top + _WINDOW_SIDE, height)

    @cached_property
    def probe_window(self) -> Box:
        """The part of `detail_window` with the most edges, in which resamplers are tried."""
        left, top, right, bottom = self.detail_window
        column, row = _locate_detail(self.window_luma, BLOCK_SIDE, _PROBE_SIDE // BLOCK_SIDE)
        left, top = left + column * BLOCK_SIDE, top + row * BLOCK_SIDE
        return left, top, min(left + _PROBE_SIDE, right), min(top + _PROBE_SIDE, bottom)

    @cached_property
    def window_pixels(self) -> Pixels:
        return self.read_pixels(self.detail_window)

    @cached_property
    def window_luma(self) -> Plane:
        return compute_luma(self.window_pixels)

    def read_pixels(self, box: Box) -> Pixels:
        return np.asarray(self.image if box == (0, 0, *self.image.size) else self.image.crop(box))


def compute_rms(values: NDArray[np.floating]) -> float:
    return math.sqrt(np.vdot(values, values) / values.size) if values.size else 0.0


def _build_dct(side: int) -> Plane:
    """Return the matrix that transforms each square of `side` pixels in a row of `split_blocks`."""
    basis = np.cos(np.outer(np.arange(side), np.arange(side) + 0.5) * np.pi / side)
    basis = np.kron(np.eye(BLOCK_SIDE // side), basis / np.linalg.norm(basis, axis=1)[:, None])
    return np.kron(basis, basis).T.astype(np.float32)


JPEG_DCT, WEBP_DCT = _build_dct(BLOCK_SIDE), _build_dct(BLOCK_SIDE // 2)


def split_blocks[Value: np.generic](
    plane: NDArray[Value], origin: tuple[int, int]
) -> NDArray[Value]:
    """Return the whole blocks from `origin` on, as an array of shape (n, 64)."""
    plane = plane[origin[1] :, origin[0] :]
    row_count, column_count = (side // BLOCK_SIDE for side in plane.shape)
    blocks = plane[: row_count * BLOCK_SIDE, : column_count * BLOCK_SIDE]
    blocks = blocks.reshape(row_count, BLOCK_SIDE, column_count, BLOCK_SIDE).swapaxes(1, 2)
    return blocks.reshape(-1, BLOCK_SIDE**2)


def _locate_detail(luma: Plane, cell_side: int, cell_count: int) -> tuple[int, int]:
    """Return the (column, row) of the square of `cell_count` cells a side with the most edges."""
    edges = np.sqrt(np.abs(luma - smooth_plane(luma)))
    activity = np.asarray(Image.fromarray(edges).reduce(cell_side))
    activity = activity[: max(1, len(luma) // cell_side), : max(1, luma.shape[1] // cell_side)]
    for _ in range(2):  # a moving sum along each axis
        count = min(cell_count, len(activity))
        sums = activity.cumsum(axis=0)
        sums[count:] -= sums[:-count]
        activity = sums[count - 1 :].T
    row, column = divmod(int(activity.argmax()), activity.shape[1])
    return column, row
