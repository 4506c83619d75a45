"""The command line: each command parses its options, calls the public API, and prints."""

import gc
import sys
import warnings

import typer

from eulerdb.cli import (
    compare,
    duplicates,
    evaluate,
    ingest,
    maintenance,
    quarantine,
    search,
    server,
)
from eulerdb.cli.output import print_error
from eulerdb.errors import Error, ImageError, InputError

app = typer.Typer(
    help="Reverse image search and vector search inside PostgreSQL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (ingest, search, duplicates, compare, quarantine, evaluate, maintenance, server):
    app.add_typer(module.commands)


def main() -> None:
    warnings.filterwarnings("ignore", module="PIL")
    gc.set_threshold(100_000)  # imports make many objects and no garbage
    try:
        app(prog_name="eulerdb")
    except Error as error:
        print_error(str(error))
        sys.exit(2 if isinstance(error, InputError) and not isinstance(error, ImageError) else 1)
    finally:
        gc.freeze()  # skips the garbage collection at exit
