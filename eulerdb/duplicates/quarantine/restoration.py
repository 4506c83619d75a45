"""Restoring a quarantine, newest entry first: the file, then its row, then the fields of `keep`.

No step needs the manifest to grow, so a restore also works when the quarantine's disk is full.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from eulerdb.duplicates.quarantine import plan, rows
from eulerdb.duplicates.quarantine.manifest import Entry, Manifest, open_manifest
from eulerdb.duplicates.quarantine.moves import (
    Move,
    MoveError,
    compute_sha256,
    describe_failure,
    move_file,
    remove_empty_parents,
    set_attributes,
)
from eulerdb.duplicates.quarantine.recovery import recover_files
from eulerdb.duplicates.quarantine.results import QuarantineReport, UnmovedFile
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import InputError, NotFoundError
from eulerdb.ingest.exclusions import QUARANTINE_MANIFEST, is_quarantine
from eulerdb.ingest.files import PathName
from eulerdb.ingest.missing import is_on_device


def restore_quarantine(
    runner: TransactionRunner, directory: PathName, progress: Callable[[int, int], object]
) -> QuarantineReport:
    """See `Collection.restore_quarantine`."""
    directory = plan.resolve_directory(runner, directory)
    if not is_quarantine(directory):
        raise NotFoundError(f"{directory} is not a quarantine: it has no {QUARANTINE_MANIFEST}")
    report = QuarantineReport(directory)
    with open_manifest(directory, runner.name) as manifest:
        entries = list(reversed(manifest.entries.values()))
        for done_count, entry in enumerate(entries, 1):
            try:
                if _restore_entry(runner, manifest, entry):
                    report.moved_files.append(manifest.to_moved_file(entry))
            except (MoveError, OSError) as error:
                reason = describe_failure(error)
                report.skipped_files.append(UnmovedFile(entry.key, reason, failed=True))
            progress(done_count, len(entries))
    report.moved_files.reverse()
    report.skipped_files.reverse()
    return report


def _restore_entry(runner: TransactionRunner, manifest: Manifest, entry: Entry) -> bool:
    """Return False if the quarantine was interrupted before it changed the file or the row."""
    _, move = manifest.get_moves(entry)
    has_intact_row = manifest.states[entry.id] == "pending" and rows.has_row(runner, entry)
    is_quarantined = recover_files(manifest, entry)
    if is_quarantined:
        _restore_file(entry, move)
    elif not os.path.lexists(entry.key) or not (
        has_intact_row or compute_sha256(entry.key) == entry.sha256
    ):
        raise MoveError("It is missing from the quarantine.")
    remove_empty_parents(move.source, manifest.directory)
    if not has_intact_row:
        try:
            rows.restore_row(runner, entry)
        except InputError as error:
            raise MoveError(f"The file is restored, but not its row: {error}.") from error
    rows.remove_carried_fields(runner, entry)
    with suppress(OSError):  # the next restore finds the file at its path, and repeats the rest
        manifest.write_state(entry, "restored")
    return is_quarantined or not has_intact_row


def _restore_file(entry: Entry, move: Move) -> None:
    if os.path.lexists(entry.key):
        raise MoveError("Another file is at its path.")
    if compute_sha256(move.source) != entry.sha256:
        raise MoveError("It has been changed in the quarantine.")
    if not os.path.isdir(os.path.dirname(entry.key)) and not is_on_device(entry.key, entry.device):
        raise MoveError("Its directory is missing, and its disk may be unmounted.")
    move_file(move)
    set_attributes(entry.key, move)
