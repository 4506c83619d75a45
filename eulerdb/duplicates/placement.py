"""Which of several interchangeable files is the best placed to keep."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from eulerdb.errors import InputError
from eulerdb.ingest.exclusions import classify_location
from eulerdb.ingest.files import PathName, to_file_key

# What file managers and browsers add to a second file of the same name, in common languages.
_COPY_NAME = re.compile(
    r"(?<![^\W_])(copy|kopie|kopia|copie|copia|cópia|копия|duplicate)(?![^\W\d_])"
    r"|コピー|副本|conflict|\(\d+\)$|~\d*$",
    re.IGNORECASE,
)
_TRANSIENT_DIRECTORY = re.compile(
    r"downloads?|desktop|te?mp|\.?cache|old|sent|exports?|.*back ?ups?.*|whatsapp.*|telegram.*",
    re.IGNORECASE,
)
_REASONS = {
    "system_directory": "It is not in a trash, snapshot or cache directory.",
    "lacks_file": "It is a file, not only a row of the database.",
    "is_symlink": "It is not a symbolic link.",
    "preference": "It is in a preferred directory.",
    "copy_name_count": "The paths of the others look more like those of copies.",
    "transient_count": "The others are in directories for downloads, backups or temporary files.",
    "name_length": "Of the best-placed files, it has the shortest name.",
    "key_length": "Of the best-placed files, it has the shortest path.",
}


class Placement(NamedTuple):
    """The lowest is the best. The first field that differs decides."""

    system_directory: str  # the kind that the file lies in, such as "trash", or else empty
    lacks_file: bool
    is_symlink: bool
    preference: int
    copy_name_count: int
    transient_count: int
    name_length: int
    key_length: int
    key: str


def parse_preferences(prefer: PathName | Iterable[PathName]) -> list[str]:
    """Return the real path of each directory, with a final separator."""
    is_single = isinstance(prefer, str | os.PathLike) or not isinstance(prefer, Iterable)
    directories = [to_file_key(path) for path in ([prefer] if is_single else prefer)]  # type: ignore[arg-type,union-attr]
    for directory in directories:
        if not os.path.isdir(directory):
            raise InputError(f"prefer takes directories, and {directory!r} is not one")
    return [os.path.join(os.path.realpath(directory), "") for directory in directories]


def compute_placement(key: str, path: str | None, preferred_directories: list[str]) -> Placement:
    real_path = os.path.realpath(path) if path else ""
    *directories, name = (path or key).split(os.sep)
    preference = next(
        (
            index
            for index, prefix in enumerate(preferred_directories)
            if real_path.startswith(prefix)
        ),
        len(preferred_directories),
    )
    stem = os.path.splitext(name)[0]
    return Placement(
        system_directory=(path and (classify_location(path) or classify_location(real_path))) or "",
        lacks_file=path is None,
        is_symlink=bool(path and os.path.islink(path)),
        preference=preference,
        copy_name_count=sum(bool(_COPY_NAME.search(part)) for part in (*directories, stem)),
        transient_count=sum(bool(_TRANSIENT_DIRECTORY.fullmatch(part)) for part in directories),
        name_length=len(stem),
        key_length=len(key),
        key=key,
    )


def explain_placement(best: Placement, second_best: Placement) -> str:
    for field, reason in _REASONS.items():
        if getattr(best, field) != getattr(second_best, field):
            return reason
    return "Of the best-placed files, it is the first in order."
