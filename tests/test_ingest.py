import hashlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import encode_image, generate_image, write_images
from PIL import Image

import eulerdb
from eulerdb.engine.writer import Writer


def count_content_rows(sql_connection, data):
    query = "SELECT count(*) FROM eulerdb.contents WHERE digest = %s"
    return sql_connection.execute(query, [hashlib.sha256(data).digest()]).fetchone()[0]


def test_added_updated_and_unchanged(db, collection_name, tmp_path):
    paths = write_images(tmp_path / "a" / "b", 300)
    photos = db.collection(collection_name)
    progress_counts = []
    assert (
        photos.ingest(tmp_path, progress=lambda report: progress_counts.append(report.done)).added
        == 300
    )
    assert progress_counts == [0, 256, 300]
    photos.update_metadata(paths[0], {"kept": True})
    generate_image(999).save(paths[0])
    report = photos.ingest([tmp_path, paths[5]])
    assert (report.added, report.updated, report.unchanged, report.failed) == (0, 1, 299, [])
    assert photos.image(paths[0]) == paths[0].read_bytes()
    assert Image.open(io.BytesIO(photos.thumbnail(paths[0]))).size == (96, 72)
    hit = photos.search(generate_image(999))[0]
    assert hit.key == str(paths[0])
    assert hit.metadata["kept"] is True
    assert hit.metadata["bytes"] == paths[0].stat().st_size
    photos.ingest(tmp_path, metadata={"batch": 2})
    assert photos.count({"batch": 2}) == photos.check() == 300
    assert photos.count({"kept": True}) == 1


def test_invalid_images_are_reported_and_other_files_are_skipped(db, collection_name, tmp_path):
    valid_jpeg = encode_image(generate_image(1), "JPEG")
    files = {
        "no extension": valid_jpeg,
        "WRONG.PNG": valid_jpeg,
        "cut.jpg": valid_jpeg[:700],
        "empty.jpg": b"",
        "text.png": b"hello",
    }
    files |= {
        "notes.txt": b"BMW",
        "a.xmp": b"<x/>",
        ".DS_Store": b"\0\0\0\1Bud1",
        "._a.jpg": b"\0\5\x16\7",
        "clip.mp4": b"\0\0\0\x18ftypisom",
    }
    for file_name, content in files.items():
        (tmp_path / file_name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.jpg")
    report = db.collection(collection_name).ingest(
        [tmp_path, tmp_path / "absent", tmp_path / "a.xmp"]
    )
    reasons = {os.path.basename(key): reason for key, reason in report.failed}
    assert (report.added, report.skipped) == (2, 5)
    assert reasons.keys() == {"cut.jpg", "empty.jpg", "text.png", "absent", "a.xmp"}
    assert "truncated" in reasons["cut.jpg"].lower()


def test_unusual_file_names_round_trip(db, collection_name, tmp_path):
    deep_directory = tmp_path.joinpath(*(os.urandom(120).hex() for _ in range(13)))
    deep_directory.mkdir(parents=True)
    paths = [
        tmp_path / f"{stem}.png"
        for stem in ("é😀", "e\u0301", "a'b\"", "new\nline", os.fsdecode(b"\xe9"), "-k")
    ]
    for seed, path in enumerate([*paths, deep_directory / "far.png"]):
        generate_image(seed).save(path)
    photos = db.collection(collection_name)
    assert photos.ingest(tmp_path).added == photos.ingest(tmp_path).unchanged == 7
    for path in [*paths, deep_directory / "far.png"]:
        assert photos.search(path)[0].key == str(path)
        assert photos.image(path) == path.read_bytes()


def test_symlink_loops_terminate_and_real_paths_take_precedence(db, collection_name, tmp_path):
    paths = write_images(tmp_path / "real", 2)
    (tmp_path / "a link").symlink_to(tmp_path / "real")
    (tmp_path / "real" / "loop").symlink_to(tmp_path)
    (tmp_path / "self").symlink_to(tmp_path / "self")
    photos = db.collection(collection_name)
    assert photos.ingest(tmp_path).failed == []
    assert list(photos) == list(map(str, paths))


def test_contents_are_stored_once_and_deleted_with_their_last_key(
    db, sql_connection, collection_name
):
    data = encode_image(generate_image(12345))
    photos = db.collection(collection_name)
    others = db.collection(f"{collection_name}2")
    for collection, key in ((photos, "a"), (photos, "b"), (others, "a")):
        collection.add(data, key=key)
    photos.delete("a")
    photos.add(generate_image(1), key="b")
    assert count_content_rows(sql_connection, data) == 1
    others.drop()
    assert count_content_rows(sql_connection, data) == 0
    with pytest.raises(eulerdb.NotFoundError):
        photos.image("a")


def test_concurrent_ingests_of_one_directory(
    database_url, sql_connection, collection_name, tmp_path
):
    for seed in range(40):
        generate_image(5000 + seed).save(tmp_path / f"{seed}.png")

    def ingest_and_check(_):
        with eulerdb.connect(database_url) as db:
            db.collection(collection_name).ingest(tmp_path)
            return db.collection(collection_name).check()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ingest_and_check, range(2))) == [40, 40]
    assert count_content_rows(sql_connection, (tmp_path / "7.png").read_bytes()) == 1


def test_the_images_view_lists_image_fields(db, sql_connection, collection_name):
    data = encode_image(generate_image(1))
    db.collection(collection_name).add(data, key="sku", metadata={"shop": "north"})
    query = """SELECT key, format, width, height, bytes, metadata ->> 'shop'
        FROM eulerdb.images WHERE collection = %s"""
    assert sql_connection.execute(query, [collection_name]).fetchall() == [
        ("sku", "PNG", 96, 72, len(data), "north")
    ]


def test_a_failed_background_compaction_is_only_logged(
    db, collection_name, tmp_path, monkeypatch, caplog
):
    compact_if_due = Writer.compact_if_due

    def fail_in_background(writer, policy):
        if threading.current_thread() is not threading.main_thread():
            raise eulerdb.ServerError("statement timeout")
        compact_if_due(writer, policy)

    monkeypatch.setattr(Writer, "compact_if_due", fail_in_background)
    write_images(tmp_path, 2)
    photos = db.collection(collection_name, ["euler"])
    assert photos.ingest(tmp_path).added == photos.check() == 2
    (record,) = [record for record in caplog.records if record.name == "eulerdb"]
    assert (record.levelname, "statement timeout" in record.message) == ("WARNING", True)
