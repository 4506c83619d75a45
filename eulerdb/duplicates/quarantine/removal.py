"""Quarantining duplicates. For each: log an entry, move the file, remove the row, log the state.

`keep` is verified again once the file has left its path. So of two concurrent runs that each move
the other's `keep`, at least one finds it missing and rolls back, whatever database each uses.
"""

import os
import secrets
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial

from eulerdb.duplicates.finder import find_groups
from eulerdb.duplicates.quarantine import plan, rows
from eulerdb.duplicates.quarantine.manifest import Entry, Manifest, open_manifest
from eulerdb.duplicates.quarantine.moves import (
    SOURCE_CHANGED,
    MoveError,
    compute_sha256,
    describe_failure,
    move_file,
    remove_empty_parents,
)
from eulerdb.duplicates.quarantine.recovery import recover_files
from eulerdb.duplicates.quarantine.results import QuarantineReport, UnmovedFile
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.ingest.exclusions import classify_location, is_quarantine
from eulerdb.ingest.files import PathName, get_device


def quarantine_duplicates(
    runner: TransactionRunner,
    directory: PathName,
    prefer: PathName | Iterable[PathName],
    confirm: Callable[[QuarantineReport], bool],
    progress: Callable[[int, int], object],
) -> QuarantineReport:
    """See `Collection.quarantine_duplicates`."""
    directory = plan.resolve_directory(runner, directory)
    files, report = plan.CollectionFiles(runner), QuarantineReport(directory)
    plan.validate_directory(directory, files)
    with ExitStack() as stack:
        manifest = None
        if is_quarantine(directory):
            manifest = stack.enter_context(open_manifest(directory, runner.name))
            for entry in list(manifest.entries.values()):
                if manifest.states[entry.id] == "pending":
                    _resume_entry(runner, manifest, entry, report)
        groups = find_groups([runner], "equivalent", prefer, progress)
        planned, skipped = plan.plan_moves(groups, files)
        report.skipped_files += skipped
        if not planned or not confirm(
            plan.preview_moves(directory, planned, skipped, _list_reserved_paths(manifest))
        ):
            return report
        rows.check_write_access(runner, planned[0].member.key)
        if manifest is None:
            plan.validate_directory(directory, files)  # it may have changed during `confirm`
            manifest = stack.enter_context(open_manifest(directory, runner.name, create=True))
        allocator = plan.DestinationAllocator(directory, _list_reserved_paths(manifest))
        for done_count, move in enumerate(planned, 1):
            try:
                entry = _create_entry(runner, move, allocator.allocate_path(move.relative_path))
                _quarantine_file(runner, manifest, entry)
                report.moved_files.append(manifest.to_moved_file(entry))
            except (MoveError, OSError) as error:
                report.skipped_files.append(
                    UnmovedFile(move.member.key, describe_failure(error), failed=True)
                )
            progress(done_count, len(planned))
    return report


def _list_reserved_paths(manifest: Manifest | None) -> list[str]:
    return [entry.file for entry in manifest.entries.values()] if manifest else []


def _create_entry(runner: TransactionRunner, move: plan.PlannedMove, relative_path: str) -> Entry:
    member, keeper, _ = move
    status, row = plan.check_member(member, keeper), rows.read_row(runner, member, keeper)
    assert keeper.path is not None
    return Entry(
        id=secrets.token_hex(8),
        key=member.key,
        file=relative_path,
        sha256=member.sha256,
        bytes=member.bytes,
        mode=status.st_mode & 0o777,
        atime_ns=status.st_atime_ns,
        mtime_ns=status.st_mtime_ns,
        device=get_device(os.path.dirname(member.key)),
        keep=keeper.key,
        keep_path=keeper.path,
        keep_sha256=keeper.sha256,
        fields=row.fields,
        carried={},
        has_original=row.has_original,
        learned=row.learned,
    )


def _quarantine_file(runner: TransactionRunner, manifest: Manifest, entry: Entry) -> None:
    move, _ = manifest.get_moves(entry)
    if compute_sha256(entry.key) != entry.sha256:
        raise MoveError(SOURCE_CHANGED)
    _verify_keep(entry)
    if os.path.samefile(entry.key, entry.keep_path):
        raise MoveError("It is the kept file itself.")
    manifest.write_entry(entry)
    try:
        move_file(move, partial(_verify_keep, entry))
    except MoveError, OSError:
        with suppress(MoveError, OSError):  # the entry then stays pending, for the next run
            if not recover_files(manifest, entry) and os.path.lexists(entry.key):
                _cancel_entry(manifest, entry)
        raise
    _complete_entry(runner, manifest, entry)


def _verify_keep(entry: Entry) -> None:
    real_path = os.path.realpath(entry.keep_path)
    if compute_sha256(real_path) != entry.keep_sha256:
        raise MoveError("The kept file is missing or has changed.")
    if kind := classify_location(real_path):
        raise MoveError(f"The kept file is in a {kind} directory.")


def _complete_entry(runner: TransactionRunner, manifest: Manifest, entry: Entry) -> None:
    """Remove the row of a moved file, unless a new file has taken its path and so its row."""
    try:
        if not os.path.lexists(entry.key):
            rows.remove_row(runner, manifest, entry)
    except OSError as error:
        raise MoveError(
            f"It is in the quarantine, but the manifest cannot be written: {error.strerror}. "
            "The next run removes its row."
        ) from error
    with suppress(OSError):  # the next run repeats this function
        manifest.write_state(entry, "moved")


def _cancel_entry(manifest: Manifest, entry: Entry) -> None:
    remove_empty_parents(os.path.join(manifest.directory, entry.file), manifest.directory)
    manifest.write_state(entry, "cancelled")


def _resume_entry(
    runner: TransactionRunner, manifest: Manifest, entry: Entry, report: QuarantineReport
) -> None:
    """Complete an interrupted move if the file has left its path and `keep` is still intact."""
    try:
        if recover_files(manifest, entry):
            try:
                _verify_keep(entry)
            except MoveError:
                move_file(manifest.get_moves(entry)[1])
            else:
                _complete_entry(runner, manifest, entry)
                report.moved_files.append(manifest.to_moved_file(entry))
                return
        if rows.has_row(runner, entry):
            if os.path.lexists(entry.key):  # otherwise its disk may be unmounted
                _cancel_entry(manifest, entry)
        elif compute_sha256(entry.key) == entry.sha256:
            rows.restore_row(runner, entry)
            rows.remove_carried_fields(runner, entry)
            _cancel_entry(manifest, entry)
    except (MoveError, OSError) as error:
        report.skipped_files.append(UnmovedFile(entry.key, describe_failure(error), failed=True))
