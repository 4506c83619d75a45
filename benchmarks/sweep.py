"""Time each public method, command and page on scale.py's databases. The arguments are sizes."""

import asyncio
import http.client
import json
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing import Process
from pathlib import Path
from urllib.parse import quote, urlsplit

import numpy as np
from common import DATA, measure_command, print_table, time_calls
from PIL import Image
from scale import EULERDB, ensure_library, get_database_directory

import eulerdb
from eulerdb.store import address

DELAY_SECONDS = 0.001


def run_delay_proxy(listen_path, target_path):
    """Proxy a Unix socket, adding DELAY_SECONDS to each round trip."""

    async def forward_stream(reader, writer, delay):
        while data := await reader.read(2**20):
            deadline = time.perf_counter() + delay
            while time.perf_counter() < deadline:  # busy-wait, because sleep overshoots
                pass
            writer.write(data)
        writer.close()

    async def handle_client(reader, writer):
        server_reader, server_writer = await asyncio.open_unix_connection(target_path, limit=2**22)
        await asyncio.gather(
            forward_stream(reader, server_writer, DELAY_SECONDS),
            forward_stream(server_reader, writer, 0),
        )

    async def serve_forever():
        await (await asyncio.start_unix_server(handle_client, listen_path)).serve_forever()

    asyncio.run(serve_forever())


@contextmanager
def open_server(size, delayed, temp_directory):
    server = address.create_embedded_server(get_database_directory(size))
    parameters, name = server.acquire_lease(), ".s.PGSQL.5432"
    process = Process(
        target=run_delay_proxy,
        args=(f"{temp_directory}/{name}", f"{parameters['host']}/{name}"),
    )
    process.start()
    while not (temp_directory / name).exists():
        time.sleep(0.01)
    try:
        yield address.to_url(parameters | ({"host": str(temp_directory)} if delayed else {}))
    finally:
        process.kill()
        server.release_lease()


def measure_median(function, inputs):
    return np.median(time_calls(function, inputs)[1])


