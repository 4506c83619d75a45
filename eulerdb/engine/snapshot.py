"""One feature's index at one version token: its tree, and the delta log on top of it."""

from functools import cached_property

import numpy as np

from eulerdb.arrays import Array, Bytes, Doubles, Floats
from eulerdb.index import blocks, calibration
from eulerdb.index.moments import compute_deviations, parse_moments
from eulerdb.index.rows import Rows
from eulerdb.index.tree import Tree
from eulerdb.store.catalog import FeatureIndex
from eulerdb.store.reads import CollectionState

_MAX_CACHED_SCAN_LIMITS = 1000


class IndexSnapshot:
    """`changed_rows` holds the rows of both the pending inserts and the tombstones."""

    def __init__(
        self, index: FeatureIndex, state: CollectionState, tree: Tree, changed_rows: Rows
    ) -> None:
        self.index, self.space, self.tree = index, index.space, tree
        self.token, self.tombstones = state.token, state.tombstones
        self.version, self.statistics, self.stored_moments = state.trees[index.id]
        self.change_ids, self.changed_rows = state.change_ids, changed_rows
        self.pending_rows = changed_rows.take(np.isin(changed_rows.ids, state.pending_inserts))
        self.tombstone_rows = changed_rows.take(np.isin(changed_rows.ids, state.tombstones))
        self.size = tree.size + len(self.pending_rows.ids) - len(self.tombstone_rows.ids)
        self._scan_limits: dict[tuple[int, float], float] = {}

    @cached_property
    def pending_blocks(self) -> Bytes:
        return blocks.encode_pending_rows(self.space, self.pending_rows)

    @cached_property
    def moments(self) -> Array:
        added = self.tree.type.compute_moments(self.pending_rows)
        removed = self.tree.type.compute_moments(self.tombstone_rows)
        moments: Array = parse_moments(self.stored_moments) + added - removed
        return moments

    @cached_property
    def bounding_box(self) -> Floats:
        """The low and the high corner of a k-d tree and its pending rows."""
        corners = self.tree.bounds[0].reshape(2, -1)[: 2 if self.tree.size else 0]
        points = np.concatenate([corners, self.space.to_points(self.pending_rows.values)])
        return np.stack([points.min(axis=0, initial=np.inf), points.max(axis=0, initial=-np.inf)])

    @cached_property
    def standard_deviations(self) -> Doubles:
        # Release 0.1.0 stored rounded sums, which would give a constant axis a small σ.
        low, high = self.bounding_box
        return np.where(low < high, compute_deviations(self.moments, self.size), 0)

    @cached_property
    def standardizing_weights(self) -> Doubles:
        return 1 / np.where(self.standard_deviations > 0, self.standard_deviations, 1)

    @cached_property
    def axis_weights(self) -> Doubles:
        """The weights of the axes in distances, as one row."""
        is_standardized = self.space.traits.is_standardized
        return (self.standardizing_weights if is_standardized else np.ones(self.space.dim))[None]

    def get_max_scan_rows(self, k: int, recall: float) -> float:
        row_count = self._scan_limits.get((k, recall))
        if row_count is None:
            curves = self.statistics.get("calibration")
            row_count = calibration.compute_max_scan_rows(curves, self.tree.size, k, recall)
            if len(self._scan_limits) < _MAX_CACHED_SCAN_LIMITS:
                self._scan_limits[k, recall] = row_count
        return row_count
