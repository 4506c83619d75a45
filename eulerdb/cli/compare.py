"""The command that compares two image files."""

import os
from typing import Annotated

import typer

import eulerdb
from eulerdb.cli import output
from eulerdb.cli.options import DEFAULT_COLLECTION, CollectionName, DatabaseTarget, JsonFlag
from eulerdb.cli.report_files import ReportFiles
from eulerdb.reports.summaries import format_size
lazy from eulerdb.reports.comparison import ImagePair, Pane

_KEEP, _REMOVABLE = "Suggested to keep", "Removable"

commands = typer.Typer()

ImagePath = Annotated[str, typer.Argument(metavar="IMAGE")]


@commands.command("compare")
def compare_files(
    first: ImagePath,
    second: ImagePath,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a page that shows both, zoomable.")
    ] = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Show how two images relate, and where they differ. This needs no database.

    Example: eulerdb compare original.jpg edited.jpg --html comparison.html
    """
    report_files = ReportFiles(html, None)
    result = eulerdb.compare_images(first, second)
    paths = [os.path.abspath(os.path.expanduser(path)) for path in (first, second)]
    sizes = list(map(os.path.getsize, paths))
    removable_bytes = max(
        size * is_removable for size, is_removable in zip(sizes, result.removable)
    )
    labels = _label_files(result.removable)
    regions = result.changed_regions, result.other_changed_regions
    if as_json:
        output.print_json(result._asdict() | {"removable_bytes": removable_bytes})
    else:
        output.print_line(f"{result.relation} (score {result.score:.2f}): {result.reason}")
        for path, size, label, boxes in zip(paths, sizes, labels, regions):
            output.print_line(f"{label}, {format_size(size)}: {path}")
            if boxes:
                output.print_line(f"  changed regions: {' '.join(map(str, boxes))}")
        output.print_line(f"{format_size(removable_bytes)} to be freed")
    if html:
        # If one file is removable, the reason is a sentence about that file.
        panes = [
            Pane(
                path, size, eulerdb.create_rendition(path), boxes, label,
                result.reason if label == _REMOVABLE else "", is_kept=label == _KEEP,
            )
            for path, size, label, boxes in zip(paths, sizes, labels, regions)
        ]  # fmt: skip
        reason = "" if _REMOVABLE in labels else result.reason
        report_files.write_pair(
            ImagePair(
                panes, result.relation, result.score, reason, removable_bytes, result.transform
            )
        )


def _label_files(removable: tuple[bool, bool]) -> list[str]:
    if all(removable):
        return ["Removable if the other stays"] * 2
    other_label = _KEEP if any(removable) else "Not removable"
    return [_REMOVABLE if is_removable else other_label for is_removable in removable]
