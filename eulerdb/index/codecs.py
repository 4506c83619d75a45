"""The codecs, which turn vectors into the codes that a block holds.

A codec is an id, a `VectorCodec` in CODECS, and a branch in each kernel of this file that takes
a `codec_id`. Kernels cannot call methods, so they dispatch on the id. Ids are stored in blocks.
"""

import math

import numpy as np

from eulerdb.arrays import Array, Bytes, Doubles, Floats, Ints
from eulerdb.index.distances import (
    compute_hamming_distances,
    compute_lp_distances,
    compute_weighted_lp,
    exclude_outside_box,
    prefetch_rows,
)
from eulerdb.index.metrics import Metric
from eulerdb.index.space import VectorSpace
from eulerdb.jit import kernel, leaf_kernel, summing_kernel

FLOAT32, UINT8, SQ4, BITS = range(4)
_MAX_UNQUANTIZED_DIM = 32
_SQ4_MIDPOINT = 7.5
_MIN_SQ4_STEP = 1e-12  # the square of a smaller step underflows
_FLOAT32_ERROR = 1e-5  # of a computed distance, relative to that distance
_NORMALIZATION_ERROR = 1e-6  # relative, of each element of a unit vector


class VectorCodec:
    """A lossless codec: the codes are the values themselves, as `dtype`."""

    is_lossless = True

    def __init__(self, codec_id: int, dtype: type[np.generic]) -> None:
        self.id, self.dtype = codec_id, dtype

    def encode_vectors(
        self, values: Array, leaf_sizes: Ints, centroids: Floats, metric: Metric
    ) -> tuple[Array, Floats]:
        """Return the codes and the per-row parameters of `values`, which are ordered by leaf."""
        return values, np.empty((0, 2), np.float32)

    def verify_codes(
        self, codes: Bytes, parameters: Bytes, values: Array, centroid: Floats, metric: Metric
    ) -> Array:
        """Return whether each row of `codes` represents that row of `values`."""
        tolerance = _NORMALIZATION_ERROR if metric.normalizes else 0
        is_close = np.isclose(codes.view(self.dtype), values, rtol=tolerance, atol=0)
        return np.asarray(is_close.all(axis=1))


class ScalarQuantizer4(VectorCodec):
    """SQ4: four bits for each dimension of the residual from the leaf's centroid.

    A row's two parameters are its quantization step and its reconstruction error.
    """

    is_lossless = False

    def encode_vectors(
        self, values: Array, leaf_sizes: Ints, centroids: Floats, metric: Metric
    ) -> tuple[Array, Floats]:
        parameters = np.empty((len(values), 2), np.float32)
        return _encode_sq4(values, leaf_sizes, centroids, metric.p, parameters), parameters

    def verify_codes(
        self, codes: Bytes, parameters: Bytes, values: Array, centroid: Floats, metric: Metric
    ) -> Array:
        steps, stated_errors = parameters.view(np.float32).reshape(len(codes), 2).T
        levels = np.hstack([codes & 15, codes >> 4])[:, : values.shape[1]]
        differences = np.abs(values - centroid - (levels - _SQ4_MIDPOINT) * steps[:, None])
        maxima = differences.max(axis=1) + 1e-300  # divided out, so that no power overflows
        errors = maxima * np.linalg.norm(differences / maxima[:, None], metric.p, axis=1)
        return np.asarray(errors <= 1.001 * stated_errors + 1e-4 * steps)


CODECS = {
    codec.id: codec
    for codec in (
        VectorCodec(FLOAT32, np.float32),
        VectorCodec(UINT8, np.uint8),
        ScalarQuantizer4(SQ4, np.float32),
        VectorCodec(BITS, np.uint8),
    )
}
_CODEC_COUNT = len(CODECS)


def select_codec(space: VectorSpace, values: Array, *, lossless: bool = False) -> VectorCodec:
    if space.is_binary:
        return CODECS[BITS]
    if values.dtype == np.uint8:
        return CODECS[UINT8]
    return CODECS[FLOAT32 if lossless or space.dim <= _MAX_UNQUANTIZED_DIM else SQ4]


@kernel
def is_valid_codec(codec_id: int, is_binary: bool) -> bool:
    return codec_id < _CODEC_COUNT and (codec_id == BITS) == is_binary


@kernel
def is_lossy(codec_id: int) -> bool:
    return codec_id == SQ4


@kernel
def get_code_bytes(codec_id: int, dim: int) -> int:
    if codec_id == BITS:
        return (dim + 63) // 64 * 8
    return 4 * dim if codec_id == FLOAT32 else dim if codec_id == UINT8 else (dim + 1) // 2


@kernel
def get_parameter_bytes(codec_id: int) -> int:
    return 8 if codec_id == SQ4 else 0


