"""A feature's vectors in their three forms, and the conversions between them.

- *Stored* vectors are the full-precision rows of `feature_values`: float32, or uint8 where that
  loses nothing, or packed bits.
- *Values* are what codecs encode: stored vectors, normalized by the metric, and without the
  position of a keypoint.
- *Points* are what trees are built on: values as float32, with one element for each dimension.
  Keypoints are so numerous that their points stay packed, as two uint64.
"""

import math
from typing import Any

import numpy as np

from eulerdb.arrays import NO_IDS, Array, Floats, Ints
from eulerdb.errors import DamageError, InputError
from eulerdb.features.registry import KEYPOINT_FRAME_BYTES, get_traits
from eulerdb.features.spec import Feature
from eulerdb.index.metrics import parse_metric
from eulerdb.index.rows import Rows

MAX_MAGNITUDE = 1e17  # the squared distance between any two vectors then fits a float32
_MIN_NORM = 1e-15
_CHUNK_ELEMENTS = 2**20  # converted at a time, which bounds temporary arrays


class VectorSpace:
    """One vector of real numbers for each item."""

    is_binary = False
    point_dtype: np.dtype[Any] = np.dtype(np.float32)

    def __init__(self, feature: Feature) -> None:
        self.feature, self.traits, self.dim = feature, get_traits(feature), feature.dim
        self.metric = parse_metric(feature.metric)
        self.value_width = (self.dim + 63) // 64 * 8 if self.is_binary else self.dim

    @property
    def max_item_bytes(self) -> int:
        """An upper bound on the stored size of one item."""
        return 4 * self.value_width

    def create_empty_rows(self) -> Rows:
        return Rows(NO_IDS, np.empty((0, self.value_width), np.uint8), np.empty(0, "S1"))

    def to_stored(self, vectors: Any) -> Array:
        """Validate a user's vectors, of shape (count, dim), and return their stored form."""
        array = self._validate_vectors(_to_numeric_array(vectors))
        if array.dtype != np.uint8 and not all(map(_fits_uint8, self.split_rows(array))):
            return np.ascontiguousarray(array, np.float32)
        return np.ascontiguousarray(array, np.uint8)

    def to_query(self, vector: Any) -> Floats:
        """Validate one vector, and return it as a point."""
        is_usual = type(vector) is np.ndarray and vector.shape == (self.dim,)
        if is_usual and vector.dtype == np.float32 and self.metric.is_plain_lp:
            point: Floats = vector.copy()  # one dot product validates it
            if _MIN_NORM < math.sqrt(np.vdot(point, point)) < MAX_MAGNITUDE:
                return point
        array = _to_numeric_array(vector)
        if array.ndim != 1 and array.shape[:-1] != (1,):
            raise InputError(f"a query is one vector, not an array of shape {array.shape}")
        rows = self._validate_vectors(array.reshape(1, -1)).astype(np.float32)
        validated: Floats = self.to_values(rows)[0]
        return validated

    def to_values(self, stored: Array) -> Array:
        if not self.metric.normalizes:
            return stored
        values = np.empty(stored.shape, np.float32)
        for source, target in zip(self.split_rows(stored), self.split_rows(values)):
            target[:] = self.metric.normalize_vectors(source)
        return values

    def to_points(self, values: Array) -> Floats:
        """Return a new array, which the caller may modify."""
        return values.astype(np.float32)

    def to_item_value(self, stored: Array) -> Array:
        """Return the stored rows of one item as an extractor or a user supplied them."""
        vector: Array = self.to_points(stored)[0]
        return vector

    def parse_stored(self, ids: Ints, lengths: Ints, data: bytes) -> tuple[Ints, Array]:
        """Parse the concatenated bytes of items. Return each row's item id, and the rows."""
        raw, width = np.frombuffer(data, np.uint8), self.value_width
        is_uint8 = lengths == width
        _validate_lengths(ids, is_uint8 if self.is_binary else is_uint8 | (lengths == 4 * width))
        if is_uint8.all() or not is_uint8.any():
            return ids, raw.view(np.uint8 if is_uint8.all() else np.float32).reshape(-1, width)
        stored, byte_is_uint8 = (
            np.empty((len(ids), width), np.float32),
            np.repeat(is_uint8, lengths),
        )
        stored[is_uint8] = raw[byte_is_uint8].reshape(-1, width)
        stored[~is_uint8] = raw[~byte_is_uint8].view(np.float32).reshape(-1, width)
        return ids, stored

    def locate_rows(self, rows: Rows, ids: Ints, value_parts: list[Array]) -> Ints:
        """Return the index in `rows`, which is sorted by id, of each id with its value."""
        return rows.ids.searchsorted(ids)

    def split_rows(self, rows: Array) -> list[Array]:
        step = _CHUNK_ELEMENTS // self.dim
        return [rows[start : start + step] for start in range(0, len(rows), step)]

    def _validate_vectors(self, array: Array) -> Array:
        if array.shape == (0,):
            array = array.reshape(0, self.dim)
        if array.shape[1:] != (self.dim,):
            raise InputError(
                f"feature {self.feature.name!r} has {self.dim} dimensions, "
                f"but the array's shape is {array.shape}"
            )
        limit = MAX_MAGNITUDE
        if array.size and not -limit <= float(array.min()) <= float(array.max()) <= limit:
            row = np.argmin((np.abs(array, dtype=np.float64) <= limit).all(axis=1))
            raise InputError(f"vector {row} holds NaN, infinity or a number beyond ±{limit:g}")
        self.metric.validate_vectors(array)
        return array


