"""The metrics. Kernels compute only Lp and Hamming distances, which each metric maps to its own."""

import math

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats
from eulerdb.errors import InputError
from eulerdb.index import distances


class Metric:
    """The Lp distance, for any `p` from 1 to infinity."""

    is_plain_lp = True
    normalizes = False

    def __init__(self, p: float) -> None:
        self.p = p
        self.ranks_like_l2 = p == 2

    def validate_vectors(self, vectors: Array) -> None:
        """Raise `InputError` for a row whose distance is undefined."""

    def normalize_vectors(self, vectors: Array) -> Array:
        """Return the vectors on which the kernels compute the internal distance."""
        return vectors

    def to_internal_distance(self, distance: float) -> float:
        return distance

    def to_public_distances(self, internal_distances: Doubles) -> Doubles:
        return internal_distances

    def compute_max_l2(self, internal_distance: float, dim: int) -> float:
        """Return the largest L2 distance between two points at `internal_distance`."""
        return float(internal_distance * dim ** max(0.0, 0.5 - 1 / self.p))

    def compute_distances(self, values: Array, query: Floats, weights: Doubles) -> Doubles:
        """Return the internal distance from `query` to each row of `values`."""
        out, power_table = np.empty(len(values)), distances.build_power_table(query, self.p)
        values = np.require(values, requirements=["C", "W"])
        distances.compute_lp_distances(values, query, weights, self.p, power_table, out)
        return out


class CosineMetric(Metric):
    """One minus the cosine, which is half the squared L2 distance between unit vectors."""

    is_plain_lp = False
    normalizes = True

    def __init__(self) -> None:
        super().__init__(2.0)

    def validate_vectors(self, vectors: Array) -> None:
        is_nonzero = vectors.astype(np.float32, copy=False).any(axis=1)
        if not is_nonzero.all():
            row = np.argmin(is_nonzero)
            raise InputError(f"vector {row} is zero, which has no cosine distance")

    def normalize_vectors(self, vectors: Array) -> Array:
        doubles = vectors.astype(np.float64)
        unit_vectors: Array = doubles / np.sqrt((doubles * doubles).sum(axis=1, keepdims=True))
        return unit_vectors

    def to_internal_distance(self, distance: float) -> float:
        return math.sqrt(2 * distance)

    def to_public_distances(self, internal_distances: Doubles) -> Doubles:
        return internal_distances * internal_distances / 2


class HammingMetric(Metric):
    """The number of differing bits, which is the squared L2 distance between vectors of 0 and 1."""

    is_plain_lp = False

    def __init__(self) -> None:
        super().__init__(1.0)
        self.ranks_like_l2 = True

    def validate_vectors(self, vectors: Array) -> None:
        if not ((vectors == 0) | (vectors == 1)).all():
            raise InputError("Hamming vectors hold 0 and 1, or are uint8 with 8 bits to a byte")

    def compute_max_l2(self, internal_distance: float, dim: int) -> float:
        return math.sqrt(internal_distance)

    def compute_distances(self, values: Array, query: Floats, weights: Doubles) -> Doubles:
        out, words = np.empty(len(values)), np.require(values, requirements=["C", "W"])
        distances.compute_hamming_distances(words.view(np.uint64), distances.pack_bits(query), out)
        return out


def parse_metric(name: str) -> Metric:
    """`name` is the validated `Feature.metric`: cosine, hamming, or l followed by the order."""
    if name == "cosine":
        return CosineMetric()
    return HammingMetric() if name == "hamming" else Metric(float(name[1:]))
