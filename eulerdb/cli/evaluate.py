"""The command that scores features on labelled items."""

from typing import Annotated

import typer

from eulerdb.cli import output
from eulerdb.cli.connection import open_collection
from eulerdb.cli.options import DEFAULT_COLLECTION, CollectionName, DatabaseTarget, JsonFlag

commands = typer.Typer()


@commands.command("evaluate")
def evaluate_features(
    labels: Annotated[
        str | None,
        typer.Argument(help="A CSV file, or a directory of classes. Default: parent directories."),
    ] = None,
    k: Annotated[int, typer.Option("-k", min=1, help="The k of precision@k.")] = 10,
    queries: Annotated[int, typer.Option(min=1, help="The number of items to search by.")] = 200,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Measure each feature on labelled items that are loaded, and advise which to keep.

    Example: eulerdb evaluate labels.csv
    """
    with open_collection(db, collection) as photos, output.show_progress("steps") as progress:
        evaluation = photos.evaluate(labels, k, queries=queries, progress=progress)
    if as_json:
        output.print_json(evaluation.to_json())
        return
    output.print_line(f"{evaluation.queries} queries, {evaluation.labels} labels")
    rows = (
        (*(f"{value:.3f}" for value in score[1:4]), f"{score.milliseconds:.2f}", score.feature)
        for score in evaluation.scores
    )
    output.print_table((f"precision@{k}", "mAP", "recall", "ms", "feature"), rows)
    output.print_line(
        f"Keep {', '.join(evaluation.keep)}: precision@{k} is then {evaluation.kept_precision:.3f}."
    )
    if "sift" in evaluation.keep:
        output.print_line("Whatever they score, edited copies need sift, and range needs euler.")
