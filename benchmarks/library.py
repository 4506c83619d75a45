"""Cleaning a photo library by keeping only each group's `keep`, against perceptual hashes.

The arguments are seeds. Each hash gets every threshold, and keeps the file with the most pixels.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import imagehash
import numpy as np
from common import DATA, print_table
from PIL import Image
from scipy.sparse.csgraph import connected_components

import eulerdb

TOOL = DATA.parent / "tools" / "make_library.py"
HASHES = {
    "pHash, 64 bits": (imagehash.phash, 8),
    "pHash, 256 bits": (imagehash.phash, 16),
    "Gradient hash, 256 bits": (imagehash.dhash, 16),
}
HASH_THRESHOLDS = (0, 2, 4, 8, 16)
TARGET_REMOVED_SHARE = 0.95


def score_groups(directory, groups):
    (path := directory / "groups.jsonl").write_text("\n".join(map(json.dumps, groups)))
    return json.loads(subprocess.check_output([sys.executable, TOOL, "score", directory, path]))


def group_by_hash(paths, hashes, threshold, qualities):
    bits = hashes.astype(np.float32)
    distances = bits @ (1 - bits).T + (1 - bits) @ bits.T
    _, labels = connected_components(distances <= threshold)
    groups = [[paths[index] for index in np.flatnonzero(labels == label)] for label in set(labels)]
    return [{"keys": keys, "keep": max(keys, key=qualities.get)} for keys in groups if keys[1:]]


def measure_hashes(directory):
    """Yield each hash at its strictest threshold, and at the first that removes enough."""
    paths, qualities, hashes = sorted(map(str, (directory / "library").iterdir())), {}, []
    for path in paths:
        with Image.open(path) as image:
            qualities[path] = image.width * image.height, Path(path).stat().st_size
            rgba = image.convert("RGBA")
        grey = Image.alpha_composite(Image.new("RGBA", rgba.size, "white"), rgba).convert("L")
        hashes.append([function(grey, side).hash.ravel() for function, side in HASHES.values()])
    for name, rows in zip(HASHES, zip(*hashes)):
        for threshold in HASH_THRESHOLDS:
            score = score_groups(
                directory, group_by_hash(paths, np.array(rows), threshold, qualities)
            )
            is_enough = score["removed_share"] >= TARGET_REMOVED_SHARE
            if is_enough or threshold in (HASH_THRESHOLDS[0], HASH_THRESHOLDS[-1]):
                yield f"{name}, distance ≤ {threshold}", score
            if is_enough:
                break


def measure_eulerdb(directory):
    with eulerdb.connect(directory) as db:
        photos = db.collection("photos")
        start = time.perf_counter()
        photos.ingest(directory / "library", originals=False)
        ingested = time.perf_counter()
        groups = photos.duplicates()
        print(
            f"{len(photos)} files: ingest {ingested - start:.1f} s, "
            f"duplicates {time.perf_counter() - ingested:.1f} s",
            file=sys.stderr,
        )
    score = score_groups(directory, [group.to_json() for group in groups])
    print(score, file=sys.stderr)
    return "eulerdb", score


def main(seeds, with_peers):
    rows = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as name:
            directory, sources = Path(name), [DATA / "distinct", DATA / "bsds500"]
            subprocess.check_call([sys.executable, TOOL, "build", name, *sources, "--seed", seed])
            scores = [
                measure_eulerdb(directory),
                *(measure_hashes(directory) if with_peers else ()),
            ]
        rows += [
            (
                method,
                seed,
                f"{score['lost']} of {score['required']}",
                f"{score['removed_share']:.3f}",
            )
            for method, score in scores
        ]
    header = ["Method", "Seed", "Originals and edits lost", "Redundant files removed"]
    print_table("Cleaning a library", header, rows)


if __name__ == "__main__":
    main(
        [word for word in sys.argv[1:] if word.isdigit()] or ["0", "1", "2"],
        "--no-peers" not in sys.argv,
    )
