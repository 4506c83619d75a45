import numpy as np
import pytest
from helpers import create_points


def assert_alpha_box(points, rows, alpha=0.2):
    rows = rows.astype(np.float64)
    half_widths = 2 * np.sqrt(3) * alpha * rows.std(axis=0)
    hits = points.range(rows[0], alpha)
    np.testing.assert_allclose(
        np.array(hits.box) - rows[0][:, None], np.outer(half_widths, [-1, 1]), rtol=1e-6
    )
    expected = np.flatnonzero((np.abs(rows - rows[0]) <= half_widths).all(axis=1))
    assert sorted(map(int, hits.keys)) == expected.tolist()


@pytest.mark.parametrize(
    ("mean", "deviation"), [(1.7e9, 1e6), (1.7e9, 100), (-9e16, 1e11), (1e-30, 1e-35)]
)
def test_alpha_box_far_from_the_origin(db, collection_name, mean, deviation):
    rows = np.random.default_rng(0).normal(mean, [deviation, deviation, 0], (9500, 3)).astype("f4")
    points = create_points(db, collection_name, rows[:9000])
    assert_alpha_box(points, rows[:9000])
    points.add_vectors(range(9000, 9500), rows[9000:])
    assert points.info()["pending"] == 500
    assert_alpha_box(points, rows)
    points.delete(range(8000, 9500))
    assert points.info()["pending"] == 0
    assert_alpha_box(points, rows[:8000])
    assert points.check() == 8000


def test_a_deleted_outlier_leaves_no_rounding_error(db, collection_name):
    rows = np.random.default_rng(0).normal(size=(500, 2)).astype("f4")
    points = create_points(db, collection_name, np.vstack([rows, [1e15, -1e15]]))
    points.delete(500)
    assert_alpha_box(points, rows)


def test_rounded_sums_give_a_constant_axis_no_deviation(db, sql_connection, collection_name):
    """Release 0.1.0 stored float64 sums."""
    rows = np.stack([np.arange(1000), np.full(1000, 0.1)], axis=1).astype("f4")
    points = create_points(db, collection_name, rows)
    axes = rows.T.astype(np.float64)
    sums = [axes.sum(axis=1).tolist(), ((axes**2).sum(axis=1) * (1 + 1e-15)).tolist()]
    sql_connection.execute(
        """UPDATE eulerdb.features SET facts = jsonb_set(facts, '{moments}', %s::jsonb)
        WHERE collection_id = (SELECT id FROM eulerdb.collections WHERE name = %s)""",
        [str(sums), collection_name],
    )
    assert_alpha_box(points, rows)
    assert points.check() == 1000


def test_large_floats_in_metadata_stay_floats(db, collection_name):
    metadata = {"a": 1e16, "b": [-1.5e300, 1e23, 10**23, 1e-7], "c": '1e+23 \\" 2e+30', "3e+30": 1}
    points = create_points(db, collection_name, np.zeros((1, 1)), metadata=[metadata])
    for stored in (points.get(0).metadata, points.search([0])[0].metadata):
        assert {key: repr(stored[key]) for key in stored} == {
            key: repr(metadata[key]) for key in metadata
        }
    assert points.count({"a": {"$gte": 1e16}, "b": {"$contains": -1.5e300}}) == 1
