"""Type aliases and small helpers for NumPy arrays."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]

NO_IDS = np.empty(0, np.int64)


def concatenate_ranges(starts: Array, lengths: Array) -> Ints:
    """Return `range(start, start + length)` for each pair, concatenated."""
    ends = np.cumsum(lengths, dtype=np.int64)
    total_length = ends[-1] if len(ends) else 0
    indices: Ints = np.repeat(starts - ends + lengths, lengths) + np.arange(total_length)
    return indices


def split_by_weight(weights: Ints, max_weight: int) -> list[slice]:
    """Return at least one slice of `weights`, each of which sums to about `max_weight` at most."""
    if weights.sum() <= max_weight:
        return [slice(None)]
    edges = [0, *(np.flatnonzero(np.diff(np.cumsum(weights) // max_weight)) + 1), len(weights)]
    return [slice(start, end) for start, end in pairwise(edges)]
