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
from eulerdb.engine import build


def count_table_rows(sql_connection, collection_name, table):
    query = f"""SELECT count(*) FROM eulerdb.{table} t
        JOIN eulerdb.features f ON f.id = t.feature_id
        JOIN eulerdb.collections c ON c.id = f.collection_id WHERE c.name = %s"""
    return sql_connection.execute(query, [collection_name]).fetchone()[0]


def test_create_read_update_delete(db, collection_name):
    points = create_points(db, collection_name, np.eye(3) / 2, metadata=[{"a": 1}, None, {}])
    assert collection_name in db.collections()
    assert len(points) == 3
    assert list(points) == ["0", "1", "2"]
    assert "1" in points
    assert "9" not in points
    assert points.get(0).vectors["v"].tolist() == [0.5, 0, 0]
    points.update_metadata(0, {"b": 2})
    points.update_metadata(1, {"c": 3})
    assert [hit.metadata for hit in points.search([0, 0, 0])] == [{"a": 1, "b": 2}, {"c": 3}, {}]
    points.update_metadata(0, {"z": 0}, replace=True)
    points.add_vectors([1], [[9, 9, 9]])
    assert [points.get(key).metadata for key in (0, 1)] == [{"z": 0}, {}]
    assert points.delete([0, "absent"]) == 1
    assert [hit.key for hit in points.search([0, 0, 0])] == ["2", "1"]
    points.drop()
    assert collection_name not in db.collections()
    for call in (
        points.count,
        points.check,
        lambda: points.search([0, 0, 0]),
        lambda: points.delete("1"),
    ):
        with pytest.raises(eulerdb.NotFoundError, match="no collection"):
            call()


def test_another_client_detects_a_dropped_and_recreated_collection(
    db, database_url, collection_name
):
    create_points(db, collection_name, np.eye(3))
    with eulerdb.connect(database_url) as other_db:
        points = other_db.collection(collection_name)
        points.search([0, 0, 0])
        db.collection(collection_name).drop()
        create_points(db, collection_name, np.eye(5))
        assert len(points.search(np.zeros(5))) == 5
        db.collection(collection_name).drop()
        create_points(db, collection_name, np.eye(2))
        points.add_vectors(["new"], [[1, 1]])
        assert points.check() == 3


@pytest.mark.parametrize("count", [1, 2500])
def test_unusual_keys_round_trip(db, collection_name, count):
    unusual_keys = [
        "é😀",
        "a'b\"c\\",
        "new\nline",
        "nul\0",
        "\udce9",
        "\ufffd",
        "\ufffd0000",
        " ",
        "NULL",
        "{a,b}",
        "x" * 40,
        "x" * 41,
    ]
    unusual_keys += [
        prefix + suffix for prefix in ("".join(map(chr, range(300, 3300))),) for suffix in "ab"
    ]
    keys = unusual_keys + list(map(str, range(count)))
    points = db.collection(collection_name, [eulerdb.Vector("v", 1)])
    points.add_vectors(keys, np.arange(len(keys))[:, None])
    assert [hit.key for hit in points.search([-1], len(unusual_keys))] == unusual_keys
    assert [points.search([row], 1)[0].key for row in range(len(unusual_keys))] == unusual_keys
    assert sorted(points) == sorted(keys)
    assert points.delete(unusual_keys) == len(unusual_keys)
    assert points.check() == count


@pytest.mark.parametrize(
    ("keys", "rows", "metadata", "reason"),
    [
        ("ab", [[1, 2], [np.nan, 0]], None, "vector 1 holds NaN"),
        ("ab", [[1, 2], [-np.inf, 0]], None, "vector 1 holds NaN, infinity"),
        ("ab", [[1, 2], [1e300, 0]], None, "beyond"),
        ("ab", [[1, 2], [0, 0]], None, "vector 1 is zero"),
        ("ab", [[1, 2, 3], [1, 2, 3]], None, "2 dimensions"),
        ("ab", [[1, 2], [1]], None, "one length"),
        ("ab", [["1", "2"], ["1", "2"]], None, "real numbers"),
        ("abc", [[1, 2], [1, 2]], None, "3 keys, but 2 vectors"),
        ("aa", [[1, 2], [1, 2]], None, "more than once"),
        (["a", None], [[1, 2], [1, 2]], None, "a key is text"),
        ("ab", [[1, 2], [1, 2]], [{}], "metadata for 1"),
        ("ab", [[1, 2], [1, 2]], [{}, {"x": np.nan}], "JSON"),
    ],
)
def test_invalid_input_writes_nothing(db, collection_name, keys, rows, metadata, reason):
    points = db.collection(collection_name, [eulerdb.Vector("v", 2, "cosine")])
    with pytest.raises(eulerdb.InputError, match=reason):
        points.add_vectors(list(keys), rows, metadata)
    assert collection_name not in db.collections()


