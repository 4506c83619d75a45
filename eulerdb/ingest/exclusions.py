"""Paths that a directory walk skips: system directories, and the user's glob patterns."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from eulerdb.errors import InputError
from eulerdb.ingest.report import SkipReason

# Regular expressions for the last components of a directory's path. Names that a user could also
# choose, such as "Trash" or "thumbnails", match only below their system's parent directory.
_TRASH = (
    r"\$RECYCLE\.BIN|(?-i:RECYCLE[RD])",  # Windows
    r"\.Trash(es|-\d+)?|Network Trash Folder",  # macOS, freedesktop.org volumes, AFP
    r"\.local/share/Trash",  # freedesktop.org
    r"#recycle|\.?@Recycle|\.recycle(bin)?",  # Synology, QNAP, Samba
    r"\.stversions|\.sync/Archive|\.dropbox\.cache|files_trashbin",  # file synchronization
    r"\.dtrash|\.globalTrash",  # digiKam, Android galleries
)
_SNAPSHOTS = (
    r"[.~#]snapshot|@Recently-Snapshot|@sharesnap",  # NetApp, Synology, QNAP
    r"\.zfs|\.snapshots|timeshift(-btrfs)?/snapshots",  # ZFS, snapper, Timeshift
    r"Backups\.backupdb|\.MobileBackups|\.timemachine|\.DocumentRevisions-V100",  # macOS
    r"System Volume Information",  # Windows
)
_CACHES = (
    r"@eaDir|\.?@__thumb|\.wdmc",  # Synology, QNAP, Western Digital
    r"\.thumbnails|\.cache/thumbnails|\.sh_thumbnails",  # freedesktop.org, Android
    r"\.AppleDouble|\.Spotlight-V100|\.fseventsd|\.TemporaryItems",  # macOS
    r"[^/]+\.photoslibrary/resources/derivatives|[^/]+\.lrdata",  # Apple Photos, Lightroom
    r"AppData/Local/Microsoft/Windows/Explorer",  # Windows
)
_SYSTEM_DIRECTORIES: dict[SkipReason, re.Pattern[str]] = {
    "trash": re.compile(rf"(^|/)({'|'.join(_TRASH)})\Z", re.I),
    "snapshot": re.compile(rf"(^|/)({'|'.join(_SNAPSHOTS)})\Z", re.I),
    "cache": re.compile(rf"(^|/)({'|'.join(_CACHES)})\Z", re.I),
}
QUARANTINE_MANIFEST = "eulerdb-quarantine.jsonl"  # also marks its directory as a quarantine
TEMPORARY_PREFIX = ".eulerdb-moving-"  # of a file on its way into or out of a quarantine
# Android renames a deleted file in its directory.
_TRASHED_FILE = re.compile(rf"\.trashed-\d+-|{re.escape(TEMPORARY_PREFIX)}")


def is_quarantine(directory: str) -> bool:
    return os.path.lexists(os.path.join(directory, QUARANTINE_MANIFEST))


def classify_directory(path: str) -> SkipReason | None:
    """Return the kind of system directory that `path` itself is, or None."""
    if is_quarantine(path):
        return "quarantine"
    path = path.replace(os.sep, "/")
    return next((kind for kind, regex in _SYSTEM_DIRECTORIES.items() if regex.search(path)), None)


def is_trashed_name(name: str) -> bool:
    return name.startswith(".") and _TRASHED_FILE.match(name) is not None


def classify_location(path: str) -> SkipReason | None:
    """Return the kind of system directory that the file `path` lies in, or None.

    The system or the user empties each kind without looking at its files.
    """
    if is_trashed_name(os.path.basename(path)):
        return "trash"
    kinds = (classify_directory(str(parent)) for parent in PurePath(path).parents)
    return next(filter(None, kinds), None)


def compile_globs(exclude: str | Iterable[str]) -> list[re.Pattern[str]]:
    """Compile each glob for absolute paths. A relative glob matches a path's last components."""
    is_single = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    regexes = []
    for pattern in [exclude] if is_single else exclude:
        if not isinstance(pattern, str | os.PathLike) or not os.fspath(pattern):
            raise InputError(f"exclude takes glob patterns that are not empty, not {pattern!r:.60}")
        expanded = os.path.expanduser(pattern)
        if expanded.startswith(("./", "../")):
            expanded = os.path.join(glob.escape(os.getcwd()), expanded)
        anchored = os.path.join("**", os.path.normpath(expanded))
        regexes.append(re.compile(glob.translate(anchored, recursive=True, include_hidden=True)))
    return regexes
