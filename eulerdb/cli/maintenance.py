"""Commands that inspect and maintain collections."""

from typing import Annotated

import typer

from eulerdb.cli import output
from eulerdb.cli.connection import open_collection, open_database
from eulerdb.cli.options import (
    DEFAULT_COLLECTION,
    CollectionName,
    DatabaseTarget,
    FeatureName,
    JsonFlag,
)

commands = typer.Typer()

_INFO_COLUMNS = ("dim", "metric", "rows", "depth", "clusters", "blocks", "index_bytes", "name")


@commands.command("info")
def show_info(
    db: DatabaseTarget = None,
    collection: Annotated[
        str | None, typer.Option("--collection", "-c", help="Default: all.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List collections, with their sizes and trees.

    Example: eulerdb info
    """
    with open_database(db) as database:
        names = database.collections() if collection is None else [collection]
        if not names:
            output.print_status("There are no collections yet. Try: eulerdb ingest DIRECTORY")
        for name in names:
            info = database.collection(name).info()
            output.print_result(
                as_json,
                info,
                f"{name}: {info['items']} items, {info['pending']} changes await compaction",
            )
            if not as_json:
                rows = (
                    [feature[column] for column in _INFO_COLUMNS] for feature in info["features"]
                )
                output.print_table([*_INFO_COLUMNS[:-1], "feature"], rows)


@commands.command("check")
def check_collection(
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Verify a collection's index and stored bytes.

    Example: eulerdb check
    """
    with open_collection(db, collection) as photos:
        item_count = photos.check()
    output.print_result(
        as_json,
        {"ok": True, "items": item_count},
        f"{collection}: {item_count} items, no corruption",
    )


@commands.command("reindex")
def rebuild_indexes(
    feature: FeatureName = None,
    min_size: Annotated[int | None, typer.Option(help="Smaller nodes are not split.")] = None,
    max_size: Annotated[int | None, typer.Option(help="Siblings merge up to this size...")] = None,
    dist_threshold: Annotated[float | None, typer.Option(help="...if nearer than this.")] = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild the trees, optionally with new settings.

    Example: eulerdb reindex --min-size 20 --max-size 30 --dist-threshold 300
    """
    settings = {"min_size": min_size, "max_size": max_size, "dist_threshold": dist_threshold}
    with open_collection(db, collection) as photos:
        photos.reindex(
            feature, **{name: value for name, value in settings.items() if value is not None}
        )
        info = photos.info()
    clusters = ", ".join(
        f"{tree['name']} has {tree['clusters']} clusters" for tree in info["features"]
    )
    output.print_result(as_json, info, f"{collection}: {clusters}")


@commands.command("drop")
def drop_collection(
    collection: CollectionName,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    db: DatabaseTarget = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete a collection and all that it holds.

    Example: eulerdb drop --collection old
    """
    with open_collection(db, collection) as photos:
        item_count = photos.count()
        if not yes:
            typer.confirm(
                f"Delete {collection!r} and its {item_count} items?", abort=True, err=True
            )
        photos.drop()
    output.print_result(
        as_json, {"dropped": collection, "items": item_count}, f"{collection}: dropped"
    )
