"""Which of two equivalent files is removable, and the groups that follow."""

import hashlib
import itertools
from collections import Counter

import pytest
from originals import (
    add_noise,
    compare_files,
    create_exif,
    create_wide_profile,
    draw_invoice,
    draw_text,
    encode_image,
    find_removable,
    load_photo,
    open_image,
    scale_image,
)
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from PIL.ExifTags import Base as Tag

from eulerdb.duplicates import partition
from eulerdb.duplicates.keeper_index import KeeperIndex
from eulerdb.media.decode import decode_image
from eulerdb.media.originals import decode_original

PHOTO = load_photo()
ORIGINAL = encode_image(PHOTO, quality=80)
PIXELS = open_image(ORIGINAL)
COPIES = {
    "lower quality": encode_image(PIXELS, quality=55),
    "higher quality": encode_image(PIXELS, quality=97),
    "webp": encode_image(PIXELS, "WEBP", quality=50),
    "png": encode_image(PIXELS, "PNG"),
    "reduction": encode_image(scale_image(PIXELS, 0.6), quality=82),
    "lossless reduction": encode_image(scale_image(PIXELS, 0.4), "PNG"),
    "enlargement": encode_image(scale_image(PIXELS, 1.7), quality=90),
    "no end marker": ORIGINAL[:-2],
}


def compute_digest(data):
    return hashlib.sha256(data).digest()


def partition_files(files, pairs=None, **options):
    """Return ({keep: members}, result, read_counts), with the keys of `files` as digests."""
    read_counts = Counter()

    def read_original(digest):
        read_counts[digest] += 1
        return files[digest]

    pairs = itertools.pairwise(files) if pairs is None else pairs
    result = partition.partition_equivalents(pairs, read_original, **options)
    groups = {group.keep: {member.digest for member in group.members} for group in result.groups}
    return groups, result, read_counts


@pytest.mark.parametrize("name", COPIES)
def test_original_wins(name):
    assert find_removable(ORIGINAL, COPIES[name]) == "second"


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "HEIF"])
def test_original_wins_over_its_jpeg(image_format):
    original = encode_image(PHOTO, image_format, quality=70)
    copy = encode_image(decode_image(original, None).working, quality=85)
    assert find_removable(original, copy) == "second"


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("picture", ["blurry", "gradient", "rectangles"])
def test_original_without_fine_detail_is_not_removable(picture, image_format):
    image = PHOTO.filter(ImageFilter.GaussianBlur(4))
    if picture == "gradient":
        image = Image.radial_gradient("L").convert("RGB")
    elif picture == "rectangles":
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).rectangle((32, 64, 127, 191), "navy")
    original = encode_image(image, image_format, quality=90)
    methods = Image.Resampling.BOX, Image.Resampling.BICUBIC
    for factor, method, copy_format in itertools.product((0.5, 1.5), methods, ("JPEG", "PNG")):
        copy = encode_image(scale_image(open_image(original), factor, method), copy_format)
        assert not compare_files(original, copy).is_first_removable


