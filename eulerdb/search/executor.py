"""From candidates to hits: re-ranking by exact distance, looking up items, and filtering."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import NO_IDS, Bytes, Doubles, Ints
from eulerdb.engine.reader import IndexReader, split_item_ids
from eulerdb.engine.snapshot import IndexSnapshot
from eulerdb.index.scan import Candidates, select_top_k
from eulerdb.search.planner import find_candidates, plan_leaves
from eulerdb.search.query import VectorQuery
from eulerdb.search.results import Hit, Hits, Region
from eulerdb.store import text
from eulerdb.store.catalog import StaleSnapshotError
from eulerdb.store.items import ItemRow, StoredVectors

ItemsById = dict[int, ItemRow | None]  # None for an item that does not match the filter

NO_LIMIT = 2**62
_QUERIES_PER_BATCH = 32
_MIN_BATCH_CACHE_BYTES = 64 * 2**20
_TREE_ROW_COST = 4  # of a candidate from the tree, relative to a row that pre-filtering ranks
_EXTRA_FILTER_CANDIDATES = 8
_FILTER_WIDENING_MARGIN = 1.5


class RankedRows(NamedTuple):
    """Rows in their final order. `joined_keys` are their inline keys, joined by NUL."""

    ids: Ints
    distances: Doubles
    joined_keys: Bytes
    has_all_keys: bool


def execute_query(reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery) -> Hits:
    return _build_hits(query, *_rank_query(reader, snapshot, query))


def execute_queries(
    reader: IndexReader, snapshot: IndexSnapshot, queries: Sequence[VectorQuery]
) -> list[Hits]:
    """Queries that differ only in their points share their statements."""
    if any(query.where is not None or query.digest is not None for query in queries):
        return [execute_query(reader, snapshot, query) for query in queries]
    reader.reserve_leaf_cache(_MIN_BATCH_CACHE_BYTES)
    results = []
    for start in range(0, len(queries), _QUERIES_PER_BATCH):
        batch = queries[start : start + _QUERIES_PER_BATCH]
        plans = [plan_leaves(reader, snapshot, query) for query in batch]
        reader.preload_leaves(snapshot, np.concatenate([plan.leaves for plan in plans]))
        scans = [find_candidates(reader, snapshot, *pair) for pair in zip(batch, plans)]
        rankings, items = _rerank_candidates(reader, snapshot, batch, scans)
        results += [_build_hits(query, ranked, items) for query, ranked in zip(batch, rankings)]
    return results


def find_nearest_ids(reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery) -> Ints:
    """Return the ids of the nearest items, looking them up only if a filter requires it."""
    if query.where is None:
        candidates, _ = find_candidates(reader, snapshot, query)
        return _select_rows(query, candidates, candidates.lower).ids
    ranked, items = _rank_query(reader, snapshot, query)
    return np.array([id_ for id_ in ranked.ids.tolist() if items[id_]][: query.k], np.int64)


def _rank_query(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery
) -> tuple[RankedRows, ItemsById]:
    if query.where is not None and query.k and query.plan != "cluster":
        return _rank_filtered(reader, snapshot, query)
    scan = find_candidates(reader, snapshot, query)
    (ranked,), items = _rerank_candidates(reader, snapshot, [query], [scan])
    return ranked, items


def _rank_filtered(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery
) -> tuple[RankedRows, ItemsById]:
    """Post-filter a widening tree search until `k` rows match, or pre-filter if few match at all.

    Each round spends the same on both strategies, so the total stays near the cheaper one's cost.
    """
    # The tail of an approximate result has a lower recall than its head, so half is discarded.
    oversampling = 1 if snapshot.tree.type.is_exact or query.recall == 1 else 2
    candidate_count = 2 * oversampling * query.k + _EXTRA_FILTER_CANDIDATES
    while query.plan != "filter":
        wide_query = replace(query, k=candidate_count)
        scan = find_candidates(reader, snapshot, wide_query)
        (ranked,), items = _rerank_candidates(reader, snapshot, [wide_query], [scan])
        ranks = np.flatnonzero([items[id_] is not None for id_ in ranked.ids.tolist()])
        has_enough = len(ranks) >= query.k and ranks[query.k - 1] < candidate_count // oversampling
        if has_enough or candidate_count >= snapshot.size:
            return ranked, items
        shortfall = _FILTER_WIDENING_MARGIN * oversampling * query.k / (len(ranks) + 1)
        candidate_count = int(candidate_count * max(2, shortfall))
        if query.plan == "auto":
            tree_cost = _TREE_ROW_COST * candidate_count
            limit = tree_cost if tree_cost < snapshot.size else snapshot.size + 1
            if len(ids := reader.fetch_matching_ids(query.where, limit)) < limit:
                return _rank_prefiltered(reader, snapshot, query, ids)
    return _rank_prefiltered(
        reader, snapshot, query, reader.fetch_matching_ids(query.where, NO_LIMIT)
    )


def _rank_prefiltered(
    reader: IndexReader, snapshot: IndexSnapshot, query: VectorQuery, ids: Ints
) -> tuple[RankedRows, ItemsById]:
    batches = [
        _compute_exact_distances(
            snapshot, query, reader.fetch_vectors(snapshot.index, batch), batch
        )
        for batch in split_item_ids(snapshot.index, ids)
    ]
    distances = np.concatenate([np.empty(0), *batches])
    candidates = Candidates(ids, distances, distances, np.zeros((len(ids), 1), np.uint8))
    (ranked,), items = _rerank_candidates(reader, snapshot, [query], [(candidates, True)])
    if any(items[id_] is None for id_ in ranked.ids.tolist()):  # its metadata has just changed
        raise StaleSnapshotError
    if reader.trace is not None:
        reader.trace.plans[snapshot.index.feature.name] = "filter"
        reader.trace.rows += len(ids)
    return ranked, items


def _rerank_candidates(
    reader: IndexReader,
    snapshot: IndexSnapshot,
    queries: Sequence[VectorQuery],
    scans: Sequence[tuple[Candidates, bool]],
) -> tuple[list[RankedRows], ItemsById]:
    """Return each query's best rows by exact distance, and the items that needed a lookup."""
    first = queries[0]
    needs_all_items = first.where is not None or first.digest is not None
    rankings: dict[int, RankedRows] = {}
    vector_ids, item_ids = [], []
    for position, (candidates, is_exact) in enumerate(scans):
        if is_exact:
            ranked = rankings[position] = _select_rows(
                queries[position], candidates, candidates.lower
            )
            if needs_all_items or not ranked.has_all_keys:
                item_ids.append(ranked.ids)
        else:
            vector_ids.append(candidates.ids)
            if needs_all_items or not candidates.inline_keys[:, 0].all():
                item_ids.append(candidates.ids)
    items: ItemsById = {}
    if not vector_ids and not item_ids:
        return list(rankings.values()), items

    index = snapshot.index
    vector_batches, item_batches = (
        split_item_ids(index, _merge_ids(ids)) for ids in (vector_ids, item_ids)
    )
    exact_distances = {
        position: np.empty(len(candidates.ids))
        for position, (candidates, is_exact) in enumerate(scans)
        if not is_exact
    }
    for vector_batch, item_batch in zip_longest(
        vector_batches or [NO_IDS], item_batches, fillvalue=NO_IDS
    ):
        if len(item_batch) or first.digest is not None:
            rows, vectors = reader.fetch_items(
                index, item_batch, first.where, first.digest, first.k, vector_batch
            )
            items.update(rows)
        else:
            vectors = reader.fetch_vectors(index, vector_batch)
        for position, distances in exact_distances.items() if len(vector_batch) else ():
            ids = scans[position][0].ids
            selection = (
                (ids >= vector_batch[0]) & (ids <= vector_batch[-1])
                if vector_batches[1:]
                else slice(None)
            )
            distances[selection] = _compute_exact_distances(
                snapshot, queries[position], vectors, ids[selection]
            )
    for position, distances in exact_distances.items():
        rankings[position] = _select_rows(queries[position], scans[position][0], distances)
    return [rankings[position] for position in range(len(scans))], items


