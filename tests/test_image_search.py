from itertools import permutations

import numpy as np
import pytest
from helpers import encode_image, generate_image
from pictures import (
    EDITS,
    PHOTOS,
    add_caption,
    add_watermark,
    draw_polyline,
    draw_text_page,
    paste_in_screenshot,
    paste_on_background,
    recompress_jpeg,
    warp_rows,
)
from PIL import ExifTags, Image, ImageDraw, ImageOps

import eulerdb
from eulerdb.engine import build
from eulerdb.features.registry import IMAGE_FEATURES

ASTRONAUT = PHOTOS["astronaut"]


@pytest.fixture(scope="module")
def photos(database_url):
    with eulerdb.connect(database_url) as db:
        collection = db.collection("samples")
        for key, image in PHOTOS.items():
            collection.add(image, key, {"grey": key in ("camera", "coins")})
        yield collection


def search_copy_keys(collection, image, **options):
    return [hit.key for hit in collection.search(image, **options) if hit.copy]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_matches_only_its_original(photos, edit):
    for key in ("astronaut", "coffee", "chelsea", "camera"):
        assert search_copy_keys(photos, EDITS[edit](PHOTOS[key])) == [key]


def test_a_warped_copy_matches_its_original(photos):
    assert search_copy_keys(photos, warp_rows(ASTRONAUT)) == ["astronaut"]


def test_all_stored_copies_rank_before_other_images(db, collection_name):
    collection = db.collection(collection_name)
    for key, edit in EDITS.items():
        collection.add(edit(ASTRONAUT), key)
    collection.add(PHOTOS["coffee"], "other")
    collection.add(ASTRONAUT, "same")
    hits = collection.search(ASTRONAUT, 50)
    assert [hit.copy for hit in hits] == [True] * (len(EDITS) + 1) + [False]
    assert hits.keys[0] == "same"
    assert hits.keys[-1] == "other"
    assert hits.distances == sorted(hits.distances)
    crop = hits[hits.keys.index("cropped")]
    assert crop.region == pytest.approx((0, 0, 280, 230), abs=3)
    assert crop.query_region == pytest.approx((120, 70, 400, 300), abs=3)
    assert set(search_copy_keys(collection, None, key="same", k=50)) == set(EDITS)
    assert collection.check() == len(EDITS) + 2


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_hit_reports_region_rotation_and_mirroring(photos, mirrored, rotation):
    crop = ASTRONAUT.crop((100, 50, 400, 300))
    hit = photos.search(
        (ImageOps.mirror(crop) if mirrored else crop).rotate(rotation, expand=True)
    )[0]
    assert hit.key == "astronaut"
    assert hit.copy is True
    assert hit.mirrored == mirrored
    assert hit.rotation == rotation
    assert hit.region == pytest.approx((100, 50, 400, 300), abs=3)


@pytest.mark.parametrize(
    "add_overlay", [add_caption, add_watermark, paste_on_background, paste_in_screenshot]
)
def test_different_photos_that_share_an_overlay_are_not_copies(db, collection_name, add_overlay):
    collection = db.collection(collection_name)
    for key, image in PHOTOS.items():
        collection.add(add_overlay(image), key)
    for key, image in PHOTOS.items():
        assert search_copy_keys(collection, recompress_jpeg(add_overlay(image), 80)) == [key]