@kernel
def decode_lossless(codes: Bytes, codec_id: int, out: Array) -> None:
    """Copy one block's flat `codes` into the rows of `out`."""
    floats = codes[: len(codes) if codec_id == FLOAT32 else 0].view(np.float32)
    width = out.shape[1]
    for row in range(len(out)):
        for axis in range(width):
            index = row * width + axis
            out[row, axis] = floats[index] if codec_id == FLOAT32 else codes[index]


@leaf_kernel
def compute_code_distances(
    codes: Bytes,
    codec_id: int,
    query: Floats,
    query_words: Array,
    weights_and_box: Doubles,
    p: float,
    power_table: Doubles,
    out: Doubles,
) -> None:
    """Write the exact distances to lossless codes. A row outside the box gets NaN."""
    if codec_id == BITS:
        compute_hamming_distances(codes.view(np.uint64), query_words, out)
    elif codec_id == UINT8:
        compute_lp_distances(codes, query, weights_and_box[0], p, power_table, out)
        exclude_outside_box(codes, weights_and_box, out)
    else:
        compute_lp_distances(codes.view(np.float32), query, weights_and_box[0], p, power_table, out)
        exclude_outside_box(codes.view(np.float32), weights_and_box, out)


@leaf_kernel
def estimate_code_distances(
    codes: Bytes,
    codec_id: int,
    parameters: Floats,
    centroid: Floats,
    query: Floats,
    weights: Doubles,
    p: float,
    error_factor: float,
    scratch: Floats,
    distances: Doubles,
    errors: Doubles,
) -> None:
    """Write the estimated distances to lossy codes, and the largest assumed error of each.

    SQ4 is the only lossy `codec_id`.
    """
    decoded, query_residual, no_power_table = scratch[:1], scratch[1], distances[:0]
    for axis in range(len(query)):
        query_residual[axis] = query[axis] - centroid[axis]
    for row in range(len(codes)):
        prefetch_rows(codes, row)
        step, row_error = parameters[2 * row], parameters[2 * row + 1]
        if p == 2 and step > _MIN_SQ4_STEP:
            distances[row] = math.sqrt(_estimate_squared_l2(codes, row, step, query_residual))
        else:
            _decode_sq4(codes, row, step, decoded)
            compute_lp_distances(decoded, query_residual, weights, p, no_power_table, errors[row:])
            distances[row] = errors[row]
        errors[row] = error_factor * row_error + _FLOAT32_ERROR * (distances[row] + 8 * step)


@kernel
def _encode_sq4(
    values: Floats, leaf_sizes: Ints, centroids: Floats, p: float, parameters: Floats
) -> Bytes:
    dim = values.shape[1]
    half = (dim + 1) // 2
    codes = np.empty((len(values), half), np.uint8)
    residual, decoded = np.empty(dim, np.float32), np.empty((1, dim), np.float32)
    levels, unit_weights = np.zeros(2 * half, np.uint8), np.ones(dim)
    row = 0
    for leaf in range(len(leaf_sizes)):
        for _ in range(leaf_sizes[leaf]):
            maximum = np.float32(1e-30)
            for axis in range(dim):
                residual[axis] = values[row, axis] - centroids[leaf, axis]
                maximum = max(maximum, abs(residual[axis]))
            step = maximum / np.float32(7.999)
            for axis in range(dim):
                levels[axis] = np.uint8(residual[axis] / step + np.float32(8))
            for axis in range(half):
                codes[row, axis] = levels[axis] | levels[half + axis] << 4
            _decode_sq4(codes, row, step, decoded)
            parameters[row, 0] = step
            parameters[row, 1] = compute_weighted_lp(decoded, 0, residual, unit_weights, p)
            row += 1
    return codes


@kernel
def _decode_sq4(codes: Bytes, row: int, step: np.float32, out: Floats) -> None:
    """The low nibbles are the first half of a residual, and the high nibbles the second half."""
    half, midpoint = codes.shape[1], np.float32(_SQ4_MIDPOINT)
    for axis in range(half):
        out[0, axis] = (np.float32(codes[row, axis] & 15) - midpoint) * step
    for axis in range(out.shape[1] - half):
        out[0, half + axis] = (np.float32(codes[row, axis] >> 4) - midpoint) * step


@summing_kernel
def _estimate_squared_l2(codes: Bytes, row: int, step: np.float32, residual: Floats) -> np.float32:
    """`_decode_sq4` and the squared L2 distance, fused into one pass."""
    pair_count, offset = len(residual) // 2, np.float32(_SQ4_MIDPOINT) * step
    second_half, total = residual[codes.shape[1] :], np.float32(0)
    for axis in range(pair_count):
        code = np.int32(codes[row, axis])
        low = residual[axis] + offset - np.float32(np.int32(code & 15)) * step
        high = second_half[axis] + offset - np.float32(np.int32(code >> 4)) * step
        total += low * low + high * high
    if len(residual) % 2:
        level = np.float32(codes[row, pair_count] & 15)
        total += (residual[pair_count] + offset - level * step) ** 2
    return total
