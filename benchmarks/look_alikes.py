"""Precision of the default search, leave-one-out over all images, against an HSV histogram.

With the argument `dinov2`, the collections have that feature too.
"""

import re
import sys
import tempfile

import numpy as np
from common import DATA, print_table
from PIL import Image
from scipy.spatial.distance import cdist

import eulerdb
from eulerdb.evaluation.scores import compute_precision

# Each value is (k, get_label, is_held_out). Both functions take the number in an image's name.
SETS = {
    "coil20": (10, lambda number: number, lambda number: number % 2),
    "wang1000": (10, lambda number: number // 100, lambda number: number % 2),
    "ukbench400": (3, lambda number: number // 4, lambda number: number // 4 % 2),
}


def parse_image_number(path):
    return int(re.search(r"\d+", str(path).rpartition("/")[2])[0])


def find_hsv_neighbours(paths, k):
    def compute_histogram(path):
        hsv = np.asarray(Image.open(path).convert("RGB").convert("HSV"))
        pixels = hsv.reshape(-1, 3) // [16, 64, 64]
        return np.sqrt(np.bincount(pixels @ [16, 4, 1], minlength=256) / len(pixels))

    vectors = [compute_histogram(path) for path in paths]
    distances = cdist(vectors, vectors) + 9 * np.eye(len(paths))
    return [[paths[index] for index in row] for row in distances.argsort(axis=1)[:, :k]]


def main(learned):
    rows = []
    with tempfile.TemporaryDirectory() as directory, eulerdb.connect(directory) as db:
        for name, (k, get_label, is_held_out) in SETS.items():
            photos = db.collection(name, learned=learned)
            photos.ingest(DATA / name)
            labels = {key: get_label(parse_image_number(key)) for key in photos}
            held_out = [key for key in labels if is_held_out(parse_image_number(key))]
            eulerdb_neighbours = {key: photos.search(key=key, k=k).keys for key in labels}
            peer_neighbours = dict(zip(labels, find_hsv_neighbours(list(labels), k)))
            rows.append([f"{name} @{k}"])
            for neighbours in (eulerdb_neighbours, peer_neighbours):
                for query_keys in (labels, held_out):
                    queried = {key: neighbours[key] for key in query_keys}
                    rows[-1].append(f"{compute_precision(queried, labels, k):.3f}")
    print_table(
        "Look-alikes", ["Set", "eulerdb", "Untuned half", "HSV histogram", "Untuned half"], rows
    )


if __name__ == "__main__":
    if "dinov2" in sys.argv:
        from eulerdb.dinov2 import Dinov2
    main(Dinov2() if "dinov2" in sys.argv else None)
