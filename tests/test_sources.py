import io
import os
import shutil
import sys

import numpy as np
import pytest
from helpers import encode_image, generate_image, write_images
from PIL import ExifTags, Image

import eulerdb


def encode_camera_jpeg(
    seed, make="Canon", model="Canon EOS 40D", capture_time="2008:05:30 15:56:01"
):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = make, model
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
    return encode_image(generate_image(seed), "JPEG", exif=exif)


def test_image_properties_become_metadata(db, collection_name):
    photos = db.collection(collection_name)
    photos.ingest(
        {
            "canon": encode_camera_jpeg(1),
            "odd": encode_camera_jpeg(2, "A\0B \0\0", "Caméra".encode(), "0000:00:00 00:00:00"),
            "plain": generate_image(3, (200, 100)),
        }
    )
    assert photos.get("canon").metadata == {
        "format": "JPEG",
        "width": 96,
        "height": 72,
        "bytes": len(encode_camera_jpeg(1)),
        "taken": "2008-05-30T15:56:01",
        "camera": "Canon EOS 40D",
    }
    assert list(photos.keys({"camera": "A\0B Caméra", "taken": None})) == ["odd"]
    assert photos.search(encode_camera_jpeg(2), where={"taken": {"$gte": "2008-05"}}).keys == [
        "canon"
    ]
    assert list(photos.keys({"format": "PNG", "width": {"$gt": 100}})) == ["plain"]


def test_user_fields_override_image_properties_and_survive_an_update(db, collection_name):
    photos = db.collection(collection_name)
    photos.ingest([("a", encode_camera_jpeg(1), {"format": "poster"})])
    photos.ingest([("a", generate_image(2, (50, 40)))])
    fields = photos.get("a").metadata
    assert (fields["format"], fields["width"], "camera" in fields) == ("poster", 50, False)
    photos.update_metadata("a", {"x": 1}, replace=True)
    assert photos.get("a").metadata == fields | {"format": "PNG", "x": 1}


def test_a_second_run_reads_only_what_changed(db, collection_name, tmp_path, count_io_calls):
    calls = count_io_calls()
    paths, photos = write_images(tmp_path, 5), db.collection(collection_name)
    generate_image(50).save(paths[0], "BMP")
    photos.ingest(tmp_path)
    assert photos.ingest(tmp_path).unchanged == 5
    assert calls == {"read_image_bytes": 5, "decode_image": 5}
    before = paths[0].stat()
    generate_image(51).save(paths[0], "BMP")  # the same size, and then the same time
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    paths[1].touch()
    assert [photos.ingest(tmp_path).updated for _ in range(2)] == [1, 0]
    assert calls == {"read_image_bytes": 7, "decode_image": 6}
    assert photos.image(paths[0]) == paths[0].read_bytes()


def test_moves_and_copies_are_not_extracted_again(db, collection_name, tmp_path, count_io_calls):
    calls = count_io_calls()
    paths, photos = write_images(tmp_path / "old", 3), db.collection(collection_name)
    photos.ingest(tmp_path)
    photos.update_metadata(paths[0], {"liked": True})
    vectors = photos.get(paths[0]).vectors
    (tmp_path / "old").rename(tmp_path / "new")
    shutil.copy(tmp_path / "new" / "001.png", tmp_path / "copy.png")
    report = photos.ingest(tmp_path)
    assert (report.added, report.updated, report.moved, calls["decode_image"]) == (1, 3, 3, 3)
    assert list(photos) == sorted(map(str, tmp_path.rglob("*.png")))
    moved = photos.get(tmp_path / "new" / "000.png")
    assert (moved.metadata["liked"], photos.check()) == (True, 4)
    np.testing.assert_equal(moved.vectors, vectors)


