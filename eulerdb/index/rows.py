"""The rows of an index, in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eulerdb.arrays import Array, Ints

MAX_INLINE_KEY_BYTES = 40


class Rows(NamedTuple):
    """An inline key is the item's key, or empty if a hit needs a lookup in the table `items`."""

    ids: Ints
    values: Array
    inline_keys: NDArray[np.bytes_]

    def take(self, selection: Array) -> Rows:
        """Return the rows that a boolean mask or an array of indices selects."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        return Rows(self.ids[indices], self.values.take(indices, axis=0), self.inline_keys[indices])

    @staticmethod
    def concatenate(parts: Sequence[Rows]) -> Rows:
        # An empty part may have another dtype, which must not affect the result's.
        parts = [part for part in parts if len(part.ids)] or [parts[0]]
        return parts[0] if len(parts) == 1 else Rows(*map(np.concatenate, zip(*parts)))
