"""Results as CSV, escaped so that a spreadsheet evaluates no cell as a formula."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence

from eulerdb.duplicates.results import Group
from eulerdb.reports.html import QueryResult

# The prefixes are the headers of release 0.1.0, whose reports may be overwritten too.
_HIT_PREFIX = "query,rank,key,distance,copy,region,mirrored,rotation,metadata"
_GROUP_PREFIX = "group,note,collection,key,width,height,bytes,sha256"
_HIT_COLUMNS = (*_HIT_PREFIX.split(","), "relation", "score")
_GROUP_COLUMNS = (*_GROUP_PREFIX.split(","), "relation", "score", "removable", "reason", "path")
SIGNATURES = tuple(
    f"\ufeff{header}\r\n"
    for header in (_HIT_PREFIX, _GROUP_PREFIX, ",".join(_HIT_COLUMNS), ",".join(_GROUP_COLUMNS))
)
# Where the list separator is not a comma, a semicolon or a tab starts a cell too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")


def format_search_csv(results: Iterable[QueryResult]) -> str:
    rows = (
        (
            result.query, rank, hit.key, hit.distance, hit.copy,
            " ".join(map(str, hit.region or ())), hit.mirrored, hit.rotation,
            json.dumps(hit.metadata, ensure_ascii=False), hit.relation, hit.score,
        )
        for result in results
        for rank, hit in enumerate(result.hits, 1)
    )  # fmt: skip
    return _format_csv(_HIT_COLUMNS, rows)


def format_duplicates_csv(groups: Iterable[Group]) -> str:
    rows = (
        (
            group_number,
            note,
            member.collection,
            member.key,
            member.width,
            member.height,
            member.bytes,
            member.sha256,
            member.relation,
            member.score,
            member.removable,
            member.reason,
            member.path,
        )
        for group_number, group in enumerate(groups, 1)
        for member, note in zip(group.members, group.notes())
    )
    return _format_csv(_GROUP_COLUMNS, rows)


def _format_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The text starts with a byte order mark, from which Excel detects UTF-8."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(_escape_formula, row) for row in rows)])
    return "\ufeff" + text.getvalue().encode(errors="backslashreplace").decode()


def _escape_formula(cell: object) -> object:
    return _FORMULA.sub(r"\1'", cell.replace("\0", "\\x00")) if isinstance(cell, str) else cell
