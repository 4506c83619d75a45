"""Range search: every item in a box or a ball."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from eulerdb.arrays import Doubles, Floats
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.errors import InputError
from eulerdb.features.spec import MAX_KDTREE_DIM
from eulerdb.index.metrics import Metric
from eulerdb.index.space import MAX_MAGNITUDE
from eulerdb.search.executor import execute_query
from eulerdb.search.options import SearchOptions
from eulerdb.search.planner import find_candidates
from eulerdb.search.query import QueryInput, VectorQuery
from eulerdb.search.results import Hits
from eulerdb.validation import validate_number

_MAX_EXTENTS = {"alpha": 1e9, "fraction": 1, "radius": math.inf}
_CHEBYSHEV = Metric(math.inf)


def search_range(
    reader: IndexReader, options: SearchOptions, source: QueryInput | None, extents: dict[str, Any]
) -> Hits:
    """`extents` holds alpha, fraction, box and radius, of which exactly one is not None."""
    requested = [(name, value) for name, value in extents.items() if value is not None]
    if len(requested) != 1:
        raise InputError(f"a range search takes exactly one of {', '.join(extents)}")
    ((kind, extent),) = requested
    index = reader.schema.get_index(options.feature)
    space = index.space
    if space.traits.has_keypoints or len(options.feature_list) > 1:
        raise InputError("a range search takes one feature, other than 'sift'")
    if kind != "radius" and not (index.tree_type.is_exact and space.metric.is_plain_lp):
        raise InputError(
            f"a box needs at most {MAX_KDTREE_DIM} dimensions and an Lp metric: "
            f"search feature {index.feature.name!r} by radius"
        )
    if kind == "box":
        corners = _parse_box(extent, space.dim)
    else:
        extent = validate_number(kind, extent, 0, _MAX_EXTENTS[kind])
    if source is None and kind != "box":
        raise InputError(f"a range search by {kind} needs a query")
    point, digest = source.to_point(space) if source else (_compute_box_centre(corners), None)

    snapshot = reader.get_snapshot(index)
    reader.prefetch_token()
    query = VectorQuery(
        point,
        snapshot.axis_weights,
        space.metric,
        plan=options.plan,
        where=options.where,
        digest=digest,
    )
    if kind == "radius":
        query.radius = space.metric.to_internal_distance(extent)
        return execute_query(reader, snapshot, query)
    if kind == "alpha":
        half_widths = 2 * math.sqrt(3) * extent * snapshot.standard_deviations  # δ of Bishnu et al.
        corners = np.stack([point - half_widths, point + half_widths])
    elif kind == "fraction":
        corners = _find_box_for_fraction(reader, snapshot, query, extent)
    query.weights_and_box = np.concatenate([snapshot.axis_weights, corners])
    hits = execute_query(reader, snapshot, query)
    hits.box = list(zip(*corners.tolist()))
    return hits


def _parse_box(box: Any, dim: int) -> Doubles:
    """Return the low and the high corner, from one (low, high) pair for each axis."""
    try:
        corners = np.array(box, np.float64).T
    except TypeError, ValueError:
        corners = np.empty(0)
    if corners.shape != (2, dim) or not (corners[0] <= corners[1]).all():
        raise InputError(f"a box is {dim} pairs of (low, high), one for each axis")
    # Vectors were rounded to float32, so an edge at a vector's value must be rounded alike.
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(corners.astype(np.float32), np.float64)


def _compute_box_centre(corners: Doubles) -> Floats:
    """Along an unbounded axis, the centre is the point nearest to zero."""
    low, high = corners.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    is_bounded = np.isfinite(corners).all(axis=0)
    return np.array(np.where(is_bounded, (low + high) / 2, np.clip(0, low, high)), np.float32)


def _find_box_for_fraction(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery, fraction: float
) -> Doubles:
    """Return the smallest box, with sides proportional to σ, that holds `fraction` of the items."""
    k, weights = math.ceil(round(fraction * snapshot.size, 9)), snapshot.standardizing_weights
    half_widths = np.zeros(snapshot.space.dim)
    if k:
        knn = replace(query, weights_and_box=weights[None], metric=_CHEBYSHEV, k=k, plan="auto")
        distances = find_candidates(reader, snapshot, knn)[0].upper
        half_widths = np.partition(distances, k - 1)[k - 1] * (1 + 1e-12) / weights
    return np.stack([query.point - half_widths, query.point + half_widths])
