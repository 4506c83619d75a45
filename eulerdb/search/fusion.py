"""Fusing the distances of several global features into one, which ranks look-alikes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Array, Doubles, Ints
from eulerdb.features.registry import REGISTRY
from eulerdb.store.catalog import FeatureIndex

_FUSIONS = {name: entry.fusion for name, entry in REGISTRY.items() if entry.fusion}
_LEARNED_WEIGHT = 0.7
# Query expansion moves the query towards the mean of its nearest candidates.
_EXPANSION_COUNT = 3
_EXPANSION_WEIGHT = 0.4
_BASELINE_INLIERS = 4
_INLIER_EXPONENT = 0.3


class FusedDistances(NamedTuple):
    """Two unrelated photos are about 1 apart."""

    direct: Doubles  # from the query itself
    expanded: Doubles  # from the expanded query, which ranks more reliably


def select_candidate_indexes(indexes: Sequence[FeatureIndex]) -> list[FeatureIndex]:
    """Return the indexes whose nearest neighbours are the candidates."""
    return [
        index
        for index in indexes
        if index.feature.learned or _FUSIONS[index.feature.name].supplies_candidates
    ] or list(indexes)


def fuse_distances(
    query: Mapping[str, Array], candidates: Mapping[str, Array], candidate_count: int
) -> FusedDistances:
    """Both mappings hold stored vectors by feature name, and `candidates` a row for each item."""
    built_in = {name: rows for name, rows in candidates.items() if name in _FUSIONS}
    direct, expanded = _fuse_built_in(query, built_in, candidate_count)
    learned_names = [name for name in candidates if name not in built_in]
    if not learned_names:
        return FusedDistances(direct, expanded)
    learned = np.mean(
        [_compute_cosine(query[name], candidates[name]) for name in learned_names], axis=0
    )
    if not built_in:
        return FusedDistances(learned, learned)
    return FusedDistances(direct, _LEARNED_WEIGHT * learned + (1 - _LEARNED_WEIGHT) * direct)


def discount_by_inliers(distances: Doubles, inlier_counts: Ints) -> Doubles:
    """Keypoints that agree on a homography suggest the same object or scene."""
    ratios = _BASELINE_INLIERS / np.maximum(inlier_counts, _BASELINE_INLIERS)
    return np.array(distances * ratios**_INLIER_EXPONENT)


def _fuse_built_in(
    query: Mapping[str, Array], candidates: Mapping[str, Array], candidate_count: int
) -> FusedDistances:
    if not candidates:
        return FusedDistances(np.ones(candidate_count), np.ones(candidate_count))
    scale = sum(_FUSIONS[name].weight * _FUSIONS[name].typical_distance for name in candidates)
    differences = np.hstack(
        [
            (rows - query[name].astype(np.float32)) * np.float32(_FUSIONS[name].weight / scale)
            for name, rows in candidates.items()
        ]
    )
    direct = np.abs(differences).sum(axis=1, dtype=np.float64)
    shift = _compute_expansion(differences, direct)
    return FusedDistances(direct, np.abs(differences - shift).sum(axis=1, dtype=np.float64))


def _compute_cosine(query: Array, rows: Array) -> Doubles:
    """Return the cosine distances from the expanded query."""
    units = np.vstack([query, rows], dtype=np.float64)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    expanded = units[0] + _compute_expansion(units[1:] - units[0], -units[1:] @ units[0])
    distances: Doubles = np.maximum(1 - units[1:] @ expanded / np.linalg.norm(expanded), 0)
    return distances


def _compute_expansion(differences: Array, distances: Doubles) -> Array:
    nearest = np.argsort(distances, kind="stable")[:_EXPANSION_COUNT]
    shift: Array = differences[nearest].sum(axis=0) * np.float32(_EXPANSION_WEIGHT / len(nearest))
    return shift
