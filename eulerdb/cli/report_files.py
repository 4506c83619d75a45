"""Writing the files of `--html` and `--csv`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from eulerdb.cli import output
from eulerdb.errors import Error, ImageError, InputError
lazy from eulerdb import Collection, Groups, create_thumbnail
lazy from eulerdb.reports import comparison, html, tables
lazy from eulerdb.reports.html import QueryResult


class ReportFiles:
    """Validates the paths before any work starts: only an earlier report may be overwritten."""

    def __init__(self, html_path: str | None, csv_path: str | None) -> None:
        self._html_path, self._csv_path = html_path, csv_path
        for path in filter(None, (html_path, csv_path)):
            _validate_output_path(path)

    def write_results(
        self, photos: Collection, results: Sequence[QueryResult], is_stored: bool = False
    ) -> None:
        if self._html_path:
            with_thumbnails = [
                result._replace(thumbnail=_get_thumbnail(photos, result.query, is_stored))
                for result in results
            ]
            _write_report(self._html_path, html.render_search_report(photos, with_thumbnails))
        if self._csv_path:
            _write_report(self._csv_path, tables.format_search_csv(results))

    def write_groups(self, sources: Mapping[str, Collection], groups: Groups) -> None:
        if self._html_path:
            _write_report(self._html_path, html.render_duplicates_report(sources, groups))
        if self._csv_path:
            _write_report(self._csv_path, tables.format_duplicates_csv(groups))

    def write_pair(self, pair: comparison.ImagePair) -> None:
        if self._html_path:
            _write_report(self._html_path, comparison.render_comparison_report(pair))


def _get_thumbnail(photos: Collection, query: str, is_stored: bool) -> bytes | None:
    if is_stored:
        return next((preview.thumbnail for preview in photos.previews([query]).values()), None)
    with suppress(ImageError):
        return create_thumbnail(query)
    return None


def _validate_output_path(path: str) -> None:
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
        raise InputError(f"{path}: a report needs a file name in an existing directory")
    with suppress(OSError):  # writing will name the cause
        if os.path.isfile(path):
            with open(path, "rb") as file:
                head = file.read(200).decode(errors="replace")
            if head and not head.startswith((html.SIGNATURE, *tables.SIGNATURES)):
                raise InputError(f"{path} exists and is not an eulerdb report: choose another name")


def _write_report(path: str, text: str) -> None:
    try:
        with open(path, "w", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from error
    output.print_status(f"Wrote {path}")