def test_mismatched_features_are_refused(db, collection_name):
    create_points(db, collection_name, np.eye(3))
    with pytest.raises(eulerdb.InputError, match="another collection"):
        db.collection(collection_name, [eulerdb.Vector("v", 3, "cosine")]).search([1, 1, 1])
    with pytest.raises(eulerdb.InputError, match="holds vectors"):
        db.collection(collection_name).add(np.zeros((4, 4), "u1"))


def test_sorted_inserts_keep_the_tree_shallow(db, collection_name):
    rows = np.cumsum(np.random.default_rng(0).random((40_000, 2)), axis=0).astype("f4")
    points = db.collection(collection_name, [eulerdb.Vector("v", 2, max_size=16)])
    for batch in np.array_split(np.arange(len(rows)), 60):
        points.add_vectors(batch, rows[batch])
    assert points.check() == len(rows)
    assert points.info()["features"][0]["depth"] <= 22
    assert points.explain(rows[-50]).rows < 1500
    assert_nearest(
        points.search(rows[-50]), key_by_row_index(compute_distances(rows, rows[-50])), 10
    )


def test_recall_holds_after_distribution_drift(db, collection_name):
    old_rows = generate_embeddings(20_000, 40, rank=4)
    new_rows = generate_embeddings(6100, 40, seed=1, rank=14) + 20
    rows, queries = np.concatenate([old_rows, new_rows[100:]]), new_rows[:100]
    points = create_points(db, collection_name, old_rows)
    for batch in np.array_split(np.arange(len(old_rows), len(rows)), 5):
        points.add_vectors(batch, rows[batch])
    assert points.check() == len(rows)
    for sample in (queries, generate_embeddings(330, 40, seed=2, rank=4)):
        assert compute_recall(points.search_many(sample), rows, sample, 10) >= 0.93


@pytest.mark.parametrize("dim", [4, 40])
def test_recall_and_storage_after_replacing_and_deleting(db, sql_connection, collection_name, dim):
    rows, queries = np.split(generate_embeddings(16_100, dim), [16_000])
    points = create_points(db, collection_name, rows)
    block_count = count_table_rows(sql_connection, collection_name, "blocks")
    for seed, batch in enumerate(
        np.split(np.random.default_rng(0).permutation(16_000)[:7200], 12), 1
    ):
        rows[batch] = generate_embeddings(len(batch), dim, seed)
        points.add_vectors(batch, rows[batch])
    assert points.check() == len(rows)
    assert compute_recall(points.search_many(queries), rows, queries, 10) >= 0.93
    for batch in np.split(np.arange(1600, 16_000), 12):
        points.delete(batch)
    assert compute_recall(points.search_many(queries), rows[:1600], queries, 10) >= 0.93
    assert (
        points.check()
        == count_table_rows(sql_connection, collection_name, "feature_values")
        == 1600
    )
    assert count_table_rows(sql_connection, collection_name, "blocks") < block_count / 4


def test_float_rows_can_be_added_to_a_uint8_index(db, collection_name):
    rows = (generate_embeddings(6000, 40) * 10 + 128).clip(0, 255).round()
    rows[5200:] += 0.25
    points = create_points(db, collection_name, rows[:5200])
    points.add_vectors(range(5200, 6000), rows[5200:])
    for _ in range(2):
        assert_nearest(
            points.search(rows[-1], recall=1),
            key_by_row_index(compute_distances(rows, rows[-1])),
            10,
        )
        assert points.check() == 6000
        points.reindex()


@pytest.mark.parametrize(("dim", "metric"), [(4, "l2"), (48, "l2"), (24, "l1"), (48, "cosine")])
def test_a_tree_is_built_and_patched_in_partitions(db, collection_name, monkeypatch, dim, metric):
    rows, queries = generate_embeddings(66_000, dim), generate_embeddings(100, dim, seed=1)
    points = create_points(db, collection_name, rows[:60_000], metric)
    monkeypatch.setattr(build, "PARTITION_BYTES", 2**20)
    points.reindex()
    assert points.check() == 60_000
    points.add_vectors(range(60_000, 66_000), rows[60_000:])
    points.delete(range(65_000, 66_000))
    assert points.check() == 65_000
    recall = compute_recall(points.search_many(queries), rows[:65_000], queries, 10, metric)
    assert recall >= (1 if dim == 4 else 0.93)
    assert points.explain(queries[0]).rows < 15_000
