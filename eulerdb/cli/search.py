"""Commands that search."""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

import eulerdb
from eulerdb.cli import output
from eulerdb.cli.connection import open_collection
from eulerdb.cli.inputs import parse_json_option, read_array
from eulerdb.cli.options import (
    DEFAULT_COLLECTION,
    CollectionName,
    CsvPath,
    DatabaseTarget,
    FeatureName,
    HtmlPath,
    JsonFlag,
    LearnedModel,
    WhereJson,
)
from eulerdb.cli.report_files import ReportFiles
from eulerdb.errors import ImageError, InputError
lazy from eulerdb import Hit, Hits, Keypoints
lazy from eulerdb.reports.html import QueryResult, get_user_fields

commands = typer.Typer()

Queries = Annotated[
    list[str] | None,
    typer.Argument(metavar="IMAGE...", help="Images, or .npy files with a vector a row."),
]
HitCount = Annotated[int, typer.Option("-k", min=1, help="The number of hits.")]
Plan = Annotated[str | None, typer.Option(help="auto (default), tree, cluster, scan or filter.")]
Recall = Annotated[float, typer.Option(min=0.01, max=1, help="Above 12 dimensions; 1 is exact.")]
Alpha = Annotated[float | None, typer.Option(min=0, help="A box of ±2√3·alpha·σ on each axis.")]
Fraction = Annotated[
    float | None, typer.Option(min=0, max=1, help="The box that contains this fraction.")
]
Box = Annotated[str | None, typer.Option(metavar="JSON", help="[[low, high], ...] for each axis.")]
Radius = Annotated[float | None, typer.Option(min=0, help="The maximum distance.")]


