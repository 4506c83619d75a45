import numpy as np
import pytest
from helpers import (
    assert_nearest,
    compute_distances,
    compute_recall,
    create_points,
    generate_embeddings,
    key_by_row_index,
)

import eulerdb

METRICS = ["l2", "l1", "l3", "l1.5", "linf", "cosine", "hamming"]


def generate_vectors(metric, value_type, count, dim):
    rows = generate_embeddings(count, dim)
    if metric == "hamming":
        return rows > 0
    return (rows * 12 + 128).clip(1, 255).round().astype("f4") if value_type == "bytes" else rows


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dim", "value_type"),
    [(2, "floats"), (12, "bytes"), (20, "floats"), (65, "bytes"), (65, "floats")],
)
def test_exact_results_match_a_full_scan(db, collection_name, metric, dim, value_type):
    vectors = generate_vectors(metric, value_type, 3006, dim)
    rows, queries = vectors[:3000], [vectors[17], *vectors[3000:]]
    points = create_points(db, collection_name, rows[:2990], metric)
    points.add_vectors(range(2990, 3000), rows[2990:])
    for query, k in zip(queries, [1, 1, 10, 10, 100, 1000, 5000]):
        distances = key_by_row_index(compute_distances(rows, query, metric))
        assert_nearest(points.search(query, k, recall=1 if dim > 12 else 0.5), distances, k)
        sorted_distances = np.unique(list(distances.values()))
        radius = sorted_distances[
            len(sorted_distances) // 50 : len(sorted_distances) // 50 + 2
        ].mean()
        inside = {key: distance for key, distance in distances.items() if distance <= radius}
        if sorted_distances[len(sorted_distances) // 50 + 1] - radius > 1e-6:
            assert_nearest(points.range(query, radius=radius), inside, len(rows))
    assert points.check() == len(rows)


@pytest.mark.parametrize(
    ("metric", "value_type", "dim"),
    [
        ("l2", "floats", 96),
        ("l2", "bytes", 64),
        ("l1", "floats", 24),
        ("l3", "bytes", 32),
        ("cosine", "floats", 48),
        ("hamming", "", 128),
    ],
)
def test_recall_reaches_the_requested_value(db, collection_name, metric, value_type, dim):
    rows, queries = np.split(generate_vectors(metric, value_type, 20_150, dim), [20_000])
    points = create_points(db, collection_name, rows, metric)
    explanation = points.explain(queries[0])
    assert explanation.plan == "probe"
    assert explanation.rows < len(rows) / 2
    for k, recall in ((10, 0.95), (10, 0.8), (1, 0.95), (200, 0.99)):
        hit_lists = points.search_many(queries, k, recall=recall)
        assert compute_recall(hit_lists, rows, queries, k, metric) >= recall - 0.02


@pytest.mark.parametrize(
    ("metric", "copy_count", "noise"),
    [("l2", 10, 0), ("l2", 100, 0), ("cosine", 10, 0.2), ("l1", 5, 0.2)],
)
def test_recall_holds_with_duplicate_rows(db, collection_name, metric, copy_count, noise):
    rng, queries = np.random.default_rng(0), generate_embeddings(200, 32, seed=1, rank=16)
    rows = rng.permutation(
        np.tile(generate_embeddings(20_000 // copy_count, 32, rank=16), (copy_count, 1))
    )
    rows += noise * rng.standard_normal(rows.shape, "f4")
    hit_lists = create_points(db, collection_name, rows, metric).search_many(queries)
    assert compute_recall(hit_lists, rows, queries, 10, metric) >= 0.93


def test_recall_holds_on_data_without_structure(db, collection_name):
    rows, queries = np.split(
        np.random.default_rng(0).normal(size=(10_100, 64)).astype("f4"), [10_000]
    )
    assert (
        compute_recall(
            create_points(db, collection_name, rows).search_many(queries), rows, queries, 10
        )
        >= 0.93
    )


def test_4096_dimensions(db, collection_name):
    rows = generate_embeddings(300, 4096)
    points = create_points(db, collection_name, rows)
    assert_nearest(
        points.search(rows[3] + 1), key_by_row_index(compute_distances(rows, rows[3] + 1)), 10
    )
    assert points.check() == 300


@pytest.mark.parametrize("dim", [3, 40])
@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e14, 0), (1, 1e5)])
def test_extreme_magnitudes(db, collection_name, dim, scale, offset):
    rows = generate_embeddings(2500, dim) * np.float32(scale) + np.float32(offset)
    points = create_points(db, collection_name, rows[1:])
    expected = np.sort(compute_distances(rows[1:], rows[0]))[:10]
    np.testing.assert_allclose(
        [hit.distance for hit in points.search(rows[0], recall=1)], expected, rtol=1e-5
    )
    points.check()


def test_mostly_equal_high_dimensional_vectors(db, collection_name):
    rows = np.concatenate([np.ones((5000, 40), "f4") / 3, generate_embeddings(5, 40)])
    points = create_points(db, collection_name, rows)
    for query in (rows[0], rows[-1]):
        assert_nearest(
            points.search(query, recall=1), key_by_row_index(compute_distances(rows, query)), 10
        )
    points.delete(range(0, 5000, 50))
    assert points.check() == 4905