def _merge_ids(id_arrays: list[Ints]) -> Ints:
    if len(id_arrays) == 1:
        return np.sort(id_arrays[0])
    return np.unique(np.concatenate(id_arrays)) if id_arrays else NO_IDS


def _compute_exact_distances(
    snapshot: IndexSnapshot, query: VectorQuery, vectors: StoredVectors, ids: Ints
) -> Doubles:
    values = snapshot.space.to_values(vectors.stored[vectors.ids.searchsorted(ids)])
    return query.metric.compute_distances(values, query.point, query.weights_and_box[0])


def _select_rows(query: VectorQuery, candidates: Candidates, distances: Doubles) -> RankedRows:
    order, keys = distances.argsort(), candidates.inline_keys
    return RankedRows(*select_top_k(order, candidates.ids, distances, keys, query.k, query.radius))


def _build_hits(query: VectorQuery, ranked: RankedRows, items: ItemsById) -> Hits:
    distances = query.metric.to_public_distances(ranked.distances).tolist()
    keys = text.decode_joined_keys(ranked.joined_keys.tobytes()) if distances else []
    if not items:
        return Hits(keys, distances)
    hits = (
        [create_identical_hit(item, None) for item in list_identical(items)] if query.digest else []
    )
    for id_, distance, key in zip(ranked.ids.tolist(), distances, keys):
        if id_ not in items:
            hits.append(Hit(key, distance, False, None, {}))
        elif (item := items[id_]) is not None and not item.is_identical:
            hits.append(Hit(item.key, distance, False, None, item.metadata))
    return Hits.from_list(hits[: query.k or None])


def create_identical_hit(item: ItemRow, frame: Region | None) -> Hit:
    return Hit(item.key, 0.0, True, frame, item.metadata, frame, relation="identical", score=1.0)


def list_identical(items: ItemsById) -> list[ItemRow]:
    """Return the items that have the query's bytes, oldest first."""
    return [item for id_ in sorted(items) if (item := items[id_]) and item.is_identical]
