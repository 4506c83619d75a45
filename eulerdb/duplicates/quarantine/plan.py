"""Which removable members can be moved, and to where. Nothing here writes."""

import filecmp
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import PurePath
from typing import NamedTuple

from eulerdb.duplicates.quarantine.moves import MoveError, describe_failure
from eulerdb.duplicates.quarantine.results import MovedFile, QuarantineReport, UnmovedFile
from eulerdb.duplicates.results import Group, Member
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import InputError
from eulerdb.ingest.exclusions import classify_directory, is_quarantine
from eulerdb.ingest.files import PathName, describe_error, iter_parents, to_file_key
from eulerdb.store import origins

_SIDECAR_EXTENSIONS = (
    *(".xmp", ".aae", ".pp3", ".dop", ".on1", ".arp", ".acr"),  # edits, ratings and keywords
    *(".mov", ".mp4", ".wav"),  # the video of a Live Photo, or a voice memo
    *(".json", ".supplemental-metadata.json", ".xml", ".txt"),  # exported metadata, or labels
)
_LIBRARY_SUFFIXES = (".photoslibrary", ".photolibrary", ".aplibrary", ".cocatalog")
_SYSTEM_ENTRIES = {"lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"}


class PlannedMove(NamedTuple):
    member: Member
    keeper: Member
    relative_path: str


class DestinationAllocator:
    """Finds unused paths in the quarantine. `reserved` are those of the manifest's entries."""

    def __init__(self, directory: str, reserved: Iterable[str]) -> None:
        self._directory, self._reserved = directory, set(reserved)

    def allocate_path(self, relative_path: str) -> str:
        """Return `relative_path` if it is unused, and otherwise the same below `collision-N`."""
        candidate, numbers = relative_path, count(1)
        while not self._is_unused(candidate):
            candidate = os.path.join(f"collision-{next(numbers)}", relative_path)
        self._reserved.add(candidate)
        return candidate

    def _is_unused(self, relative_path: str) -> bool:
        path = os.path.join(self._directory, relative_path)
        parents = (PurePath(self._directory, part) for part in PurePath(relative_path).parents[:-1])
        return not (
            relative_path in self._reserved
            or os.path.lexists(path)
            or any(
                os.path.islink(parent) or (os.path.exists(parent) and not os.path.isdir(parent))
                for parent in parents
            )
        )


class CollectionFiles:
    """The collection's files whose keys are their paths."""

    def __init__(self, runner: TransactionRunner) -> None:
        rows = runner.run_read(partial(origins.find_rows_under, prefix=os.sep))
        resolve_directory = cache(os.path.realpath)
        self.real_path_counts = Counter(
            os.path.realpath(row.path)
            if os.path.islink(row.path)
            else os.path.join(resolve_directory(directory), name)
            for row in rows
            for directory, name in [os.path.split(row.path)]
        )
        directories = {os.path.dirname(row.path) for row in rows}
        self.common_directory = os.path.commonpath(directories or [os.sep])


def resolve_directory(runner: TransactionRunner, directory: PathName) -> str:
    """Check what both directions require, and return the real path of `directory`."""
    if runner.connector.is_caller_connection:
        raise InputError(
            "a quarantine cannot run on your Connection, because a rollback would not move the "
            "files back: connect with an Engine or a URL"
        )
    runner.get_image_features(runner.run_read(lambda _, schema: schema.features))
    path = to_file_key(directory)
    if "\0" in path:
        raise InputError(f"directory {path!r} contains a NUL character")
    return os.path.realpath(path)


def validate_directory(directory: str, files: CollectionFiles) -> None:
    """Users delete a quarantine whole, and ingest skips it, so it must hold nothing else."""
    prefix = os.path.join(directory, "")
    if held := next((path for path in files.real_path_counts if path.startswith(prefix)), None):
        raise InputError(
            f"{directory} holds files of the collection, such as {held}: choose a new directory"
        )
    for ancestor in (directory, *iter_parents(directory)):
        kind = classify_directory(ancestor)
        if kind and (kind, ancestor) != ("quarantine", directory):
            raise InputError(
                f"{ancestor} is a {kind} directory, which may be emptied: choose one outside it"
            )
    try:
        if not is_quarantine(directory) and set(os.listdir(directory)) - _SYSTEM_ENTRIES:
            raise InputError(
                f"{directory} is neither empty nor a quarantine: choose a new directory"
            )
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"cannot use {directory}: {describe_error(error)}") from error


def plan_moves(
    groups: Iterable[Group], files: CollectionFiles
) -> tuple[list[PlannedMove], list[UnmovedFile]]:
    planned, skipped = [], []
    for group in groups:
        keeper = group.keeper
        for member in group.members:
            if keeper is None or not member.removable:
                continue
            try:
                check_member(member, keeper)
                if files.real_path_counts[os.path.realpath(member.key)] > 1:
                    raise MoveError("A symbolic link in the collection leads to it.")
            except (MoveError, OSError) as error:
                skipped.append(UnmovedFile(member.key, describe_failure(error), failed=False))
            else:
                relative_path = os.path.relpath(member.key, files.common_directory)
                planned.append(PlannedMove(member, keeper, relative_path))
    return planned, skipped


def preview_moves(
    directory: str, planned: list[PlannedMove], skipped: list[UnmovedFile], reserved: Iterable[str]
) -> QuarantineReport:
    allocator, report = DestinationAllocator(directory, reserved), QuarantineReport(directory)
    for member, keeper, relative_path in planned:
        path = os.path.join(directory, allocator.allocate_path(relative_path))
        report.moved_files.append(MovedFile(member.key, path, keeper.key, member.bytes))
    report.skipped_files += skipped
    return report


def check_member(member: Member, keeper: Member) -> os.stat_result:
    """Return the status of the member's file, or raise `MoveError` if it must not be moved."""
    path = member.key
    if member.path != path:
        raise MoveError("Its key is not the path of a file.")
    if keeper.path is None:
        raise MoveError("The kept image is not a file.")
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        raise MoveError("It is a symbolic link.")
    if status.st_nlink > 1:
        raise MoveError("It has other hard links, so removing it would free no space.")
    for parent in iter_parents(os.path.realpath(path)):
        kind = classify_directory(parent)
        if kind == "quarantine":
            raise MoveError("It is already in a quarantine.")
        if kind in ("snapshot", "cache"):
            raise MoveError(f"It belongs to the {kind} directory {os.path.basename(parent)}.")
        if parent.lower().endswith(_LIBRARY_SUFFIXES):
            raise MoveError(f"It belongs to the application library {os.path.basename(parent)}.")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise MoveError("Its directory is read-only.")
    for extension, sidecar in _iter_sidecars(path):
        if not any(
            other_extension == extension and filecmp.cmp(sidecar, other, shallow=False)
            for other_extension, other in _iter_sidecars(keeper.path)
        ):
            name = os.path.basename(sidecar)
            raise MoveError(f"The kept file has no sidecar that is equal to {name}.")
    return status


def _iter_sidecars(path: str) -> Iterator[tuple[str, str]]:
    """Yield (extension, path) for names such as `a.xmp`, `a.jpg.xmp` and `a.MOV`."""
    for base in {path, os.path.splitext(path)[0]}:
        for extension in _SIDECAR_EXTENSIONS:
            for sidecar in (base + extension, base + extension.upper()):
                if sidecar != path and os.path.isfile(sidecar):
                    yield extension, sidecar
