import subprocess
import sys

import numpy as np
import pytest
from helpers import generate_image
from pictures import EDITS, PHOTOS

import eulerdb


def embed_widths(images):
    """Return embeddings that depend only on each image's width."""
    return [[np.cos(image.width / 200), np.sin(image.width / 200)] for image in images]


WIDTH_FEATURE = eulerdb.Learned("width", 2, embed_widths)


def test_a_learned_feature_ranks_similar_images_and_geometry_decides_copies(db, collection_name):
    photos, batch_sizes = db.collection(collection_name, learned=WIDTH_FEATURE), []
    recording_feature = eulerdb.Learned(
        "width", 2, lambda images: batch_sizes.append(len(images)) or embed_widths(images)
    )
    db.collection(collection_name, learned=recording_feature).ingest(
        {
            "wide": generate_image(1, (480, 360)),
            "narrow": generate_image(2, (280, 230)),
            "same": PHOTOS["astronaut"],
        }
    )
    query = EDITS["cropped"](PHOTOS["astronaut"])
    assert [(hit.key, hit.copy) for hit in photos.search(query, 2)] == [
        ("same", True),
        ("narrow", False),
    ]
    assert photos.search(query, feature="width")[0][:3] == (
        "narrow",
        pytest.approx(0, abs=1e-6),
        False,
    )
    assert (batch_sizes, photos.check()) == ([3], 3)


def test_the_model_is_required_and_its_version_must_match(db, collection_name):
    photos = db.collection(collection_name)
    for seed in range(3):
        photos.add(generate_image(seed, (90 + 50 * seed, 70)), seed)
    photos.add_feature(WIDTH_FEATURE)
    assert photos.search(generate_image(9, (185, 70)), feature="width").keys == ["2", "1", "0"]
    without_model = db.collection(collection_name)
    for call in (without_model.search, without_model.add):
        with pytest.raises(eulerdb.InputError, match="learned feature 'width'"):
            call(generate_image(1))
    assert len(without_model.search(key=1)) == 2
    assert without_model.duplicates() == []
    assert without_model.check() == 3
    with pytest.raises(eulerdb.InputError, match="version"):
        db.collection(collection_name, learned=eulerdb.Learned("width", 2, embed_widths, "2")).add(
            generate_image(1)
        )


@pytest.mark.parametrize("rows", [[[1, 2, 3]], [[0, 0]], [[1, np.nan]], [["a", "b"]]])
def test_invalid_vectors_are_refused(db, collection_name, rows):
    with pytest.raises(eulerdb.InputError, match="'bad' gave"):
        db.collection(collection_name, [eulerdb.Learned("bad", 2, lambda images: rows)]).add(
            generate_image(1)
        )
    assert collection_name not in db.collections()


def test_a_stored_feature_name_imports_no_model(db, database_url, collection_name):
    db.collection(collection_name, learned=eulerdb.Learned("dinov2", 2, embed_widths)).add(
        generate_image(1), "a"
    )
    script = f"""import sys, eulerdb
photos = eulerdb.connect({database_url!r}).collection({collection_name!r})
photos.search(key="a")
try: photos.search(photos.image("a"))
except eulerdb.InputError: print({{"torch", "eulerdb.dinov2"}} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"


def test_dinov2_from_the_hub_and_from_a_directory(run_command, data_directory, tmp_path):
    transformers = pytest.importorskip("transformers")
    paths = sorted((data_directory / "ukbench400").glob("*.jpg"))[:12]
    transformers.AutoModel.from_pretrained("facebook/dinov2-small").save_pretrained(tmp_path)
    assert run_command("ingest", *paths[1:], "--learned", "dinov2")[0] == 0
    for options in ((), ("--feature", "dinov2")):
        _, (line,), _ = run_command(
            "search", paths[0], "-k", 3, "--learned", tmp_path, "--json", *options
        )
        assert {hit["key"] for hit in line["hits"]} == set(map(str, paths[1:4]))
    assert run_command("search", paths[0])[0] == 2
    assert run_command("search", paths[0], "--learned", data_directory)[0] == 1