def test_prune_deletes_only_rows_of_deleted_files(db, sql_connection, collection_name, tmp_path):
    root, photos = tmp_path / "photos", db.collection(collection_name)
    directories = [root / part for part in ("kept", "deleted", "mount/a/b")] + [
        tmp_path / "photos2",
        tmp_path / "target",
    ]
    for index, directory in enumerate(directories):
        directory.mkdir(parents=True)
        for seed in (0, 1):
            generate_image(2 * index + seed).save(directory / f"{seed}.png")
    (root / "link").symlink_to(tmp_path / "target")
    photos.ingest([root, tmp_path / "photos2"])
    # These rows were on another device, which will be unmounted.
    unmount = "UPDATE eulerdb.items SET device = device + 1 WHERE starts_with(path, %s)"
    sql_connection.execute(unmount, [str(root / "mount")])
    photos.add(generate_image(99), key=str(root / "never a file.png"))
    for directory in (root / "deleted", root / "mount" / "a", tmp_path / "target"):
        shutil.rmtree(directory)
    for directory in (root / "kept", tmp_path / "photos2"):
        (directory / "0.png").unlink()
    candidate_keys = []
    assert photos.ingest(root, prune=candidate_keys.extend).pruned == 0
    assert candidate_keys == [
        str(root / part) for part in ("deleted/0.png", "deleted/1.png", "kept/0.png")
    ]
    assert (photos.ingest(root, prune=True).pruned, photos.check()) == (3, 8)
    shutil.rmtree(root)
    assert (photos.ingest(root, prune=True).pruned, len(photos)) == (0, 8)


def test_prune_asks_for_confirmation(run_command, tmp_path, monkeypatch):
    paths = write_images(tmp_path, 3)
    assert "Storing the originals takes up to 3" in run_command("ingest", tmp_path)[2]
    paths[0].unlink()
    for answer, expected_status in (("", 1), ("n\n", 0)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        status, (report,), stderr = run_command("ingest", tmp_path, "--prune", "--json")
        assert (status, report["pruned"], str(paths[0]) in stderr) == (expected_status, 0, True)
    assert run_command("ingest", tmp_path, "--prune", "--yes", "--json")[1][0]["pruned"] == 1


@pytest.mark.parametrize("separator", [b"\n", b"\r\n", b"\0"])
def test_paths_from_stdin(run_command, tmp_path, monkeypatch, separator):
    paths = write_images(tmp_path / "é 😀", 3)
    path_list = b"".join(bytes(path) + separator for path in paths[:2])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path_list + separator)))
    status, (report,), _ = run_command("ingest", "-", "--json")
    assert (status, report["added"]) == (0, 2)


def test_an_iterable_of_mixed_records(db, collection_name, tmp_path):
    (path,), frame = write_images(tmp_path, 1), np.zeros((72, 96, 3), np.uint8)

    def iter_records():
        yield path
        yield "by path", path, {"n": 1}
        for seed in (1, 2):
            frame[:] = generate_image(seed)  # like a video reader, which reuses its buffer
            yield seed, frame
        yield from [encode_image(generate_image(3))] * 2
        yield from [
            (1, generate_image(4)),
            ("null", None),
            ("bad", b"text"),
            ("fields", path, [1]),
            7,
        ]

    photos = db.collection(collection_name)
    report = photos.ingest(iter_records())
    assert report.added == len(photos) == 5
    assert {key for key, _ in report.failed} == {"1", "null", "bad", "fields", "record 11"}
    assert [photos.search(generate_image(seed))[0].key for seed in (1, 2)] == ["1", "2"]
    assert photos.ingest(iter_records()).unchanged == 5


@pytest.fixture
def products(sql_connection, collection_name):
    sql_connection.execute(
        f"CREATE TABLE {collection_name}"
        " (id int, photo bytea, price numeric, since date, more json)"
    )
    for index in range(70):
        values = [index, encode_image(generate_image(index)), index / 4]
        sql_connection.execute(
            f"""INSERT INTO {collection_name} VALUES (%s, %s, %s, '2020-01-02', '{{"a": 1}}')""",
            values,
        )
    return collection_name


