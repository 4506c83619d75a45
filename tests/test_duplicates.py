"""Groups of duplicates: their members, relations and keepers, through the public interface."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import encode_image
from pictures import (
    EDITS,
    PHOTOS,
    add_caption,
    make_collage,
    paste_in_screenshot,
    recompress_jpeg,
)
from PIL import ExifTags, Image, ImageDraw, ImageFont

import eulerdb
from eulerdb.reports.summaries import count_removable

ASTRONAUT, COFFEE, CAT = (PHOTOS[key] for key in ("astronaut", "coffee", "chelsea"))
JPEG = encode_image(ASTRONAUT, "JPEG", quality=92)


def create_collection(db, name, **images):
    collection = db.collection(name)
    for key, image in images.items():
        collection.add(image, key)
    return collection


def ingest_files(db, name, directory, files, **options):
    for relative_path, data in files.items():
        (path := directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    photos = db.collection(name)
    photos.ingest([directory / relative_path for relative_path in files], **options)
    return photos


def summarize_group(group):
    """Return the kept file's name, and the relation and `removable` of each other file."""
    others = [member for member in group.members if member is not group.keeper]
    assert all(member.reason.endswith(".") for member in group.members)
    assert not group.keeper.removable
    return os.path.basename(group.keep), {
        os.path.basename(member.key): (member.relation, member.removable) for member in others
    }


def encode_with_exif(image, taken="2021:06:12 10:30:00", quality=92):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Model] = "Example", "Model 1"
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
    return encode_image(image, "JPEG", quality=quality, exif=exif)


def encode_reduction(image=ASTRONAUT):
    return encode_image(image.resize((240, 180), Image.Resampling.LANCZOS), "JPEG", quality=82)


@pytest.mark.parametrize("originals", [True, False])
def test_each_relation_adds_members(db, collection_name, tmp_path, originals):
    files = {
        "camera.jpg": encode_with_exif(ASTRONAUT),
        "camera (1).jpg": encode_with_exif(ASTRONAUT),
        "stripped.jpg": JPEG,
        "small.jpg": encode_reduction(),
        "crop.png": encode_image(EDITS["cropped"](ASTRONAUT)),
        "later.jpg": encode_with_exif(EDITS["tilted"](ASTRONAUT), "2021:06:12 10:30:07"),
        "other.png": encode_image(COFFEE),
    }
    photos = ingest_files(db, collection_name, tmp_path, files, originals=originals)
    expected = {}
    for relation, new_members in {
        "identical": {"camera (1).jpg": ("identical", True)},
        "equivalent": dict.fromkeys(["stripped.jpg", "small.jpg"], ("equivalent", True)),
        "copy": {"crop.png": ("copy", False)},
        "variant": {"later.jpg": ("variant", False)},
    }.items():
        expected |= new_members
        assert list(map(summarize_group, photos.duplicates(relation=relation))) == [
            ("camera.jpg", expected)
        ]
    (group,) = groups = photos.duplicates()
    assert groups == photos.duplicates(relation="equivalent") == pickle.loads(pickle.dumps(groups))
    assert group.removable_bytes == sum(
        len(files[name]) for name in ("camera (1).jpg", "stripped.jpg", "small.jpg")
    )
    assert json.loads(json.dumps(group.to_json()))["keep"] == group.keep
    assert len(photos) == len(files)


def test_identical_files_and_edited_copies(db, collection_name):
    edits = {
        key: EDITS[key](ASTRONAUT) for key in ("small", "cropped", "screenshot", "framed", "jpeg")
    }
    photos = create_collection(
        db,
        collection_name,
        original=ASTRONAUT,
        coffee=COFFEE,
        coffee2=COFFEE,
        cat=add_caption(CAT),
        coins=add_caption(PHOTOS["coins"]),
        **edits,
    )
    identical, copies = photos.duplicates(relation="copy")
    assert (identical.keys, identical.identical, identical.keep) == (
        ["coffee", "coffee2"],
        True,
        "coffee",
    )
    assert [member.identical_to for member in identical.members] == [None, "coffee"]
    assert (copies.keys, copies.identical, copies.keep) == (
        sorted([*edits, "original"]),
        False,
        "original",
    )
    assert photos.duplicates(relation="copy") == [identical, copies]


