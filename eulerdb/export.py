"""Writing a collection's originals to files."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from eulerdb.engine.originals import fetch_original, read_verified_bytes
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import DamageError, Error, NotFoundError
from eulerdb.ingest.files import PathName, describe_error, to_file_key
from eulerdb.ingest.report import Failure
from eulerdb.media.detect import detect_format, has_image_extension
from eulerdb.store.contents import Original

_MAX_NAME_BYTES = 240
_MAX_DEPTH = 30
_INVALID_CHARACTERS = re.compile(
    r'[\0\\:*?"<>|]' if os.name == "nt" else "[\0\ud800-\udc7f\udd00-\udfff]"
)


@dataclass
class ExportReport:
    """The outcome of `Collection.export`.

    Attributes:
        files: The path of each key's file.
        unchanged: The number of those files that already existed with the same bytes.
        failed: The keys that could not be written, each with the reason.

    Example:
        >>> photos.export("~/recovered").files["sku-17"]
    """

    files: dict[str, str] = field(default_factory=dict)
    unchanged: int = 0
    failed: list[Failure] = field(default_factory=list)

    def __str__(self) -> str:
        written = len(self.files) - self.unchanged
        return f"{written} written, {self.unchanged} already present, {len(self.failed)} failed"

    def to_json(self) -> dict[str, Any]:
        """Return the report as a dict of JSON values, as `eulerdb export --json` prints it.

        Example:
            >>> json.dumps(photos.export("~/recovered").to_json())
        """
        return {
            "written": len(self.files) - self.unchanged,
            "unchanged": self.unchanged,
            "files": self.files,
            "failed": [failure._asdict() for failure in self.failed],
        }


def export_originals(
    runner: TransactionRunner,
    directory: PathName,
    keys: list[str],
    progress: Callable[[int, int], object],
) -> ExportReport:
    """Keys that are paths keep their directories, relative to their common ancestor."""
    runner.run_read(lambda _, schema: runner.get_image_features(schema.features))
    root, report = Path(os.path.realpath(to_file_key(directory))), ExportReport()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"{root}: {describe_error(error)}") from error
    directories = {os.path.dirname(os.path.normpath(key)) for key in keys if os.path.isabs(key)}
    common_depth = (
        len(os.path.commonpath(list(directories)).rstrip(os.sep).split(os.sep))
        if directories
        else 0
    )
    for done_count, key in enumerate(dict.fromkeys(keys), 1):
        try:
            original = fetch_original(runner, key)
            parts = os.path.normpath(key).split(os.sep)[common_depth if os.path.isabs(key) else 0 :]
            data = read_verified_bytes(original)
            path, existed = _write_file(root, _sanitize_parts(parts, original, data), data)
            report.files[key] = str(path)
            report.unchanged += existed
        except (OSError, NotFoundError, DamageError) as error:
            report.failed.append(Failure(key, describe_error(error)))
        progress(done_count, len(keys))
    return report


def _sanitize_parts(parts: list[str], original: Original, data: bytes) -> list[str]:
    names = [_INVALID_CHARACTERS.sub("_", part) for part in parts if part.strip(". ")] or [
        original.digest.hex()
    ]
    if original.path != original.key and not has_image_extension(names[-1]):
        names[-1] += "." + detect_format(data).extensions.split()[0]
    return [_truncate_name(name) for name in names[-_MAX_DEPTH:]]


def _truncate_name(name: str) -> str:
    if len(os.fsencode(name)) <= _MAX_NAME_BYTES:
        return name
    return f"{name[:40]}…{name[-12:]}"


def _write_file(root: Path, parts: list[str], data: bytes) -> tuple[Path, bool]:
    """Return the path, and whether the file existed. Symbolic links in `root` are not followed."""
    directory = root
    for part in parts[:-1]:
        directory = next(
            path
            for path in _iter_numbered_paths(directory / part)
            if not path.is_symlink() and (path.is_dir() or not path.exists())
        )
        directory.mkdir(exist_ok=True)
    for path in _iter_numbered_paths(directory / parts[-1]):
        try:
            file = path.open("xb")
        except FileExistsError:
            is_regular = path.is_file() and not path.is_symlink()
            if is_regular and path.stat().st_size == len(data) and path.read_bytes() == data:
                return path, True
            continue
        try:
            with file:
                file.write(data)
        except BaseException:
            path.unlink()
            raise
        break
    return path, False


def _iter_numbered_paths(path: Path) -> Iterator[Path]:
    yield path
    for suffix_number in count(2):
        yield path.with_name(f"{path.stem} ({suffix_number}){path.suffix}")
