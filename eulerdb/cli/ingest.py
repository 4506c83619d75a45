"""Commands that move items into and out of a collection."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
lazy from concurrent.futures import Executor

import typer

import eulerdb
from eulerdb.cli import output
from eulerdb.cli.connection import load_embedder, open_collection, open_database
from eulerdb.cli.inputs import parse_json_option, read_array, read_lines, read_stdin_paths
from eulerdb.cli.options import (
    DEFAULT_COLLECTION,
    CollectionName,
    DatabaseTarget,
    JsonFlag,
    LearnedModel,
    WhereJson,
)
lazy from eulerdb import Report

commands = typer.Typer()

_DASK_TIMEOUT_SECONDS = 10
_MAX_EXTENSIONS_SHOWN = 10


@commands.command("ingest")
def ingest_images(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Files and directories; - reads stdin."),
    ] = None,
    sql: Annotated[
        str | None,
        typer.Option(metavar="QUERY", help="Load its rows: a key, bytes or a path, any metadata."),
    ] = None,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help="Metadata for every file.")
    ] = None,
    feature: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A feature for a new collection; repeat it. Default: all."
        ),
    ] = None,
    learned: LearnedModel = None,
    no_originals: Annotated[
        bool, typer.Option("--no-originals", help="Store only path, thumbnail and features.")
    ] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Skip matching files and directories; repeat it."),
    ] = None,
    list_skipped: Annotated[
        bool, typer.Option("--list-skipped", help="List each skipped path with the reason.")
    ] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Drop the rows of missing files.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Prune without asking.")] = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Extract features on this Dask cluster.")
    ] = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Load images, or update those that are loaded.

    Example: eulerdb ingest ~/Pictures
    """
    if bool(paths) == (sql is not None):
        raise eulerdb.InputError("ingest takes paths, or --sql")
    metadata_fields, has_printed_size, unconfirmed_keys = (
        parse_json_option("--metadata", metadata),
        no_originals,
        list[str](),
    )
    all_paths = [
        name for path in paths or () for name in (read_stdin_paths() if path == "-" else [path])
    ]
    with (
        open_collection(db, collection, feature, learned) as photos,
        _connect_dask(dask) as (executor, worker_count),
        output.show_progress("files") as set_progress,
    ):

        def update_progress(report: Report) -> None:
            nonlocal has_printed_size
            if not has_printed_size and report.bytes_to_read != 0:
                _print_storage_estimate(report.bytes_to_read)
            has_printed_size = True
            set_progress(report.done, report.total)

        def confirm_prune(keys: list[str]) -> bool:
            set_progress(None, None)
            return _confirm_prune(keys, yes, unconfirmed_keys)

        result = photos.ingest(
            all_paths if paths else None,
            sql=sql,
            metadata=metadata_fields,
            originals=not no_originals,
            exclude=exclude or (),
            prune=prune and confirm_prune,
            workers=workers or worker_count,
            executor=executor,
            progress=update_progress,
        )
    for failure in result.failed:
        output.print_error(f"{failure.key}: {failure.reason}")
    if not as_json:
        _print_omissions(result, list_skipped)
    output.print_result(as_json, result.to_json(list_skipped), str(result))
    raise typer.Exit(1 if result.failed or unconfirmed_keys else 0)


def _print_omissions(result: Report, list_skipped: bool) -> None:
    """Print the skipped files, and the rows that `--prune` kept."""
    if list_skipped:
        for path, reason in result.skipped_files:
            output.print_line(f"Skipped {path}: {reason}")
    elif result.skipped:
        labels = {"/": "directories", "": "no extension"}
        extensions = Counter(result.skipped_by_extension).most_common(_MAX_EXTENSIONS_SHOWN)
        by_reason = ", ".join(f"{name} {count}" for name, count in result.skipped_by_reason.items())
        by_extension = ", ".join(f"{labels.get(name, name)} {count}" for name, count in extensions)
        output.print_line(f"Skipped: {by_reason} ({by_extension}). --list-skipped lists them.")
    for key, explanation in result.kept:
        output.print_line(f"Not pruned: {key}: {explanation}")


def _print_storage_estimate(byte_count: int | None) -> None:
    space = (
        "as much space again" if byte_count is None else f"up to {output.format_size(byte_count)}"
    )
    output.print_status(f"Storing the originals takes {space}; --no-originals leaves them out.")


def _confirm_prune(keys: list[str], yes: bool, unconfirmed_keys: list[str]) -> bool:
    output.print_status("These files are missing:")
    for key in keys:
        output.print_status(f"  {key}")
    question = f"Drop their {len(keys)} rows, with any stored originals?"
    try:
        return yes or typer.confirm(question, err=True)
    except typer.Abort:
        output.print_error("nothing was pruned without confirmation: in a script, pass --yes")
        unconfirmed_keys += keys
        return False