def test_a_collage_does_not_chain_its_parts(db, collection_name):
    both = make_collage(ASTRONAUT, COFFEE)
    parts = {
        "a1": ASTRONAUT,
        "a2": recompress_jpeg(ASTRONAUT),
        "b1": COFFEE,
        "b2": recompress_jpeg(COFFEE),
        "c": CAT,
    }
    photos = create_collection(
        db,
        collection_name,
        both=both,
        both2=both.resize((640, 240)),
        other=make_collage(ASTRONAUT, CAT),
        **parts,
    )
    assert [group.keys for group in photos.duplicates(relation="copy")] == [
        ["a1", "a2"],
        ["b1", "b2"],
        ["both", "both2"],
    ]


def test_separate_crops_stay_with_their_original(db, collection_name):
    crops = {
        "left": ASTRONAUT.crop((0, 0, 230, 360)),
        "right": ASTRONAUT.crop((250, 0, 480, 360)).resize((920, 1440)),
    }
    photos = create_collection(
        db, collection_name, whole=ASTRONAUT, shot=paste_in_screenshot(ASTRONAUT), **crops
    )
    (group,) = photos.duplicates(relation="copy")
    assert (group.keys, group.keep) == (["left", "right", "shot", "whole"], "whole")
    assert photos.duplicates() == []


def test_tiles_that_share_no_pixel_are_not_chained(db, collection_name):
    panorama = ASTRONAUT.resize((1200, 900), Image.Resampling.BICUBIC)
    tiles = {
        str(index): panorama.crop((150 * index, 200, 150 * index + 300, 500)) for index in range(7)
    }
    groups = create_collection(db, collection_name, **tiles).duplicates(relation="variant")
    assert groups
    assert all(abs(int(key) - int(group.keep)) <= 1 for group in groups for key in group.keys)
    assert len({key for group in groups for key in group.keys}) == sum(
        len(group.keys) for group in groups
    )


@pytest.mark.parametrize(
    "edit", ["captioned", "watermarked", "bordered", "grey and dark", "blurred"]
)
def test_the_unedited_picture_is_kept(db, collection_name, edit):
    """The edit is the larger file, and has the better key."""
    original = encode_image(COFFEE, "JPEG", quality=85)
    photos = create_collection(db, collection_name, a=EDITS[edit](COFFEE), original=original)
    assert list(map(summarize_group, photos.duplicates(relation="copy"))) == [
        ("original", {"a": ("copy", False)})
    ]
    assert photos.duplicates() == []


def test_one_changed_digit_makes_neither_removable(db, collection_name):
    screens = {}
    for amount in ("1037.50", "1087.50"):
        screen = paste_in_screenshot(CAT)
        ImageDraw.Draw(screen).text((420, 40), amount, "black", ImageFont.load_default(14))
        screens[amount] = encode_image(screen, "JPEG", quality=90)
    assert create_collection(db, collection_name, **screens).duplicates() == []
    comparison = eulerdb.compare_images(*screens.values())
    ((left, top, right, bottom),) = comparison.changed_regions
    assert comparison.relation in ("copy", "variant")
    assert 410 <= left < 439 < right <= 470 and 25 <= top < 48 < bottom <= 75


