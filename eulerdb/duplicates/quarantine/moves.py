"""Moving one file so that a complete copy exists at every moment, and nothing is overwritten.

1. The destination becomes a hard link to the source or, across devices, a verified copy of it.
2. The source is renamed to a private name. From here on, no program can open or replace it.
3. The renamed source is hashed, and the caller's condition is checked.
4. The private name is unlinked.

A file system without hard links omits step 1, and renames the file to the destination in step 4.
"""

import errno
import hashlib
import io
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from eulerdb.ingest.exclusions import TEMPORARY_PREFIX
from eulerdb.ingest.files import describe_error

_NO_HARD_LINKS = {errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}
SOURCE_CHANGED = "It has changed since it was compared."


class MoveError(Exception):
    """A file must not be moved. The message is a sentence for the report."""


class Move(NamedTuple):
    """`id` makes the temporary names unique. A copy gets `mode` and `times_ns` (atime, mtime)."""

    source: str
    destination: str
    id: str
    sha256: str
    mode: int
    times_ns: tuple[int, int]

    @property
    def detached_path(self) -> str:
        return os.path.join(os.path.dirname(self.source), f"{TEMPORARY_PREFIX}{self.id}.source")

    @property
    def partial_path(self) -> str:
        return os.path.join(os.path.dirname(self.destination), f"{TEMPORARY_PREFIX}{self.id}.copy")


def describe_failure(error: Exception) -> str:
    return (
        f"It cannot be moved: {describe_error(error)}."
        if isinstance(error, OSError)
        else str(error)
    )


def open_file(path: str) -> io.BufferedReader:
    """Open for reading, without following a symbolic link or waiting for a pipe's writer."""
    extra_flags = os.O_NOFOLLOW | os.O_NONBLOCK
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | extra_flags))


def compute_sha256(path: str) -> str | None:
    """Return None if `path` is missing or is not a regular file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG(os.lstat(path).st_mode):
            with open_file(path) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def sync_directory(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def create_directories(directory: str, mode: int = 0o777) -> None:
    """Create `directory` and its missing ancestors durably. `mode` applies to the last."""
    if not os.path.isdir(directory):
        create_directories(parent := os.path.dirname(directory))
        with suppress(FileExistsError):
            os.mkdir(directory, mode)
        sync_directory(parent)


def remove_empty_parents(path: str, root: str) -> None:
    with suppress(OSError):
        while (path := os.path.dirname(path)) != root:
            os.rmdir(path)


def move_file(move: Move, check_condition: Callable[[], object] = lambda: None) -> None:
    """Move the file, or roll back and raise. `check_condition` raises to cancel the move."""
    create_directories(os.path.dirname(move.destination))
    has_destination = False
    try:
        has_destination = _link_or_copy(move)
        sync_directory(os.path.dirname(move.destination))
        os.rename(move.source, move.detached_path)
        if compute_sha256(move.detached_path) != move.sha256:
            raise MoveError(SOURCE_CHANGED)
        check_condition()
        if not has_destination:
            _rename_exclusively(move.detached_path, move.destination)
    except BaseException:
        remove_temporary_files(move)
        # If the source is unreachable, the destination may be the only copy.
        if (
            has_destination
            and os.path.lexists(move.source)
            and (
                is_hard_link(move.source, move.destination)
                or compute_sha256(move.destination) == move.sha256
            )
        ):
            os.unlink(move.destination)
        raise
    if has_destination:
        os.unlink(move.detached_path)
    sync_directory(os.path.dirname(move.source))


def remove_temporary_files(move: Move) -> None:
    """Give an interrupted move's source its name back, and remove its partial copy."""
    if os.path.lexists(move.partial_path):
        os.unlink(move.partial_path)
    if not os.path.lexists(move.detached_path):
        return
    if not os.path.lexists(move.source):
        _rename_exclusively(move.detached_path, move.source)
    elif is_hard_link(move.detached_path, move.source):
        os.unlink(move.detached_path)
    elif compute_sha256(move.detached_path) == move.sha256 == compute_sha256(move.destination):
        os.unlink(move.detached_path)
        raise MoveError(f"It is at {move.destination}, and a new file is at its path.")
    else:
        raise MoveError(f"It is at {move.detached_path}, because a new file is at its path.")


def is_hard_link(path: str, other_path: str) -> bool:
    """Return whether both paths exist, as two links to one inode."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status = os.lstat(path)
        return status.st_nlink > 1 and os.path.samestat(status, os.lstat(other_path))
    return False


def set_attributes(path: str, move: Move) -> None:
    """Set the mode and the times, as far as the file system supports them."""
    with suppress(OSError):
        if os.stat(path).st_mode & 0o777 != move.mode:
            os.chmod(path, move.mode)
    with suppress(OSError):
        os.utime(path, ns=move.times_ns)


def _link_or_copy(move: Move) -> bool:
    """Create the destination. Return False if it is on the same device, without hard links."""
    try:
        os.link(move.source, move.destination, follow_symlinks=False)
    except OSError as error:
        if error.errno in _NO_HARD_LINKS:
            if os.stat(move.source).st_dev == os.stat(os.path.dirname(move.destination)).st_dev:
                return False
        elif error.errno != errno.EXDEV:
            raise
        _copy_file(move)
    return True


def _copy_file(move: Move) -> None:
    descriptor = os.open(move.partial_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with open(descriptor, "wb") as copy, open_file(move.source) as source:
        shutil.copyfileobj(source, copy)
        copy.flush()
        if compute_sha256(move.partial_path) != move.sha256:
            raise MoveError(SOURCE_CHANGED)
        status = os.fstat(source.fileno())
        with suppress(OSError):
            os.fchown(descriptor, status.st_uid, status.st_gid)
        with suppress(OSError):
            shutil.copystat(move.source, move.partial_path)  # for the extended attributes
        set_attributes(move.partial_path, move)
        os.fsync(descriptor)
    _rename_exclusively(move.partial_path, move.destination)


def _rename_exclusively(temporary_path: str, path: str) -> None:
    """Rename within one file system. Raise `FileExistsError` if `path` exists."""
    try:
        os.link(temporary_path, path, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        os.rename(temporary_path, path)
        sync_directory(os.path.dirname(path))
    else:
        sync_directory(os.path.dirname(path))
        os.unlink(temporary_path)
