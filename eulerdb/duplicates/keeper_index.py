"""The keepers of one component that a content may be equivalent to, by descending similarity."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from eulerdb.arrays import Array
from eulerdb.duplicates.keeper import BACKGROUNDS
from eulerdb.matching.differences import measure_distances
from eulerdb.matching.equivalence import PREVIEW_SIDE, make_preview, match_aspects, match_previews
from eulerdb.media.originals import DecodedOriginal
from eulerdb.media.properties import are_other_captures

_RANKING_SIDE = 96
_BATCH_SIZE = 64  # callers rarely need more than the first few keepers
_COLUMNS = {  # the shape and type of one row's value
    "size": ((2,), np.int64),
    "capture": ((3,), np.int64),
    "preview": ((PREVIEW_SIDE, PREVIEW_SIDE), np.float32),
    "plane": ((_RANKING_SIDE**2,), np.uint8),
    "is_keeper": ((), np.bool),
}


class KeeperIndex:
    """A table with a row for each rendering of each content. It holds 13 KB a row."""

    def __init__(self) -> None:
        self._columns: dict[str, Array] = {
            name: np.zeros((0, *shape), dtype) for name, (shape, dtype) in _COLUMNS.items()
        }
        self._digests: list[bytes] = []  # by row
        self._rows: dict[bytes, range] = {}

    def add_content(self, digest: bytes, original: DecodedOriginal) -> None:
        small, start = original.resize((_RANKING_SIDE, _RANKING_SIDE)), len(self._digests)
        for background, to_srgb in itertools.product(
            BACKGROUNDS if original.alpha else BACKGROUNDS[:1],
            [False, True] if original.profile else [False],
        ):
            luma = small.render_image(background, to_srgb=to_srgb).convert("L")
            capture, row = original.properties.capture_key, len(self._digests)
            values = original.size, capture, make_preview(luma), np.asarray(luma).ravel(), False
            if row == len(self._columns["size"]):
                for name, column in self._columns.items():
                    self._columns[name] = np.resize(column, (2 * row + 4, *column.shape[1:]))
            for column, value in zip(self._columns.values(), values):
                column[row] = value
            self._digests.append(digest)
        self._rows[digest] = range(start, len(self._digests))

    def replace_keepers(self, displaced: Iterable[bytes], keeper: bytes) -> None:
        for digest in (*displaced, keeper):
            self._columns["is_keeper"][self._rows[digest]] = digest == keeper

    def rank_keepers(self, digest: bytes) -> Iterator[bytes]:
        """Yield the keepers in the order of their largest local difference from `digest`."""
        sizes, captures, previews, planes, is_keeper = (
            column[: len(self._digests)] for column in self._columns.values()
        )
        own_rows = self._rows[digest]
        rows = np.flatnonzero(
            is_keeper
            & match_aspects(sizes[own_rows[0]], sizes)
            & ~are_other_captures(captures[own_rows[0]], captures)
        )
        distances = np.min([measure_distances(planes[row], planes, rows) for row in own_rows], 0)
        rows, visited = rows[distances.argsort(kind="stable")], set()
        for start in range(0, len(rows), _BATCH_SIZE):
            batch = rows[start : start + _BATCH_SIZE]
            for row in batch[match_previews(previews[own_rows, None], previews[batch]).any(axis=0)]:
                if (keeper := self._digests[row]) not in visited:
                    visited.add(keeper)
                    yield keeper
