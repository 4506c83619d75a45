"""Ingest, search, duplicates, memory and disk as a library grows. The arguments are sizes.

Each library is the 400 originals of the copy benchmark, then the other public photos, then
synthetic images. Its database stays in the cache directory, for sweep.py.
"""

import shutil
import sys
from contextlib import ExitStack
from functools import partial

import copies
import cv2
import generated
import numpy as np
import psycopg
from common import CACHE, DATA, measure_command, print_table, time_calls
from image_speed import CORES, extract_opencv_sift

import eulerdb
from eulerdb.store import address

EULERDB = (sys.executable, "-m", "eulerdb")
COPIES_DIRECTORY = CACHE / "copies"


def get_database_directory(size):
    return CACHE / f"database-{size}"


def ensure_library(size):
    directory = CACHE / f"library-{size}"
    if not directory.exists():
        photo_sets = [
            COPIES_DIRECTORY / "library",
            *(DATA / name for name in ("ukbench400", "coil20", "wang1000")),
        ]
        public_paths = [path for photo_set in photo_sets for path in sorted(photo_set.iterdir())]
        public_paths = public_paths[:size]
        paths = public_paths + generated.ensure_cached_files(
            "leaves", size - len(public_paths), generated.write_dead_leaves
        )
        for index, path_index in enumerate(np.random.default_rng(0).permutation(size)):
            subdirectory, path = directory / str(index // 1000) / str(index % 10), paths[path_index]
            subdirectory.mkdir(parents=True, exist_ok=True)
            (subdirectory / path.name).symlink_to(path)
    return directory


def measure_disk_usage(database):
    server = address.create_embedded_server(database)
    with psycopg.connect(**server.acquire_lease(), autocommit=True) as connection:
        connection.execute("VACUUM")
        tables = "unnest(ARRAY['items', 'feature_values', 'nodes', 'blocks']) name"
        size_query = f"SELECT sum(pg_total_relation_size('eulerdb.' || name)) FROM {tables}"
        file_bytes = connection.execute(size_query).fetchone()[0]
        row_bytes = sum(
            connection.execute(
                f"SELECT sum(pg_column_size(t.*)) FROM eulerdb.{table} t"
            ).fetchone()[0]
            for table in ("items", "feature_values", "nodes", "blocks")
        )
        content_bytes = connection.execute(
            "SELECT pg_total_relation_size('eulerdb.contents')"
        ).fetchone()[0]
    server.release_lease()
    return row_bytes, file_bytes, content_bytes


def measure_library(size, ground_truth):
    library, database = ensure_library(size), get_database_directory(size)
    shutil.rmtree(database, ignore_errors=True)
    figures, queries = {}, [COPIES_DIRECTORY / "queries" / row["query"] for row in ground_truth]
    with eulerdb.connect(database) as db:
        photos = db.collection("photos")
        ingest_command = (*EULERDB, "ingest", library, "--db", database, "--no-originals")
        first_seconds, peak_mb = measure_command(*ingest_command)
        second_seconds, _ = measure_command(*ingest_command)
        figures["Ingest, images a second"] = f"{size / first_seconds:.0f}"
        figures["Loader's peak memory, MB"] = f"{peak_mb:.0f}"
        figures["Second run, s (share of the first)"] = (
            f"{second_seconds:.2f} ({second_seconds / first_seconds:.1%})"
        )
        sizes = (f"{value / size / 1000:.1f}" for value in measure_disk_usage(database))
        names = ("Features and index as rows", "The same as files", "Thumbnail")
        figures |= {f"{name}, KB an image": value for name, value in zip(names, sizes)}
        score = copies.score_predictions(ground_truth, copies.search_eulerdb(photos, queries))
        figures["Copy recall, precision"] = f"{score['recall']:.3f}, {score['precision']:.3f}"
        if "--no-duplicates" not in sys.argv:
            seconds, peak_mb = measure_command(*EULERDB, "duplicates", "--db", database, "--json")
            figures["duplicates, s and peak MB"] = f"{seconds:.0f}, {peak_mb:.0f}"
    print(size, figures, file=sys.stderr)
    return figures


def extract_with_thread_count(thread_count, path):
    if cv2.getNumThreads() != thread_count:
        cv2.setNumThreads(thread_count)
    return extract_opencv_sift(path)


def benchmark_searches(sizes, queries):
    """Time all sizes and OpenCV in interleaved rounds, so that machine load affects all alike."""
    with ExitStack() as stack:
        databases = [
            stack.enter_context(eulerdb.connect(get_database_directory(size))) for size in sizes
        ]
        calls = [db.collection("photos").search for db in databases]
        calls += [partial(extract_with_thread_count, thread_count) for thread_count in (1, CORES)]
        for call in calls:
            time_calls(call, queries[1::2])
        times = [[] for _ in calls]
        for batch in np.array_split(queries[::2], 10):
            for call, call_times in zip(calls, times):
                call_times.extend(time_calls(call, batch)[1])
    names = [
        *(f"Search among {size:,}" for size in sizes),
        *(f"OpenCV only extracting SIFT, threads: {n}" for n in (1, CORES)),
    ]
    rows = [
        (name, f"{np.median(call_times):.1f}", f"{np.percentile(call_times, 99):.0f}")
        for name, call_times in zip(names, times)
    ]
    print_table("From a file to hits", ["", "Median ms", "p99 ms"], rows)


def main(sizes):
    shutil.rmtree(COPIES_DIRECTORY, ignore_errors=True)
    ground_truth = copies.generate_copies("0", COPIES_DIRECTORY)
    columns = [measure_library(size, ground_truth) for size in sizes]
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    print_table("Images", ["", *(f"{size:,}" for size in sizes)], rows)
    benchmark_searches(sizes, [COPIES_DIRECTORY / "queries" / row["query"] for row in ground_truth])


if __name__ == "__main__":
    main(
        [int(argument) for argument in sys.argv[1:] if argument.isdigit()]
        or [1000, 10_000, 100_000]
    )
