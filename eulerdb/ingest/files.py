"""Walking directories, and reading the files that they contain."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from eulerdb.errors import InputError
from eulerdb.ingest.exclusions import (
    classify_directory,
    compile_globs,
    is_quarantine,
    is_trashed_name,
)
from eulerdb.ingest.report import Failure, SkippedFile
from eulerdb.media.detect import has_image_extension
from eulerdb.media.sources import read_image_bytes
from eulerdb.store.origins import FileIdentity

PathName = str | os.PathLike[str]

TIMESTAMP_RESOLUTION_NS = 12_000_000  # of the kernel clock that sets file times
_FAT_RESOLUTION_NS = 2_000_000_000


class File(NamedTuple):
    """The status of a file. `device` is its directory's, which differs for a symbolic link."""

    path: str
    size: int
    stamp: int | None
    inode: int
    device: int
    changed_ns: int
    stat_time_ns: int
    is_named: bool  # by the user, so it must be an image

    @classmethod
    def from_status(cls, path: str, status: os.stat_result, device: int, is_named: bool) -> File:
        # A program can restore st_mtime, but not st_ctime.
        fields = ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
        stamp = int.from_bytes(hashlib.blake2b(fields, digest_size=8).digest(), signed=True)
        inode, now = status.st_ino % 2**63, time.time_ns()
        return cls(path, status.st_size, stamp, inode, device, status.st_ctime_ns, now, is_named)

    @property
    def identity(self) -> FileIdentity:
        return FileIdentity(self.stamp, self.inode, self.device, self.stat_time_ns)


def get_device(directory: str) -> int:
    """Return `st_dev`, reduced to the range of a bigint."""
    return os.stat(directory).st_dev % 2**63


def stat_file(path: str) -> File:
    return File.from_status(path, os.stat(path), get_device(os.path.dirname(path)), is_named=True)


def read_file(file: File) -> tuple[File, bytes]:
    """Return `file`, without its stamp if a later write could leave that equal, and its bytes."""
    age_ns = time.time_ns() - file.changed_ns
    if file.changed_ns % 10**7 == 0 and abs(age_ns) < _FAT_RESOLUTION_NS:
        file = file._replace(stamp=None)
    elif 0 <= age_ns < TIMESTAMP_RESOLUTION_NS:
        time.sleep((TIMESTAMP_RESOLUTION_NS - age_ns) / 1e9)
    return file, read_image_bytes(file.path)


def to_file_key(path: PathName) -> str:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"expected the path of a file or directory, not {path!r:.60}")
    path = os.path.expanduser(os.fsdecode(path))
    plain = os.path.abspath(path)
    if ".." not in path.split(os.sep):
        return plain
    # After a symbolic link, ".." leads to the parent of its target.
    real = os.path.realpath(path)
    return plain if os.path.realpath(plain) == real else real


def describe_error(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


class Walker:
    """Follows symbolic links last, and enters each directory once, by the first path found."""

    def __init__(self, exclude: str | Iterable[str] = ()) -> None:
        self.roots: set[str] = set()  # the directories that were named
        self._exclude_regexes = compile_globs(exclude)
        self._entered: set[tuple[int, int]] = set()

    def walk(self, paths: Iterable[str]) -> Iterator[File | Failure | SkippedFile]:
        named_paths = dict.fromkeys(paths)
        stack, links = list(reversed(named_paths)), list[str]()
        get_cached_device = lru_cache(64)(get_device)
        while stack or links:
            path = (stack or links).pop()
            is_named = path in named_paths
            if self._exclude_regexes and self._matches_glob(path):
                is_directory = os.path.isdir(path)
                yield SkippedFile(os.path.join(path, "") if is_directory else path, "excluded")
                continue
            try:
                status = os.stat(path)
                directory, _, name = path.rpartition(os.sep)
                if stat.S_ISDIR(status.st_mode):
                    if is_named and not is_quarantine(path):  # `Pictures/*` names it too
                        self.roots.add(path)
                    elif reason := classify_directory(path):
                        yield SkippedFile(os.path.join(path, ""), reason)
                        continue
                    for entry in self._list_once(path, status):
                        if entry.path not in named_paths:
                            (links if entry.is_symlink() else stack).append(entry.path)
                elif not stat.S_ISREG(status.st_mode):
                    raise OSError(None, "not a regular file")
                elif not is_named and is_trashed_name(name):
                    yield SkippedFile(path, "trash")
                else:
                    device = get_cached_device(directory + os.sep)
                    yield File.from_status(path, status, device, is_named)
            except (OSError, ValueError) as error:
                has_errno = getattr(error, "errno", None) is not None
                if (
                    is_named
                    or (has_errno and has_image_extension(path))
                    or isinstance(error, PermissionError)
                    or os.path.isdir(path)
                ):
                    yield Failure(path, describe_error(error))
                else:
                    yield SkippedFile(path, "not an image")

    def is_under_root(self, path: str) -> bool:
        return not self.roots.isdisjoint(iter_parents(path))

    def is_excluded(self, path: str) -> bool:
        """Return whether a glob matches `path`, or a directory between it and its root."""
        for ancestor in (path, *iter_parents(path)):
            if ancestor in self.roots:
                break
            if self._matches_glob(ancestor):
                return True
        return False

    def _matches_glob(self, path: str) -> bool:
        return any(regex.match(path) for regex in self._exclude_regexes)

    def _list_once(self, directory: str, status: os.stat_result) -> list[os.DirEntry[str]]:
        if (status.st_dev, status.st_ino) in self._entered:
            return []
        self._entered.add((status.st_dev, status.st_ino))
        with os.scandir(directory) as entries:
            return sorted(entries, key=lambda entry: entry.name, reverse=True)


def iter_parents(path: str) -> Iterator[str]:
    """Yield the ancestors of `path`, nearest first."""
    while (parent := os.path.dirname(path)) != path:
        yield parent
        path = parent
