"""The k-d tree of Bishnu et al., and its queries."""

import math

import numpy as np
import psycopg
import pytest
from helpers import (
    assert_nearest,
    compute_distances,
    create_points,
    generate_image,
    key_by_row_index,
)
from scipy.spatial.distance import cdist

import eulerdb


@pytest.fixture(scope="module")
def coil_rows(coil_collection, database_url):
    with psycopg.connect(database_url) as connection:
        rows = connection.execute(
            "SELECT key, vector FROM eulerdb.vectors WHERE collection = 'coil'"
        )
        keys, vectors = zip(*rows)
    return list(keys), np.array(vectors)


def compute_reference_clusters(points, members, depth, min_size, max_size, threshold):
    """Implement sections 4.1 and 4.2 of the paper, for points without ties."""
    if len(members) < min_size:
        return [members]
    column = points[members, depth % points.shape[1]]
    left, right = members[column <= np.median(column)], members[column > np.median(column)]
    distances = cdist(points[left], points[right])
    similarity = min(np.median(distances, axis=1).min(), np.median(distances, axis=0).min())
    if len(members) <= max_size and similarity < threshold:
        return [members]
    settings = (depth + 1, min_size, max_size, threshold)
    return compute_reference_clusters(points, left, *settings) + compute_reference_clusters(
        points, right, *settings
    )


@pytest.mark.parametrize(
    ("dim", "settings"), [(4, (20, 30, 300)), (4, (5, 60, 1.2)), (2, (2, 2, 0))]
)
def test_clusters_match_the_reference_algorithm(db, collection_name, sql_connection, dim, settings):
    rows = np.random.default_rng(1).normal(size=(700, dim)).astype("f4")
    create_points(
        db, collection_name, rows, **dict(zip(("min_size", "max_size", "dist_threshold"), settings))
    ).check()
    query = """SELECT array_agg(key::int) FROM eulerdb.cluster_members
        WHERE collection = %s GROUP BY cluster"""
    clusters = {frozenset(keys) for (keys,) in sql_connection.execute(query, [collection_name])}
    assert clusters == set(
        map(frozenset, compute_reference_clusters(rows, np.arange(700), 0, *settings))
    )
    query = (
        "SELECT axis, split, low, high FROM eulerdb.tree WHERE collection = %s AND parent IS NULL"
    )
    axis, split, low, high = sql_connection.execute(query, [collection_name]).fetchone()
    assert (axis, split) == (0, pytest.approx(np.median(rows[:, 0].astype(float))))
    np.testing.assert_allclose([low, high], [rows.min(axis=0), rows.max(axis=0)], rtol=1e-6)


def test_default_leaves_fit_a_page(db, collection_name, sql_connection):
    create_points(db, collection_name, np.random.default_rng(0).normal(size=(20_000, 4)))
    query = "SELECT max(blocks), min(size) FROM eulerdb.clusters WHERE collection = %s"
    max_blocks, min_rows = sql_connection.execute(query, [collection_name]).fetchone()
    assert max_blocks == 1
    assert min_rows > 100


def test_precision_on_coil_matches_the_paper(coil_collection, coil_rows):
    keys, vectors = coil_rows
    hit_lists = coil_collection.search_many(vectors, feature="euler")
    is_relevant = [
        hit.key.split("__")[0] == key.split("__")[0]
        for key, hits in zip(keys, hit_lists)
        for hit in hits
    ]
    assert np.mean(is_relevant) == pytest.approx(0.59, abs=0.01)


def test_nearest_images_match_a_full_scan(coil_collection, coil_rows):
    keys, vectors = coil_rows
    scaled = vectors / vectors.std(axis=0)
    for row in range(0, len(keys), 97):
        hits = coil_collection.search(keys[row], k=25)
        assert_nearest(hits, dict(zip(keys, compute_distances(scaled, scaled[row]))), 25)
        assert hits == coil_collection.search(keys[row], k=25, plan="scan")
        assert (hits[0].key, hits[0].copy, hits[1].copy) == (keys[row], True, False)


@pytest.mark.parametrize("alpha", [0, 0.1, 0.4])
def test_alpha_box_matches_the_papers_formula(coil_collection, coil_rows, alpha):
    keys, vectors = coil_rows
    half_widths = 2 * math.sqrt(3) * alpha * vectors.std(axis=0)
    for row in range(0, len(keys), 97):
        hits = coil_collection.range(keys[row], alpha=alpha)
        np.testing.assert_allclose(
            hits.box, np.stack([vectors[row] - half_widths, vectors[row] + half_widths]).T
        )
        inside = (np.abs(vectors - vectors[row]) <= half_widths).all(axis=1)
        assert sorted(hit.key for hit in hits) == sorted(np.array(keys)[inside])
        assert hits == coil_collection.range(keys[row], alpha=alpha, plan="scan")


