"""Printing results. Users' text is escaped, so that it cannot control the terminal."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

lazy from rich import progress as rich_progress
lazy from rich.console import Console

from eulerdb.reports.summaries import format_size as format_size
from eulerdb.usertext import escape_unprintable


def print_line(line: str = "") -> None:
    print(escape_unprintable(line, sys.stdout.encoding), flush=True)


def print_status(line: str) -> None:
    print(escape_unprintable(line, sys.stderr.encoding), file=sys.stderr, flush=True)


def print_error(message: str) -> None:
    print_status(f"eulerdb: {message}")


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record), flush=True)


def print_result(as_json: bool, record: dict[str, Any], line: str) -> None:
    if as_json:
        print_json(record)
    else:
        print_line(line)


def to_json_number(number: float) -> float | None:
    """Return None for infinity, which JSON cannot represent."""
    return number if math.isfinite(number) else None


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The last column is never padded or cut, so that a path in it can be copied."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for *cells, last in lines:
        print_line("  ".join([*(cell.rjust(width) for cell, width in zip(cells, widths)), last]))


@contextmanager
def show_progress(unit: str) -> Iterator[Callable[[int | None, int | None], None]]:
    """Yield a callback of (done, total), which ends the display if `done` is None.

    A terminal gets a progress bar. Any other stream gets a line for each tenth of a long job.
    """
    if not sys.stderr.isatty():
        last_printed = 0

        def print_progress(done: int | None, total: int | None) -> None:
            nonlocal last_printed
            if done is not None and done - last_printed >= max((total or done) // 10, 1000):
                last_printed = done
                print_status(f"{done} of {total} {unit}" if total else f"{done} {unit}")

        yield print_progress
        return
    columns = (
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        unit,
        rich_progress.TimeRemainingColumn(),
    )
    with rich_progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield (
            lambda done, total: (
                bar.stop() if done is None else bar.update(task, completed=done, total=total)
            )
        )
