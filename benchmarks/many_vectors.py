"""The vector index at 10M rows: SIFT descriptors, each repeated ten times with its own noise."""

import sys
import tempfile
import time

import faiss
import numpy as np
import vector_sets
from common import measure_command, print_table, time_calls

import eulerdb

NOISE = 12
LOAD_SCRIPT = """
import sys, numpy as np, eulerdb
points = eulerdb.connect(sys.argv[1]).collection("points", [eulerdb.Vector("v", 128)])
with open(sys.argv[2], "rb") as file:
    for start in range(0, int(sys.argv[3]), 1_000_000):
        rows = np.fromfile(file, np.uint8, 1_000_000 * 128).reshape(-1, 128)
        points.add_vectors(range(start, start + len(rows)), rows)
"""


def main(repeat_count):
    rows, queries = vector_sets.load_sift()
    queries, rng, exact_distances = queries[:1000], np.random.default_rng(0), []
    with (
        tempfile.TemporaryDirectory() as directory,
        eulerdb.connect(directory, cache_mb=2000) as db,
    ):
        with open(f"{directory}/rows", "wb") as file:
            for _ in range(repeat_count):
                noisy = (rows + rng.integers(-NOISE, NOISE + 1, rows.shape, np.int8)).clip(0, 255)
                exact_distances.append(faiss.knn(queries, noisy, 10)[0])
                noisy.astype(np.uint8).tofile(file)
        count = repeat_count * len(rows)
        max_distances = np.sqrt(np.sort(np.hstack(exact_distances))[:, 9]) + 1e-2
        load_usage = measure_command(
            sys.executable, "-c", LOAD_SCRIPT, directory, f"{directory}/rows", count
        )
        points = db.collection("points")
        start = time.perf_counter()
        points.search(queries[0])
        first_seconds = time.perf_counter() - start
        (hit_lists, cold_ms), (_, warm_ms) = (time_calls(points.search, queries) for _ in range(2))
        recall = np.mean(
            [
                np.array(hits.distances) <= max_distance
                for hits, max_distance in zip(hit_lists, max_distances)
            ]
        )
        index_bytes = points.info()["features"][0]["index_bytes"]
    row = {
        "Load in batches of a million, with every rebuild, s": f"{load_usage[0]:.0f}",
        "Loader's peak memory, MB": f"{load_usage[1]:.0f}",
        "Index, MB": f"{index_bytes / 1e6:.0f}",
        "Recall at the default 0.95": f"{recall:.3f}",
        "First search of a process, ms": f"{1000 * first_seconds:.0f}",
        "Search, new leaves and cached, ms": f"{np.median(cold_ms):.2f}, {np.median(warm_ms):.2f}",
    }
    print_table(f"{count:,} × 128", ["", ""], row.items())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
