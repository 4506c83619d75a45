"""What distinguishes one kind of tree from another. kdtree.py and ivf.py implement it."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats, Ints
from eulerdb.index.distances import compute_centroid_distance
from eulerdb.index.rows import Rows
from eulerdb.index.space import VectorSpace
from eulerdb.jit import kernel


class Split(NamedTuple):
    """The child of each row, and the bounds of each child. Only a k-d tree has `axis`, `value`."""

    assignments: Ints
    bounds: Floats
    radii: Doubles
    axis: int = -1
    value: float = 0.0


class Splitter(Protocol):
    subtree_rows: int  # the target size of a subtree below the coarse quantizer
    max_leaf_rows: int

    def split_node(self, members: Ints, depth: int, is_coarse: bool) -> Split | None:
        """Split the rows `members`, or return None if they stay one leaf."""


class TreeType(ABC):
    """How a tree over `space` bounds and splits its nodes."""

    is_exact: bool  # routing is deterministic, and a k-NN search reads every leaf that may matter
    needs_calibration: bool
    max_rebuild_rows: int  # a tree up to this size is rebuilt by every compaction
    bounds_width: int

    def __init__(self, space: VectorSpace) -> None:
        self.space = space

    @abstractmethod
    def create_splitter(self, rows: Rows, tree_size: int) -> Splitter:
        """Return a splitter for `rows`, which are part of a tree of `tree_size` rows."""

    @abstractmethod
    def reset_bounds(self, bounds: Floats) -> Floats:
        """Return the bounds from which a node that has `bounds` is rebuilt, as one row."""

    @abstractmethod
    def to_routing_radius(self, radius: float) -> float:
        """Convert the metric's internal distance to the one that `route_within` takes."""

    def create_root_bounds(self, sample: Rows) -> Floats:
        """Return the bounds of a new tree's root, as one row."""
        return np.zeros((1, self.bounds_width), self.space.point_dtype)

    def has_valid_splits(self, nodes: Array) -> bool:
        return True

    def compute_moments(self, rows: Rows) -> Array:
        """Return the sum and the sum of squares of each axis whose σ the tree tracks."""
        return np.zeros((2, 0), object)


@kernel
def expand_bounds(points: Floats, node_indices: Ints, bounds: Floats, radii: Doubles) -> None:
    """Expand the box or the ball of node `node_indices[i]` until it contains `points[i]`."""
    dim = points.shape[1]
    for row in range(len(points)):
        node = node_indices[row]
        if bounds.shape[1] == dim:
            distance = math.sqrt(compute_centroid_distance(bounds, node, points[row]))
            radii[node] = max(radii[node], distance)
        else:
            for axis in range(dim):
                bounds[node, axis] = min(bounds[node, axis], points[row, axis])
                bounds[node, dim + axis] = max(bounds[node, dim + axis], points[row, axis])


def fit_bounds(
    space: VectorSpace, values: Array, members: Ints, node_indices: Ints, bounds: Floats
) -> Doubles:
    """Expand `bounds` over `values[members]`, a chunk at a time. Return the nodes' radii."""
    radii = np.zeros(len(bounds))
    for chunk, chunk_nodes in zip(space.split_rows(members), space.split_rows(node_indices)):
        expand_bounds(space.to_points(values.take(chunk, axis=0)), chunk_nodes, bounds, radii)
    return radii
