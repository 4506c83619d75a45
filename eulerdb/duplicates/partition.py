"""From candidate pairs to groups in which every member is removable in favour of `keep`.

Each content is compared with the few most similar keepers so far. It joins one that covers it, or
becomes a keeper and displaces those that it covers. Equivalence is not transitive, so the members
of a displaced keeper are compared again at the end. The number of comparisons is linear.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from eulerdb.duplicates.keeper import Verdict, compare_originals, join_phrases
from eulerdb.duplicates.keeper_index import KeeperIndex
from eulerdb.errors import ImageError
from eulerdb.media.limits import WeightedSemaphore
from eulerdb.media.originals import DecodedOriginal, decode_original
from eulerdb.relations import Relation

type DigestPair = tuple[bytes, bytes]

MAX_CACHE_BYTES = 512 * 2**20
_CACHE_BYTES_PER_PIXEL = 5
_MAX_FAILED_COMPARISONS = 5  # of one content with keepers, from the most similar down
_COMPARISON_BYTES_PER_PIXEL = 9  # an original, and its rendering on a background or in sRGB
_SEPARATED = "They show the same picture, but other files or marks keep them in separate groups."
_comparison_memory = WeightedSemaphore(2**30)


@dataclass(frozen=True)
class RemovableMember:
    digest: bytes
    reason: str


@dataclass(frozen=True)
class EquivalenceGroup:
    keep: bytes
    reason: str
    members: list[RemovableMember]  # without `keep`


@dataclass(frozen=True)
class RetainedPair:
    """Two contents that show the same picture, and both stay."""

    first: bytes
    second: bytes
    relation: Relation
    reason: str


@dataclass(frozen=True)
class EquivalenceResult:
    groups: list[EquivalenceGroup]
    retained_pairs: list[RetainedPair]
    unreadable: list[bytes]


def partition_equivalents(
    candidate_pairs: Iterable[DigestPair],
    read_original: Callable[[bytes], bytes | None],
    priority: Callable[[bytes], Any] = bytes,
    cannot_link: Iterable[DigestPair] = (),
    max_cache_bytes: int = MAX_CACHE_BYTES,
) -> EquivalenceResult:
    """Group the contents in `candidate_pairs`. The result does not depend on the pairs' order.

    Any two contents of one connected component may be grouped, unless they are in `cannot_link`.
    `read_original(digest)` returns the file's bytes, or None if it is missing or has changed.
    Among interchangeable contents, the one with the lowest `priority(digest)` is kept.
    Decoded originals are cached up to `max_cache_bytes`; the two in use are always held.
    """
    exclusions = _build_adjacency(cannot_link)
    result = EquivalenceResult([], [], [])
    for digests in _iter_components(_build_adjacency(candidate_pairs)):
        cache = _OriginalCache(read_original, max_cache_bytes)
        partitioner = _Partitioner(cache, priority, exclusions)
        partitioner.assign_all(digests)
        result.groups.extend(partitioner.iter_groups())
        result.retained_pairs.extend(partitioner.iter_retained_pairs())
        result.unreadable.extend(sorted(cache.unreadable))
    return result


def reserve_memory(pixel_counts: list[int]) -> AbstractContextManager[None]:
    """Block until other threads leave room to compare the two largest of some originals."""
    return _comparison_memory.acquire(sum(sorted(pixel_counts)[-2:]) * _COMPARISON_BYTES_PER_PIXEL)


def _build_adjacency(pairs: Iterable[DigestPair]) -> defaultdict[bytes, set[bytes]]:
    neighbours = defaultdict(set)
    for first, second in pairs:
        neighbours[first].add(second)
        neighbours[second].add(first)
    return neighbours


def _iter_components(neighbours: dict[bytes, set[bytes]]) -> Iterator[list[bytes]]:
    """Yield each component in depth-first order, in which neighbours tend to be still cached."""
    visited = set()
    for root in sorted(neighbours):
        component, stack = [], [root]
        while stack:
            if (digest := stack.pop()) not in visited:
                visited.add(digest)
                component.append(digest)
                stack += sorted(neighbours[digest] - visited)
        if len(component) > 1:
            yield component


class _OriginalCache:
    """A least-recently-used cache of decoded originals."""

    def __init__(self, read_original: Callable[[bytes], bytes | None], max_bytes: int) -> None:
        self.unreadable: set[bytes] = set()
        self._read_original = read_original
        self._free_bytes = max_bytes
        self._originals: OrderedDict[bytes, DecodedOriginal] = OrderedDict()

    def load_original(self, digest: bytes) -> DecodedOriginal | None:
        if digest in self._originals:
            self._originals.move_to_end(digest)
            return self._originals[digest]
        try:
            data = None if digest in self.unreadable else self._read_original(digest)
            original = None if data is None else decode_original(data)
        except OSError, ImageError:
            original = None
        if original is None:
            self.unreadable.add(digest)
            return None
        self._originals[digest] = original
        self._free_bytes -= _estimate_bytes(original)
        while self._free_bytes < 0 and len(self._originals) > 2:
            self._free_bytes += _estimate_bytes(self._originals.popitem(last=False)[1])
        return original


def _estimate_bytes(original: DecodedOriginal) -> int:
    return original.size[0] * original.size[1] * _CACHE_BYTES_PER_PIXEL


class _Partitioner:
    def __init__(
        self,
        cache: _OriginalCache,
        priority: Callable[[bytes], Any],
        exclusions: defaultdict[bytes, set[bytes]],
    ) -> None:
        self._cache, self._priority, self._exclusions = cache, priority, exclusions
        self._index: KeeperIndex | None = None
        self._verdicts: dict[DigestPair, Verdict] = {}
        self._members: dict[bytes, dict[bytes, Verdict]] = {}  # by keeper
        self._orphans: list[bytes] = []  # the members of displaced keepers

    def assign_all(self, digests: list[bytes]) -> None:
        self._index = KeeperIndex() if len(digests) > 2 else None  # a pair needs no ranking
        for digest in digests:
            if (original := self._cache.load_original(digest)) is not None:
                if self._index is not None:
                    self._index.add_content(digest, original)
                self._assign_content(digest, may_orphan=True)
        # Creating no further orphans guarantees an end, even if verdicts form a cycle.
        for digest in self._orphans:
            self._assign_content(digest, may_orphan=False)

    def iter_groups(self) -> Iterator[EquivalenceGroup]:
        for keep, verdicts in sorted(self._members.items()):
            if not verdicts or keep in self._cache.unreadable:
                continue
            members = sorted(verdicts.items())
            reasons = sorted({text for _, verdict in members for text in verdict.keep_reasons})
            yield EquivalenceGroup(
                keep,
                f"It {join_phrases(reasons or ['is the preferred one of equal files'])}.",
                [RemovableMember(digest, verdict.reason) for digest, verdict in members],
            )

    def iter_retained_pairs(self) -> Iterator[RetainedPair]:
        for (first, second), verdict in sorted(self._verdicts.items()):
            if verdict.relation and first in self._members and second in self._members:
                is_decided = verdict.is_first_removable or verdict.is_second_removable
                reason = _SEPARATED if is_decided else verdict.reason
                yield RetainedPair(first, second, verdict.relation, reason)

    def _assign_content(self, digest: bytes, *, may_orphan: bool) -> None:
        covered: dict[bytes, Verdict] = {}
        failure_count = 0
        for keeper in self._rank_keepers(digest):
            verdict = self._compare_contents(digest, keeper)
            excluded = self._exclusions[digest]
            if verdict.is_first_removable and excluded.isdisjoint(self._members[keeper]):
                self._members[keeper][digest] = verdict
                return
            if (
                verdict.is_second_removable
                and (may_orphan or not self._members[keeper])
                and self._exclusions[keeper].isdisjoint(covered)
            ):
                covered[keeper] = verdict
            elif (failure_count := failure_count + 1) == _MAX_FAILED_COMPARISONS:
                break
        for keeper in covered:
            self._orphans += self._members.pop(keeper)
        self._members[digest] = covered
        if self._index is not None:
            self._index.replace_keepers(covered, digest)

    def _rank_keepers(self, digest: bytes) -> Iterator[bytes]:
        keepers = self._members if self._index is None else self._index.rank_keepers(digest)
        return (keeper for keeper in keepers if keeper not in self._exclusions[digest])

    def _compare_contents(self, digest: bytes, keeper: bytes) -> Verdict:
        """Return the verdict with `digest` as the first file, and with any tie broken."""
        pair = min(digest, keeper), max(digest, keeper)
        if pair not in self._verdicts:
            first, second = map(self._cache.load_original, pair)
            if first is None or second is None:
                return Verdict(None, "An original cannot be read.")
            self._verdicts[pair] = compare_originals(first, second)
        verdict = self._verdicts[pair]
        is_removable = dict(zip(pair, (verdict.is_first_removable, verdict.is_second_removable)))
        if all(is_removable.values()):
            is_removable[min(pair, key=self._priority)] = False
        return replace(
            verdict,
            is_first_removable=is_removable[digest],
            is_second_removable=is_removable[keeper],
        )
