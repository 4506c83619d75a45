"""Measuring each feature on the user's own labelled items."""

import random
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from eulerdb.errors import InputError
from eulerdb.evaluation.labels import Labels, resolve_labels
from eulerdb.features.registry import get_traits
from eulerdb.features.spec import Feature
from eulerdb.search.results import Hits
from eulerdb.store import text
from eulerdb.validation import validate_integer

_MAP_DEPTH = 100
_MAX_SCANS, _MIN_SCANS = 30, 3
_MAX_SCANNED_IMAGES = 60_000  # over all queries: a scan of keypoints takes about 0.3 ms an image
_PRECISION_TOLERANCE = 0.005  # the loss that is acceptable for dropping a feature


class Searchable(Protocol):
    @property
    def features(self) -> list[Feature]: ...

    def keys(self) -> Iterator[str]: ...

    def search(self, *, key: str, k: int, feature: Any, plan: str | None) -> Hits: ...


class Score(NamedTuple):
    """How well one feature finds the items that have the query's label.

    Attributes:
        feature: The feature's name, or "default" for all features together.
        precision: The mean fraction of the first k hits that have the label, out of as many as
            could.
        map: The mean average precision over the first 100 hits.
        recall: The fraction of a full scan's hits that the index finds.
        milliseconds: The median time of a search.

    Example:
        >>> max(photos.evaluate().scores, key=lambda score: score.precision).feature
    """

    feature: str
    precision: float
    map: float
    recall: float
    milliseconds: float


@dataclass
class Evaluation:
    """The outcome of `Collection.evaluate`.

    Attributes:
        k: The number of hits that precision was measured on.
        queries: The number of queries.
        labels: The number of distinct labels.
        scores: A `Score` for each feature, and for all of them together.
        keep: The names of the features that are worth keeping.
        kept_precision: The precision with only those features.

    Example:
        >>> evaluation = photos.evaluate("labels.csv")
        >>> smaller = db.collection("smaller", evaluation.keep)
    """

    k: int
    queries: int
    labels: int
    scores: list[Score]
    keep: list[str]
    kept_precision: float

    def to_json(self) -> dict[str, Any]:
        """Return a dict of JSON values, as `eulerdb evaluate --json` prints it.

        Example:
            >>> json.dumps(photos.evaluate().to_json())
        """
        return vars(self) | {"scores": [score._asdict() for score in self.scores]}


def compute_precision(
    rankings: Mapping[str, Sequence[str]], labels: Mapping[str, Hashable], k: int
) -> float:
    """Return the mean precision at `k`, relative to the maximum that the labels allow."""
    return float(
        np.mean(
            [
                is_relevant.sum() / max_relevant
                for is_relevant, max_relevant in _iter_relevance(rankings, labels, k)
            ]
        )
    )


def compute_map(
    rankings: Mapping[str, Sequence[str]], labels: Mapping[str, Hashable], depth: int
) -> float:
    averages = (
        (is_relevant.cumsum() / np.arange(1, len(is_relevant) + 1))[is_relevant].sum()
        / max_relevant
        for is_relevant, max_relevant in _iter_relevance(rankings, labels, depth)
    )
    return float(np.mean(list(averages)))


def _iter_relevance(
    rankings: Mapping[str, Sequence[str]], labels: Mapping[str, Hashable], k: int
) -> Iterator[tuple[Any, int]]:
    """Yield for each query which of its first `k` hits have its label, and how many could."""
    label_counts = Counter(labels.values())
    for query, keys in rankings.items():
        is_relevant = [key in labels and labels[key] == labels[query] for key in keys[:k]]
        yield np.array(is_relevant, bool), min(k, label_counts[labels[query]] - 1)


