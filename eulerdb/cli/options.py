"""The options that several commands share."""

from typing import Annotated

import typer

DEFAULT_COLLECTION = "photos"

DatabaseTarget = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="URL|DIRECTORY",
        help="Default: EULERDB_URL, else the embedded server in your data directory.",
    ),
]
CollectionName = Annotated[
    str, typer.Option("--collection", "-c", metavar="NAME", help="The collection.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
FeatureName = Annotated[
    str | None, typer.Option("--feature", metavar="NAME", help="Only this feature.")
]
LearnedModel = Annotated[
    str | None,
    typer.Option(
        metavar="dinov2|DIRECTORY", envvar="EULERDB_LEARNED", help="The model of a learned feature."
    ),
]
HtmlPath = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Write a report with thumbnails.")
]
CsvPath = Annotated[str | None, typer.Option("--csv", metavar="FILE", help="Write a table.")]
WhereJson = Annotated[
    str | None, typer.Option(metavar="JSON", help="""A filter, such as '{"shop": "north"}'.""")
]
