"""Ingest against OpenCV's SIFT alone, and against pHash alone; the second paper's Table 1."""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import cv2
import generated
import imagehash
import numpy as np
import vector_sets
from common import DATA, print_table, time_calls
from PIL import Image

import eulerdb
from eulerdb.features.registry import extract_features
from eulerdb.media.decode import DecodedImage

CORES = os.process_cpu_count()


def extract_opencv_sift(path):
    return len(cv2.SIFT_create().detectAndCompute(cv2.imread(str(path), 0), None)[0])


def benchmark_ingest(directory):
    paths, eulerdb_times, opencv_times = sorted((DATA / "wang1000").glob("*.jpg")), [], []
    cv2.setNumThreads(1)
    with eulerdb.connect(directory) as db, ThreadPoolExecutor(CORES) as pool:
        for _ in range(4):  # the first round only loads the kernels
            for name in db.collections():
                db.collection(name).drop()
            eulerdb_times += list(time_calls(db.collection("wang").ingest, [paths])[1])
            opencv_times += list(
                time_calls(lambda paths: list(pool.map(extract_opencv_sift, paths)), [paths])[1]
            )
    eulerdb_ms, opencv_ms = np.median(eulerdb_times[1:]), np.median(opencv_times[1:])
    row = (f"{eulerdb_ms / 1000:.2f}", f"{opencv_ms / 1000:.2f}", f"{opencv_ms / eulerdb_ms:.1f}×")
    print_table(f"wang1000 on {CORES} cores", ["Ingest, s", "OpenCV's SIFT, s", "Speed"], [row])


def write_large_photo(source, target):
    rng = np.random.default_rng(0)
    pixels = np.asarray(
        Image.open(source).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC)
    )
    noise = 4.3 * rng.standard_normal((3000, 4000, 1), np.float32)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(target, quality=90)


def compute_phash(path):
    return imagehash.phash(Image.open(path))


def benchmark_large_photos(directory):
    sources = sorted((DATA / "bsds500").rglob("*.jpg"))[:200]
    paths = generated.ensure_cached_files(
        "12mp", len(sources), lambda index, path: write_large_photo(sources[index], path)
    )
    milliseconds = {"pHash": [], "--no-originals": [], "With originals": []}
    with eulerdb.connect(directory) as db, ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        for _ in range(4):  # the first round only loads the kernels
            milliseconds["pHash"] += list(
                time_calls(lambda paths: list(pool.map(compute_phash, paths)), [paths])[1]
            )
            for name in list(milliseconds)[1:]:
                ingest = partial(db.collection("large").ingest, originals=name == "With originals")
                milliseconds[name] += list(time_calls(ingest, [paths])[1])
                db.collection("large").drop()
    rates = {name: 1000 * len(paths) / np.median(times[1:]) for name, times in milliseconds.items()}
    size = np.mean([path.stat().st_size for path in paths]) / 1e6
    rows = [(name, f"{rate:.1f}", f"{rate / rates['pHash']:.2f}×") for name, rate in rates.items()]
    print_table(
        f"12 MP JPEGs of {size:.1f} MB on {CORES} cores", ["", "Files a second", "Speed"], rows
    )


def extract_crop_features(path):
    """Return the colour and texture features of 60 random crops."""
    photo = Image.open(path).convert("RGB")
    rng = np.random.default_rng(list(path.name.encode()))
    rows = []
    for _ in range(60):
        size = (np.array(photo.size) * rng.uniform(0.25, 0.7)).astype(int)
        corner = rng.integers(0, photo.size - size)
        crop = photo.crop(np.concatenate([corner, corner + size]).tolist())
        vectors = extract_features(DecodedImage(crop, "", *crop.size), ["colour", "texture"])
        rows.append(np.concatenate(list(vectors.values())))
    return np.array(rows)


def benchmark_table_1(directory):
    rows, queries = vector_sets.load_cached("crops", extract_crop_features, 100_000, 100)
    table = []
    with eulerdb.connect(directory) as db:
        for name, columns, paper_ratio in (
            ("colour", slice(349), 3.1),
            ("texture", slice(349, None), 3.6),
        ):
            indexed_rows, query_rows = rows[:, columns], queries[:500, columns]
            points = db.collection(name, [eulerdb.Vector(name, indexed_rows.shape[1], "l1")])
            points.add_vectors(range(len(indexed_rows)), indexed_rows)
            exact_hit_lists, scan_ms = time_calls(
                lambda query, points=points: points.search(query, plan="scan"), query_rows
            )
            for recall in np.arange(0.94, 1, 0.005).tolist():
                hit_lists, tree_ms = time_calls(
                    lambda query, points=points, recall=recall: points.search(query, recall=recall),
                    query_rows,
                )
                measured_recall = np.mean(
                    [
                        np.array(hits.distances) <= exact_hits.distances[-1]
                        for hits, exact_hits in zip(hit_lists, exact_hit_lists)
                    ]
                )
                if measured_recall >= 0.95:
                    break
            scan_median, tree_median = np.median(scan_ms), np.median(tree_ms)
            table.append(
                (
                    name,
                    f"{measured_recall:.3f}",
                    f"{tree_median:.3f}",
                    f"{scan_median:.2f}",
                    f"{scan_median / tree_median:.1f}× ({paper_ratio}×)",
                )
            )
    header = ["Feature", "Recall", "Tree, ms", "Linear, ms", "Ratio (the paper's)"]
    print_table("The second paper's Table 1, on 100,000 vectors", header, table)


PARTS = {"ingest": benchmark_ingest, "large": benchmark_large_photos, "table_1": benchmark_table_1}

if __name__ == "__main__":
    for part, benchmark in PARTS.items():
        if part in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as temporary_directory:
                benchmark(temporary_directory)
