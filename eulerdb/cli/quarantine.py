"""The command that moves removable duplicates into a directory, and back."""

from typing import Annotated

import typer

from eulerdb.cli import output
from eulerdb.cli.connection import open_collection
from eulerdb.cli.options import (
    DEFAULT_COLLECTION,
    CollectionName,
    DatabaseTarget,
    JsonFlag,
    LearnedModel,
)
from eulerdb.errors import InputError
from eulerdb.usertext import escape_unprintable
lazy from eulerdb import QuarantineReport

commands = typer.Typer()


@commands.command("quarantine")
def quarantine_duplicates(
    directory: Annotated[
        str, typer.Argument(help="A new or empty directory, or an earlier quarantine.")
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Put the files and rows back.")] = False,
    prefer: Annotated[
        list[str] | None,
        typer.Option(metavar="DIRECTORY", help="Among equal files, keep the one in here."),
    ] = None,
    learned: LearnedModel = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Move removable duplicates into a directory. This deletes no file.

    Example: eulerdb quarantine ~/Quarantine --prefer ~/Pictures/Originals
    """
    if undo and prefer:
        raise InputError("--prefer does not apply to --undo")
    is_confirmed = True
    with (
        open_collection(db, collection, learned=learned if undo else None) as photos,
        output.show_progress("images") as set_progress,
    ):

        def confirm_plan(plan: QuarantineReport) -> bool:
            nonlocal is_confirmed
            if not yes:
                set_progress(None, None)
            is_confirmed = _confirm_plan(plan, yes, as_json)
            return is_confirmed

        report = (
            photos.restore_quarantine(directory, progress=set_progress)
            if undo
            else photos.quarantine_duplicates(
                directory, prefer=prefer or (), confirm=confirm_plan, progress=set_progress
            )
        )
    if not as_json:
        for file in report.skipped_files:
            output.print_line(f"{'Not restored' if undo else 'Skipped'} {file.key}: {file.reason}")
    summary = (
        f"{'Restored' if undo else 'Moved'} {_format_total(report)}, skipped {report.skipped}."
    )
    output.print_result(as_json, report.to_json(), summary)
    if report.moved and not (undo or as_json):
        output.print_status(
            f"Deleting {report.directory} frees the space. Until then, --undo puts the files back."
        )
    has_failed = not is_confirmed or any(file.failed for file in report.skipped_files)
    raise typer.Exit(1 if has_failed else 0)


def _confirm_plan(plan: QuarantineReport, yes: bool, as_json: bool) -> bool:
    if not (yes and as_json):
        for file in plan.moved_files:
            output.print_status(f"{output.format_size(file.bytes):>9}  {file.key}")
            output.print_status(f"{'keep':>9}  {file.keep}")
    question = f"Move {_format_total(plan)} to {escape_unprintable(plan.directory)}?"
    try:
        return yes or typer.confirm(question, err=True)
    except typer.Abort:
        output.print_status("")
        output.print_error("nothing was moved without confirmation: in a script, pass --yes")
        return False


def _format_total(report: QuarantineReport) -> str:
    noun = "file" if report.moved == 1 else "files"
    return f"{report.moved} {noun} ({output.format_size(report.bytes)})"
