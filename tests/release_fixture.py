"""A small database with every kind of stored data, and the results that it must give.

The files in `releases/` were written by the release that they are named after:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release_fixture.py VERSION

They are never written again. This module therefore uses only the documented interface.
"""

import gzip
import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import eulerdb

RELEASES_DIRECTORY = Path(__file__).with_name("releases")
UNUSUAL_KEYS = ["nul\0 and stray \udcff bytes", "long " + "é" * 1500]
VECTOR_COLLECTIONS = {  # one for each codec, and for each kind of tree
    "float32-kdtree": eulerdb.Vector("v", 4, max_size=40),
    "float32-ivf": eulerdb.Vector("v", 16, "l1"),
    "uint8": eulerdb.Vector("v", 48),
    "sq4": eulerdb.Vector("v", 40, "cosine"),
    "bits": eulerdb.Vector("v", 72, "hamming"),
}
VECTOR_COUNT = 300


def compute_mean_colours(images):
    return [np.mean(image, axis=(0, 1)) + 1 for image in images]


TINT = eulerdb.Learned("tint", 3, compute_mean_colours)


def draw_picture(seed):
    rng, image = np.random.default_rng(seed), Image.new("RGB", (160, 120), "grey")
    for left, top, width, height in rng.integers((-20, -20, 6, 6), (160, 120, 40, 40), (90, 4)):
        colour = tuple(rng.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).ellipse((left, top, left + width, top + height), colour)
    return image


def encode_png(image, **options):
    image.save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def generate_vectors(name, count, seed):
    rng, dim = np.random.default_rng(seed), VECTOR_COLLECTIONS[name].dim
    if name in ("uint8", "bits"):
        return rng.integers(0, 2 if name == "bits" else 256, (count, dim))
    return rng.integers(-200, 200, (count, dim)) / 8


def write_database(db, directory):
    """Each collection ends with inserts, updates and deletes that are not compacted."""
    files = db.collection("files", ["euler", "colour"])
    for seed in range(3):
        draw_picture(seed).save(directory / f"{seed}.png")
    files.ingest(directory, originals=False, metadata={"album": "summer"})

    exif = Image.Exif()
    exif[0x010F], exif[0x0110] = "Example", "Model 1"
    exif.get_ifd(0x8769)[0x9003] = "2021:06:12 10:30:00"
    pictures = {f"picture-{seed}": draw_picture(seed) for seed in range(8)}
    pictures["crop"] = pictures["picture-1"].crop((20, 10, 150, 110))
    pictures["mirror"] = ImageOps.mirror(pictures["picture-2"])
    records = [
        (key, encode_png(image), {"shop": "north" if index % 2 else "south", "price": index})
        for index, (key, image) in enumerate(pictures.items())
    ]
    records += [(f"identical-{index}", records[3][1]) for index in range(2)]
    records += [("camera", encode_png(draw_picture(20), exif=exif))]
    records += [(key, encode_png(draw_picture(30 + len(key)))) for key in UNUSUAL_KEYS]
    noise = np.random.default_rng(0).integers(0, 256, (20, 6, 8, 3), np.uint8)
    records += [(f"noise-{index}", pixels) for index, pixels in enumerate(noise)]
    photos = db.collection("photos", learned=TINT)
    photos.ingest(records)
    photos.not_duplicate("mirror", "picture-2")
    photos.not_duplicate("identical-1", "identical-0")
    photos.add(encode_png(draw_picture(21)), "pending", {"tags": ["a", "b"]}, original=False)
    photos.delete("picture-7")
    photos.update_metadata("picture-0", {"caption": "Zoë's café"})

    for name, feature in VECTOR_COLLECTIONS.items():
        points = db.collection(name, [feature])
        metadata = [{"row": row} if row % 3 == 0 else None for row in range(VECTOR_COUNT)]
        points.add_vectors(range(VECTOR_COUNT), generate_vectors(name, VECTOR_COUNT, 0), metadata)
        points.add_vectors(["pending", "5"], generate_vectors(name, 2, 1))
        points.delete("6")
        points.update_metadata("7", {"row": -7})


def compute_digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def read_contents(db):
    """Return every item's metadata, and digests of its vectors, thumbnail and original."""
    contents = {}
    for name in db.collections():
        collection = db.collection(name)
        contents[name] = items = {}
        for key in collection:
            item = collection.get(key)
            vectors = {name: compute_digest(row.tobytes()) for name, row in item.vectors.items()}
            items[key] = {"metadata": item.metadata, "vectors": vectors}
            if name not in VECTOR_COLLECTIONS:
                items[key]["thumbnail"] = compute_digest(collection.thumbnail(key))
                try:
                    items[key]["original"] = compute_digest(collection.image(key, from_file=False))
                except eulerdb.NotFoundError:
                    items[key]["original"] = None
    return contents


def run_searches(db):
    """Return the key, distance and `copy` of each hit, by the name of the search."""
    searches = {}
    for name in VECTOR_COLLECTIONS:
        points = db.collection(name)
        for index, query in enumerate(generate_vectors(name, 3, 1)):
            searches[f"{name} {index}"] = hits = points.search(query)
            searches[f"{name} {index} where"] = points.search(query, where={"row": {"$lt": 90}})
            searches[f"{name} {index} radius"] = points.range(query, radius=hits[4][1] * 1.0001)
    points, query = db.collection("float32-kdtree"), [1, -2, 3, -4]
    searches["alpha"], searches["fraction"] = (
        points.range(query, 0.2),
        points.range(query, fraction=0.05),
    )
    searches["cluster"] = points.search(query, plan="cluster")
    photos = db.collection("photos", learned=TINT)
    for key in ("picture-1", "picture-2", "picture-3", "pending"):
        for feature in ("euler", "euler_curve", "colour", "texture", "edges", "tint"):
            searches[f"{key} {feature}"] = photos.search(key=key, k=5, feature=feature)
        searches[f"{key} default"] = photos.search(key=key, k=5)
    for seed in (1, 2, 3, 21):
        query = draw_picture(seed).rotate(90, expand=True).resize((180, 240))
        searches[f"rotated-{seed} default"] = photos.search(query, k=5)
    return {name: [list(hit[:3]) for hit in hits] for name, hits in searches.items()}


def load_expected_results(release):
    return json.loads(gzip.decompress((RELEASES_DIRECTORY / f"{release}.json.gz").read_bytes()))


def write_fixture(release):
    with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory) as db:
        (photo_directory := Path(directory, "photos")).mkdir()
        write_database(db, photo_directory)
        db.backup(RELEASES_DIRECTORY / f"{release}.dump")
        results = {
            "contents": read_contents(db),
            "searches": run_searches(db),
            "groups": [group.keys for group in db.collection("photos").duplicates(relation="copy")],
            "pending": {name: db.collection(name).info()["pending"] for name in db.collections()},
        }
    (RELEASES_DIRECTORY / f"{release}.json.gz").write_bytes(
        gzip.compress(json.dumps(results).encode(), mtime=0)
    )


if __name__ == "__main__":
    write_fixture(sys.argv[1])
