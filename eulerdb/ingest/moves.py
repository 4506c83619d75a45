"""Detecting moved files, so that each row follows its image.

A row is *vacated* if its path is missing or has other bytes. A *location* is a file whose path has
no row with its bytes. A move pairs a vacated row with a location of the same digest. All moves of
an ingest are planned together and committed in one transaction, before any vacated row is
replaced, so that neither a cycle nor an interruption loses a row.
"""

import hashlib
import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import ImageError
from eulerdb.ingest.files import File, Walker, read_file, stat_file
from eulerdb.ingest.missing import DevicePairs, find_reason_to_keep, is_on_device
from eulerdb.media.detect import has_image_extension
from eulerdb.store import origins
from eulerdb.store.origins import FileRow


class Location(NamedTuple):
    file: File
    digest: bytes


class Move(NamedTuple):
    row: FileRow
    destination: File


class MovePlan(NamedTuple):
    """`links` has (link, target) where the path of a row is a symbolic link to a new file."""

    moves: list[Move]
    links: list[tuple[str, str]]


def may_have_moved(row: FileRow) -> bool:
    """Return whether the path of `row` is missing, changed or a link. Reads no file."""
    return not _is_unchanged(row) or os.path.realpath(row.path) != row.path


def plan_moves(
    runner: TransactionRunner,
    requested: Sequence[Location],
    walker: Walker,
    device_pairs: DevicePairs,
) -> MovePlan:
    """Find the rows that moved to the `requested` locations, and the rows that those displace."""
    rows, locations = _collect_related(runner, requested)
    requested_paths = {location.file.path for location in requested}
    destinations = {
        path: location
        for path, location in sorted(locations.items())
        if path not in rows or rows[path].digest != location.digest
    }
    vacated_rows = [
        row
        for path, row in sorted(rows.items())
        if path in destinations or not os.path.isfile(path)
    ]

    # Equal inodes prove a rename only within one mounted file system: a cloned disk has the same
    # inodes, and can get the same device number. So the devices are compared as they are mounted.
    moves = _pair_rows(
        vacated_rows,
        destinations,
        lambda path, inode: inode,
        lambda row, file: is_on_device(row.path, file.device),
    )
    moved_ids = {move.row.id for move in moves}
    remaining_rows = [
        row
        for row in vacated_rows
        if row.id not in moved_ids
        and (row.path in requested_paths or walker.is_under_root(row.path))
        and (row.path in destinations or not find_reason_to_keep(row, walker, device_pairs))
    ]
    # Among identical files, the longest common end of the paths decides, then their order.
    for component_count in (3, 2, 1, 0):
        moves += _pair_rows(remaining_rows, destinations, partial(_get_suffix, component_count))
        moved_ids = {move.row.id for move in moves}
        remaining_rows = [row for row in remaining_rows if row.id not in moved_ids]

    source_paths = {move.row.path for move in moves}
    destination_paths = {move.destination.path for move in moves}
    moves = [
        move
        for move in moves
        if move.row.path in destination_paths
        or move.destination.path in source_paths
        or move.row.path not in locations
        or not _is_backup_before_edit(move, locations[move.row.path].file)
    ]
    new_paths = {os.path.realpath(path): path for path in destinations if not os.path.islink(path)}
    links = [
        (path, target)
        for path in rows.keys() - source_paths
        if (real_path := os.path.realpath(path)) != path
        and (target := new_paths.get(real_path))
        and target not in rows
        and locations[target].digest == rows[path].digest
    ]
    return MovePlan(moves, sorted(links))


def _collect_related(
    runner: TransactionRunner, requested: Sequence[Location]
) -> tuple[dict[str, FileRow], dict[str, Location]]:
    """Return, by path, the rows that share a path or digest with a location, and the locations.

    An ingest may name only a part of a chain of renames. So the changed file of such a row is a
    location too, and so is a file in the directory of a displaced row that has the row's inode.
    """
    rows, locations = dict[str, FileRow](), dict[str, Location]()
    inodes, list_inodes = set[tuple[int | None, bytes]](), cache(_list_inodes)
    pending = {location.file.path: location for location in requested}
    while pending:
        locations |= pending
        inodes |= {(location.file.inode, location.digest) for location in pending.values()}
        digests = list({location.digest for location in pending.values()})
        related_rows = runner.run_read(partial(origins.find_rows_by_path, paths=list(pending)))
        related_rows += runner.run_read(partial(origins.find_rows_by_digest, digests=digests))
        rows |= {row.path: row for row in related_rows}
        pending = {}
        for row in {row.id: row for row in related_rows}.values():
            if row.path not in locations:
                if not _is_unchanged(row) and (location := _hash_file(row.path)):
                    pending[row.path] = location
            elif locations[row.path].digest != row.digest and (row.inode, row.digest) not in inodes:
                path = list_inodes(os.path.dirname(row.path)).get(row.inode)
                location = _hash_file(path) if path and path not in locations else None
                if location and location.digest == row.digest:
                    pending[location.file.path] = location
    return rows, locations


def _pair_rows(
    rows: Iterable[FileRow],
    destinations: dict[str, Location],
    get_match_key: Callable[[str, int | None], Hashable],
    is_allowed: Callable[[FileRow, File], bool] = lambda row, file: True,
) -> list[Move]:
    """Pair by digest and `get_match_key(path, inode)`. Removes the paired from `destinations`."""
    candidates = defaultdict[Hashable, deque[File]](deque)
    # A file takes precedence over a symbolic link to it.
    for file, digest in sorted(destinations.values(), key=_is_link):
        candidates[digest, get_match_key(file.path, file.inode)].append(file)
    moves = []
    for row in rows:
        files = candidates[row.digest, get_match_key(row.path, row.inode)]
        if match := next((file for file in files if is_allowed(row, file)), None):
            files.remove(match)
            del destinations[match.path]
            moves.append(Move(row, match))
    return moves


def _is_backup_before_edit(move: Move, current: File) -> bool:
    """Return whether `current`, the file at the row's path, is an edit of the row's image."""
    row, destination = move
    if destination.path.startswith(row.path) and not has_image_extension(destination.path):
        return True  # an editor renamed the original, as to a.jpg~ or a.jpg_original
    if destination.inode == row.inode:
        return False
    # A rename within one device would have kept the inode.
    return current.inode == row.inode or destination.device == current.device


def _get_suffix(component_count: int, path: str, inode: int | None) -> tuple[str, ...]:
    return tuple(path.split(os.sep)[::-1][:component_count])


def _is_link(location: Location) -> bool:
    return os.path.islink(location.file.path)


def _is_unchanged(row: FileRow) -> bool:
    with suppress(OSError):
        return stat_file(row.path).stamp == row.stamp
    return False


def _hash_file(path: str) -> Location | None:
    with suppress(OSError, ImageError):
        file, data = read_file(stat_file(path))
        return Location(file, hashlib.sha256(data).digest())
    return None


def _list_inodes(directory: str) -> Mapping[int | None, str]:
    with suppress(OSError), os.scandir(directory) as entries:
        return {
            entry.inode() % 2**63: entry.path
            for entry in entries
            if has_image_extension(entry.name)
        }
    return {}
