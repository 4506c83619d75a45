"""Compare this checkout's speed and results with a release's, through the documented interface.

Each version runs in its own long-lived worker process, with its own database on one server. The
workers are timed in alternating rounds on the same inputs, so machine load affects both alike.
"""

import argparse
import compileall
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psycopg
from common import CACHE, DATA, print_table, time_calls
from PIL import Image
from psycopg.conninfo import make_conninfo

lazy import eulerdb  # resolved in each worker, after it has selected its version

CHECKOUT = Path(__file__).resolve().parents[1]
DEFAULT_RELEASE = "4f54bab"  # 0.1.0
ROUND_COUNT = 20
INGEST_ROUND_COUNT = 5
START_UP_ROUND_COUNT = 11
CLUSTER_COUNT = 100
MAX_RANK = 16
SHOP_COUNT = 10  # a filter on one shop passes a tenth of the rows
HEADER = [
    "Operation",
    "Release, median ms",
    "Checkout, median ms",
    "Ratio",
    "Quartiles of the rounds' ratios",
    "Ratio of means",
    "Results with other keys",
    "With other distances only",
]


# These functions run in a worker. A search returns (keys, distances); other operations return None.


def select_version(root, url):
    sys.path.insert(0, str(root))
    os.environ.update(PYTHONPATH=str(root), EULERDB_URL=url)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    assert Path(eulerdb.__file__).is_relative_to(root), f"{eulerdb.__file__} is not in {root}"
    compileall.compile_dir(root / "eulerdb", quiet=1)


@cache
def open_collection(name, **connect_options):
    return eulerdb.connect(**connect_options).collection(name)


def drop_collections():
    with eulerdb.connect() as db:
        for name in db.collections():
            db.collection(name).drop()


