"""Telling a deleted file from one whose disk is not mounted."""

import os
import stat
from contextlib import suppress

from eulerdb.ingest.files import (
    TIMESTAMP_RESOLUTION_NS,
    Walker,
    describe_error,
    get_device,
    iter_parents,
)
from eulerdb.store.origins import FileRow

# Pairs of (stored, current) device numbers of unchanged files. A mount can renumber a device.
DevicePairs = set[tuple[int | None, int]]


def find_remaining_directory(path: str) -> str:
    """Return the nearest ancestor of `path` that exists."""
    return next(filter(os.path.lexists, iter_parents(path)), path)


def is_on_device(path: str, device: int) -> bool:
    """Return whether the nearest existing ancestor of `path` is on `device`."""
    with suppress(OSError):
        return get_device(find_remaining_directory(path)) == device
    return False


def find_reason_to_keep(row: FileRow, walker: Walker, device_pairs: DevicePairs) -> str | None:
    """Return why the missing file of `row` may still exist, or None if it was deleted."""
    if walker.is_excluded(row.path):
        return "the path is excluded"
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISLNK(os.lstat(row.path).st_mode):
                return "it is a broken symbolic link, whose target may be on an unmounted disk"
        directory = find_remaining_directory(row.path)
        if not os.path.exists(directory):
            return (
                f"{directory} is a broken symbolic link, whose target may be on an unmounted disk"
            )
        status = os.stat(directory)
        if not stat.S_ISDIR(status.st_mode):
            return None
        device = get_device(directory)
        with os.scandir(directory) as entries:
            is_empty = next(entries, None) is None
    except OSError as error:
        return f"cannot read its directory: {describe_error(error)}"
    if row.device not in (None, device) and (row.device, device) not in device_pairs:
        return f"it was on another device than {directory}, so its disk may be unmounted"
    # A deletion changes the times of the directory; the unmounting of a bind mount does not.
    changed_ns = max(status.st_mtime_ns, status.st_ctime_ns) + TIMESTAMP_RESOLUTION_NS
    was_emptied = row.stat_time_ns is not None and changed_ns >= row.stat_time_ns
    if is_empty and (directory in walker.roots or not was_emptied):
        return f"{directory} is empty, so it may be the mount point of an unmounted disk"
    return None