def time_methods(url, queries, temp_directory):
    with eulerdb.connect(url) as db:
        photos = db.collection("photos")
        keys = list(photos)[:: len(photos) // 20]
        time_calls(photos.search, queries)
        yield "search", measure_median(photos.search, queries)
        yield "search, k=100", measure_median(partial(photos.search, k=100), queries[:10])
        yield "search by key", measure_median(lambda key: photos.search(key=key), keys)
        yield (
            "search, filter that most pass",
            measure_median(partial(photos.search, where={"format": "JPEG"}), queries[:10]),
        )
        yield (
            "search, filter that few pass",
            measure_median(partial(photos.search, where={"width": 321}), queries[:10]),
        )
        yield "search, euler", measure_median(partial(photos.search, feature="euler"), queries)
        yield "search_many, a query", measure_median(photos.search_many, [queries]) / len(queries)
        yield "range", measure_median(partial(photos.range, alpha=0.05), queries)
        yield "explain", measure_median(photos.explain, queries)
        for method in (photos.get, photos.image, photos.thumbnail):
            yield method.__name__, measure_median(method, keys)
        yield (
            "export, a file",
            measure_median(partial(photos.export, temp_directory / "out"), [keys]) / len(keys),
        )
        yield "count", measure_median(photos.count, [None] * 3)
        yield "keys, all", measure_median(list, [photos])
        yield "info", measure_median(lambda _: photos.info(), range(3))
        yield "tree", measure_median(photos.tree, ["colour"] * 3)
        added = time_calls(photos.add, queries)
        yield "add", np.median(added[1])
        yield (
            "update_metadata",
            measure_median(lambda key: photos.update_metadata(key, {"a": 1}), added[0]),
        )
        yield (
            "not_duplicate",
            measure_median(lambda undo: photos.not_duplicate(*keys[:2], undo=undo), [False, True]),
        )
        yield "delete", measure_median(photos.delete, added[0])


def time_pages(url, queries):
    command = [*EULERDB, "serve", "--db", url, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        server_url = urlsplit(json.loads(server.stdout.readline())["url"])

        def send_request(path, query=None):
            body = query and query.read_bytes()
            connection.request("POST" if body else "GET", server_url.path + path, body)
            response = connection.getresponse()
            assert response.status == 200
            return response.read()

        try:
            with closing(http.client.HTTPConnection(server_url.netloc)) as connection:
                key = quote(json.loads(send_request("api/images?limit=500"))["keys"][-1])
                for name, path in (("API: search", "api/search"), ("Page: search", "found?k=10")):
                    time_calls(partial(send_request, path), queries)
                    yield name, measure_median(partial(send_request, path), queries)
                for name, path in (
                    ("stored images", f"?after={key}"),
                    ("index", "index"),
                    ("index of keypoints", "index?feature=sift"),
                    ("bit planes", f"planes?key={key}"),
                ):
                    yield f"Page: {name}", measure_median(send_request, [path] * 3)
        finally:
            server.terminate()


def time_commands(url, size, query, temp_directory):
    def time_command(name, *args, run_count=1, target=url):
        command = (*EULERDB, name, "--db", target, *args)
        return 1000 * np.median([measure_command(*command)[0] for _ in range(run_count)])

    report, dump, restored = (temp_directory / name for name in ("report.html", "dump", "restored"))
    yield "eulerdb search", time_command("search", query, run_count=3)
    yield "eulerdb search --html", time_command("search", query, "--html", report)
    yield "eulerdb range", time_command("range", query, "--alpha", 0.05)
    yield "eulerdb features", time_command("features", query)
    yield "eulerdb info", time_command("info")
    yield "eulerdb psql", time_command("psql", "--", "-c", "SELECT")
    library = ensure_library(size)
    yield "eulerdb ingest, unchanged", time_command("ingest", library, "--no-originals")
    if "--whole" in sys.argv:
        yield "eulerdb evaluate, 10 queries", time_command("evaluate", "--queries", 10)
        yield "eulerdb check", time_command("check")
        yield "eulerdb reindex", time_command("reindex")
        yield "eulerdb backup", time_command("backup", dump)
        yield "eulerdb restore", time_command("restore", dump, target=restored)
        yield "eulerdb drop", time_command("drop", "-c", "photos", "--yes", target=restored)


def benchmark_start_up(size, query):
    pairs = {
        "eulerdb --help": (("--help",), "import typer"),
        f"eulerdb search among {size:,}, starting the server": (
            ("search", query, "--db", get_database_directory(size)),
            "import numba, sqlalchemy, psycopg, PIL.Image",
        ),
    }
    rows = []
    for name, (args, code) in pairs.items():
        runs = [
            (measure_command(*EULERDB, *args)[0], measure_command(sys.executable, "-c", code)[0])
            for _ in range(7)
        ]
        eulerdb_seconds, import_seconds = np.median(runs, axis=0)
        rows.append(
            (
                name,
                f"{eulerdb_seconds:.2f}",
                f"`{code}`: {import_seconds:.2f}",
                f"{eulerdb_seconds / import_seconds:.1f}×",
            )
        )
    print_table("Start-up", ["", "Seconds", "Against", "Ratio"], rows)


def main(sizes):
    columns = {}
    with tempfile.TemporaryDirectory() as directory:
        queries = []
        for path in sorted((DATA / "bsds500" / "test").glob("*.jpg"))[:40]:
            queries.append(Path(directory) / path.name)
            Image.open(path).rotate(8, Image.Resampling.BICUBIC).save(queries[-1], quality=90)
        benchmark_start_up(sizes[-1], queries[0])
        for size, delayed in [*((size, False) for size in sizes), (sizes[-1], True)]:
            temp_directory = Path(tempfile.mkdtemp(dir=directory))
            with open_server(size, delayed, temp_directory) as url:
                column = dict(time_methods(url, queries, temp_directory))
                column.update(time_pages(url, queries))
                if not delayed:
                    column.update(time_commands(url, size, queries[0], temp_directory))
            columns[f"{size:,}{', 1 ms away' * delayed}"] = column
            print(size, column, file=sys.stderr)

    def format_cell(ms):
        return "" if ms is None else f"{ms:.1f}" if ms < 100 else f"{ms:,.0f}"

    names = next(iter(columns.values()))
    rows = [
        (name, *(format_cell(column.get(name)) for column in columns.values())) for name in names
    ]
    print_table("Median milliseconds", ["", *columns], rows)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:] if argument.isdigit()] or [1000, 100_000])