def test_rectangle_search(db, collection_name):
    rows = np.random.default_rng(0).integers(0, 300, (30_000, 2)) / 10
    points = create_points(db, collection_name, rows)
    for box in ([(1.1, 2.3), (0.7, 0.7)], [(5, 9), (-np.inf, 3)], [(40, 50), (0, 9)]):
        low, high = np.array(box).T
        inside = np.flatnonzero(((low <= rows) & (rows <= high)).all(axis=1))
        assert sorted(int(hit.key) for hit in points.range(box=box)) == inside.tolist()
    assert points.explain(box=[(1, 2), (1, 2)]).rows < 2000


@pytest.mark.parametrize("dim", [4, 64])
def test_search_many_equals_single_searches(database_url, collection_name, dim):
    rows, queries = np.split(generate_embeddings(8070, dim), [8000])
    with eulerdb.connect(database_url, cache_mb=0) as db:
        points = create_points(
            db, collection_name, rows, metadata=[{"n": n} if n % 2 else None for n in range(8000)]
        )
        assert points.search_many(queries) == [points.search(query) for query in queries]
        assert points.search_many([]) == []


@pytest.mark.parametrize("dim", [4, 64])
@pytest.mark.parametrize(("cache_mb", "statement_count"), [(64, 1), (0, 2)])
def test_statement_count_of_a_repeated_search(
    database_url, collection_name, dim, cache_mb, statement_count
):
    rows = generate_embeddings(20_000, dim)
    with eulerdb.connect(database_url, cache_mb=cache_mb) as db:
        points = create_points(
            db, collection_name, rows, metadata=[{"n": n} for n in range(len(rows))]
        )
        points.search(rows[0])
        assert points.explain(rows[0]).statements == statement_count


def test_the_leaf_cache_is_bounded(database_url, collection_name):
    rows = generate_embeddings(60_000, 4)
    with eulerdb.connect(database_url, cache_mb=0.3) as db:
        points = create_points(db, collection_name, rows)
        for query in rows[:60]:
            assert_nearest(
                points.search(query, 3), key_by_row_index(compute_distances(rows, query)), 3
            )
        assert points.explain(rows[0], 3).pages_fetched > 0
        assert points.explain(rows[0], 3).pages_fetched == 0


def test_a_new_client_reads_only_part_of_the_tree(db, database_url, collection_name):
    rows = generate_embeddings(60_000, 4)
    index_bytes = create_points(db, collection_name, rows, max_size=8).info()["features"][0][
        "index_bytes"
    ]
    with eulerdb.connect(database_url) as other_db:
        assert (
            other_db.collection(collection_name).explain(rows[0], 1).bytes_fetched
            < index_bytes / 10
        )


def test_search_by_key_excludes_that_key(db, collection_name):
    rows = generate_embeddings(100, 8)
    points = create_points(db, collection_name, rows, "cosine")
    assert points.search(key=5, k=4) == points.search(rows[5], k=5)[1:]
    with pytest.raises(eulerdb.NotFoundError, match="no key 'nobody'"):
        points.search(key="nobody")


def test_hamming_takes_packed_bytes(db, collection_name):
    bits = generate_embeddings(50, 72) > 0
    points = db.collection(collection_name, [eulerdb.Vector("v", 72, "hamming")])
    points.add_vectors(range(50), np.packbits(bits, axis=1))
    assert points.search(np.packbits(bits[3])) == points.search(bits[3])
    assert points.get(3).vectors["v"].tolist() == bits[3].tolist()


def test_several_features(db, collection_name):
    points = db.collection(
        collection_name, [eulerdb.Vector("a", 2), eulerdb.Vector("b", 3, "lp", p=4)]
    )
    points.add_vectors(["x", "y"], {"a": [[0, 0], [1, 1]], "b": [[1, 1, 1], [0, 0, 0]]})
    assert points.search([0, 0])[0].key == "x"
    assert points.search([0, 0, 0], feature="b")[1][:2] == ("x", pytest.approx(3**0.25))


@pytest.mark.parametrize(
    "options",
    [
        {"k": 0},
        {"k": 2.5},
        {"recall": 0},
        {"recall": 1.5},
        {"recall": float("nan")},
        {"plan": "best"},
        {"feature": "x"},
        {"key": 1},
    ],
)
def test_invalid_search_options_are_refused(db, collection_name, options):
    with pytest.raises(eulerdb.InputError):
        create_points(db, collection_name, np.eye(3)).search([0, 0, 0], **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 1, "radius": 1},
        {"alpha": -1},
        {"fraction": 2},
        {"box": [(0, 1)]},
        {"box": [(1, 0)] * 3},
    ],
)
def test_invalid_range_options_are_refused(db, collection_name, options):
    with pytest.raises(eulerdb.InputError):
        create_points(db, collection_name, np.eye(3)).range([0, 0, 0], **options)
