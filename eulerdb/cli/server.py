"""Commands for the web server, the database server and backups."""

import os
from typing import Annotated

import typer

import eulerdb
from eulerdb.cli import output
from eulerdb.cli.connection import open_collection, open_database
from eulerdb.cli.options import (
    DEFAULT_COLLECTION,
    CollectionName,
    DatabaseTarget,
    JsonFlag,
    LearnedModel,
)
lazy from eulerdb.web import app

commands = typer.Typer()
db_commands = typer.Typer(help="Keep the embedded server up for other tools.", no_args_is_help=True)
commands.add_typer(db_commands, name="db")


@commands.command("serve")
def serve_page(
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="On 127.0.0.1. Default: a free one.")
    ] = 0,
    learned: LearnedModel = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Serve a page and a JSON API to this machine.

    Example: eulerdb serve
    """

    def print_url(url: str, token: str) -> None:
        output.print_result(as_json, {"url": url, "token": token}, url)
        output.print_status("Open this URL in a browser. Ctrl-C stops the server.")

    with open_collection(db, collection, learned=learned) as photos:
        app.run_server(photos, port, os.environ.get("EULERDB_TOKEN"), print_url)


@commands.command("psql")
def run_psql(
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For psql.")] = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Run psql on the database. The variable :'collection' is set.

    Example: eulerdb psql -- -c 'TABLE eulerdb.clusters'
    """
    raise typer.Exit(eulerdb.run_psql(["-v", f"collection={collection}", *(args or ())], db))


@commands.command("backup")
def write_backup(
    file: Annotated[str, typer.Argument(help="A new file.")],
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Write all collections to a file, with pg_dump.

    Example: eulerdb backup photos.dump
    """
    with open_database(db) as database:
        database.backup(file)
        names = database.collections()
    output.print_result(
        as_json,
        {"file": file, "collections": names},
        f"{file} holds {', '.join(names) or 'no collection'}",
    )


@commands.command("restore")
def restore_backup(
    file: Annotated[str, typer.Argument(help="A backup.")],
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Load a backup into a database that has no collection.

    Example: eulerdb restore photos.dump --db new-directory
    """
    with open_database(db) as database:
        database.restore(file)
        names = database.collections()
    output.print_result(
        as_json,
        {"file": file, "collections": names},
        f"restored {', '.join(names) or 'no collection'}",
    )


@db_commands.command("start")
def start_server(
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Start the embedded server, keep it up, and print its URL.

    Example: eulerdb db start
    """
    url = eulerdb.start_server(db)
    output.print_result(as_json, {"url": url}, url)


@db_commands.command("stop")
def stop_server(
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Let the embedded server stop.

    Example: eulerdb db stop
    """
    is_stopped = eulerdb.stop_server(db)
    line = "stopped" if is_stopped else "it will stop after its last eulerdb client"
    output.print_result(as_json, {"stopped": is_stopped}, line)
