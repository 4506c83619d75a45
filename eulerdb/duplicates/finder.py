"""Finding the groups of a collection, from top to bottom.

1. Contents with several items are identical files.
2. For `equivalent` and weaker, originals are compared to find the removable contents.
3. For `copy` and `variant`, each image is searched for, and the matches are clustered.
4. Each cluster of contents becomes a group of items, around the one to keep.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any

from eulerdb.duplicates.clustering import Cluster, MatchGraph
from eulerdb.duplicates.equivalents import Equivalents, find_equivalents
from eulerdb.duplicates.matches import MatchFinder
from eulerdb.duplicates.members import build_group, iter_unremovable_pairs
from eulerdb.duplicates.placement import parse_preferences
from eulerdb.duplicates.results import Groups, RetainedPair
from eulerdb.duplicates.scope import Scope
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import InputError
from eulerdb.ingest.files import PathName
from eulerdb.relations import RELATIONS, is_at_least
from eulerdb.store import contents, items

_GROUPED_RELATIONS = RELATIONS[:-1]
_PAGE_SIZE = 5000
_DIGESTS_PER_TASK = 64
_MATCHING_COST = 20  # of searching for one image, relative to reading its thumbnail


def find_groups(
    runners: list[TransactionRunner],
    relation: str,
    prefer: PathName | Iterable[PathName],
    progress: Callable[[int, int], object],
) -> Groups:
    """Group one collection, or find the groups that span two."""
    if relation not in _GROUPED_RELATIONS:
        raise InputError(
            f"unknown relation {relation!r}: choose from {', '.join(_GROUPED_RELATIONS)}"
        )
    preferred_directories = parse_preferences(prefer)
    for runner in runners:
        runner.get_image_features(runner.run_read(lambda _, schema: schema.features))
    scope = Scope(runners, preferred_directories)
    is_removable_only = is_at_least(relation, "equivalent")
    matcher = None if is_removable_only else MatchFinder(scope, relation)
    tracker = _ProgressTracker(runners, matcher is not None, progress)
    with ThreadPoolExecutor(scope.thread_count) as executor:
        try:
            repeated = _find_repeated_digests(scope)
            _load_images(scope, executor, repeated)
            equivalents = Equivalents()
            if relation != "identical":
                equivalents = find_equivalents(scope, executor, tracker.add_work)
            if matcher is None:
                clusters = _cluster_equivalents(equivalents)
            else:
                clusters = _cluster_matches(scope, executor, matcher, equivalents, tracker)
        except BaseException:
            executor.shutdown(cancel_futures=True)
            raise
    tracker.report_completion()
    clustered = {digest for centre, members in clusters for digest in (centre, *members)}
    clusters += [Cluster(digest, {}) for digest in repeated if digest not in clustered]
    groups = (build_group(scope, cluster, equivalents, is_removable_only) for cluster in clusters)
    retained_pairs = list(_iter_retained_pairs(scope, equivalents))
    for cluster in clusters if is_removable_only else ():  # other groups list such members
        retained_pairs += iter_unremovable_pairs(scope, cluster)
    return Groups(
        sorted(filter(None, groups), key=lambda group: group.keys), sorted(retained_pairs)
    )


class _ProgressTracker:
    """Reports weighted work as a number of the first collection's images."""

    def __init__(
        self,
        runners: list[TransactionRunner],
        has_matching: bool,
        progress: Callable[[int, int], object],
    ) -> None:
        counts = [runner.run_read(partial(items.count_items, where=None)) for runner in runners]
        self._image_count, self._progress, self._done = counts[0], progress, 0
        self._total = max(sum(counts) + has_matching * _MATCHING_COST * counts[0], 1)

    def add_work(self, image_count: int, cost: int = 1) -> None:
        self._done = min(self._done + image_count * cost, self._total - 1)
        self._progress(self._image_count * self._done // self._total, self._image_count)

    def report_completion(self) -> None:
        self._progress(self._image_count, self._image_count)


def _find_repeated_digests(scope: Scope) -> list[bytes]:
    """Return the digests that have several items; in two collections, those that both have."""
    runner, *others = scope.runners
    repeated = []
    for counts in scope.iter_digest_counts(runner, _PAGE_SIZE):
        for other in others:
            other_items = other.run_read(
                partial(contents.fetch_content_items, digests=list(counts))
            )
            counts = Counter(dict.fromkeys(counts, 1)) + Counter(
                item.digest for item in other_items
            )
        repeated += [digest for digest, count in counts.items() if count > 1]
    return repeated


def _load_images(scope: Scope, executor: Executor, digests: Iterable[bytes]) -> None:
    list(executor.map(scope.load_images, batched(digests, _DIGESTS_PER_TASK, strict=False)))


def _cluster_equivalents(equivalents: Equivalents) -> list[Cluster]:
    members = defaultdict(list)
    for digest, replacement in equivalents.replacements.items():
        members[replacement.keep].append(digest)
    return [Cluster(keep, dict.fromkeys(digests)) for keep, digests in members.items()]


def _cluster_matches(
    scope: Scope,
    executor: Executor,
    matcher: MatchFinder,
    equivalents: Equivalents,
    tracker: _ProgressTracker,
) -> list[Cluster]:
    edges = matcher.find_edges(executor, partial(tracker.add_work, cost=_MATCHING_COST))
    _load_images(scope, executor, {digest for pair in edges for digest in pair})
    graph = MatchGraph(
        {pair: edge for pair, edge in edges.items() if all(map(scope.get_images, pair))},
        [
            *((digest, keep) for digest, (keep, _) in equivalents.replacements.items()),
            *equivalents.retained,
        ],
        scope.cannot_link,
    )

    def rank_centre(digest: bytes) -> tuple[Any, ...]:
        image = scope.get_images(digest)[0]
        return (
            not image.can_be_kept,
            digest in equivalents.replacements,
            graph.rate_editing(digest),
            -image.item.width * image.item.height,
            not image.item.taken,  # an editor usually strips the camera's EXIF
            graph.is_degraded(digest),
            image.placement.preference,
            -image.item.size,
            image.placement,
        )

    centres = sorted(graph.neighbours, key=rank_centre)
    clusters = list(graph.iter_clusters(centres, matcher.verify_edge))
    if len(scope.runners) > 1:
        clusters += _cluster_unlisted_leaks(scope, graph, clusters, centres)
    return clusters


def _cluster_unlisted_leaks(
    scope: Scope, graph: MatchGraph, clusters: list[Cluster], ranked_digests: list[bytes]
) -> list[Cluster]:
    """Every image with a match in the other collection must be listed.

    If all its matches belong to other groups, its best match is listed a second time with it.
    """
    listed, ranks = set(), {digest: rank for rank, digest in enumerate(ranked_digests)}
    for centre, members in clusters:
        if scope.is_spanned_by([centre, *members]):
            listed |= {centre, *members}
    extra_clusters = []
    for digest in ranked_digests:
        matches = [
            other for other in graph.neighbours[digest] if scope.is_spanned_by([digest, other])
        ]
        if matches and digest not in listed:
            centre, member = sorted(
                [digest, min(matches, key=ranks.__getitem__)], key=ranks.__getitem__
            )
            extra_clusters.append(Cluster(centre, {member: graph.neighbours[centre][member]}))
            listed |= {centre, member}
    return extra_clusters


def _iter_retained_pairs(scope: Scope, equivalents: Equivalents) -> Iterator[RetainedPair]:
    for pair, reason in (equivalents.retained | equivalents.unverified).items():
        if equivalents.replacements.keys().isdisjoint(pair) and scope.is_spanned_by(pair):
            first, second = (scope.get_images(digest)[0].item.key for digest in pair)
            yield RetainedPair(first, second, reason)
