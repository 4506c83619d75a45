import numpy as np
import pytest
from helpers import create_points, generate_embeddings, generate_image

import eulerdb

COLLECTION = "(SELECT id FROM eulerdb.collections WHERE name = %s)"
FEATURE = f"(SELECT id FROM eulerdb.features WHERE collection_id = {COLLECTION})"
LEAF_CONDITION = f"feature_id = {FEATURE} AND id = 40"


@pytest.mark.parametrize("dim", [4, 40])
@pytest.mark.parametrize(
    "corrupt_value",
    [
        *(
            f"set_byte(data, {offset}, get_byte(data, {offset}) # 128)"
            for offset in (0, 9, 15, 16, 30, "length(data) - 1")
        ),
        "substr(data, 1, 100)",
        "''",
        "data || 'x'",
        None,
    ],
)
def test_a_corrupt_block_is_reported_and_reindex_repairs_it(
    db, database_url, sql_connection, collection_name, dim, corrupt_value
):
    rows = generate_embeddings(1000, dim)
    create_points(db, collection_name, rows)
    query = f"""SELECT id FROM eulerdb.blocks
        WHERE feature_id = {FEATURE} AND length(data) < 8000 ORDER BY id OFFSET 1"""
    (block_id,) = sql_connection.execute(query, [collection_name]).fetchone()
    action = (
        f"UPDATE eulerdb.blocks SET data = {corrupt_value}"
        if corrupt_value
        else "DELETE FROM eulerdb.blocks"
    )
    sql_connection.execute(f"{action} WHERE id = {block_id}")
    with eulerdb.connect(database_url) as other_db:
        points = other_db.collection(collection_name)
        for call in (points.check, lambda: points.search(rows[0], 1000)):
            with pytest.raises(eulerdb.DamageError, match=f"block {block_id} "):
                call()
        points.reindex()
        assert points.check() == len(points.search(rows[0], 1000)) == 1000


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"DELETE FROM eulerdb.nodes WHERE {LEAF_CONDITION}", "tree .* is corrupt"),
        (f"UPDATE eulerdb.nodes SET parent = 9999 WHERE {LEAF_CONDITION}", "tree .* is corrupt"),
        (f"UPDATE eulerdb.nodes SET axis = 99 WHERE feature_id = {FEATURE}", "tree .* is corrupt"),
        (f"UPDATE eulerdb.nodes SET shape = '' WHERE {LEAF_CONDITION}", "tree .* is corrupt"),
        (f"UPDATE eulerdb.nodes SET depth = 1 WHERE {LEAF_CONDITION}", "invariant 1"),
        (f"UPDATE eulerdb.nodes SET size = size + 1 WHERE {LEAF_CONDITION}", "invariant 2"),
        (f"INSERT INTO eulerdb.blocks VALUES ({FEATURE}, 5, '')", "invariant 3"),
        (
            f"UPDATE eulerdb.feature_values SET data = 'abcd' WHERE feature_id = {FEATURE}",
            "invariant 4",
        ),
        (
            f"UPDATE eulerdb.items SET key = key || 'x' WHERE collection_id = {COLLECTION}",
            "invariant 4",
        ),
        (
            "UPDATE eulerdb.nodes SET shape = decode(repeat('00', 32), 'hex') "
            f"WHERE {LEAF_CONDITION}",
            "invariant 5",
        ),
        (f"UPDATE eulerdb.nodes SET split = 99 WHERE feature_id = {FEATURE}", "invariant 5"),
        (
            f"UPDATE eulerdb.changes SET added = '{{}}' WHERE collection_id = {COLLECTION}",
            "invariant 6",
        ),
        (f"INSERT INTO eulerdb.feature_values VALUES ({FEATURE}, -1, 'abcd')", "invariant 7"),
        (
            f"UPDATE eulerdb.features SET facts = jsonb_set(facts, '{{moments,0,0}}', '999') "
            f"WHERE id = {FEATURE}",
            "invariant 8",
        ),
    ],
)
def test_check_detects_each_violated_invariant(
    db, sql_connection, collection_name, statement, message
):
    points = create_points(db, collection_name, generate_embeddings(320, 4), max_size=10)
    points.add_vectors(["pending"], np.ones((1, 4)))
    assert points.check() == 321
    sql_connection.execute(statement, [collection_name])
    with pytest.raises(eulerdb.DamageError, match=message):
        points.check()


def test_check_detects_a_corrupt_original(db, sql_connection, collection_name):
    photos = db.collection(collection_name)
    digest = photos.add(generate_image(4711))
    sql_connection.execute(
        "UPDATE eulerdb.contents SET original = 'x' WHERE digest = %s", [bytes.fromhex(digest)]
    )
    with pytest.raises(eulerdb.DamageError, match="invariant 9"):
        photos.check()
