"""k-nearest-neighbour search: the choice between an image search and a search of one index."""

import math

import numpy as np

from eulerdb.engine.reader import IndexReader
from eulerdb.errors import InputError
from eulerdb.search.executor import execute_queries, execute_query
from eulerdb.search.images import ImageSearch
from eulerdb.search.options import SearchOptions
from eulerdb.search.query import QueryInput, VectorQuery, fetch_query_image
from eulerdb.search.results import Hits
from eulerdb.store.catalog import FeatureIndex
from eulerdb.validation import validate_integer, validate_number

_MIN_RECALL = 0.01


def search_nearest(
    reader: IndexReader, options: SearchOptions, inputs: list[QueryInput], k: int, recall: float
) -> list[Hits]:
    """Return the `k` nearest items to each input."""
    # The plain tests spare a warm search the slower checks against abstract base classes.
    k = k if type(k) is int and k > 0 else validate_integer("k", k, 1)
    if not (type(recall) is float and 0 < recall <= 1):
        recall = validate_number("recall", recall, _MIN_RECALL, 1)
    recall = 1.0 if options.plan == "scan" else recall
    index = reader.schema.get_index(options.feature)
    if not (index.feature.from_images and _needs_image_search(reader, options, index)):
        return _search_index(reader, options, index, inputs, k, recall)
    if all(query.is_vector for query in inputs):
        return _search_index(reader, options, index, inputs, k, recall)
    names = (
        reader.schema.indexes
        if options.feature is None
        else options.feature_list or [options.feature]
    )
    indexes = {name: reader.schema.get_index(name) for name in names}
    reader.schema.require_features(indexes)
    return [
        _search_index(reader, options, index, [query], k, recall)[0]
        if query.is_vector
        else ImageSearch(
            reader,
            query.to_query_image(indexes),
            indexes.values(),
            k,
            recall,
            options.plan,
            options.where,
        ).find_hits()
        for query in inputs
    ]


def search_by_key(
    reader: IndexReader, options: SearchOptions, key: str, k: int, recall: float
) -> Hits:
    """Return the `k` nearest items to a stored one, other than itself."""
    index, item = reader.schema.get_index(options.feature), reader.fetch_item(key)
    if item.digest is not None:
        query = QueryInput(fetch_query_image(reader, item.id))
    else:
        stored = reader.fetch_vectors(index, np.array([item.id])).stored
        query = QueryInput(index.space.to_item_value(stored))
    (hits,) = search_nearest(reader, options, [query], validate_integer("k", k, 1) + 1, recall)
    return Hits.from_list([hit for hit in hits if hit.key != key][:k])


def _needs_image_search(reader: IndexReader, options: SearchOptions, index: FeatureIndex) -> bool:
    """Return whether an image is searched by several features, or by keypoints."""
    feature_count = len(reader.schema.indexes if options.feature is None else options.feature_list)
    return index.space.traits.has_keypoints or (feature_count > 1 and options.plan != "cluster")


def _search_index(
    reader: IndexReader,
    options: SearchOptions,
    index: FeatureIndex,
    inputs: list[QueryInput],
    k: int,
    recall: float,
) -> list[Hits]:
    if len(options.feature_list) > 1:
        raise InputError("several features serve only a search by an image, not by one cluster")
    space = index.space
    points = [query.to_point(space) for query in inputs]
    snapshot = reader.get_snapshot(index)
    reader.prefetch_token()
    weights, k = snapshot.axis_weights, min(k, snapshot.size + 1)
    queries = [
        VectorQuery(
            point, weights, space.metric, k, math.inf, recall, options.plan, options.where, digest
        )
        for point, digest in points
    ]
    if len(queries) == 1:
        return [execute_query(reader, snapshot, queries[0])]
    return execute_queries(reader, snapshot, queries)
