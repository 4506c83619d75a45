"""Star clustering of the match graph: each member of a cluster matches its centre directly."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from eulerdb.duplicates.matches import DigestPair, EdgeEnd, MatchEdge

_MIN_SAME_PART_OVERLAP = 0.5  # of the smaller of two matched regions
_MAX_EDITED_ORIGINALITY = 0.2
_MAX_DEGRADED_ORIGINALITY = 0.35
_MAX_BLURRED_SHARPNESS = 0.7  # relative to the other image's
# A plain reduction looks sharper than its source at thumbnail size, so it needs stronger evidence.
_MAX_EDITED_ORIGINALITY_IF_LARGER = 0.02
_UNEDITED, _EDITED, _EMBEDDING = range(3)


class DisjointSet[Element]:
    def __init__(self) -> None:
        self._parents: dict[Element, Element] = {}

    def find_root(self, element: Element) -> Element:
        parents = self._parents
        while (parent := parents.setdefault(element, element)) != element:
            parents[element], element = parents[parent], parent
        return element

    def merge_sets(self, first: Element, second: Element) -> None:
        self._parents[self.find_root(second)] = self.find_root(first)

    def list_sets(self) -> list[list[Element]]:
        sets = defaultdict(list)
        for element in list(self._parents):
            sets[self.find_root(element)].append(element)
        return list(sets.values())


class Cluster(NamedTuple):
    """The edge of a member is None if it is equivalent to the centre."""

    centre: bytes
    members: dict[bytes, MatchEdge | None]


class MatchGraph:
    """Edges between digests. A collage is linked only to its own copies, never to its parts."""

    def __init__(
        self,
        edges: Mapping[DigestPair, MatchEdge],
        equivalent_pairs: Iterable[tuple[bytes, bytes]],
        cannot_link: Iterable[tuple[bytes, bytes]],
    ) -> None:
        self._collages = _find_collages(edges.values())
        self._verified_pairs = set(edges)
        self.neighbours: dict[bytes, dict[bytes, MatchEdge | None]] = defaultdict(dict)
        self._excluded: dict[bytes, set[bytes]] = defaultdict(set)
        for first, second in cannot_link:
            self._excluded[first].add(second)
            self._excluded[second].add(first)
        for edge in filter(self._is_usable, edges.values()):
            self._add_edge(edge.first.digest, edge.second.digest, edge)
        for first, second in equivalent_pairs:
            self._add_edge(first, second, None)

    def rate_editing(self, digest: bytes) -> int:
        """Return 0 if unedited, 1 for a crop or an edit, 2 for a frame around another."""
        rating = _UNEDITED
        for end, other in self._iter_copy_ends(digest):
            if end.is_partial and end.originality < 0.5:
                return _EMBEDDING
            is_crop = other.is_partial and not end.is_partial and other.originality >= 0.5
            is_larger = end.pixel_count > other.pixel_count
            limit = _MAX_EDITED_ORIGINALITY_IF_LARGER if is_larger else _MAX_EDITED_ORIGINALITY
            if is_crop or end.originality < limit:
                rating = _EDITED
        return rating

    def is_degraded(self, digest: bytes) -> bool:
        """Whether a copy of the same size is probably closer to the original."""
        return any(
            end.pixel_count == other.pixel_count and _is_worse(end, other)
            for end, other in self._iter_copy_ends(digest)
        )

    def iter_clusters(
        self, centres: Iterable[bytes], verify_edge: Callable[[bytes, bytes], MatchEdge | None]
    ) -> Iterator[Cluster]:
        """Give each centre, in order, the unassigned digests that match it.

        A search finds only so many of an image's copies. So the neighbours of members are
        candidates too, and `verify_edge` compares each with the centre.
        """
        assigned: set[bytes] = set()
        for centre in centres:
            if centre in assigned:
                continue
            cluster, direct = Cluster(centre, {}), self.neighbours[centre]
            queue, visited = deque(sorted(direct)), {centre, *direct}
            excluded = set(self._excluded[centre])
            while queue:
                if (digest := queue.popleft()) in assigned or digest in excluded:
                    continue
                edge = direct.get(digest)
                if digest not in direct:
                    is_verified = frozenset((centre, digest)) in self._verified_pairs
                    edge = None if is_verified else verify_edge(centre, digest)
                    if edge is None or not self._is_usable(edge):
                        continue
                cluster.members[digest] = edge
                excluded |= self._excluded[digest]
                queue += sorted(self.neighbours[digest].keys() - visited)
                visited |= self.neighbours[digest].keys()
            if cluster.members:
                assigned |= {centre, *cluster.members}
                yield cluster

    def _iter_copy_ends(self, digest: bytes) -> Iterator[tuple[EdgeEnd, EdgeEnd]]:
        edges = filter(None, self.neighbours[digest].values())
        return (edge.get_ends(digest) for edge in edges if edge.relation == "copy")

    def _add_edge(self, first: bytes, second: bytes, edge: MatchEdge | None) -> None:
        if second not in self._excluded[first]:
            self.neighbours[first][second] = self.neighbours[second][first] = edge

    def _is_usable(self, edge: MatchEdge) -> bool:
        return not any(
            end.digest in self._collages and (end.is_partial or end.is_pasted) for end in edge[:2]
        )


def _is_worse(end: EdgeEnd, other: EdgeEnd) -> bool:
    """Where the model is undecided, a clear loss of sharpness decides."""
    if min(end.originality, other.originality) < _MAX_DEGRADED_ORIGINALITY:
        return end.originality < other.originality
    return end.sharpness < _MAX_BLURRED_SHARPNESS * other.sharpness


def _find_collages(edges: Iterable[MatchEdge]) -> set[bytes]:
    parts = defaultdict(list)
    for end in (end for edge in edges if edge.relation == "copy" for end in edge[:2]):
        if end.is_partial or end.is_pasted:
            parts[end.digest].append(end)
    return {digest for digest, ends in parts.items() if _is_collage(ends)}


def _is_collage(parts: list[EdgeEnd]) -> bool:
    """A collage has a pasted part, and other images match regions of it that do not overlap."""
    if not any(part.is_pasted for part in parts):
        return False
    boxes, regions = np.array([part.box for part in parts]), DisjointSet[int]()
    areas = (boxes[:, 1] - boxes[:, 0]).prod(axis=1)
    for index, (low, high) in enumerate(boxes):
        overlaps = (
            (np.minimum(high, boxes[:, 1]) - np.maximum(low, boxes[:, 0])).clip(0).prod(axis=1)
        )
        is_same_part = overlaps >= _MIN_SAME_PART_OVERLAP * np.minimum(areas, areas[index])
        for other in np.flatnonzero(is_same_part).tolist():
            regions.merge_sets(index, other)
    return len(regions.list_sets()) > 1
