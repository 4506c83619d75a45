"""The label of each item, from its directory, a CSV file or a mapping."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import islice
from typing import Any

from eulerdb.errors import Error, InputError
from eulerdb.ingest.files import PathName, to_file_key
from eulerdb.store import text
from eulerdb.usertext import read_text

Labels = PathName | Mapping[Any, Hashable]

_LABEL_HEADER = re.compile(r"labels?|class(es)?|categor(y|ies)|group")
_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200  # that decide the delimiter and the key column


def resolve_labels(keys: list[str], source: Labels | None) -> dict[str, Hashable]:
    """Return the labels by key. `source` is the `labels` of `Collection.evaluate`."""
    if source is None:
        return {key: os.path.basename(os.path.dirname(key)) for key in keys if os.sep in key}
    if isinstance(source, Mapping):
        labels = {text.normalize_key(key): label for key, label in source.items()}
        if unknown_keys := labels.keys() - set(keys):
            raise InputError(f"labels has the key {min(unknown_keys)!r}, which is not stored")
        return labels
    path = to_file_key(source)
    if not os.path.isdir(path):
        return _read_label_file(path, keys)
    root = os.path.join(path, "")
    relative_paths = {key: key.removeprefix(root) for key in keys if key.startswith(root)}
    return {
        key: name.partition(os.sep)[0] for key, name in relative_paths.items() if os.sep in name
    }


class _KeyIndex:
    """Finds the keys that a cell names: in full, relative to `directory`, or by a path suffix."""

    def __init__(self, keys: Iterable[str], directory: str) -> None:
        self._directory, self._by_basename = directory, defaultdict(list)
        for key in keys:
            path = _normalize_path(key)
            self._by_basename[path.rpartition("/")[2]].append((path, key))

    def find_keys(self, cell: str) -> list[str]:
        name = _normalize_path(cell)
        candidates = self._by_basename.get(name.rpartition("/")[2], ()) if name else ()
        absolute_path = _normalize_path(os.path.normpath(os.path.join(self._directory, name)))
        suffix = "/" + name.removeprefix("./")
        exact_matches = [key for path, key in candidates if path in (name, absolute_path)]
        return exact_matches or [key for path, key in candidates if path.endswith(suffix)]


def _read_label_file(path: str, keys: list[str]) -> dict[str, Hashable]:
    key_index = _KeyIndex(keys, os.path.dirname(path))
    rows = _read_rows(path, key_index)
    key_counts = Counter(
        column
        for row in rows[:_SAMPLE_ROWS]
        for column, cell in enumerate(row)
        if key_index.find_keys(cell)
    )
    if not key_counts:
        raise Error(f"{path}: no column holds the keys or file names of the collection")
    key_column = max(sorted(key_counts), key=key_counts.__getitem__)
    start = next(i for i, row in enumerate(rows) if key_index.find_keys(_get_cell(row, key_column)))
    headers, records = rows[:start], rows[start:]
    label_column = _find_label_column(path, headers, records, key_column)
    labels: dict[str, Hashable] = {}
    for row_number, row in enumerate(records, start + 1):
        name, label = _get_cell(row, key_column), _normalize_label(_get_cell(row, label_column))
        if not label or row in headers:
            continue
        location, matches = f"{path}, row {row_number}", key_index.find_keys(name)
        if not matches:
            raise Error(f"{location}: {name!r} is not in the collection")
        if len(matches) > 1:
            raise Error(f"{location}: {name!r} matches several keys: add its directory")
        if labels.setdefault(matches[0], label) != label:
            raise Error(f"{location}: {name!r} has a second label")
    return labels


def _read_rows(path: str, key_index: _KeyIndex) -> list[list[str]]:
    """The delimiter is the one that separates the most keys from the rest of their lines.

    `csv.Sniffer` fails on title rows, and on file names that contain another delimiter.
    """
    file = io.StringIO(read_text(path))
    sample = list(islice(file, _SAMPLE_ROWS))

    def count_keys(delimiter: str) -> tuple[int, int]:
        lines = [line.split(delimiter) for line in sample if delimiter in line]
        has_key = (any(key_index.find_keys(cell.strip('" \n')) for cell in row) for row in lines)
        return sum(has_key), len(lines)

    delimiter = max(_DELIMITERS, key=count_keys)
    file.seek(0)
    try:
        return list(csv.reader(file, delimiter=delimiter, skipinitialspace=delimiter != "\t"))
    except csv.Error as error:
        raise Error(f"{path}: {error}") from error


def _find_label_column(
    path: str, headers: list[list[str]], records: list[list[str]], key_column: int
) -> int:
    for header in reversed(headers):
        for column, cell in enumerate(header):
            if column != key_column and _LABEL_HEADER.fullmatch(_normalize_cell(cell).lower()):
                return column
    columns = {column for row in records for column, cell in enumerate(row) if cell.strip()}
    columns.discard(key_column)
    if len(columns) != 1:
        raise Error(f"{path}: which column holds the labels? Put the header `label` above it")
    return columns.pop()


def _get_cell(row: list[str], column: int) -> str:
    return _normalize_cell(row[column]) if column < len(row) else ""


def _normalize_cell(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip())


def _normalize_path(path: str) -> str:
    return _normalize_cell(path).replace("\\", "/")


def _normalize_label(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).removesuffix(".")
