"""The graph of verified copies and variants. Each distinct image is searched for once."""

import math
from collections.abc import Callable, Container
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles
from eulerdb.duplicates.scope import Scope
from eulerdb.engine.reader import IndexReader
from eulerdb.errors import InputError
from eulerdb.matching.geometry import compute_area, invert_transform, transform_points
from eulerdb.matching.image import MatchImage
from eulerdb.matching.originality import estimate_originality, is_pasted
from eulerdb.matching.verification import Match, match_images
from eulerdb.relations import Relation, is_at_least
from eulerdb.search.images import ImageSearch
from eulerdb.search.query import QueryImage, fetch_query_image
from eulerdb.store import contents

type DigestPair = frozenset[bytes]

_IMAGES_PER_ROUND = 64
_INITIAL_K, _MAX_K = 10, 640
_MIN_WHOLE_SHARE = 0.85  # of an image's area
_MAX_SHRUNK_SHARE = 0.6  # of the shared region, if only a part of it agrees
_AGREEMENT_SEAM_OFFSET = 12  # thumbnail pixels; the agreeing region is only known to a cell


class EdgeEnd(NamedTuple):
    """How a match lies in one of its two images."""

    digest: bytes
    pixel_count: int
    sharpness: float  # the thumbnail's mean gradient, relative to its contrast
    box: Doubles  # the corners of the agreeing region, as fractions of the width and height
    is_partial: bool  # the other image shows only a part of this one
    is_pasted: bool  # a seam runs around the matched part
    originality: float  # the probability that this image is the unedited one


class MatchEdge(NamedTuple):
    first: EdgeEnd
    second: EdgeEnd
    relation: Relation
    score: float

    def get_ends(self, digest: bytes) -> tuple[EdgeEnd, EdgeEnd]:
        """Return the end of `digest`, and the other end."""
        return self[:2] if self.first.digest == digest else (self.second, self.first)


class MatchFinder:
    """Finds matches at least as strong as `relation`, within a collection or between two."""

    def __init__(self, scope: Scope, relation: Relation) -> None:
        self._scope, self._relation = scope, relation
        names, other_names = (
            [
                feature.name
                for feature in runner.run_read(lambda _, schema: schema.features)
                if not feature.learned
            ]
            for runner in (scope.runners[0], scope.runners[-1])
        )
        self._feature_names = [name for name in names if name in other_names]
        if not self._feature_names:
            raise InputError(f"relation={relation!r} needs a built-in feature in each collection")

    def find_edges(
        self, executor: Executor, report_progress: Callable[[int], object]
    ) -> dict[DigestPair, MatchEdge]:
        edges: dict[DigestPair, MatchEdge] = {}
        for counts in self._scope.iter_digest_counts(self._scope.runners[0], _IMAGES_PER_ROUND):
            # `edges` changes only between rounds, so that no result depends on thread timing.
            for new_edges in list(executor.map(partial(self._search_edges, edges), counts)):
                for edge in new_edges:
                    edges.setdefault(frozenset((edge.first.digest, edge.second.digest)), edge)
            report_progress(sum(counts.values()))
        return edges

    def verify_edge(self, digest: bytes, other_digest: bytes) -> MatchEdge | None:
        """Compare two stored images directly, whether or not a search has paired them."""
        first, second = self._fetch_image(digest), self._fetch_image(other_digest)
        match = match_images(first.image, second.image) if first and second else None
        if first and second and match and is_at_least(match.relation, self._relation):
            return _create_edge(first, other_digest, second.image, match)
        return None

    def _fetch_image(self, digest: bytes) -> QueryImage | None:
        def read_image(reader: IndexReader) -> QueryImage | None:
            reader.get_state()  # so that a later deletion of the item is not taken for corruption
            item_id = contents.find_oldest_item(reader.session, reader.schema, digest)
            return None if item_id is None else fetch_query_image(reader, item_id)

        return next(
            filter(None, (runner.run_search(read_image) for runner in self._scope.runners)), None
        )

    def _search_edges(self, known: Container[DigestPair], digest: bytes) -> list[MatchEdge]:
        if (query := self._fetch_image(digest)) is None:
            return []

        def read_edges(reader: IndexReader, k: int) -> list[MatchEdge]:
            indexes = [reader.schema.get_index(name) for name in self._feature_names]
            search = ImageSearch(reader, query, indexes, k)
            return [
                _create_edge(query, *verified)
                for verified in search.find_matches(
                    lambda other: frozenset((digest, other)) in known
                )
                if is_at_least(verified.match.relation, self._relation)
            ]

        # Within one collection, the copies that a search misses find each other. Between two,
        # only this search can find them, so it widens for as long as it fills up.
        runners, k = self._scope.runners, _INITIAL_K
        while True:
            edges = runners[-1].run_search(partial(read_edges, k=k))
            if len(runners) == 1 or len(edges) < k or k >= _MAX_K:
                return edges
            k *= 4


def _create_edge(query: QueryImage, digest: bytes, image: MatchImage, match: Match) -> MatchEdge:
    agreeing_polygon = transform_points(invert_transform(match.transform), match.agreeing_polygon)
    originality = (
        estimate_originality(query.image, image, match) if match.relation == "copy" else 0.5
    )
    return MatchEdge(
        _create_end(query.digest, query.image, match.first_polygon, agreeing_polygon, originality),
        _create_end(digest, image, match.second_polygon, match.agreeing_polygon, 1 - originality),
        match.relation,
        match.score,
    )


def _create_end(
    digest: bytes, image: MatchImage, shared: Doubles, agreeing: Doubles, originality: float
) -> EdgeEnd:
    is_partial = compute_area(shared) < _MIN_WHOLE_SHARE * image.area
    # Two collages with one part in common may share their whole frames, and agree in that part.
    is_shrunk = compute_area(agreeing) < _MAX_SHRUNK_SHARE * compute_area(shared)
    has_seam = (is_partial and is_pasted(image, shared)) or (
        is_shrunk and is_pasted(image, agreeing, _AGREEMENT_SEAM_OFFSET)
    )
    box = np.stack([agreeing.min(axis=0), agreeing.max(axis=0)]) / image.extent
    pixels = image.grey.pixels
    sharpness = float(np.abs(np.diff(pixels.ravel(), prepend=0)).mean() / (pixels.std() + 1))
    return EdgeEnd(digest, math.prod(image.size), sharpness, box, is_partial, has_seam, originality)
