import hashlib

import pytest
from pictures import EDITS, PHOTOS

import eulerdb

ORIGINAL = PHOTOS["coffee"]
IMAGES = {"original": ORIGINAL, "crop": EDITS["cropped"](ORIGINAL), "resize": ORIGINAL.reduce(2)}
ALL_KEYS = [sorted(IMAGES)]


@pytest.fixture
def db(database_url, sql_connection):
    """Verdicts hold in every collection, so none may outlive its test."""
    sql_connection.execute("DELETE FROM eulerdb.verdicts")
    with eulerdb.connect(database_url) as database:
        yield database
    sql_connection.execute("DELETE FROM eulerdb.verdicts")


def create_collection(db, name, images):
    collection = db.collection(name)
    for key, image in images.items():
        collection.add(image, key)
    return collection


def list_groups(collection, against=None):
    return sorted(sorted(group.keys) for group in collection.duplicates(against, relation="copy"))


def list_marks(sql_connection):
    return sql_connection.execute(
        """SELECT marked_collection, marked_key, other_collection,
            array_agg(other_key ORDER BY position)
        FROM eulerdb.verdicts GROUP BY mark_id, 1, 2, 3 ORDER BY min(created)"""
    ).fetchall()


@pytest.mark.parametrize("other_key", [3, 7])
def test_both_collections_have_both_keys(
    db, sql_connection, run_command, collection_name, other_key
):
    test = create_collection(db, collection_name, {3: IMAGES["crop"], 7: PHOTOS["coins"]})
    train = create_collection(
        db, f"{collection_name}2", {other_key: ORIGINAL, 10 - other_key: PHOTOS["camera"]}
    )
    groups = [["3", str(other_key)]]
    assert list_groups(test, train) == groups
    test.not_duplicate(3, other_key, against=train)
    assert list_groups(test, train) == list_groups(train, test) == []
    assert run_command("not-duplicate", 3, other_key, "--against", train.name)[0] == 0
    assert list_marks(sql_connection) == [(collection_name, "3", train.name, [str(other_key)])]
    assert run_command("not-duplicate", 3, other_key, "--against", train.name, "--undo")[0] == 0
    assert list_groups(test, train) == groups


def test_identical_files_with_one_key_exempt_only_the_marked_one(db, collection_name):
    test = create_collection(db, collection_name, {3: ORIGINAL})
    train = create_collection(db, f"{collection_name}2", {3: ORIGINAL, 9: ORIGINAL})
    test.not_duplicate(3, 3, against=train)
    assert (list_groups(test, train), list_groups(train)) == ([], [["3", "9"]])
    test.not_duplicate(3, 3, against=train, undo=True)
    assert list_groups(test, train) == [["3", "3", "9"]]


def test_keys_that_only_one_collection_has(db, sql_connection, collection_name):
    test = create_collection(db, collection_name, {"a": IMAGES["crop"], "b": IMAGES["resize"]})
    train = create_collection(db, f"{collection_name}2", {"b": PHOTOS["coins"], "c": ORIGINAL})
    test.not_duplicate("c", "b", against=train)
    test.not_duplicate("b", "a", against=train)
    test.not_duplicate("a", "a", against=train)
    assert list_marks(sql_connection) == [
        (train.name, "c", collection_name, ["b"]),
        (collection_name, "b", collection_name, ["a"]),
    ]
    with pytest.raises(eulerdb.NotFoundError, match="'d'"):
        test.not_duplicate("a", ["c", "d"], against=train)


def test_undo_removes_only_its_own_mark(db, database_url, sql_connection, collection_name):
    photos = create_collection(db, collection_name, IMAGES)
    for key in ("crop", "resize", "crop"):
        photos.not_duplicate(key, IMAGES)
    first_mark = (collection_name, "crop", collection_name, ["original", "resize"])
    assert list_marks(sql_connection) == [
        first_mark,
        (collection_name, "resize", collection_name, ["crop", "original"]),
    ]
    with eulerdb.connect(database_url) as restarted:
        for _ in range(2):
            restarted.collection(collection_name).not_duplicate("resize", IMAGES, undo=True)
    assert list_marks(sql_connection) == [first_mark]
    assert list_groups(photos) == [["original", "resize"]]
    photos.not_duplicate("crop", "original")
    photos.not_duplicate("crop", "original", undo=True)
    assert list_marks(sql_connection) == [first_mark]


def test_undo_in_reverse_order_in_part_and_after_a_move(db, sql_connection, collection_name):
    photos = create_collection(db, collection_name, IMAGES)
    photos.not_duplicate("crop", "original")
    photos.not_duplicate("original", "crop", undo=True)
    assert list_marks(sql_connection) == []
    photos.not_duplicate("crop", IMAGES)
    photos.not_duplicate("crop", "resize", undo=True)
    assert list_marks(sql_connection) == [(collection_name, "crop", collection_name, ["original"])]
    photos.add(photos.image("crop"), "moved")
    photos.delete("crop")
    photos.not_duplicate("moved", "original", undo=True)
    assert list_marks(sql_connection) == []


def test_verdicts_of_release_0_1_0(db, sql_connection, collection_name):
    photos = create_collection(
        db, collection_name, {"a": ORIGINAL, "b": ORIGINAL, "crop": IMAGES["crop"]}
    )
    original, crop = (hashlib.sha256(photos.image(key)).digest() for key in ("a", "crop"))
    for row in ((*sorted([original, crop]), ""), (original, original, "b")):
        sql_connection.execute("INSERT INTO eulerdb.verdicts VALUES (%s, %s, %s)", row)
    assert list_groups(photos) == []
    photos.not_duplicate("b", "a", undo=True)
    assert list_groups(photos) == [["a", "b"]]
    photos.not_duplicate("a", "crop", undo=True)
    assert list_groups(photos) == [["a", "b", "crop"]]


def test_undoing_a_mark_by_id_keeps_an_overlapping_one(db, sql_connection, collection_name):
    photos = create_collection(db, collection_name, IMAGES)
    assert list_groups(photos) == ALL_KEYS
    for key in ("crop", "resize"):
        photos.not_duplicate(key, IMAGES)
    resize_mark, _ = photos.list_marks()
    assert [photos.undo_mark(resize_mark.id) for _ in range(2)] == [True, False]
    assert list_marks(sql_connection) == [
        (collection_name, "crop", collection_name, ["original", "resize"])
    ]
    assert list_groups(photos) == [["original", "resize"]]
