"""A feature that another release stored fails only the calls that need it."""

import json

import numpy as np
import pytest
from helpers import create_points, encode_image, generate_image

import eulerdb


def update_spec(sql_connection, collection, feature, changes):
    sql_connection.execute(
        """UPDATE eulerdb.features SET spec = spec || %s::jsonb, name = %s
        WHERE name = %s AND collection_id = (SELECT id FROM eulerdb.collections WHERE name = %s)""",
        [json.dumps(changes), changes.get("name", feature), feature, collection],
    )


@pytest.mark.parametrize(
    ("feature", "changes"),
    [
        ("euler", {"version": 2}),
        ("sift", {"version": 2}),
        ("edges", {"codec": "pq"}),
        ("edges", {"name": "shapes"}),
        ("edges", {"metric": "jaccard"}),
    ],
)
def test_only_calls_that_need_the_feature_fail(
    db, database_url, sql_connection, run_command, collection_name, tmp_path, feature, changes
):
    images = [encode_image(generate_image(seed)) for seed in range(4)]
    original = db.collection(collection_name, [feature, "colour"])
    for key, image in enumerate(images):
        original.add(image, key)
    spec = original.features[0].to_json()
    update_spec(sql_connection, collection_name, feature, changes)
    stored_name = changes.get("name", feature)
    with eulerdb.connect(database_url) as reopened:
        photos = reopened.collection(collection_name)
        assert photos.image(0) == images[0]
        assert len(photos.export(tmp_path).files) == photos.count() == len(list(photos)) == 4
        assert photos.info()["features"][0].items() >= (spec | changes).items()
        assert [stored.name for stored in photos.features] == [stored_name, "colour"]
        assert run_command("info")[0] == 0
        photos.add_feature("texture")
        photos.update_metadata(0, {"shop": "north"})
        assert photos.get(0).metadata["shop"] == "north"
        assert list(photos.get(0).vectors) == ["colour", "texture"]
        assert photos.delete(3) == 1
        photos.reindex("colour")
        assert photos.search(images[1], feature=["colour", "texture"])[0].key == "1"
        assert sorted(photos.search(key=0, feature="colour").keys) == ["1", "2"]
        for call in (
            lambda: photos.add(images[3]),
            lambda: photos.ingest(tmp_path),
            lambda: photos.search(images[0]),
            lambda: photos.search(key=0),
            lambda: photos.search(images[0], feature=["colour", stored_name]),
            lambda: photos.range(images[0], radius=1),
            lambda: photos.duplicates(relation="copy"),
            photos.reindex,
            photos.check,
            lambda: photos.add_feature("euler_curve"),
        ):
            with pytest.raises(eulerdb.SchemaError, match=f"{stored_name}.*upgrade eulerdb"):
                call()
        assert photos.count() == 3

        # A release that supports the feature finds its tree intact.
        sql_connection.execute(
            """UPDATE eulerdb.features SET spec = %s::jsonb, name = %s WHERE position = 0
            AND collection_id = (SELECT id FROM eulerdb.collections WHERE name = %s)""",
            [json.dumps(spec), feature, collection_name],
        )
        assert sorted(photos.search(images[3]).keys) == ["0", "1", "2"]
        assert photos.check() == 3


def test_vectors_with_an_unknown_setting(db, database_url, sql_connection, collection_name):
    create_points(db, collection_name, np.eye(3))
    update_spec(sql_connection, collection_name, "v", {"codec": "pq"})
    with eulerdb.connect(database_url) as reopened:
        points = reopened.collection(collection_name, [eulerdb.Vector("v", 3)])
        with pytest.raises(eulerdb.SchemaError, match="codec"):
            points.add_vectors([7], [[1, 2, 3]])
        assert (list(points), points.get(0).vectors) == (["0", "1", "2"], {})
        points.drop()
    assert collection_name not in db.collections()