@commands.command("search")
def search_nearest(
    images: Queries = None,
    k: HitCount = 10,
    key: Annotated[str | None, typer.Option(help="Search by a stored item instead.")] = None,
    feature: FeatureName = None,
    plan: Plan = None,
    where: WhereJson = None,
    recall: Recall = 0.95,
    learned: LearnedModel = None,
    html: HtmlPath = None,
    csv: CsvPath = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Find the nearest items.

    Example: eulerdb search query.jpg -k 5
    """
    if bool(images) == (key is not None):
        raise InputError("search takes images, or --key")
    options = {
        "k": k,
        "feature": feature,
        "plan": plan,
        "recall": recall,
        "where": parse_json_option("--where", where),
    }
    report_files = ReportFiles(html, csv)
    with open_collection(db, collection, learned=learned) as photos:
        if key is not None:
            key = photos.resolve_key(key)
            results = [_print_hits(key, photos.search(key=key, **options), as_json)]
        else:
            results = _search_each(
                images or (), lambda queries: photos.search_many(queries, **options), as_json
            )
        report_files.write_results(photos, results, is_stored=key is not None)
    raise typer.Exit(any(result.error for result in results))


@commands.command("range")
def search_range(
    images: Queries = None,
    alpha: Alpha = None,
    fraction: Fraction = None,
    box: Box = None,
    radius: Radius = None,
    feature: FeatureName = None,
    plan: Plan = None,
    where: WhereJson = None,
    learned: LearnedModel = None,
    html: HtmlPath = None,
    csv: CsvPath = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Find every item in a box or a ball.

    Example: eulerdb range query.jpg --alpha 0.1
    """
    options = {
        "alpha": alpha,
        "fraction": fraction,
        "box": parse_json_option("--box", box),
        "radius": radius,
    }
    if sum(value is not None for value in options.values()) != 1:
        raise InputError("range takes exactly one of --alpha, --fraction, --box and --radius")
    options |= {"feature": feature, "plan": plan, "where": parse_json_option("--where", where)}
    report_files = ReportFiles(html, csv)
    with open_collection(db, collection, learned=learned) as photos:
        if images:
            results = _search_each(
                images,
                lambda queries: [photos.range(query, **options) for query in queries],
                as_json,
            )
        else:
            results = [_print_hits(None, photos.range(**options), as_json)]
        report_files.write_results(photos, results)
    raise typer.Exit(any(result.error for result in results))


@commands.command("explain")
def explain_search(
    image: Annotated[str, typer.Argument(help="An image, or a .npy file with one vector.")],
    k: HitCount = 10,
    alpha: Alpha = None,
    fraction: Fraction = None,
    box: Box = None,
    radius: Radius = None,
    feature: FeatureName = None,
    plan: Plan = None,
    where: WhereJson = None,
    recall: Recall = 0.95,
    learned: LearnedModel = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Run a search or a range search, and show what it read.

    Example: eulerdb explain query.jpg --plan cluster
    """
    extents = {
        "alpha": alpha,
        "fraction": fraction,
        "box": parse_json_option("--box", box),
        "radius": radius,
    }
    options = {name: value for name, value in extents.items() if value is not None} or {
        "recall": recall
    }
    options |= {"feature": feature, "plan": plan, "where": parse_json_option("--where", where)}
    query = read_array(image) if _is_array(image) else image
    with open_collection(db, collection, learned=learned) as photos:
        cold, warm = (photos.explain(query, k, **options) for _ in range(2))
    if as_json:
        warm_costs = {"statements": warm.statements, "milliseconds": warm.milliseconds}
        output.print_json(
            vars(cold)
            | {
                "plan": cold.plan,
                "clusters": cold.clusters,
                "leaves": cold.leaves,
                "hits": len(cold.hits),
                "warm": warm_costs,
            }
        )
    else:
        output.print_line(f"first: {cold}")
        output.print_line(f"again: {warm}")


@commands.command("features")
def show_features(
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...")],
    feature: FeatureName = None,
    db: DatabaseTarget = None,
    collection: CollectionName = DEFAULT_COLLECTION,
    as_json: JsonFlag = False,
) -> None:
    """Print images' features. This needs no database.

    Example: eulerdb features query.jpg
    """
    for image in images:
        features = eulerdb.extract_features(image, feature)
        if as_json:
            record = {name: _to_json_value(value) for name, value in features.items()}
            output.print_json(record | {"image": image})
        else:
            output.print_line(image)
            for name, value in features.items():
                output.print_line(f"  {name}: {_format_feature(value)}")


def _to_json_value(value: Any) -> list[Any]:
    if not isinstance(value, Keypoints):
        return list(map(int, value))
    frames = value.frames.round(1).tolist()
    return [[*frame, code.tobytes().hex()] for frame, code in zip(frames, value.codes)]


def _format_feature(value: Any) -> str:
    if isinstance(value, Keypoints):
        return f"{len(value.frames)} keypoints"
    return " ".join(map(str, _to_json_value(value)))


def _is_array(path: str) -> bool:
    return path.lower().endswith(".npy")


def _search_each(
    paths: Iterable[str], run_queries: Callable[[Any], list[Hits]], as_json: bool
) -> list[QueryResult]:
    results = []
    for path in paths:
        try:
            hit_lists = run_queries(read_array(path) if _is_array(path) else [path])
        except ImageError as error:
            results.append(QueryResult(path, Hits.from_list([]), error=str(error)))
            output.print_error(str(error))
            if as_json:
                output.print_json({"query": path, "hits": [], "error": str(error)})
        else:
            for row, hits in enumerate(hit_lists):
                results.append(
                    _print_hits(f"{path}#{row}" if _is_array(path) else path, hits, as_json)
                )
    return results


def _print_hits(query: str | None, hits: Hits, as_json: bool) -> QueryResult:
    if as_json:
        box = (
            {"box": [list(map(output.to_json_number, edges)) for edges in hits.box]}
            if hits.box
            else {}
        )
        output.print_json({"query": query, "hits": [hit._asdict() for hit in hits]} | box)
    else:
        output.print_line(f"{query or 'box'}: {len(hits)} {'hit' if len(hits) == 1 else 'hits'}")
        if hits.box:
            output.print_line(
                "box: " + " ".join(f"[{low:.6g}, {high:.6g}]" for low, high in hits.box)
            )
        if hits:
            output.print_table(("distance", "relation", "key"), map(_format_hit, hits))
    return QueryResult(query or "box", hits)


def _format_hit(hit: Hit) -> tuple[str, str, str]:
    fields = get_user_fields(hit.metadata)
    return (
        f"{hit.distance:.4f}",
        ", ".join(filter(None, [hit.relation, hit.note])),
        f"{hit.key}  {json.dumps(fields, ensure_ascii=False)}" if fields else hit.key,
    )