@pytest.mark.parametrize(
    "make_image",
    [
        draw_text_page,
        draw_polyline,
        lambda seed: Image.new("RGB", (300, 200), (200 - 12 * seed, 30, 60)),
        lambda seed: generate_image(seed, (2, 2)).resize((400, 300), Image.Resampling.BICUBIC),
        lambda seed: generate_image(seed, (8, 8)),
    ],
    ids=["pages", "drawings", "solid colours", "gradients", "tiny"],
)
def test_low_texture_images_match_only_their_resized_copies(db, collection_name, make_image):
    collection = db.collection(collection_name)
    for seed in range(6):
        collection.add(make_image(seed), seed)
    for seed in range(7):
        image = make_image(seed)
        size = [length * 3 if length < 20 else length * 2 // 3 for length in image.size]
        for query in (image, image.resize(size)):
            assert search_copy_keys(collection, query) == [str(seed)][: seed < 6]


def test_other_captures_rank_high_without_being_copies(db, collection_name, data_directory):
    collection = db.collection(collection_name)
    collection.ingest(
        [
            data_directory / "coil20" / f"obj{number}__{pose}.png"
            for number in (1, 4, 5, 9, 13)
            for pose in (1, 2, 4)
        ]
    )
    collection.ingest(
        [data_directory / "wang1000" / f"{number}.jpg" for number in (503, 585, 589, 716)]
    )
    for number in (1, 4, 5, 9, 13):
        hits = collection.search(data_directory / "coil20" / f"obj{number}__0.png", 3)
        assert [(f"obj{number}__" in hit.key, hit.copy) for hit in hits] == [(True, False)] * 3
    # In each pair, the animals have moved between the two captures.
    for earlier, later in ((503, 567), (585, 596), (589, 595), (716, 726)):
        hit = collection.search(data_directory / "wang1000" / f"{later}.jpg")[0]
        assert (hit.key.endswith(f"{earlier}.jpg"), hit.copy) == (True, False)


@pytest.mark.parametrize("feature", IMAGE_FEATURES)
def test_search_by_a_single_feature(db, collection_name, photos, feature):
    query = recompress_jpeg(PHOTOS["coffee"], 90)
    hits = photos.search(query, 3, feature=feature)
    assert (hits[0].key, hits[0].copy) == ("coffee", feature == "sift")
    assert hits == photos.search(query, 3, feature=feature, plan="scan")
    single_feature = db.collection(collection_name, [feature])
    for key in ("coffee", "coins"):
        single_feature.add(PHOTOS[key], key)
    assert single_feature.search(query).keys == ["coffee", "coins"]
    assert search_copy_keys(single_feature, PHOTOS["coins"]) == ["coins"]


@pytest.mark.parametrize(
    "query", [Image.new("L", (64, 64)), generate_image(0, (24, 24)), ASTRONAUT]
)
def test_sift_returns_k_hits_with_few_matches(photos, query):
    for k in (1, 4, len(PHOTOS), 100):
        hits = photos.search(query, k, feature="sift")
        assert len(set(hits.keys)) == len(hits) == min(k, len(PHOTOS))
        assert hits.distances == sorted(hits.distances)
    hits = photos.search(query, feature="sift", where={"grey": True})
    assert sorted(hits.keys) == ["camera", "coins"]


@pytest.mark.parametrize("feature", [None, "euler", "colour"])
def test_search_many_equals_single_searches_in_any_order(photos, feature):
    vector = photos.get("coins").vectors[feature or "euler"]
    queries = [vector, PHOTOS["camera"], recompress_jpeg(PHOTOS["coins"])]
    expected = [photos.search(query, 3, feature=feature) for query in queries]
    assert expected[1][0].copy
    for order in permutations(range(3)):
        results = photos.search_many([queries[index] for index in order], 3, feature=feature)
        assert results == [expected[index] for index in order]


def test_explain_accepts_the_defaults_of_search_and_range(photos):
    query = photos.get("coins").vectors["euler"]
    defaults = {"alpha": None, "fraction": None, "box": None, "radius": None, "key": None}
    assert photos.explain(query, 3, **defaults).hits == photos.search(query, 3)
    explanation = photos.explain(query, **defaults | {"alpha": 0.3, "recall": 0.95})
    assert explanation.hits == photos.range(query, 0.3)
    with pytest.raises(eulerdb.InputError, match="not a key"):
        photos.explain(key="coins", alpha=0.3)


def test_filters_apply_to_copies_and_similar_images(photos):
    hits = photos.search(ASTRONAUT, where={"grey": True})
    assert [(hit.copy, hit.metadata["grey"]) for hit in hits] == [(False, True)] * 2
    assert search_copy_keys(photos, recompress_jpeg(PHOTOS["camera"]), where={"grey": True}) == [
        "camera"
    ]
    assert photos.search(ASTRONAUT, where={"grey": 7}) == []


def test_a_feature_can_be_added_later(db, database_url, collection_name, photos):
    collection = db.collection(collection_name, ["euler"])
    collection.create()
    with eulerdb.connect(database_url) as other_db:
        for key in ("astronaut", "coffee"):
            other_db.collection(collection_name).add(PHOTOS[key], key)
        other_db.collection(collection_name).search(ASTRONAUT)
        for feature in ("sift", "colour", "sift"):
            collection.add_feature(feature)
        assert search_copy_keys(
            other_db.collection(collection_name), EDITS["cropped"](ASTRONAUT)
        ) == ["astronaut"]
        other_db.collection(collection_name).add(PHOTOS["coins"], "coins")
    assert [feature.name for feature in collection.features] == ["euler", "sift", "colour"]
    assert collection.check() == 3
    for feature, vector in collection.get("coffee").vectors.items():
        np.testing.assert_array_equal(vector, photos.get("coffee").vectors[feature])


def test_another_version_of_a_feature_is_refused(db, sql_connection, collection_name):
    db.collection(collection_name, ["colour"]).add(ASTRONAUT)
    collection_id = "(SELECT id FROM eulerdb.collections WHERE name = %s)"
    sql_connection.execute(
        f"""UPDATE eulerdb.features SET spec = spec || '{{"version": 2}}'
        WHERE collection_id = {collection_id}""",
        [collection_name],
    )
    with pytest.raises(eulerdb.SchemaError, match="version 2"):
        db.collection(collection_name).add(ASTRONAUT)


def test_keypoints_are_updated_by_replacements_and_deletions(
    db, collection_name, data_directory, monkeypatch
):
    monkeypatch.setattr(build, "PARTITION_BYTES", 2**19)
    collection = db.collection(collection_name)
    paths = sorted((data_directory / "bsds500" / "val").glob("*.jpg"))
    collection.ingest(paths[:60])
    for old_path, new_path in zip(paths[:12], paths[60:]):
        collection.add(new_path, old_path)
    collection.delete(paths[12:15])
    assert collection.check() == 57
    for index in (0, 11, 13, 30):
        assert (
            search_copy_keys(collection, recompress_jpeg(Image.open(paths[index])))
            == [str(paths[index])][: index == 30]
        )
    assert search_copy_keys(collection, recompress_jpeg(Image.open(paths[71]))) == [str(paths[11])]


def test_copies_rank_before_variants_and_an_original_before_its_crop(db, collection_name):
    photos = db.collection(collection_name)
    photos.add(ASTRONAUT.crop((40, 70, 440, 290)), "crop")
    photos.add(PHOTOS["coffee"], "other")
    for key, second in (("original", "00"), ("next shot", "01")):
        exif = Image.Exif()
        exif[ExifTags.Base.Model] = "Camera"
        taken = f"2024:05:01 10:00:{second}"
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
        photos.add(encode_image(ASTRONAUT, "JPEG", exif=exif), key)
    hits = photos.search(key="original")
    assert [(hit.key, hit.relation, hit.copy, hit.score >= 0.5) for hit in hits] == [
        ("crop", "copy", True, True),
        ("next shot", "variant", False, False),
        ("other", "similar", False, False),
    ]
    assert hits.distances == sorted(hits.distances)
    assert photos.search(add_caption(ASTRONAUT)).keys == ["original", "next shot", "crop", "other"]


@pytest.mark.parametrize("key", ["astronaut", "coffee", "chelsea"])
def test_a_crop_ranks_its_original_above_a_recoloured_copy(db, collection_name, key):
    photos, photo = db.collection(collection_name), PHOTOS[key]
    photos.add(photo.convert("L"), "grey")
    photos.add(photo.point(lambda level: level * 0.7), "dark")
    photos.add(recompress_jpeg(photo, 60), "original")
    hits = photos.search(photo.crop((100, 60, 400, 300)))
    assert (hits[0].key, [hit.copy for hit in hits]) == ("original", [True] * 3)


def test_a_small_cut_out_finds_its_jpeg_on_black(db, collection_name):
    photos, cut_outs = db.collection(collection_name), {}
    for key, photo in PHOTOS.items():
        cut_outs[key], mask = Image.new("RGBA", (400, 400)), Image.new("L", (110, 110))
        ImageDraw.Draw(mask).regular_polygon((55, 55, 55), 7, fill=255)
        cut_outs[key].paste(photo.crop((110, 20, 370, 280)).resize(mask.size), (150, 120), mask)
        photos.add(recompress_jpeg(cut_outs[key].convert("RGB"), 85), key)
    for key in ("astronaut", "coffee", "chelsea", "camera"):
        assert search_copy_keys(photos, cut_outs[key]) == [key]
