"""Commands that find duplicates, and mark false ones."""

from typing import Annotated

import typer

from eulerdb.cli import output
from eulerdb.cli.connection import open_database
from eulerdb.cli.options import (
    DEFAULT_COLLECTION,
    CollectionName,
    CsvPath,
    DatabaseTarget,
    HtmlPath,
    JsonFlag,
)
from eulerdb.cli.report_files import ReportFiles
from eulerdb.errors import InputError, NotFoundError
from eulerdb.reports.summaries import (
    count_removable,
    format_count,
    summarize_group,
    summarize_groups,
)
lazy from eulerdb import Collection, Group, Groups

_SHORT_ID_LENGTH = 12

commands = typer.Typer()

AgainstName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Only copies between the collection and this one."),
]


@commands.command("duplicates")
def find_duplicates(
    relation: Annotated[
        str | None,
        typer.Option(
            metavar="R",
            help="identical, equivalent, copy or variant. "
            "Default: equivalent; with --against, copy.",
        ),
    ] = None,
    prefer: Annotated[
        list[str] | None,
        typer.Option(metavar="DIRECTORY", help="Among equal files, keep the one in here."),
    ] = None,
    against: AgainstName = None,
    list_retained: Annotated[
        bool, typer.Option("--list-retained", help="List the pairs that both stay, and why.")
    ] = False,
    html: HtmlPath = None,
    csv: CsvPath = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Group duplicates, and show which are removable. This deletes nothing.

    Example: eulerdb duplicates --collection test --against train
    """
    report_files = ReportFiles(html, csv)
    with open_database(db) as database:
        sources = {name: database.collection(name) for name in (collection, against or collection)}
        with output.show_progress("images") as progress:
            groups = sources[collection].duplicates(
                against, relation=relation, prefer=prefer or (), progress=progress
            )
        report_files.write_groups(sources, groups)
    for group_number, group in enumerate(groups, 1):
        if as_json:
            output.print_json(group.to_json())
        else:
            _print_group(group_number, group, has_two_collections=against is not None)
    for pair in groups.retained_pairs if list_retained else ():
        output.print_result(as_json, pair._asdict(), f"Both stay: {pair.reason}")
        if not as_json:
            for line in (f"  {pair.key}", f"  {pair.other_key}", ""):
                output.print_line(line)
    _print_summary(groups, relation, against, list_retained, has_preferences=bool(prefer))


def _print_group(group_number: int, group: Group, has_two_collections: bool) -> None:
    """Each reason has a line of its own, so that neither it nor the key is cut or padded."""
    output.print_line(f"Group {group_number}: {summarize_group(group)}")
    rows = []
    for member, note in sorted(zip(group.members, group.notes()), key=lambda pair: pair[0].rank):
        rows += [
            (
                note,
                "yes" if member.removable else "no",
                f"{member.width}×{member.height}",
                output.format_size(member.bytes),
                f"{member.collection}: {member.key}" if has_two_collections else member.key,
            ),
            ("", "", "", "", f"  {member.reason}"),
        ]
    output.print_table(("relation", "removable", "pixels", "size", "key and reason"), rows)
    output.print_line()


def _print_summary(
    groups: Groups,
    relation: str | None,
    against: str | None,
    list_retained: bool,
    has_preferences: bool,
) -> None:
    output.print_status(summarize_groups(groups))
    if groups.retained_pairs and not list_retained:
        output.print_status("--list-retained lists the pairs that both stay, with the reasons.")
    if against is None and count_removable(groups)[0]:
        # Two identical crops are not removable in their original's group, but one is by default.
        is_default = relation in (None, "equivalent")
        output.print_status(
            "`eulerdb quarantine DIRECTORY` moves the removable files there"
            + ("." if is_default else ": those of the default relation, which may be more.")
            + (" Give it the same --prefer." if has_preferences else "")
        )
    if against is None and relation in (None, "equivalent"):
        output.print_status(
            "--relation copy also shows edited copies, and --relation variant other shots too."
        )


@commands.command("not-duplicate")
def mark_not_duplicate(
    key: Annotated[
        str | None,
        typer.Argument(help="A key, or the path of a loaded file. With --undo, also a mark's id."),
    ] = None,
    others: Annotated[list[str] | None, typer.Argument(metavar="OTHER...")] = None,
    list_marks: Annotated[bool, typer.Option("--list", help="List the marks.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Remove this mark.")] = False,
    against: Annotated[
        str | None, typer.Option(metavar="NAME", help="The collection of the OTHER keys.")
    ] = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Keep an image out of groups with the others.

    Example: eulerdb not-duplicate burst1.jpg burst2.jpg
    """
    is_valid = key is None and not undo if list_marks else key is not None and (others or undo)
    if not is_valid:
        raise InputError("not-duplicate takes KEY OTHER... [--undo], or --undo ID, or --list")
    with open_database(db) as database:
        photos, other_collection = (
            database.collection(name) for name in (collection, against or collection)
        )
        if key is None:
            _print_marks(photos, as_json)
            return
        if others:
            resolved_key = _resolve_key(key, photos, other_collection)
            lookup_order = (
                (other_collection, photos) if resolved_key in photos else (photos, other_collection)
            )
            other_keys = [_resolve_key(other, *lookup_order) for other in others]
            photos.not_duplicate(resolved_key, other_keys, against=against, undo=undo)
        else:
            photos.undo_mark(_resolve_mark_id(photos, key))
    output.print_result(as_json, {"ok": True}, "mark removed" if undo else "marked")


def _print_marks(photos: Collection, as_json: bool) -> None:
    marks = photos.list_marks()
    for mark in marks:
        created = f"{mark.created.astimezone():%Y-%m-%d %H:%M}  " if mark.created else ""
        line = f"{mark.id[:_SHORT_ID_LENGTH]}  {created}{mark.key}"
        output.print_result(as_json, mark.to_json(), line)
        for other in () if as_json else mark.others:
            output.print_line(f"  is not a duplicate of {other}")
    output.print_status(format_count(len(marks), "mark"))


def _resolve_mark_id(photos: Collection, prefix: str) -> str:
    if len(prefix) < _SHORT_ID_LENGTH:  # a key such as "3" must not select a mark
        raise InputError(
            f"--undo takes KEY OTHER..., or at least {_SHORT_ID_LENGTH} characters of a mark's id"
        )
    mark_ids = [mark.id for mark in photos.list_marks() if mark.id.startswith(prefix)]
    if not mark_ids:
        raise NotFoundError(f"no mark has the id {prefix!r}: `not-duplicate --list` shows the ids")
    if len(mark_ids) > 1:
        raise InputError(f"the ids of {len(mark_ids)} marks start with {prefix!r}")
    return mark_ids[0]


def _resolve_key(key: str, preferred: Collection, fallback: Collection) -> str:
    resolved = preferred.resolve_key(key)
    return resolved if resolved in preferred else fallback.resolve_key(key)