@pytest.mark.parametrize("fraction", [0.01, 0.1, 1])
def test_fraction_selects_the_smallest_box_with_that_fraction(coil_collection, coil_rows, fraction):
    keys, vectors = coil_rows
    distances = compute_distances(
        vectors / vectors.std(axis=0), vectors[7] / vectors.std(axis=0), "linf"
    )
    max_distance = np.sort(distances)[math.ceil(fraction * len(keys)) - 1]
    assert (
        len(coil_collection.range(keys[7], fraction=fraction))
        == (distances <= max_distance + 1e-9).sum()
    )


def test_the_cluster_plan_reads_one_cluster(
    coil_collection, coil_rows, database_url, sql_connection
):
    key = coil_rows[0][500]
    query = """SELECT key FROM eulerdb.cluster_members WHERE collection = 'coil' AND cluster =
        (SELECT cluster FROM eulerdb.cluster_members WHERE collection = 'coil' AND key = %s)"""
    members = {member for (member,) in sql_connection.execute(query, [key])}
    with eulerdb.connect(database_url, cache_mb=0) as db:
        photos = db.collection("coil")
        assert {hit.key for hit in photos.search(key, k=5000, plan="cluster")} == members
        for explanation in (
            photos.explain(key, plan="cluster"),
            photos.explain(key, alpha=0.5, plan="cluster"),
        ):
            assert explanation.plan == "cluster"
            assert explanation.leaves == 1
            assert explanation.pages_fetched == 1
            assert explanation.statements == 2
            assert {hit.key for hit in explanation.hits} <= members
        assert photos.search([0, 0, 0, 10**6], plan="cluster") == []
        assert len(photos.search([0, 0, 0, 10**6])) == 10


def test_a_box_inside_one_cluster_reads_only_that_cluster(coil_collection, sql_connection):
    query = "SELECT cluster, size, low, high FROM eulerdb.clusters WHERE collection = 'coil'"
    for cluster, size, low, high in sql_connection.execute(query):
        explanation = coil_collection.explain(box=list(zip(low, high)))
        assert (explanation.clusters, len(explanation.hits)) == ([cluster], size)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_tiny_collections(db, collection_name, count):
    photos = db.collection(collection_name, ["euler"])
    photos.create()
    for seed in range(count):
        photos.add(generate_image(seed), key=seed)
    for plan in ("auto", "scan", "cluster"):
        assert len(photos.search(generate_image(0), plan=plan)) == count
        assert len(photos.range(generate_image(0), fraction=1, plan=plan)) == count
        assert [hit.key for hit in photos.range(generate_image(0), alpha=0, plan=plan)] == ["0"][
            :count
        ]
    assert photos.check() == count


def test_100_000_equal_vectors(db, collection_name):
    rows = np.concatenate(
        [np.full((100_000, 4), 7), np.random.default_rng(0).integers(0, 15, (300, 4))]
    )
    points = create_points(db, collection_name, rows)
    for query in ([7, 7, 7, 7], [7, 7, 7, 8], [0, 0, 0, 0]):
        assert_nearest(
            points.search(query, k=40), key_by_row_index(compute_distances(rows, query)), 40
        )
        assert points.search(query) == points.search(query, plan="scan")
    assert len(points.range([7, 7, 7, 7], alpha=0)) == (rows == 7).all(axis=1).sum()
    assert points.check() == len(rows)


def test_identical_bytes_come_first_among_equal_vectors(db, collection_name):
    photos = db.collection(collection_name, ["euler"])
    constant_images = [np.full((8, 8), level, np.uint8) for level in range(30)]
    for level, image in enumerate(constant_images):
        photos.add(image, key=level)
    assert [(hit.key, hit.copy) for hit in photos.search(constant_images[25], k=2)] == [
        ("25", True),
        ("0", False),
    ]


def test_reindex_keeps_new_settings(db, collection_name):
    points = create_points(db, collection_name, np.random.default_rng(0).normal(size=(1000, 4)))
    points.reindex(min_size=10, max_size=20)
    points.add_vectors(range(1000, 2000), np.random.default_rng(1).normal(size=(1000, 4)))
    (tree,) = points.info()["features"]
    assert (tree["max_size"], tree["clusters"]) == (20, 128)