def test_missing_and_changed_files_are_neither_kept_nor_removable(db, collection_name, tmp_path):
    files = {
        f"{width}.png": encode_image(ASTRONAUT.resize((width, width * 3 // 4)))
        for width in (480, 400, 320)
    }
    photos, paths = (
        ingest_files(db, collection_name, tmp_path, files),
        [tmp_path / name for name in files],
    )
    assert [group.keep for group in photos.duplicates()] == [str(paths[0])]
    paths[0].unlink()
    paths[1].write_bytes(paths[1].read_bytes()[::-1])
    groups = photos.duplicates()
    assert (groups, len(groups.retained_pairs)) == ([], 2)
    (group,) = photos.duplicates(relation="copy")
    assert ([member.file for member in group.members], group.keep) == (
        ["present", "changed", "missing"],
        str(paths[2]),
    )
    assert not any(member.removable for member in group.members)
    paths[2].unlink()
    assert photos.duplicates(relation="copy")[0].keep is None


def test_a_file_in_the_trash_is_never_kept(db, collection_name, tmp_path):
    cat = encode_image(CAT)
    files = {
        ".Trash-1000/a.jpg": JPEG,
        "summer holiday/small.jpg": encode_reduction(),
        "summer holiday/small 2.jpg": encode_reduction(),
        "$RECYCLE.BIN/c.png": cat,
        "summer holiday/cat.png": cat,
    }
    photos = ingest_files(db, collection_name, tmp_path, files)
    groups = photos.duplicates(prefer=tmp_path / "$RECYCLE.BIN")
    assert sorted(map(summarize_group, groups)) == [
        ("cat.png", {"c.png": ("identical", True)}),
        ("small.jpg", {"small 2.jpg": ("identical", True)}),
    ]
    assert ["trash" in pair.reason for pair in groups.retained_pairs] == [True]
    assert all("holiday" in group.keep for group in photos.duplicates(relation="copy"))


@pytest.mark.parametrize("directory", [".snapshot/hourly.0", "@eaDir", ".thumbnails"])
def test_a_snapshot_or_cache_file_is_never_kept(db, collection_name, tmp_path, directory):
    files = {f"{directory}/a.jpg": JPEG, "a (1).jpg": JPEG, f"{directory}/b.png": encode_image(CAT)}
    files |= {"cat.jpg": encode_reduction(CAT), "cat 2.jpg": encode_reduction(CAT) + bytes(2)}
    groups = ingest_files(db, collection_name, tmp_path, files).duplicates()
    assert groups[0].keep == str(tmp_path / "a (1).jpg")
    assert all(directory not in group.keep for group in groups)
    removable = {member.key for group in groups for member in group.members if member.removable}
    assert groups.retained_pairs
    assert all(removable.isdisjoint(pair[:2]) for pair in groups.retained_pairs)


def test_missing_files_are_reported_with_a_file_that_stays(db, collection_name, tmp_path):
    files = {"a.jpg": JPEG, "gone.jpg": JPEG, "small.jpg": encode_reduction()}
    files |= {
        f"gone{quality}.jpg": encode_image(ASTRONAUT, "JPEG", quality=quality)
        for quality in (70, 80)
    }
    photos = ingest_files(db, collection_name, tmp_path, files)
    missing_paths = sorted(tmp_path.glob("gone*"))
    for path in missing_paths:
        path.unlink()
    pairs = photos.duplicates().retained_pairs
    assert [pair[:2] for pair in pairs] == [
        (str(tmp_path / "a.jpg"), str(path)) for path in missing_paths
    ]
    assert all("the second has a missing file" in pair.reason for pair in pairs)


def test_a_file_of_both_collections_is_counted_once(db, collection_name, tmp_path):
    first, second = (
        ingest_files(db, f"{collection_name}-{index}", tmp_path, {"a.jpg": JPEG, "b.jpg": JPEG})
        for index in range(2)
    )
    assert count_removable(first.duplicates(second, relation="identical")) == (1, len(JPEG))


def test_prefer_and_then_the_name_decide_among_equals_only(db, collection_name, tmp_path):
    names = [
        "Downloads/a.jpg",
        "album/a - Copy.jpg",
        "album/a (1).jpg",
        "album/beach.jpg",
        "x/beach day.jpg",
    ]
    files = dict.fromkeys(names, JPEG) | {"y/a.jpg": encode_reduction()}
    photos = ingest_files(db, collection_name, tmp_path, files)
    for prefer, expected in [([], "album/beach.jpg"), (["y", "x", "album"], "x/beach day.jpg")]:
        (group,) = photos.duplicates(prefer=[tmp_path / directory for directory in prefer])
        assert (group.keep, len(group.keys)) == (str(tmp_path / expected), 6)
    assert "preferred directory" in group.keeper.reason
    with pytest.raises(eulerdb.InputError, match="albun"):
        photos.duplicates(prefer=tmp_path / "albun")


def test_both_stay_if_neither_covers_the_other(db, collection_name):
    small_with_exif = encode_with_exif(ASTRONAUT.resize((240, 180), Image.Resampling.LANCZOS))
    photos = create_collection(db, collection_name, large=JPEG, small=small_with_exif)
    groups = photos.duplicates()
    assert (groups, [sorted(pair[:2]) for pair in groups.retained_pairs]) == (
        [],
        [["large", "small"]],
    )
    assert list(map(summarize_group, photos.duplicates(relation="copy"))) == [
        ("large", {"small": ("equivalent", False)})
    ]


def test_both_stay_if_an_original_cannot_be_read(db, collection_name):
    photos = create_collection(db, collection_name, small=encode_reduction())
    photos.add(JPEG + bytes(7), "large", original=False)
    groups = photos.duplicates()
    assert (groups, ["cannot be read" in pair.reason for pair in groups.retained_pairs]) == (
        [],
        [True],
    )


def test_a_file_is_not_removable_in_favour_of_a_row(db, collection_name, tmp_path):
    photos = ingest_files(db, collection_name, tmp_path, {"small.jpg": encode_reduction()})
    photos.add(JPEG, "upload")
    assert photos.duplicates() == []
    photos.add(encode_reduction(), "a")
    assert list(map(summarize_group, photos.duplicates())) == [
        ("small.jpg", {"a": ("identical", True)})
    ]


def test_a_file_is_not_its_own_duplicate(db, collection_name, tmp_path):
    ASTRONAUT.save(real := tmp_path / "real.png")
    (tmp_path / "a link.png").symlink_to(real)
    os.link(real, tmp_path / "second name.png")
    photos, second = db.collection(collection_name), db.collection(f"{collection_name}-2")
    photos.ingest(tmp_path)
    second.ingest(real)
    assert photos.duplicates() == photos.duplicates(second, relation="equivalent") == []
    assert [member.removable for member in photos.duplicates(second)[0].members] == [False, False]
    shutil.copy(real, tmp_path / "true copy.png")
    photos.ingest(tmp_path)
    assert photos.duplicates()[0].keys == [str(real), str(tmp_path / "true copy.png")]


def test_leaks_between_two_collections(db, collection_name):
    train = create_collection(
        db, f"{collection_name}-train", a=ASTRONAUT, b=COFFEE, c=CAT, c2=recompress_jpeg(CAT)
    )
    test = create_collection(
        db,
        collection_name,
        x=EDITS["cropped"](ASTRONAUT),
        y=COFFEE,
        z=PHOTOS["coins"],
        z2=PHOTOS["coins"],
    )
    groups = test.duplicates(against=train)
    assert [
        [(member.collection == collection_name, member.key) for member in group.members]
        for group in groups
    ] == [
        [(False, "a"), (True, "x")],
        [(False, "b"), (True, "y")],
    ]
    assert test.duplicates(against=train.name) == groups
    assert test.duplicates(against=train, relation="equivalent") == groups[1:]


def test_every_leak_is_listed(db, collection_name):
    """More copies than one search returns; and tiles whose only matches have another keeper."""
    crops = {f"crop{left}": COFFEE.crop((left, 0, 400 + left, 300)) for left in range(0, 80, 2)}
    panorama = ASTRONAUT.resize((1200, 900), Image.Resampling.BICUBIC)
    tiles = [panorama.crop((130 * index, 200, 130 * index + 300, 500)) for index in range(4)]
    train = create_collection(
        db, f"{collection_name}-train", tile0=tiles[0], tile2=tiles[2], **crops
    )
    test = create_collection(
        db, collection_name, whole=COFFEE, tile1=tiles[1].resize((400, 400)), tile3=tiles[3]
    )
    assert {key for group in test.duplicates(train) for key in group.keys} == {*train, *test}


@pytest.mark.parametrize("relation", ["equivalent", "copy"])
def test_many_copies_of_one_photo_make_one_group(db, collection_name, relation):
    sizes = {f"w{width}": ASTRONAUT.resize((width, width * 3 // 4)) for width in range(200, 480, 8)}
    sizes |= {f"same{index}": sizes["w200"] for index in range(25)} | {"w480": ASTRONAUT}
    (group,) = create_collection(db, collection_name, **sizes).duplicates(relation=relation)
    assert (len(group.keys), group.keep) == (len(sizes), "w480")


def test_scans_with_further_pages_are_copies(db, collection_name):
    scans = {
        key: encode_image(COFFEE.copy(), "TIFF", save_all=True, append_images=[page.copy()])
        for key, page in (("a", ASTRONAUT), ("b", COFFEE))
    }
    photos = create_collection(db, collection_name, **scans)
    assert photos.duplicates() == []
    groups = photos.duplicates(relation="copy")
    assert [[member.relation for member in group.members] for group in groups] in (
        [["identical", "copy"]],
        [["copy", "identical"]],
    )
    comparison = eulerdb.compare_images(*scans.values())
    assert (comparison.relation, comparison.removable) == ("copy", (False, False))


def test_marks_are_listed_and_undone_by_id(db, database_url, collection_name):
    original = encode_image(EDITS["tilted"](COFFEE), "JPEG", quality=93)  # no other test marks it
    small = encode_reduction(EDITS["tilted"](COFFEE))
    photos = create_collection(db, collection_name, a=original, a2=original, small=small)
    groups = photos.duplicates()
    for _ in range(2):
        photos.not_duplicate("small", ["a", "a2"])
    assert [group.keys for group in photos.duplicates(relation="variant")] == [["a", "a2"]]
    photos.not_duplicate("a2", "a")
    assert photos.duplicates() == []
    with eulerdb.connect(database_url) as other_db:
        reopened = other_db.collection(collection_name)
        marks = reopened.list_marks()
        assert [(mark.key, mark.others) for mark in marks] == [
            ("a2", ["a"]),
            ("small", ["a", "a2"]),
        ]
        assert [reopened.undo_mark(mark.id) for mark in [*marks, marks[0]]] == [True, True, False]
    assert (photos.duplicates(), photos.list_marks()) == (groups, [])


def test_a_mark_among_identical_files_follows_a_move(db, collection_name, tmp_path):
    photos = ingest_files(db, collection_name, tmp_path, dict.fromkeys(["a.jpg", "b.jpg"], JPEG))
    photos.not_duplicate(str(tmp_path / "b.jpg"), str(tmp_path / "a.jpg"))
    moved_path = (tmp_path / "b.jpg").rename(tmp_path / "c.jpg")
    assert (photos.ingest(tmp_path).moved, photos.duplicates()) == (1, [])
    photos.not_duplicate(str(moved_path), str(tmp_path / "a.jpg"), undo=True)
    assert (len(photos.duplicates()), photos.list_marks()) == (1, [])


def test_compare_images_gives_each_relation():
    captioned = add_caption(ASTRONAUT)
    later_shots = [encode_with_exif(ASTRONAUT, f"2021:06:12 10:30:0{second}") for second in (1, 2)]
    pairs = {
        "identical": (JPEG, JPEG),
        "equivalent": (JPEG, encode_reduction()),
        "copy": (captioned, ASTRONAUT.resize((320, 240))),
        "variant": later_shots,
        "similar": (ASTRONAUT, COFFEE),
    }
    comparisons = {relation: eulerdb.compare_images(*pair) for relation, pair in pairs.items()}
    assert [comparison.relation for comparison in comparisons.values()] == list(pairs)
    assert [comparison.score >= 0.5 for comparison in comparisons.values()] == [True] * 3 + [
        False
    ] * 2
    assert comparisons["equivalent"].removable == (False, True)
    assert (
        comparisons["identical"].changed_regions == comparisons["equivalent"].changed_regions == []
    )
    is_marked = np.zeros((360, 480), bool)
    for left, top, right, bottom in comparisons["copy"].changed_regions:
        is_marked[top:bottom, left:right] = True
    is_changed = (np.asarray(captioned) != np.asarray(ASTRONAUT)).any(axis=2)
    assert is_marked[is_changed].mean() > 0.95 and not is_marked[100:270].any()
    with pytest.raises(eulerdb.ImageError, match=r"missing\.jpg"):
        eulerdb.compare_images(JPEG, "missing.jpg")


def test_invalid_requests_are_refused(db, collection_name):
    points = db.collection(collection_name, [eulerdb.Vector("v", 2)])
    points.add_vectors(["a", "b"], np.ones((2, 2)))
    with pytest.raises(eulerdb.InputError, match="images"):
        points.duplicates()
    with pytest.raises(
        eulerdb.InputError, match="choose from identical, equivalent, copy, variant"
    ):
        points.duplicates(relation="similar")


def test_cleaning_a_library_loses_nothing(db, collection_name, data_directory, tmp_path):
    """The library benchmark on runs of consecutive files, which are the closest distinct ones."""
    for directory in [*(data_directory / "distinct").iterdir(), data_directory / "bsds500/val"]:
        (sources := tmp_path / "sources" / directory.name).mkdir(parents=True)
        for index, path in enumerate(sorted(directory.rglob("*.*"))[20:44]):
            (sources / f"{index}{path.suffix}").symlink_to(path)
    tool = [sys.executable, data_directory.parent / "tools/make_library.py"]
    subprocess.run(
        [*tool, "build", tmp_path / "out", tmp_path / "sources", "--seed", "3"], check=True
    )
    photos = db.collection(collection_name, ["euler"])
    photos.ingest(tmp_path / "out/library", originals=False)
    (groups := tmp_path / "groups.jsonl").write_text(
        "\n".join(json.dumps(group.to_json()) for group in photos.duplicates())
    )
    score = json.loads(subprocess.check_output([*tool, "score", tmp_path / "out", groups]))
    assert score["lost"] == 0 and score["required"] > 190, score
    assert score["removed_share"] >= 0.95, score
