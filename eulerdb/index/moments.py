"""Exact sums and sums of squares for each axis, from which standard deviations are computed.

In float64, E[x²] - E[x]² loses every digit when σ is small beside the mean, as with Unix times, and
a deleted outlier leaves its rounding error behind. So moments are arrays of `Fraction`, of shape
(2, dim), and are stored as JSON numbers with all their digits, which jsonb preserves.
"""

import json
from fractions import Fraction

import numpy as np

from eulerdb.arrays import Array, Doubles
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace

_CHUNK_BITS = 13  # 2**13 rows are summed at a time
_DECIMAL_PLACES = 298  # of the square of the smallest float32, 2**-298


def compute_moments(space: VectorSpace, rows: Rows) -> Array:
    sums = np.zeros(2 * space.dim, object)
    for start in range(0, len(rows.ids), 2**_CHUNK_BITS):
        points = space.to_points(rows.values[start : start + 2**_CHUNK_BITS])
        axes = np.ascontiguousarray(points.T, np.float64)
        sums += _sum_exactly(np.concatenate([axes, axes * axes]))  # a float32's square fits
    return sums.reshape(2, -1)


def _sum_exactly(terms: Doubles) -> Array:
    """Sum each row of `terms` without rounding. `terms` is overwritten.

    Adding and subtracting a large power of two rounds each term to a multiple of one unit, so
    coarse that their float64 sum is exact. The next pass sums the remainders.
    """
    sums = np.zeros(len(terms), object)
    # A corrupt vector may hold NaN, which ends the loop and leaves the error to `check`.
    while 0 < (magnitudes := np.abs(terms).max(axis=1, keepdims=True)).max() < np.inf:
        offsets = np.ldexp(1.0, np.frexp(magnitudes)[1] + _CHUNK_BITS + 1)
        rounded = (terms + offsets) - offsets
        sums += [Fraction(total) for total in rounded.sum(axis=1).tolist()]
        terms -= rounded
    return sums


def compute_deviations(moments: Array, row_count: int) -> Doubles:
    """Return the population standard deviation of each axis."""
    mean, mean_square = moments / Fraction(max(row_count, 1))
    variances: Doubles = (mean_square - mean * mean).astype(np.float64)
    return np.sqrt(variances.clip(0))


def format_moments(moments: Array) -> str:
    def format_number(number: Fraction) -> str:
        return f"{Fraction(number):.{_DECIMAL_PLACES}f}".rstrip("0").rstrip(".")

    sums, squares = (", ".join(map(format_number, row)) for row in moments)
    return f"[[{sums}], [{squares}]]"


def parse_moments(text: str | None) -> Array:
    """`text` is None for a feature without a tree, whose sums are zero."""
    return np.array(json.loads(text or "0", parse_float=Fraction), object)