def evaluate_features(
    collection: Searchable,
    label_source: Labels | None,
    k: int,
    queries: int | Iterable[text.Key],
    progress: Callable[[int, int], object],
) -> Evaluation:
    """Each query is a stored item, which is excluded from its own hits."""
    all_keys = list(collection.keys())
    k, labels = validate_integer("k", k, 1), resolve_labels(all_keys, label_source)
    query_keys = _select_queries(labels, queries)
    features = {spec.name: spec for spec in collection.features}
    is_fused = len(features) > 1 and all(spec.from_images for spec in features.values())
    optional_names = [
        name for name, spec in features.items() if is_fused and get_traits(spec).is_optional
    ]
    steps, total = count(1), len(features) + is_fused + len(optional_names)

    def search_keys(
        feature: Any, depth: int, keys: list[str], plan: str | None = None
    ) -> dict[str, Hits]:
        return {
            key: collection.search(key=key, k=depth, feature=feature, plan=plan) for key in keys
        }

    def score_feature(feature: str | None) -> Score:
        deep_hits = search_keys(feature, max(k, _MAP_DEPTH), query_keys)
        hits_by_query, seconds = dict[str, Hits](), []
        for key in query_keys:
            start = time.perf_counter()
            hits_by_query |= search_keys(feature, k, [key])
            seconds.append(time.perf_counter() - start)
        has_keypoints = any(
            get_traits(spec).has_keypoints
            for name, spec in features.items()
            if feature in (name, None)
        )
        max_scans = (
            max(_MIN_SCANS, _MAX_SCANNED_IMAGES // len(all_keys)) if has_keypoints else _MAX_SCANS
        )
        exact_hits = search_keys(feature, k, query_keys[: min(_MAX_SCANS, max_scans)], "scan")
        recalls = [_compute_recall(hits_by_query[key], hits) for key, hits in exact_hits.items()]
        progress(next(steps), total)
        return Score(
            feature or "default",
            compute_precision(_to_rankings(hits_by_query), labels, k),
            compute_map(_to_rankings(deep_hits), labels, max(k, _MAP_DEPTH)),
            float(np.mean(recalls)),
            1000 * float(np.median(seconds)),
        )

    scores = {name: score_feature(name) for name in features}
    best = max(scores.values(), key=lambda score: score.precision)
    keep, kept_precision = [best.feature], best.precision
    if is_fused:
        best = score_feature(None)
        keep, kept_precision = list(features), best.precision
    for name in sorted(optional_names, key=lambda name: scores[name].precision):
        remaining = [other for other in keep if other != name]
        precision = (
            compute_precision(_to_rankings(search_keys(remaining, k, query_keys)), labels, k)
            if remaining
            else -1.0
        )
        if precision >= max(kept_precision, best.precision) - _PRECISION_TOLERANCE:
            keep, kept_precision = remaining, precision
        progress(next(steps), total)
    all_scores = [*scores.values(), *([best] if is_fused else [])]
    return Evaluation(
        k, len(query_keys), len(set(labels.values())), all_scores, keep, kept_precision
    )


def _select_queries(labels: Mapping[str, Hashable], queries: int | Iterable[text.Key]) -> list[str]:
    label_counts = Counter(labels.values())
    eligible_keys = sorted(key for key, label in labels.items() if label_counts[label] > 1)
    if len(label_counts) < 2 or not eligible_keys:
        raise InputError(
            f"there are {len(label_counts)} labels on {len(labels)} items, but evaluate needs "
            "two labels, and two items with the same label: put each class in a directory, "
            "or give a CSV file"
        )
    if not isinstance(queries, Iterable):
        return random.Random(0).sample(
            eligible_keys, min(validate_integer("queries", queries, 1), len(eligible_keys))
        )
    query_keys = text.normalize_keys(queries)
    if not query_keys or not set(eligible_keys).issuperset(query_keys):
        raise InputError("each query must be a key that shares its label with another")
    return query_keys


def _to_rankings(rankings: Mapping[str, Hits]) -> dict[str, list[str]]:
    return {key: hits.keys for key, hits in rankings.items()}


def _compute_recall(actual: Hits, expected: Hits) -> float:
    """Any of the items that tie with the last expected hit counts as correct."""
    is_relevant = (
        key in expected.keys or distance == expected.distances[-1]
        for key, distance in zip(actual.keys, actual.distances)
    )
    return sum(is_relevant) / len(expected) if expected else 1.0
