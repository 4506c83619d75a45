"""Bringing the files of an interrupted move, in either direction, to one of the two end states."""

import os

from eulerdb.duplicates.quarantine.manifest import Entry, Manifest
from eulerdb.duplicates.quarantine.moves import (
    compute_sha256,
    is_hard_link,
    remove_temporary_files,
    sync_directory,
)


def recover_files(manifest: Manifest, entry: Entry) -> bool:
    """Return whether the file is in the quarantine. A file that is at both paths leaves it."""
    move_in, move_back = manifest.get_moves(entry)
    remove_temporary_files(move_in)
    remove_temporary_files(move_back)
    quarantine_path = move_in.destination
    if not os.path.lexists(quarantine_path):
        return False
    if is_hard_link(entry.key, quarantine_path) or _is_own_copy(entry, quarantine_path):
        sync_directory(os.path.dirname(entry.key))
        os.unlink(quarantine_path)
        return False
    # If the move never began, an unrelated file may be at its destination.
    is_unmoved = manifest.states[entry.id] == "pending" and os.path.lexists(entry.key)
    return not is_unmoved or compute_sha256(quarantine_path) == entry.sha256


def _is_own_copy(entry: Entry, quarantine_path: str) -> bool:
    """The modification time tells an interrupted move from a new file with the same bytes."""
    return (
        compute_sha256(entry.key) == entry.sha256 == compute_sha256(quarantine_path)
        and os.lstat(entry.key).st_mtime_ns == entry.mtime_ns
        and not os.path.samefile(entry.key, quarantine_path)
    )