def vacuum_database():
    with psycopg.connect(os.environ["EULERDB_URL"], autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")


def load_vectors(name, rows, metadata=None):
    with eulerdb.connect() as db:
        points = db.collection(name, [eulerdb.Vector("v", rows.shape[1])])
        points.add_vectors(range(len(rows)), rows, metadata)


def search_collection(name, query, where=None, **connect_options):
    hits = open_collection(name, **connect_options).search(query, where=where)
    return hits.keys, hits.distances


def add_vector(key_and_row):
    key, row = key_and_row
    open_collection("points").add_vectors([key], row[None])


def ingest_photos(counter_name, paths):
    """Ingest `paths`, and check that the report's field `counter_name` counts all of them."""
    report = open_collection("photos").ingest(paths)
    assert getattr(report, counter_name) == len(paths), report


def run_command(arguments, environment=None):
    command = [sys.executable, "-P", "-m", "eulerdb", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_help_command(_):
    run_command(["--help"])


def run_search_command(path):
    hits = json.loads(run_command(["search", path, "--json"]))["hits"]
    return [hit["key"] for hit in hits], [hit["distance"] for hit in hits]


# These functions run in the main process. `workers` is (release, checkout).


def run_on_workers(workers, function, *args):
    """Run an untimed step on both workers at once."""
    for future in [worker.submit(function, *args) for worker in workers]:
        future.result()


def count_differences(release_results, checkout_results):
    """Return table cells: how many searches differ in their keys, and in their distances only."""
    if release_results[0] is None:
        return "", ""
    pairs = list(zip(release_results, checkout_results, strict=True))
    key_count = sum(expected[0] != actual[0] for expected, actual in pairs)
    distance_count = sum(expected != actual for expected, actual in pairs) - key_count
    return f"{key_count} of {len(pairs)}", distance_count


def compare_operation(workers, title, operation, inputs, warm_up_inputs=None, set_up=None):
    """Time `operation` on each of `inputs` in both workers, and return a row of the table.

    The warm-up, by default on `inputs`, loads the kernels and fills the caches. `set_up` runs
    untimed before each round. The worker that goes first alternates between rounds.
    """
    run_on_workers(
        workers, time_calls, operation, inputs if warm_up_inputs is None else warm_up_inputs
    )
    run_on_workers(workers, vacuum_database)
    results, round_times = ([], []), ([], [])
    batches = batched(inputs, max(1, len(inputs) // ROUND_COUNT), strict=False)
    for round_index, batch in enumerate(batches):
        if set_up:
            run_on_workers(workers, set_up)
        for index in (1, 0) if round_index % 2 else (0, 1):
            batch_results, times = workers[index].submit(time_calls, operation, batch).result()
            results[index].extend(batch_results)
            round_times[index].append(times)
    release_ms, checkout_ms = map(np.concatenate, round_times)
    ratios = [np.median(checkout) / np.median(release) for release, checkout in zip(*round_times)]
    return (
        title,
        f"{np.median(release_ms):.3f}",
        f"{np.median(checkout_ms):.3f}",
        f"{np.median(checkout_ms) / np.median(release_ms):.3f}",
        "{:.2f} to {:.2f}".format(*np.percentile(ratios, [25, 75])),
        f"{checkout_ms.mean() / release_ms.mean():.3f}",
        *count_differences(*results),
    )


def scale_count(count, scale):
    return max(2, round(count * scale))


def generate_vectors(count, dim, dtype, seed):
    """Return clustered vectors near a subspace. Every `seed` samples the same distribution."""
    model_rng, rng = np.random.default_rng(dim), np.random.default_rng(seed)
    rank = min(dim, MAX_RANK)
    centres = model_rng.normal(size=(CLUSTER_COUNT, rank))
    basis = model_rng.normal(size=(rank, dim)) / np.sqrt(rank)
    latent = rng.choice(centres, count) + rng.normal(size=(count, rank))
    rows = latent @ basis + rng.normal(scale=0.1, size=(count, dim))
    return (rows * 24 + 128).clip(0, 255).astype(dtype)


def list_photos(scale):
    return sorted((DATA / "wang1000").absolute().glob("*.jpg"))[: scale_count(1000, scale)]


def encode_rotated_copy(path):
    with Image.open(path) as image:
        image.rotate(8, Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def compare_vector_search(row_count, dim, dtype, workers, scale):
    rows = generate_vectors(scale_count(row_count, scale), dim, dtype, seed=1)
    queries = generate_vectors(scale_count(4000, scale), dim, dtype, seed=2)
    metadata = [{"shop": index % SHOP_COUNT} for index in range(len(rows))]
    run_on_workers(workers, load_vectors, "points", rows)
    run_on_workers(workers, load_vectors, "products", rows, metadata)
    for suffix, search, query_count in (
        ("", partial(search_collection, "points"), 4000),
        (", cache_mb=0", partial(search_collection, "points", cache_mb=0), 1000),
        (", where", partial(search_collection, "products", where={"shop": 3}), 200),
    ):
        title = f"10-NN, {len(rows):,} × {dim} {dtype}{suffix}"
        yield compare_operation(workers, title, search, queries[: scale_count(query_count, scale)])


def compare_add_vectors(workers, scale):
    rows = generate_vectors(scale_count(50_000, scale), 128, "float32", seed=1)
    new_rows = generate_vectors(scale_count(2000, scale), 128, "float32", seed=2)
    run_on_workers(workers, load_vectors, "points", rows)
    inserts = [(f"new-{index}", row) for index, row in enumerate(new_rows)]
    warm_up_count = max(1, len(inserts) // 4)
    title = f"add_vectors, one row into {len(rows):,} × 128"
    yield compare_operation(
        workers, title, add_vector, inserts[warm_up_count:], inserts[:warm_up_count]
    )
    search = partial(search_collection, "points")
    yield compare_operation(workers, "10-NN after those inserts", search, new_rows[::2])


def compare_image_search(workers, scale):
    """Half of the queries are rotated copies of stored photos, and half are other photos."""
    paths = list_photos(scale)
    run_on_workers(workers, ingest_photos, "added", paths)
    copied_paths = paths[::10]
    other_paths = sorted((DATA / "bsds500" / "test").glob("*.jpg"))[: len(copied_paths)]
    queries = [
        encode_rotated_copy(path) for pair in zip(copied_paths, other_paths) for path in pair
    ]
    title = f"Image search among {len(paths):,}"
    yield compare_operation(workers, title, partial(search_collection, "photos"), queries)


def compare_ingest(workers, scale):
    paths = list_photos(scale)
    yield compare_operation(
        workers,
        f"Ingest of {len(paths):,} photos",
        partial(ingest_photos, "added"),
        [paths] * scale_count(INGEST_ROUND_COUNT, scale),
        warm_up_inputs=[paths],
        set_up=drop_collections,
    )
    inputs = [paths] * scale_count(ROUND_COUNT, scale)
    yield compare_operation(
        workers, "The same, unchanged", partial(ingest_photos, "unchanged"), inputs, [paths]
    )


def compare_start_up(workers, scale):
    paths, round_count = list_photos(scale), scale_count(START_UP_ROUND_COUNT, scale)
    run_on_workers(workers, ingest_photos, "added", paths)
    yield compare_operation(
        workers, "eulerdb --help", run_help_command, range(2 * round_count), [0]
    )
    with tempfile.TemporaryDirectory() as directory:
        (query := Path(directory, "query.jpg")).write_bytes(encode_rotated_copy(paths[0]))
        title = f"eulerdb search among {len(paths):,}"
        yield compare_operation(workers, title, run_search_command, [query] * round_count, [query])


PARTS = {
    "4d": partial(compare_vector_search, 200_000, 4, "float32"),
    "128d-float": partial(compare_vector_search, 50_000, 128, "float32"),
    "128d-uint8": partial(compare_vector_search, 50_000, 128, "uint8"),
    "add-vectors": compare_add_vectors,
    "image-search": compare_image_search,
    "ingest": compare_ingest,
    "start-up": compare_start_up,
}


def check_out_release(release):
    """Return `release` if it is a directory; else extract that git revision into the cache."""
    if Path(release, "eulerdb").is_dir():
        return Path(release).resolve()
    git = ["git", "-C", CHECKOUT]
    commit = subprocess.check_output([*git, "rev-parse", "--verify", release], text=True).strip()
    if not (directory := CACHE.resolve() / f"release-{commit}").exists():
        archive = subprocess.check_output([*git, "archive", commit])
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(partial_directory := directory.with_suffix(".partial"))
        partial_directory.rename(directory)
    return directory


@contextmanager
def start_workers(roots):
    """Start a temporary server, and yield a worker with its own database for each of `roots`."""
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        output = run_command(["db", "start", "--db", directory, "--json"], environment)
        stack.callback(run_command, ["db", "stop", "--db", directory], environment)
        server_url, workers = json.loads(output)["url"], []
        for index, root in enumerate(roots):
            with psycopg.connect(server_url, autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE version_{index}")
            url = make_conninfo(server_url, dbname=f"version_{index}")
            worker = ProcessPoolExecutor(1, get_context("spawn"), select_version, (root, url))
            workers.append(stack.enter_context(worker))
        yield workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parser.add_argument("--release", default=DEFAULT_RELEASE, help="a git revision or a directory")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size and count")
    arguments, rows = parser.parse_args(), []
    with start_workers([check_out_release(arguments.release), CHECKOUT]) as workers:
        for part in arguments.parts or PARTS:
            run_on_workers(workers, drop_collections)
            for row in PARTS[part](workers, arguments.scale):
                print(*row, sep=" | ", file=sys.stderr)
                rows.append(row)
    print_table(f"Ratios are this checkout's time over that of {arguments.release}", HEADER, rows)


if __name__ == "__main__":
    main()