@contextmanager
def _connect_dask(address: str | None) -> Iterator[tuple[Executor | None, int | None]]:
    """Yield the cluster's executor, and the number of tasks to keep in flight."""
    if address is None:
        yield None, None
        return
    try:
        from distributed import Client

        client = Client(address, timeout=_DASK_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError as error:
        raise eulerdb.Error(f"--dask needs eulerdb's `dask` extra: {error}") from error
    except (OSError, ValueError) as error:
        raise eulerdb.Error(f"cannot reach the Dask scheduler: {error}") from error
    with client:
        thread_count = sum(client.nthreads().values())
        if not thread_count:
            output.print_status("Waiting for the Dask cluster's first worker.")
        yield client.get_executor(pure=False), min(2 * max(thread_count, 1), 4096)


@commands.command("export")
def export_images(
    directory: Annotated[str, typer.Argument(help="The output directory.")],
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY]...", help="Default: all.")
    ] = None,
    where: WhereJson = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Write the originals into a directory, byte for byte. No file is overwritten.

    Example: eulerdb export ~/recovered
    """
    with open_collection(db, collection) as photos, output.show_progress("files") as set_progress:
        selected_keys = [photos.resolve_key(key) for key in keys] if keys else None
        result = photos.export(
            directory,
            selected_keys,
            where=parse_json_option("--where", where),
            progress=set_progress,
        )
    for failure in result.failed:
        output.print_error(f"{failure.key}: {failure.reason}")
    output.print_result(as_json, result.to_json(), str(result))
    raise typer.Exit(1 if result.failed else 0)


@commands.command("add-feature")
def add_feature(
    feature: Annotated[str, typer.Argument(help=", ".join([*eulerdb.BUILT_IN_FEATURES, "dinov2"]))],
    learned: LearnedModel = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Compute one more feature from the stored images.

    Example: eulerdb add-feature sift
    """
    embedder = load_embedder(learned or feature) if feature == "dinov2" else None
    with open_collection(db, collection) as photos:
        photos.add_feature(embedder or feature)
        names = [spec.name for spec in photos.features]
    output.print_result(as_json, {"features": names}, f"{collection} has {', '.join(names)}")


@commands.command("add-vectors")
def add_vectors(
    file: Annotated[str, typer.Argument(metavar="FILE.npy", help="One vector a row.")],
    keys: Annotated[
        Path | None, typer.Option(help="A key a line. Default: FILE's path, # and the row.")
    ] = None,
    metadata: Annotated[Path | None, typer.Option(help="A JSON object a line.")] = None,
    metric: Annotated[
        str | None,
        typer.Option(help="Of a new collection: l2 (default), l1, l3..., linf, cosine, hamming."),
    ] = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Store your own vectors.

    Example: eulerdb add-vectors points.npy --collection points --metric cosine
    """
    array, path = read_array(file), os.path.abspath(file)
    row_keys = read_lines(keys) if keys else [f"{path}#{row}" for row in range(len(array))]
    lines = enumerate(read_lines(metadata) if metadata else (), 1)
    fields = [
        parse_json_option(f"line {line_number} of {metadata}", line) for line_number, line in lines
    ]
    with open_database(db) as database:
        stored_features = database.collection(collection).features
        if stored_features and metric not in (None, stored_features[0].metric):
            raise eulerdb.InputError(
                f"collection {collection!r} has the metric {stored_features[0].metric}"
            )
        is_packed = metric == "hamming" and array.dtype == "uint8" and array.max(initial=0) > 1
        features = stored_features or [
            eulerdb.Vector("vector", array.shape[1] * (8 if is_packed else 1), metric or "l2")
        ]
        database.collection(collection, features).add_vectors(row_keys, array, fields or None)
    output.print_result(as_json, {"stored": len(row_keys)}, f"{len(row_keys)} vectors stored")


@commands.command("delete")
def delete_items(
    keys: Annotated[
        list[str], typer.Argument(metavar="KEY...", help="Keys, or paths of loaded files.")
    ],
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Delete items from the database. Files stay where they are.

    Example: eulerdb delete ~/Pictures/cat.jpg
    """
    with open_collection(db, collection) as photos:
        resolved_keys = {photos.resolve_key(key) for key in keys}
        deleted_count = photos.delete(resolved_keys)
    output.print_result(as_json, {"deleted": deleted_count}, f"{deleted_count} deleted")
    if deleted_count < len(resolved_keys):
        output.print_error(
            f"{len(resolved_keys) - deleted_count} of the keys were not in {collection!r}"
        )
        raise typer.Exit(1)