@pytest.mark.parametrize("quality", range(86, 97))
def test_blurry_original_is_not_removable_for_a_like_quality(quality):
    original = encode_image(draw_invoice("1").filter(ImageFilter.GaussianBlur(4)), quality=91)
    verdict = compare_files(original, encode_image(open_image(original), quality=quality))
    assert verdict.is_second_removable or not verdict.is_first_removable


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation_against_rotated_pixels(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    original = encode_image(PHOTO.crop((0, 0, 301, 203)), quality=80, exif=exif)
    rotated = encode_image(decode_image(original, None).working, quality=98)
    assert find_removable(original, rotated) == "second"


def test_metadata_decides():
    camera = encode_image(PHOTO, quality=80, exif=create_exif(has_gps=True))
    assert find_removable(camera, ORIGINAL) == "second"
    assert compare_files(camera, ORIGINAL).reason == (
        "It has the same pixels as the kept file, and lacks EXIF data and GPS data "
        "that the kept file has."
    )
    assert find_removable(camera, encode_image(PHOTO, quality=80, comment="Ann")) == "neither"
    assert find_removable(camera, encode_image(PHOTO, quality=80, exif=create_exif("35"))) == (
        "different"
    )
    tagged_reduction = encode_image(scale_image(PIXELS, 0.5), exif=create_exif())
    assert find_removable(ORIGINAL, tagged_reduction) == "neither"
    assert compare_files(ORIGINAL, tagged_reduction).reason == (
        "One is closer to the original, but lacks EXIF data that the other has."
    )
    assert compare_files(ORIGINAL, COPIES["reduction"]).pair_reason == (
        "The second file is a smaller version of the first."
    )


def test_order_of_two_webp_files_needs_a_capture_time():
    plain, camera = (encode_image(PHOTO, "WEBP", exif=exif) for exif in (b"", create_exif()))
    copy = encode_image(open_image(plain), "WEBP", quality=95)
    assert find_removable(plain, copy) == "neither"
    assert find_removable(camera, copy) == "second"


def test_order_of_two_jpegs_of_one_quality():
    assert find_removable(ORIGINAL, encode_image(PIXELS, quality=80)) == "second"
    # After another decoder, only a capture time shows the order.
    copy = encode_image(add_noise(PIXELS, 0.5), quality=80)
    assert find_removable(ORIGINAL, copy) in ("neither", "second")
    assert find_removable(encode_image(PHOTO, quality=80, exif=create_exif()), copy) == "second"


def test_colour_profile_wins_whether_applied_or_dropped():
    original = encode_image(PHOTO, quality=92, icc_profile=create_wide_profile())
    for pixels in (decode_image(original, None).working, open_image(original)):
        assert find_removable(original, encode_image(pixels, quality=70)) == "second"


@pytest.mark.parametrize("background", ["white", "black"])
def test_transparency_wins(background):
    cutout = PHOTO.copy()
    cutout.putalpha(ImageOps.invert(Image.radial_gradient("L").resize(PHOTO.size)))
    flattened = Image.alpha_composite(Image.new("RGBA", PHOTO.size, background), cutout)
    original = encode_image(cutout, "PNG")
    assert find_removable(original, encode_image(flattened.convert("RGB"))) == "second"
    assert find_removable(original, encode_image(PHOTO, "PNG")) == "different"
    flattened.putpixel((0, 0), (0, 0, 0, 0))
    assert find_removable(original, encode_image(flattened, "PNG")) == "different"


def test_further_pages_videos_and_raw_data_stay():
    scans = [
        encode_image(PHOTO, "TIFF", save_all=True, append_images=[load_photo(name).copy()])
        for name in ("coffee", "chelsea")
    ]
    assert find_removable(*scans) == "copy"
    assert find_removable(scans[0], ORIGINAL) == "copy"
    _, result, _ = partition_files(dict(zip((b"a", b"b"), scans)))
    assert [pair.relation for pair in result.retained_pairs] == ["copy"]
    videos = [ORIGINAL + b"\0\0\0\x18ftypmp42" + frames * 20 for frames in (b"a", b"b")]
    assert find_removable(*videos) == "neither"
    assert find_removable(videos[0], ORIGINAL) == "second"
    raw = encode_image(PHOTO, "TIFF", tiffinfo={Tag.DNGVersion: b"\1\4\0\0"})
    assert find_removable(raw, ORIGINAL) == "copy"


@pytest.mark.parametrize("position", [0, 4, 8])
def test_group_has_the_original_in_any_order(position):
    contents = list(COPIES.values())
    contents.insert(position, ORIGINAL)
    files = {bytes([index]): data for index, data in enumerate(contents)}
    groups, result, read_counts = partition_files(files)
    keep = bytes([position])
    assert groups == {keep: files.keys() - {keep}}
    assert set(read_counts.values()) == {1}
    assert partition_files(files, max_cache_bytes=0)[1] == result


def test_thumbnail_does_not_chain_two_documents():
    first, second = (draw_invoice(total) for total in ("13.50", "13,50"))
    files = {
        b"first": encode_image(first, "PNG"),
        b"icon": encode_image(scale_image(first, 0.25), quality=80),
        b"second": encode_image(second, "PNG"),
    }
    assert compare_files(files[b"icon"], files[b"second"]).relation == "equivalent"
    assert list(partition_files(files)[0].values()) == [{b"icon"}]


def test_priority_only_breaks_ties():
    progressive = encode_image(PHOTO, quality=80, progressive=True)
    files = {b"a": ORIGINAL, b"b": progressive, b"c": COPIES["png"]}
    assert partition_files(files, priority=b"cab".index)[0] == {b"a": {b"b", b"c"}}
    assert partition_files(files, priority=b"cba".index)[0] == {b"b": {b"a", b"c"}}


def test_exclusions_retained_pairs_and_unreadable_files():
    files = {
        b"a": ORIGINAL,
        b"b": COPIES["reduction"],
        b"c": COPIES["png"],
        b"d": None,
        b"e": b"text",
    }
    groups, result, _ = partition_files(files, cannot_link=[(b"b", b"c")])
    assert groups == {b"a": {b"b"}}
    assert result.unreadable == [b"d", b"e"]
    assert partition_files(files, cannot_link=[(b"b", b"a"), (b"a", b"c")])[0] == {b"c": {b"b"}}
    files = {name: encode_image(PHOTO, comment=name) for name in (b"Ann", b"Bob")}
    groups, result, _ = partition_files(files)
    assert groups == {}
    assert [(pair.first, pair.second) for pair in result.retained_pairs] == [(b"Ann", b"Bob")]


def test_comparisons_are_linear_among_near_copies(monkeypatch):
    calls, compare_originals = [], partition.compare_originals
    monkeypatch.setattr(
        partition, "compare_originals", lambda *pair: calls.append(1) or compare_originals(*pair)
    )
    frames = [draw_text(PHOTO, str(index), (20, 250), 11) for index in range(100, 160)]
    originals = [encode_image(frame, quality=90) for frame in frames]
    copies = [encode_image(open_image(data), quality=70) for data in originals[:10]]
    files = {compute_digest(data): data for data in originals + copies}
    expected = {
        compute_digest(data): {compute_digest(copy)} for data, copy in zip(originals, copies)
    }
    assert partition_files(files)[0] == expected
    assert len(calls) <= 6 * len(files)


def test_index_ranks_only_possible_keepers_by_similarity():
    files = {
        b"query": encode_image(PHOTO, exif=create_exif()),
        b"captioned": encode_image(draw_text(PHOTO, "7", fill="grey")),
        b"recompressed": COPIES["higher quality"],
        b"displaced": ORIGINAL,
        b"later": encode_image(PHOTO, exif=create_exif("35")),
        b"stretched": encode_image(PHOTO.resize((384, 300))),
        b"other": encode_image(load_photo("coffee")),
    }
    index = KeeperIndex()
    for digest, data in files.items():
        index.add_content(digest, decode_original(data))
        index.replace_keepers([], digest)
    index.replace_keepers([b"query", b"displaced"], b"other")
    assert list(index.rank_keepers(b"query")) == [b"recompressed", b"captioned"]