def test_a_query_over_the_users_tables(db, sql_connection, run_command, products, tmp_path):
    query = f"""SELECT id, photo, price AS "5% 'off'", since FROM {products} -- all"""
    assert run_command("ingest", "--sql", query, "--json")[1][0]["added"] == 70
    photos = db.collection(products)
    assert photos.get(6).metadata.items() >= {"5% 'off'": 1.5, "since": "2020-01-02"}.items()
    sql_connection.execute(
        f"UPDATE {products} SET photo = %s WHERE id = 0", [encode_image(generate_image(99))]
    )
    sql_connection.execute(f"UPDATE {products} SET photo = NULL WHERE id = 1")
    report = photos.ingest(sql=f"SELECT id, photo, more FROM {products};")
    assert (report.updated, report.unchanged, report.failed) == (1, 68, [("1", "it has no image")])
    assert (photos.count({"a": 1}), photos.count({"since": "2020-01-02"})) == (69, 1)
    (path,) = write_images(tmp_path, 1)
    assert photos.ingest(sql=f"SELECT 'file', '{path}'").added == 1
    for invalid_query in ("SELECT 1", "nonsense", f"DELETE FROM {products} RETURNING id, photo"):
        with pytest.raises(eulerdb.Error):
            photos.ingest(sql=invalid_query)
    assert sql_connection.execute(f"SELECT count(*) FROM {products}").fetchone() == (70,)


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
def test_a_query_on_the_callers_connection(db, engine, products, level):
    with engine.connect().execution_options(isolation_level=level) as connection:
        connection.exec_driver_sql(f"DELETE FROM {products} WHERE id > 4")
        photos = eulerdb.connect(connection).collection(products)
        assert photos.ingest(sql=f"SELECT id, photo FROM {products}").added == 5
    assert (products in db.collections()) == (level == "AUTOCOMMIT")


def test_ingest_without_originals(db, sql_connection, collection_name, tmp_path):
    photos, path = db.collection(collection_name, ["euler", "sift"]), tmp_path / "a.png"
    generate_image(777).save(path)
    data = path.read_bytes()
    photos.ingest(tmp_path, originals=False)
    original_query = "SELECT original FROM eulerdb.contents WHERE digest = sha256(%s)"
    assert sql_connection.execute(original_query, [data]).fetchall() == [(None,)]
    photos.add_feature("colour")
    assert (photos.image(path), photos.check(), photos.search(path)[0].copy) == (data, 1, True)
    generate_image(778).save(path)
    for call in (lambda: photos.image(path), lambda: photos.add_feature("edges")):
        with pytest.raises(eulerdb.NotFoundError, match="missing or changed"):
            call()
    path.write_bytes(data)
    assert photos.ingest(tmp_path).updated == 1
    assert photos.ingest(tmp_path, originals=False).unchanged == 1
    assert sql_connection.execute(original_query, [data]).fetchall() == [(data,)]


def test_export_stays_inside_its_directory_and_overwrites_no_file(db, collection_name, tmp_path):
    photos = db.collection(collection_name)
    output_directory = tmp_path / "a" / "out"
    outside = tmp_path / "outside"
    keys = [
        "../../up.png",
        "..",
        "link/x.png",
        "taken.png",
        "dangling.png",
        "é\n\0😀",
        "x" * 3000,
        "taken.png/y",
    ]
    for seed, key in enumerate(keys):
        photos.add(generate_image(seed), key)
    photos.ingest(
        write_images(tmp_path / "lib" / "2020", 1) + write_images(tmp_path / "lib" / "2021", 1)
    )
    for directory in (output_directory, outside):
        directory.mkdir(parents=True)
    (output_directory / "link").symlink_to(outside)
    (output_directory / "dangling.png").symlink_to(outside / "new")
    (output_directory / "taken.png").write_text("mine")
    report = photos.export(output_directory)
    assert (report.failed, len(set(report.files.values()))) == ([], 10)
    for key, path in report.files.items():
        assert os.path.realpath(path).startswith(f"{output_directory}/")
        with open(path, "rb") as file:
            assert file.read() == photos.image(key)
    assert (output_directory / "2021" / "000.png").exists()
    assert ((output_directory / "taken.png").read_text(), list(outside.iterdir())) == ("mine", [])
    assert photos.export(output_directory).unchanged == 10
    assert photos.export(output_directory, ["absent"]).failed[0].key == "absent"
