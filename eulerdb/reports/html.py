"""Results as HTML with embedded thumbnails, for the web page, report files and notebooks."""

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from importlib import resources
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

lazy import jinja2

from eulerdb.duplicates.results import Group, Groups
from eulerdb.reports import summaries
from eulerdb.search.results import Hits
from eulerdb.store.contents import IMAGE_FIELDS, Preview
from eulerdb.usertext import escape_unprintable

SIGNATURE = "<!doctype html>\n<!-- eulerdb -->"


class PreviewSource(Protocol):
    def previews(self, keys: Iterable[str]) -> dict[str, Preview]: ...


class QueryResult(NamedTuple):
    """One query's hits, or its error. `thumbnail` shows the query itself."""

    query: str
    hits: Hits
    thumbnail: bytes | None = None
    error: str | None = None


def to_data_url(data: bytes, image_format: str = "jpeg") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def get_user_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return `metadata` without the fields that eulerdb sets on every image."""
    is_image = metadata.keys() >= set(IMAGE_FIELDS[:4])
    return {
        name: value for name, value in metadata.items() if not (is_image and name in IMAGE_FIELDS)
    }


@cache
def get_environment() -> jinja2.Environment:
    def escape_value(value: object) -> object:
        return escape_unprintable(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eulerdb.reports"),
        autoescape=True,
        finalize=escape_value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "data_url": to_data_url,
        "basename": lambda key: os.path.basename(key) or key,
        "user_fields": get_user_fields,
        "thousands": "{:,}".format,
        "size": summaries.format_size,
        "count_of": summaries.format_count,
        "summarize_group": summaries.summarize_group,
        "percent_encode": partial(quote, errors="surrogateescape"),
    }
    environment.globals["zip"] = zip
    environment.globals["style"] = (resources.files(__package__) / "style.css").read_text("utf-8")
    return environment


def _fetch_group_previews(
    sources: Mapping[str, PreviewSource], groups: Sequence[Group]
) -> dict[str, dict[str, Preview]]:
    members = [member for group in groups for member in group.members]
    return {
        name: source.previews(member.key for member in members if member.collection == name)
        for name, source in sources.items()
    }


def render_search_report(
    source: PreviewSource, results: Sequence[QueryResult], template: str = "report"
) -> str:
    previews = source.previews({key for result in results for key in result.hits.keys})
    return render_template(template, title="Search", results=results, previews=previews)


def render_duplicates_report(
    sources: Mapping[str, PreviewSource],
    groups: Groups,
    template: str = "report",
    limit: int | None = None,
) -> str:
    """`limit` applies to the groups and to the pairs that both stay, but not to the summary."""
    return render_template(
        template,
        title="Duplicates",
        summary=summaries.summarize_groups(groups),
        groups=groups[:limit],
        retained_pairs=groups.retained_pairs[:limit],
        previews=_fetch_group_previews(sources, groups[:limit]),
    )


def render_template(template: str, **values: Any) -> str:
    return get_environment().get_template(f"{template}.html").render(values)
