"""Rows that an older decoder produced are extracted again only if they decode differently."""

import dataclasses
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import encode_image, generate_image

import eulerdb
from eulerdb.ingest import extraction, pipeline, writes
from eulerdb.media.decode import DECODER_VERSION, decode_image


@pytest.fixture
def files(tmp_path, collection_name):
    """An affected and an unaffected file, whose bytes no other test stores."""
    paths = [tmp_path / "affected.jpg", tmp_path / "unaffected.png"]
    for path, kind in zip(paths, ["JPEG", "PNG"]):
        path.write_bytes(encode_image(generate_image(1), kind) + collection_name.encode())
    return paths


@pytest.fixture
def old_decoder(monkeypatch):
    """A context in which the decoder has the previous version, and rotates each JPEG."""
    decode, version = decode_image, DECODER_VERSION
    monkeypatch.setattr(
        extraction, "needs_redecoding", lambda data, _: data.startswith(b"\xff\xd8")
    )

    def decode_rotated(data):
        image = decode(data)
        if image.format != "JPEG":
            return image
        working = image.working.rotate(90, expand=True)
        return dataclasses.replace(image, working=working, width=image.height, height=image.width)

    @contextmanager
    def use_old_decoder():
        with monkeypatch.context() as patch:
            for module in (extraction, pipeline, writes):
                patch.setattr(module, "DECODER_VERSION", version - 1)
            patch.setattr(extraction, "decode_image", decode_rotated)
            yield

    return use_old_decoder


def assert_current(photos, key, path, **fields):
    image, item = decode_image(path.read_bytes()), photos.get(key)
    properties = {"format": "JPEG", "width": 96, "height": 72, "bytes": path.stat().st_size}
    assert (item.metadata, photos.thumbnail(key)) == (properties | fields, image.thumbnail())
    assert photos.search(path, feature="colour", k=1)[0].distance == pytest.approx(0, abs=1e-6)
    photos.add(path, "reference")
    np.testing.assert_equal(item.vectors, photos.get("reference").vectors)
    photos.delete("reference")


def test_only_affected_files_are_extracted_again(
    db, collection_name, tmp_path, files, old_decoder, count_io_calls
):
    collections = [db.collection(collection_name + suffix, ["colour", "edges"]) for suffix in "ab"]
    with old_decoder():
        for photos in collections:
            photos.ingest(tmp_path, metadata={"caption": "x"})
    call_counts = count_io_calls()
    for photos in collections:  # the second shares the contents that the first replaces
        call_counts.clear()
        assert [photos.ingest(tmp_path).updated for _ in range(2)] == [1, 0]
        assert call_counts == {"read_image_bytes": 2, "decode_image": 1}
        assert_current(photos, files[0], files[0], caption="x")
        assert photos.check() == 2


@pytest.mark.parametrize("action", ["add", "copy", "move", "record"])
def test_stale_features_are_not_reused(db, collection_name, tmp_path, files, old_decoder, action):
    photos, key = db.collection(collection_name, ["colour", "edges"]), tmp_path / "other.jpg"
    with old_decoder():
        photos.ingest(tmp_path, metadata={"caption": "x"})
    (shutil.move if action == "move" else shutil.copy)(files[0], key)
    if action == "add":
        photos.add(key)
    else:
        photos.ingest([(key, key.read_bytes())] if action == "record" else key)
    assert_current(photos, key, key, **({"caption": "x"} if action == "move" else {}))


def test_a_stored_file_that_is_refused_is_reported(
    db, collection_name, tmp_path, files, old_decoder, monkeypatch
):
    photos = db.collection(collection_name, ["colour"])
    with old_decoder():
        photos.ingest(tmp_path)

    def raise_image_error(data):
        raise eulerdb.ImageError("truncated")

    monkeypatch.setattr(extraction, "decode_image", raise_image_error)
    for _ in range(2):
        report = photos.ingest(tmp_path)
        assert (report.failed, report.unchanged) == ([(str(files[0]), "truncated")], 1)
    assert photos.check() == 2
