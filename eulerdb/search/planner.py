"""Choosing the leaves that a query needs, and scanning them for candidates."""

import math
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles, Ints
from eulerdb.engine.reader import IndexReader
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.index import blocks, ivf, kdtree, routing
from eulerdb.index.scan import Candidates, scan_leaves
from eulerdb.search.query import VectorQuery

_NO_BLOCKS = np.frombuffer(b"", np.uint8)
_ERROR_STANDARD_DEVIATIONS = 2.5  # the margin on a distance to a lossy code
_FIRST_PASS_RECALL = 0.5  # of an exact IVF search, whose first pass only bounds the radius
_RADIUS_GROWTH = 3


class LeafPlan(NamedTuple):
    """Leaves, a lower bound on each one's distances, and the radius that they cover completely."""

    leaves: Ints
    min_distances: Doubles
    radius: float
    name: str


def plan_leaves(reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery) -> LeafPlan:
    """Return the leaves to scan first. `find_candidates` widens the plan if they do not suffice."""
    tree = snapshot.tree
    if query.plan == "cluster":
        leaves = reader.assign_leaves(snapshot, query.point[None])
        leaves = leaves[(tree.nodes["size"][leaves] > 0) & _has_cluster(snapshot, query)]
        return LeafPlan(leaves, np.zeros(len(leaves)), query.radius, "cluster")
    if query.plan == "scan":
        return _plan_full_scan(reader, snapshot, query)
    if not query.k:
        return _plan_radius(reader, snapshot, query, query.radius)
    if tree.type.is_exact:
        arguments = (tree.nodes, tree.bounds, query.point, query.weights_and_box, query.metric.p)
        while math.isnan(radius := kdtree.estimate_knn_radius(*arguments, query.k)):
            reader.assign_leaves(snapshot, query.point[None])  # loads the query's subtree
        return _plan_radius(reader, snapshot, query, radius)
    recall = query.recall if query.recall < 1 else _FIRST_PASS_RECALL
    max_scan_rows = snapshot.get_max_scan_rows(query.k, recall)
    if max_scan_rows > tree.size / 2 and query.plan != "tree":
        return _plan_full_scan(reader, snapshot, query)
    leaves, min_distances = reader.route_query(
        snapshot, ivf.probe_leaves, tree.coarse_cells, query.point, max_scan_rows
    )
    return LeafPlan(leaves, min_distances, math.inf, "probe")


def find_candidates(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery, plan: LeafPlan | None = None
) -> tuple[Candidates, bool]:
    """Return the rows that may be in the result, and whether their distances are exact."""
    plan = plan or plan_leaves(reader, snapshot, query)
    while True:
        candidates, is_exact = _scan_plan(reader, snapshot, query, plan)
        has_too_few = len(candidates.ids) < min(query.k, snapshot.size)
        if plan.name == "probe" and (has_too_few or query.recall == 1):
            radius = _get_kth_distance(candidates.upper, query.k)
        elif (
            plan.name == "tree"
            and query.k
            and plan.radius < math.inf
            and snapshot.tree.type.is_exact
        ):
            radius = _get_kth_distance(candidates.upper, query.k)
            if radius <= plan.radius:
                return candidates, is_exact
            if has_too_few:  # they give no bound, so the radius grows geometrically
                radius = _RADIUS_GROWTH * plan.radius if plan.radius else math.inf
        else:
            return candidates, is_exact
        plan = _plan_radius(reader, snapshot, query, radius)


def _has_cluster(snapshot: IndexSnapshot, query: VectorQuery) -> bool:
    """In the k-d tree of Bishnu et al., a query outside the global bounding box has no cluster."""
    if not snapshot.tree.type.is_exact:
        return True
    low, high = snapshot.bounding_box
    return bool(((low <= query.point) & (query.point <= high)).all())


def _plan_radius(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery, radius: float
) -> LeafPlan:
    routing_radius = snapshot.tree.type.to_routing_radius(radius)
    leaves, min_distances = reader.route_query(
        snapshot,
        routing.route_within,
        query.point,
        query.weights_and_box,
        query.metric.p,
        routing_radius,
    )
    return LeafPlan(leaves, min_distances, radius, "tree")


def _plan_full_scan(reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery) -> LeafPlan:
    leaves, _ = reader.route_query(
        snapshot, routing.route_within, query.point, snapshot.axis_weights, query.metric.p, math.inf
    )
    return LeafPlan(leaves, np.zeros(len(leaves)), query.radius, "scan")


def _get_kth_distance(distances: Doubles, k: int) -> float:
    if len(distances) <= k:
        return float(distances[distances.argmax()]) if len(distances) == k else math.inf
    return float(np.partition(distances, k - 1)[k - 1])


def _scan_plan(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery, plan: LeafPlan
) -> tuple[Candidates, bool]:
    tree, space, pending_blocks = snapshot.tree, snapshot.space, snapshot.pending_blocks
    if plan.name == "cluster" and len(pending_blocks):
        points = np.vstack([query.point, space.to_points(snapshot.pending_rows.values)])
        leaf_indices = reader.assign_leaves(snapshot, points)
        is_in_cluster = (leaf_indices[1:] == leaf_indices[0]) & _has_cluster(snapshot, query)
        pending_blocks = blocks.encode_pending_rows(
            space, snapshot.pending_rows.take(is_in_cluster)
        )
    reader.trace_leaves(snapshot, plan.name, plan.leaves)
    p, error_factor = query.metric.p, 1.0
    if query.recall < 1 and p <= 2:  # quantization error is spread over all dimensions
        error_factor = min(1.0, _ERROR_STANDARD_DEVIATIONS / math.sqrt(space.dim))
    radius, candidates, all_exact = query.radius, None, True
    for part, data, offsets in reader.iter_leaf_blocks(snapshot, plan.leaves):
        if candidates is not None and query.k:
            radius = min(radius, _get_kth_distance(candidates.upper, query.k))
            candidates = candidates.take(candidates.lower <= radius)
        leaves = plan.leaves[part]
        while True:
            ids, lower, upper, inline_keys, is_exact = scan_leaves(
                data, offsets, tree.nodes, tree.bounds, leaves, plan.min_distances[part],
                pending_blocks, snapshot.tombstones, query.point, query.weights_and_box,
                p, query.k, radius, error_factor,
            )  # fmt: skip
            if is_exact or not reader.cache_full_precision(snapshot, data, offsets, leaves):
                break
        scanned = Candidates(ids, lower, upper, inline_keys)
        candidates = scanned if candidates is None else candidates.concatenate(scanned)
        pending_blocks, all_exact = _NO_BLOCKS, all_exact and is_exact
    assert candidates is not None
    return candidates, all_exact
