"""The default search for an image: identical files, copies, variants, then look-alikes."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import NO_IDS, Doubles, Ints
from eulerdb.engine.reader import IndexReader
from eulerdb.features.keypoints import BinaryKeypoints, unpack_keypoints
from eulerdb.features.registry import MAX_KEYPOINTS
from eulerdb.matching.alignment import Alignment, align_keypoints
from eulerdb.matching.verification import verify_pair
from eulerdb.search import fusion, voting
from eulerdb.search.executor import (
    NO_LIMIT,
    ItemsById,
    create_identical_hit,
    find_nearest_ids,
    list_identical,
)
from eulerdb.search.query import NO_KEYPOINTS, QueryImage, VectorQuery, decode_preview
from eulerdb.search.ranking import VerifiedMatch, rank_copies
from eulerdb.search.results import Hit, Hits
from eulerdb.store.catalog import FeatureIndex, StaleSnapshotError
from eulerdb.store.filters import Filter
from eulerdb.store.items import ItemRow

_CANDIDATES_PER_FEATURE = 40
_VERIFICATION_BATCH = 10
_MIN_MATCHES_TO_CONTINUE = 3  # of a batch, for the next batch to be verified
_MAX_VERIFIED = 1000
_LOOK_ALIKES_TO_VERIFY = 4
_FILTERED_VOTE_FACTOR = 20  # how many more voted items are looked up under a filter
# The fused distance of a resized copy is below the first; or, if it is tiny or plain, the second.
_MAX_RESIZE_DISTANCE, _MAX_PLAIN_RESIZE_DISTANCE = 0.15, 0.6
_MAX_TINY_SIDE = 64
_UNMATCHED_DISTANCE = 2.0  # of an item without votes, in a search by keypoints alone


class _Candidates(NamedTuple):
    """The items that match the filter, and those among them that got votes, best first."""

    ids: Ints
    distances: fusion.FusedDistances
    items: ItemsById
    voted: list[tuple[int, bool]]  # with whether the mirrored query voted


class ImageSearch:
    def __init__(
        self,
        reader: IndexReader,
        query: QueryImage,
        indexes: Collection[FeatureIndex],
        k: int = 10,
        recall: float = 0.95,
        plan: str = "auto",
        where: Filter | None = None,
    ) -> None:
        self._reader, self._query, self._any_index = reader, query, next(iter(indexes))
        self._k, self._recall, self._plan, self._where = k, recall, plan, where
        self._global_indexes = [index for index in indexes if not index.space.traits.has_keypoints]
        self._keypoint_index = next((i for i in indexes if i not in self._global_indexes), None)
        self._inlier_counts: dict[int, int] = {}

    def find_hits(self) -> Hits:
        candidates = self._collect_candidates(max(_CANDIDATES_PER_FEATURE, self._k))
        matches = self._verify_candidates(candidates, lambda digest: False)
        items = {id_: item for id_, item in candidates.items.items() if item}
        frame = (0, 0, *self._query.image.size)
        hits = [create_identical_hit(item, frame) for item in list_identical(candidates.items)]
        copies = {
            id_: verified for id_, verified in matches.items() if verified.match.relation == "copy"
        }
        for distance, item_id in rank_copies(self._query.image, copies):
            hits.append(self._build_match_hit(items[item_id], distance, copies[item_id]))
        distance = 1.0
        for item_id, fused_distance in self._rank_look_alikes(candidates, list(matches)):
            item = items[item_id]
            if len(hits) < self._k and item_id not in copies and not item.is_identical:
                distance = max(distance, 1 + fused_distance)  # variants precede nearer look-alikes
                hits.append(
                    self._build_match_hit(item, distance, matches[item_id])
                    if item_id in matches
                    else Hit(item.key, distance, False, None, item.metadata)
                )
        if len(hits) < self._k and not self._global_indexes:
            hits += self._find_unmatched_hits(candidates)
        return Hits.from_list(hits[: self._k])

    def find_matches(self, is_known: Callable[[bytes], bool]) -> list[VerifiedMatch]:
        """Return the copies and variants, except those whose digest `is_known` to the caller."""
        return list(self._verify_candidates(self._collect_candidates(self._k), is_known).values())

    def _collect_candidates(self, count_per_feature: int) -> _Candidates:
        reader, query = self._reader, self._query
        nearest_ids = [
            self._find_nearest(index, count_per_feature)
            for index in fusion.select_candidate_indexes(self._global_indexes)
        ]
        voted_ids, is_mirrored = NO_IDS, NO_IDS
        if self._keypoint_index and len(query.image.keypoints.codes):
            snapshot = reader.get_snapshot(self._keypoint_index)
            voted_ids, is_mirrored = voting.rank_by_votes(
                reader, snapshot, query.image.keypoints, self._k, self._plan == "scan"
            )
        max_voted = (
            2 * max(_VERIFICATION_BATCH, self._k) * (_FILTERED_VOTE_FACTOR if self._where else 1)
        )
        voted_ids = voted_ids[:max_voted]
        ids = np.unique(np.concatenate([voted_ids, *nearest_ids]))
        items, _ = reader.fetch_items(self._any_index, ids, self._where, query.digest, self._k)
        ids = np.array([id_ for id_ in ids.tolist() if items[id_]], np.int64)
        if not len(ids):
            return _Candidates(ids, fusion.FusedDistances(np.empty(0), np.empty(0)), items, [])
        vectors = reader.fetch_vectors_by_feature(self._global_indexes, ids)
        stored = {name: rows.stored for name, rows in vectors.items()}
        voted = list(zip(voted_ids.tolist(), map(bool, is_mirrored.tolist())))
        return _Candidates(
            ids, fusion.fuse_distances(query.vectors, stored, len(ids)), items, voted
        )

    def _find_nearest(self, index: FeatureIndex, count: int) -> Ints:
        snapshot, space = self._reader.get_snapshot(index), index.space
        query = VectorQuery(
            space.to_query(self._query.vectors[index.feature.name]),
            snapshot.axis_weights,
            space.metric,
            min(count, snapshot.size + 1),
            recall=self._recall,
            plan=self._plan,
            where=self._where,
        )
        return find_nearest_ids(self._reader, snapshot, query)

    def _verify_candidates(
        self, candidates: _Candidates, is_known: Callable[[bytes], bool]
    ) -> dict[int, VerifiedMatch]:
        """Verify the voted items a batch at a time, for as long as copies keep coming."""
        ids, distances = candidates.ids.tolist(), candidates.distances.direct
        edited_ids = {
            id_ for id_ in ids if (item := candidates.items[id_]) and not item.is_identical
        }
        queue = [pair for pair in candidates.voted if pair[0] in edited_ids]
        nearest_rows = [
            row for row in np.argsort(distances, kind="stable").tolist() if ids[row] in edited_ids
        ]
        image = self._query.image
        is_detailed = (
            len(image.keypoints.codes) > MAX_KEYPOINTS // 2 and min(image.size) > _MAX_TINY_SIDE
        )
        max_distance = _MAX_RESIZE_DISTANCE if is_detailed else _MAX_PLAIN_RESIZE_DISTANCE
        resize_ids = {ids[row] for row in nearest_rows[: self._k] if distances[row] < max_distance}
        batch = queue[:_VERIFICATION_BATCH]
        batch += [(ids[row], False) for row in nearest_rows[:_LOOK_ALIKES_TO_VERIFY]]
        matches: dict[int, VerifiedMatch] = {}
        for start in range(_VERIFICATION_BATCH, _MAX_VERIFIED, _VERIFICATION_BATCH):
            unmatched = [pair for pair in dict.fromkeys(batch) if pair[0] not in matches]
            new_matches = self._verify_batch(unmatched, resize_ids, is_known)
            matches |= new_matches
            batch, resize_ids = queue[start : start + _VERIFICATION_BATCH], set()
            # Variants justify another batch only until there are k matches.
            needs_any_match = len(matches) < self._k
            count = sum(
                needs_any_match or new.match.relation == "copy" for new in new_matches.values()
            )
            if count < _MIN_MATCHES_TO_CONTINUE or not batch:
                break
        return matches

    def _verify_batch(
        self, batch: list[tuple[int, bool]], resize_ids: set[int], is_known: Callable[[bytes], bool]
    ) -> dict[int, VerifiedMatch]:
        """`batch` pairs items with whether to mirror the query. `resize_ids` need no keypoints."""
        query, stored_keypoints = self._query.image, self._fetch_keypoints(batch)
        alignments: dict[int, list[Alignment]] = {id_: [] for id_ in sorted(resize_ids)}
        for item_id, is_mirrored in batch if stored_keypoints else ():
            for alignment in align_keypoints(
                query.keypoints, stored_keypoints[item_id], is_mirrored
            ):
                inlier_count = max(self._inlier_counts.get(item_id, 0), alignment.inlier_count)
                self._inlier_counts[item_id] = inlier_count
                alignments.setdefault(item_id, []).append(alignment)
        matches = {}
        for item_id, preview in self._reader.fetch_previews(list(alignments)).items():
            if is_known(preview.digest):
                continue
            image = decode_preview(preview, stored_keypoints.get(item_id, NO_KEYPOINTS))
            if match := verify_pair(
                query, image, alignments[item_id], try_resized=item_id in resize_ids
            ):
                matches[item_id] = VerifiedMatch(preview.digest, image, match)
        return matches

    def _fetch_keypoints(self, batch: list[tuple[int, bool]]) -> dict[int, BinaryKeypoints]:
        if self._keypoint_index is None or not batch:
            return {}
        ids = np.unique([item_id for item_id, _ in batch])
        vectors = self._reader.fetch_vectors(self._keypoint_index, ids)
        frames, codes = unpack_keypoints(vectors.stored)
        parts = (slice(*vectors.ids.searchsorted([id_, id_ + 1])) for id_ in ids)
        return {
            id_: BinaryKeypoints(frames[part], codes[part])
            for id_, part in zip(ids.tolist(), parts)
        }

    def _build_match_hit(self, item: ItemRow, distance: float, verified: VerifiedMatch) -> Hit:
        match = verified.match
        return Hit(
            item.key,
            distance,
            match.relation == "copy",
            verified.image.compute_region(match.second_polygon),
            item.metadata,
            self._query.image.compute_region(match.first_polygon),
            match.mirrored,
            match.rotation,
            match.relation,
            match.score,
        )

    def _rank_look_alikes(
        self, candidates: _Candidates, matched_ids: list[int]
    ) -> list[tuple[int, float]]:
        """Return all candidates with their fused distances, the verified matches first."""
        inlier_counts = np.array(
            [self._inlier_counts.get(id_, 0) for id_ in candidates.ids.tolist()]
        )
        distances: Doubles = fusion.discount_by_inliers(
            candidates.distances.expanded, inlier_counts
        )
        order = np.lexsort((distances, ~np.isin(candidates.ids, matched_ids)))
        return list(zip(candidates.ids[order].tolist(), distances[order].tolist()))

    def _find_unmatched_hits(self, candidates: _Candidates) -> list[Hit]:
        """Return the oldest items that match the filter and were not candidates."""
        reader = self._reader
        ids = reader.fetch_matching_ids(self._where, min(self._k, NO_LIMIT), oldest_first=True)
        ids = np.setdiff1d(ids, np.fromiter(candidates.items, np.int64))
        items, _ = reader.fetch_items(self._any_index, ids, self._where)
        hits = [
            Hit(item.key, _UNMATCHED_DISTANCE, False, None, item.metadata)
            for item_id in ids.tolist()
            if (item := items[item_id])
        ]
        if len(hits) < len(ids):  # an item's metadata changed between the two statements
            raise StaleSnapshotError
        return hits
