"""Gradient-boosted decision trees, which benchmarks/train_classifier.py trains."""

import math
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from eulerdb.arrays import Array, Doubles, Floats
from eulerdb.jit import leaf_kernel
from eulerdb.matching.statistics import MatchStatistics

type MatchRelation = Literal["copy", "variant"]

MODELS_PATH = Path(__file__).with_name("models.npz")
COPY_THRESHOLD = 0.5
LEAF = -1


class TreeEnsemble(NamedTuple):
    """The nodes of all trees in preorder, so that a node's left child is the next node.

    A node whose entry in `features` is LEAF adds its entry in `values` to the log odds. Any other
    node skips `right_offsets` nodes if that feature exceeds its entry in `values`.
    """

    roots: Array
    features: Array
    values: Floats
    right_offsets: Array

    def compute_log_odds(self, row: Doubles) -> float:
        return _sum_leaves(*self, row.astype(np.float32))  # the precision of training


@leaf_kernel
def _sum_leaves(
    roots: Array, features: Array, values: Floats, right_offsets: Array, row: Floats
) -> float:
    total = 0.0
    for node in roots:
        while features[node] != LEAF:
            node += right_offsets[node] if row[features[node]] > values[node] else 1
        total += values[node]
    return total


@cache
def load_model(name: Literal["copy", "variant", "originality"]) -> TreeEnsemble:
    with np.load(MODELS_PATH) as arrays:
        return TreeEnsemble(*(arrays[f"{name}_{field}"] for field in TreeEnsemble._fields))


def to_probability(log_odds: float) -> float:
    return round((1 + math.tanh(log_odds / 2)) / 2, 3)


def classify_match(statistics: MatchStatistics) -> tuple[MatchRelation | None, float]:
    """Return the relation, None for unrelated images, and the confidence in `copy`."""
    row = statistics.to_vector()
    score = to_probability(load_model("copy").compute_log_odds(row))
    if score >= COPY_THRESHOLD:
        return "copy", score
    return "variant" if load_model("variant").compute_log_odds(row) > 0 else None, score
