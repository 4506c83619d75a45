"""Unusual files through the whole ingest pipeline. test_imaging.py checks their pixels."""

import os
import resource
import struct
import zlib

import pytest
from helpers import encode_image, generate_image, run_cli
from PIL import Image, ImageFile

import eulerdb
from eulerdb.media.decode import decode_image
from eulerdb.media.detect import has_image_extension


def test_every_public_sample_loads(db, collection_name, data_directory):
    photos = db.collection(collection_name)
    report = photos.ingest(data_directory / "formats")
    assert (report.failed, photos.check()) == ([], report.added)
    # A DNG has TIFF's signature, so ingest detects it by content.
    paths = map(str, (data_directory / "formats").rglob("*"))
    expected = {path for path in paths if has_image_extension(path) or path.endswith(".dng")}
    assert (set(photos), report.added) == (expected, len(expected))
    oriented_paths = sorted(
        (data_directory / "formats" / "exif-orientation").glob("Landscape_[1-8].jpg")
    )
    hits = [
        hit for hit in photos.search(oriented_paths[0], 20) if hit.key in map(str, oriented_paths)
    ]
    assert [(hit.copy, hit.note) for hit in hits] == [(True, "")] * len(oriented_paths) != []


def test_images_of_extreme_sizes_are_searchable(db, collection_name, tmp_path):
    sizes = [(1, 1), (8, 8), (30_000, 3), (2, 20_000)]
    for seed, size in enumerate(sizes):
        generate_image(seed, size).save(tmp_path / f"{seed}.png")
    Image.new("RGB", (640, 480), "white").save(tmp_path / "blank.png")
    generate_image(9).convert("L").resize((16320, 12240), Image.Resampling.NEAREST).save(
        tmp_path / "200.jpg"
    )
    photos = db.collection(collection_name)
    assert photos.ingest(tmp_path).added == 6
    for path in tmp_path.iterdir():
        hit = photos.search(path.read_bytes() + b"\0")[0]  # not the same bytes
        assert (hit.key, hit.copy) == (str(path), True)
    assert photos.get(tmp_path / "200.jpg").metadata["width"] == 16320


@pytest.mark.parametrize("image_format", ["GIF", "TIFF", "WEBP"])
def test_files_that_share_only_a_first_frame_are_not_identical(db, collection_name, image_format):
    photos = db.collection(collection_name)
    for seed in (1, 2):
        photos.add(
            encode_image(
                generate_image(0), image_format, save_all=True, append_images=[generate_image(seed)]
            ),
            seed,
        )
    assert not any(group.identical for group in photos.duplicates())
    assert photos.image(1) != photos.image(2)


def test_one_file_is_never_its_own_duplicate(db, collection_name, tmp_path):
    generate_image(1).save(tmp_path / "a.png")
    (tmp_path / "hard.png").hardlink_to(tmp_path / "a.png")
    (tmp_path / "soft.png").symlink_to("a.png")
    photos = db.collection(collection_name)
    assert (photos.ingest(tmp_path).failed, photos.duplicates()) == ([], [])


def test_oversized_files_are_refused_under_a_memory_limit(database_url, collection_name, tmp_path):
    png = bytearray(encode_image(generate_image(1)))
    jpeg = bytearray(encode_image(generate_image(1), "JPEG"))
    png[16:24] = struct.pack(">II", 50_000, 50_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    size_offset = jpeg.index(b"\xff\xc0") + 5
    jpeg[size_offset : size_offset + 4] = struct.pack(">HH", 60_000, 60_000)
    for file_name, content in (("a.png", png), ("b.jpg", jpeg), ("c.jpg", jpeg)):
        (tmp_path / file_name).write_bytes(content)
    os.truncate(tmp_path / "c.jpg", 2**32)
    result = run_cli(
        *("ingest", tmp_path, "--db", database_url, "-c", collection_name, "--no-originals"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9)),
    )
    assert result.returncode == 1
    assert result.stderr.count("limit of") == 3
    assert result.stderr.count("\n") == 3


def test_pillows_global_settings_are_unchanged(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert [
        decode_image(encode_image(generate_image(1), image_format)).width
        for image_format in ("PNG", "JPEG")
    ] == [96] * 2
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (100, False)


def test_only_raster_formats_are_decoded():
    for data in (
        encode_image(generate_image(1), "EPS"),
        encode_image(generate_image(1), "PDF"),
        b"<svg/>",
    ):
        with pytest.raises(eulerdb.ImageError, match="supported format"):
            decode_image(data)
