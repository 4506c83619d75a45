"""The vector index against pgvector and cube, in one server. Name parts to run only those."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import faiss
import numpy as np
import peers
import psycopg
import vector_sets
from common import print_table, time_calls
from scipy.spatial import KDTree

import eulerdb

SPAWN = multiprocessing.get_context("spawn")
HEADER = ["Search", "Recall", "Median ms", "p99 ms", "Best peer's median over this"]
INSERT_COUNT = 10_000


def make_keys(rows):
    return [str(row) for row in range(len(rows))]


def run_in_new_process(function, *args):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *args).result()


def load_collection(url, load_vectors, size):
    """Return the load's seconds, and the process's peak MB including the float32 input array."""
    rows = load_vectors()[0][:size]
    keys, feature = make_keys(rows), eulerdb.Vector("v", dim=rows.shape[1])
    with eulerdb.connect(url) as db:
        db.collection("warm-up", [feature]).add_vectors(keys[:5000], rows[:5000])
        for name in db.collections():
            db.collection(name).drop()
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("VACUUM FULL eulerdb.items, eulerdb.feature_values")
            connection.execute("VACUUM FULL eulerdb.nodes, eulerdb.blocks")
            connection.execute("CHECKPOINT")
        start = time.perf_counter()
        db.collection("points", [feature]).add_vectors(keys, rows)
        seconds = time.perf_counter() - start
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return seconds, peak / 1024


def vacuum_and_checkpoint(url):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("VACUUM")
        connection.execute("CHECKPOINT")


class GroundTruth:
    def __init__(self, rows, queries):
        self.rows, self.queries = rows, queries
        if rows.shape[1] < 10:
            neighbours = KDTree(rows).query(queries, 10)[1]
        else:
            neighbours = faiss.knn(queries, rows, 10)[1]
        self.max_distances = np.linalg.norm(rows[neighbours] - queries[:, None], axis=2).max(axis=1)

    def compute_recall(self, results):
        """Count a hit as correct if it is as near as the tenth neighbour, which allows for ties."""
        correct_count = 0
        for query, max_distance, hits in zip(self.queries, self.max_distances, results):
            hit_rows = self.rows[[int(hit[0]) for hit in hits]]
            correct_count += (
                np.linalg.norm(hit_rows - query, axis=1) <= max_distance * 1.000001
            ).sum()
        return correct_count / (10 * len(self.queries))


def time_interleaved(methods, inputs):
    """Warm up each method, then time all in interleaved rounds, so that load affects all alike."""
    results = {name: time_calls(call, inputs)[0] for name, call in methods.items()}
    times = {name: [] for name in methods}
    for start in range(0, len(inputs), 100):
        for name, call in methods.items():
            times[name].extend(time_calls(call, inputs[start : start + 100])[1])
    return results, times


def print_comparison(title, times, recalls):
    medians = {name: np.median(values) for name, values in times.items()}
    best_peer_median = min(
        value for name, value in medians.items() if not name.startswith(("eulerdb", "faiss"))
    )
    rows = [
        (
            name,
            f"{recalls[name]:.3f}",
            f"{medians[name]:.3f}",
            f"{np.percentile(values, 99):.3f}",
            f"{best_peer_median / medians[name]:.1f}×",
        )
        for name, values in times.items()
    ]
    print_table(title, HEADER, rows)


def find_min_setting(settings, apply_setting, search, ground_truth, recall):
    for setting in settings:
        apply_setting(setting)
        if ground_truth.compute_recall(map(search, ground_truth.queries)) >= recall:
            break
    return setting


def open_collection(url, **options):
    return eulerdb.connect(url, **options).collection("points")


def benchmark_low_dimensions(url, size):
    rows, queries = vector_sets.load_euler()
    rows, queries = rows[:size], queries[:1000]
    run_in_new_process(load_collection, url, vector_sets.load_euler, size)
    gist, hnsw = peers.Gist(url, make_keys(rows), rows), peers.Hnsw(url, "vector")
    hnsw.build_index(make_keys(rows), rows)
    vacuum_and_checkpoint(url)
    warm = open_collection(url)
    cold = open_collection(url, cache_mb=0)
    ground_truth = GroundTruth(rows, queries)
    hnsw.set_ef_search(200)  # HNSW never reaches recall 1, so target 0.01 below its best
    target_recall = ground_truth.compute_recall(map(hnsw.search_nearest, queries)) - 0.01
    find_min_setting(
        range(10, 200, 2), hnsw.set_ef_search, hnsw.search_nearest, ground_truth, target_recall
    )
    methods = {
        "eulerdb": warm.search,
        "eulerdb, cache_mb=0": cold.search,
        gist.name: gist.search_nearest,
    }
    results, times = time_interleaved(
        methods | {f"{hnsw.name}, ef_search {hnsw.ef_search}": hnsw.search_nearest}, queries
    )
    print_comparison(
        f"Exact 10-NN, {size:,} × 4",
        times,
        {name: ground_truth.compute_recall(hit_lists) for name, hit_lists in results.items()},
    )
    deviations = rows.std(axis=0)
    for hit_count, query_count in ((100, 1000), (10_000, 200)):
        centres = queries[:query_count]
        radii = KDTree(rows / deviations).query(centres / deviations, [hit_count], p=np.inf)[0]
        half_widths = radii * deviations
        boxes = np.stack([centres - half_widths, centres + half_widths], axis=2).astype(np.float32)
        methods = {
            "eulerdb": lambda box: len(warm.range(box=box).keys),
            "eulerdb, cache_mb=0": lambda box: len(cold.range(box=box).keys),
            gist.name: lambda box: len(gist.search_box(box)),
        }
        results, times = time_interleaved(methods, boxes)
        total = sum(results[gist.name])
        print_comparison(
            f"Box with {hit_count:,} hits, {size:,} × 4",
            times,
            {name: sum(hit_counts) / total for name, hit_counts in results.items()},
        )


def benchmark_high_dimensions(url, load_vectors, size, with_writes=False):
    rows, queries = load_vectors()
    rows, label = rows[:size], f"{size:,} × {rows.shape[1]}"
    seconds, peak_mb = run_in_new_process(load_collection, url, load_vectors, size)
    with psycopg.connect(url) as connection:
        sql = """SELECT pg_total_relation_size('eulerdb.nodes')
            + pg_total_relation_size('eulerdb.blocks')"""
        (index_bytes,) = connection.execute(sql).fetchone()
    # At the largest size only halfvec is built, which is the faster at the smaller ones.
    hnsw_indexes = [
        peers.Hnsw(url, vector_type)
        for vector_type in ("halfvec", "vector")[: 1 if size > 500_000 else 2]
    ]
    builds = [(f"eulerdb (client's peak {peak_mb:.0f} MB)", seconds, index_bytes)]
    builds += [
        (hnsw.name, hnsw.build_index(make_keys(rows), rows), hnsw.get_index_bytes())
        for hnsw in hnsw_indexes
    ]
    table = [
        (
            name,
            f"{build_seconds:.1f}",
            f"{build_seconds / seconds:.1f}×",
            f"{size_bytes / 2**20:.0f}",
        )
        for name, build_seconds, size_bytes in builds
    ]
    print_table(f"Load and build, {label}", ["Index", "Seconds", "Over eulerdb's", "MB"], table)
    vacuum_and_checkpoint(url)

    warm = open_collection(url)
    cold = open_collection(url, cache_mb=0)
    ground_truth = GroundTruth(rows, queries)
    requested_recall = next(
        recall
        for recall in np.arange(0.93, 1, 0.0025).tolist()
        if ground_truth.compute_recall(warm.search_many(queries, recall=recall)) >= 0.95
    )
    methods = {
        f"eulerdb, recall={requested_recall:.4g}": lambda query: warm.search(
            query, recall=requested_recall
        ),
        "eulerdb, the same with cache_mb=0": lambda query: cold.search(
            query, recall=requested_recall
        ),
        "eulerdb, default recall": warm.search,
    }
    for hnsw in hnsw_indexes:
        find_min_setting(
            range(10, 1000), hnsw.set_ef_search, hnsw.search_nearest, ground_truth, 0.95
        )
        methods[f"{hnsw.name}, ef_search {hnsw.ef_search}"] = hnsw.search_nearest
    methods["faiss IVF in memory"] = build_faiss_search(rows, ground_truth)
    results, times = time_interleaved(methods, queries)
    print_comparison(
        f"10-NN, {label}",
        times,
        {name: ground_truth.compute_recall(hit_lists) for name, hit_lists in results.items()},
    )

    measurements = []
    for name, points in (("warm", warm), ("cache_mb=0", cold)):
        sizes = [points.explain(query, recall=requested_recall).bytes_fetched for query in queries]
        measurements.append((f"Bytes fetched a query, {name}", round(np.mean(sizes))))
    (batch_ms,) = time_calls(warm.search_many, [queries])[1]
    measurements.append(("ms a query in one batch", f"{batch_ms / len(queries):.3f}"))
    first_ms = run_in_new_process(time_first_query, url, queries[0])
    measurements.append(("ms of a new process's first query; of the next client's", first_ms))
    for client_count in (1, 4):
        rates = [
            measure_throughput(
                client_count, url, queries, requested_recall, vector_type, hnsw_indexes[0].ef_search
            )
            for vector_type in (None, "halfvec")
        ]
        measurements.append(
            (
                f"queries a second, {client_count} clients: eulerdb; {hnsw_indexes[0].name}",
                "{:.0f}; {:.0f}".format(*rates),
            )
        )
    print_table(f"More, {label}", ["Measure", "Value"], measurements)
    if with_writes:
        benchmark_writes(url, rows, queries, hnsw_indexes)


def build_faiss_search(rows, ground_truth):
    index = faiss.index_factory(rows.shape[1], f"IVF{4 * int(len(rows) ** 0.5)},SQ8")
    index.cp.niter, index.cp.max_points_per_centroid = 8, 64
    index.train(rows)
    index.add(rows)

    def search_nearest(query):
        return index.search(query[None], 10)[1].T

    find_min_setting(
        range(2, 500, 2),
        lambda count: setattr(index, "nprobe", count),
        search_nearest,
        ground_truth,
        0.95,
    )
    return search_nearest


def time_first_query(url, query):
    """Time two new clients: the first also loads the kernels; the second has only a cold cache."""
    return "; ".join(
        f"{time_calls(open_collection(url).search, [query])[1][0]:.1f}" for _ in range(2)
    )


def _run_client(url, queries, recall, vector_type, ef_search, barrier, results):
    points = open_collection(url)
    search = (
        peers.Hnsw(url, vector_type, ef_search).search_nearest
        if vector_type
        else lambda query: points.search(query, recall=recall)
    )
    time_calls(search, queries)
    barrier.wait()
    start, query_count = time.perf_counter(), 0
    while time.perf_counter() - start < 3:
        search(queries[query_count % len(queries)])
        query_count += 1
    results.put(query_count / 3)


def measure_throughput(count, *args):
    barrier, results = SPAWN.Barrier(count), SPAWN.Queue()
    clients = [
        SPAWN.Process(target=_run_client, args=(*args, barrier, results)) for _ in range(count)
    ]
    for client in clients:
        client.start()
    total = sum(results.get() for _ in clients)
    for client in clients:
        client.join()
    return total


def _insert_periodically(url, rows, started, stop):
    points = open_collection(url)
    for index, row in enumerate(rows):
        points.add_vectors([f"periodic {index}"], row[None])
        started.set()
        if stop.wait(0.05):
            break


def benchmark_writes(url, rows, queries, hnsw_indexes):
    points, rng = open_collection(url), np.random.default_rng(0)
    spare_rows = vector_sets.load_spare_sift()

    def measure_latency(seconds=0):
        time_calls(points.search, queries)
        start, times = time.perf_counter(), []
        while not times or time.perf_counter() - start < seconds:
            times.extend(time_calls(points.search, queries)[1])
        return np.median(times), np.percentile(times, 99)

    idle = measure_latency(5)
    started, stop = SPAWN.Event(), SPAWN.Event()
    writer = SPAWN.Process(
        target=_insert_periodically, args=(url, spare_rows[-2000:], started, stop)
    )
    writer.start()
    started.wait()
    busy = measure_latency(15)
    stop.set()
    writer.join()
    points.delete(list(points.keys({"$key": {"$prefix": "periodic"}})))

    new_rows = [(f"new {index}", row) for index, row in enumerate(spare_rows[:INSERT_COUNT])]
    methods = {"eulerdb": lambda pair: points.add_vectors([pair[0]], pair[1][None])}
    methods |= {hnsw.name: lambda pair, hnsw=hnsw: hnsw.insert_row(*pair) for hnsw in hnsw_indexes}
    means = {name: time_calls(insert, new_rows)[1].mean() for name, insert in methods.items()}
    table = [
        (name, f"{mean:.2f}", f"{mean / means['eulerdb']:.1f}×") for name, mean in means.items()
    ]
    print_table(
        f"One committed insert, mean of {INSERT_COUNT:,}", ["Index", "ms", "Over eulerdb's"], table
    )
    points.delete([key for key, _ in new_rows])

    rows, replaced_indices = rows.copy(), rng.permutation(len(rows))[: len(rows) // 2]
    rows[replaced_indices] = spare_rows[: len(replaced_indices)]
    start = time.perf_counter()
    for batch in np.array_split(replaced_indices, 100):
        points.add_vectors(batch, rows[batch])
    replace_seconds = time.perf_counter() - start
    ground_truth, table = GroundTruth(rows, queries), []
    table.append(("Idle", "", *idle))
    table.append(("While another process adds 20 rows a second", "", *busy))
    for state in (
        f"After replacing half in 100 batches ({replace_seconds:.0f} s)",
        "After reindex",
    ):
        if state == "After reindex":
            points.reindex()
        table.append(
            (
                state,
                f"{ground_truth.compute_recall(points.search_many(queries)):.3f}",
                *measure_latency(3),
            )
        )
    table = [(*row[:2], f"{row[2]:.3f}", f"{row[3]:.3f}") for row in table]
    print_table("Searching a changing index", ["State", "Recall", "Median ms", "p99 ms"], table)


PARTS = {
    "4d-200k": lambda url: benchmark_low_dimensions(url, 200_000),
    "4d-1m": lambda url: benchmark_low_dimensions(url, 1_000_000),
    "dino-100k": lambda url: benchmark_high_dimensions(url, vector_sets.load_dino, 100_000),
    "dino-200k": lambda url: benchmark_high_dimensions(url, vector_sets.load_dino, 200_000),
    "sift-200k": lambda url: benchmark_high_dimensions(
        url, vector_sets.load_sift, 200_000, with_writes=True
    ),
    "sift-1m": lambda url: benchmark_high_dimensions(
        url, vector_sets.load_sift, 1_000_000, with_writes=True
    ),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with peers.start_server() as server_url:
            PARTS[part](server_url)
