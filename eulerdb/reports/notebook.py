"""Results in a notebook, which may display them after the database is closed."""

from collections.abc import Iterable, Mapping

from eulerdb.duplicates.results import Groups
from eulerdb.errors import Error
from eulerdb.reports import html
from eulerdb.search.results import Hits
from eulerdb.store.contents import Preview

_MAX_RESULTS = 50


class _OptionalPreviews:
    """Returns no previews, instead of raising, if the source is unavailable."""

    def __init__(self, source: html.PreviewSource) -> None:
        self._source = source

    def previews(self, keys: Iterable[str]) -> dict[str, Preview]:
        try:
            return self._source.previews(keys)
        except Error:
            return {}


def render_hits(source: html.PreviewSource, hits: Hits) -> str:
    result = html.QueryResult("", Hits.from_list(hits[:_MAX_RESULTS]))
    return html.render_search_report(
        _OptionalPreviews(source), [result], "results"
    ) + _render_omitted_count(len(hits))


def render_groups(sources: Mapping[str, html.PreviewSource], groups: Groups) -> str:
    optional_sources = {name: _OptionalPreviews(source) for name, source in sources.items()}
    return html.render_duplicates_report(
        optional_sources, groups, "results", _MAX_RESULTS
    ) + _render_omitted_count(len(groups))


def _render_omitted_count(count: int) -> str:
    return f"<p>… and {count - _MAX_RESULTS:,} more</p>" if count > _MAX_RESULTS else ""