class BinarySpace(VectorSpace):
    """One vector of bits for each item, stored packed and padded to eight bytes."""

    is_binary = True

    def to_stored(self, vectors: Any) -> Array:
        bits = self._validate_vectors(_to_numeric_array(vectors)).astype(np.uint8)
        packed = np.packbits(bits, axis=1)
        return np.pad(packed, ((0, 0), (0, self.value_width - packed.shape[1])))

    def to_points(self, values: Array) -> Floats:
        return np.unpackbits(values, axis=1, count=self.dim).astype(np.float32)

    def _validate_vectors(self, array: Array) -> Array:
        if array.dtype == np.uint8 and array.shape[1:] == (self.dim / 8,):
            return np.unpackbits(array, axis=1)
        return super()._validate_vectors(array)


class KeypointSpace(VectorSpace):
    """Many rows for each item: a keypoint's binary code, followed by its frame."""

    is_binary = True
    point_dtype = np.dtype(np.uint64)

    @property
    def max_item_bytes(self) -> int:
        return self.traits.max_rows_per_item * (self.value_width + KEYPOINT_FRAME_BYTES)

    def to_query(self, vector: Any) -> Floats:
        raise InputError(
            f"feature {self.feature.name!r} holds keypoints, so it is searched by an image, "
            "not by a vector or a range"
        )

    def to_values(self, stored: Array) -> Array:
        return np.ascontiguousarray(stored[:, : self.value_width])

    def to_points(self, values: Array) -> Floats:
        return values.copy().view(self.point_dtype)

    def to_item_value(self, stored: Array) -> Array:
        return stored.copy()

    def parse_stored(self, ids: Ints, lengths: Ints, data: bytes) -> tuple[Ints, Array]:
        row_bytes = self.value_width + KEYPOINT_FRAME_BYTES
        _validate_lengths(ids, lengths % row_bytes == 0)
        stored = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
        return np.repeat(ids, lengths // row_bytes), stored

    def locate_rows(self, rows: Rows, ids: Ints, value_parts: list[Array]) -> Ints:
        """An item's rows share its id, and differ by their codes."""
        if not len(ids):
            return NO_IDS
        hashes = _hash_keypoints(rows.ids, rows.values)
        order = hashes.argsort()
        positions = hashes[order].searchsorted(_hash_keypoints(ids, np.concatenate(value_parts)))
        indices: Ints = order[positions.clip(max=len(order) - 1)]
        return indices


def _hash_keypoints(ids: Ints, codes: Array) -> Array:
    words = codes.view(np.int64)
    hashes: Array = (ids * 0x632BE59BD9B4E019 + words[:, 0]) * 0x2545F4914F6CDD1D + words[:, 1]
    return hashes


def _validate_lengths(ids: Ints, is_valid: Array) -> None:
    if not is_valid.all():
        raise DamageError(f"item {ids[np.argmin(is_valid)]} has a vector of the wrong length")


def _to_numeric_array(vectors: Any) -> Array:
    try:
        array = np.asarray(vectors)
    except (TypeError, ValueError) as error:
        raise InputError("vectors must be numbers, in rows of one length") from error
    if array.dtype.kind not in "buif":
        raise InputError(
            f"vectors must be real numbers, not {type(vectors).__name__} of {array.dtype}"
        )
    return array


def _fits_uint8(array: Array) -> bool:
    return bool(array.min() >= 0 and array.max() <= 255 and (array.astype(np.uint8) == array).all())
