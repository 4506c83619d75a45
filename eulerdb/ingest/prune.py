"""Deleting the rows of deleted files."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import batched

from eulerdb.engine.transactions import TransactionRunner
from eulerdb.ingest import writes
from eulerdb.ingest.files import Walker
from eulerdb.ingest.missing import DevicePairs, find_reason_to_keep
from eulerdb.ingest.report import KeptRow
from eulerdb.store import origins
from eulerdb.store.origins import FileRow

_BATCH_ROWS = 5000


def prune_rows(
    runner: TransactionRunner,
    walker: Walker,
    device_pairs: DevicePairs,
    confirm: Callable[[list[str]], bool],
) -> tuple[int, list[KeptRow]]:
    """Prune under `walker.roots`. Return the number of deleted rows, and the missing but kept."""
    missing_rows = {
        row.path: row
        for root in walker.roots
        for row in runner.run_read(partial(origins.find_rows_under, prefix=os.path.join(root, "")))
        if not os.path.isfile(row.path)
    }
    stale_rows, kept_rows = list[FileRow](), list[KeptRow]()
    for path, row in sorted(missing_rows.items()):
        if reason := find_reason_to_keep(row, walker, device_pairs):
            kept_rows.append(KeptRow(path, reason))
        else:
            stale_rows.append(row)
    if not stale_rows or not confirm([row.path for row in stale_rows]):
        return 0, kept_rows
    pruned_count = 0
    for batch in batched(stale_rows, _BATCH_ROWS, strict=False):
        # A file can return, or a disk be unmounted, while `confirm` waits for an answer.
        rows = [
            row
            for row in batch
            if not os.path.isfile(row.path) and not find_reason_to_keep(row, walker, device_pairs)
        ]
        writes.merge_fields(runner, _find_other_names(runner, rows))
        pruned_count += writes.delete_keys(runner, [row.path for row in rows])
    return pruned_count, kept_rows


def _find_other_names(runner: TransactionRunner, rows: list[FileRow]) -> list[tuple[str, str]]:
    """Return (path, other path) for each of `rows` whose file has a row under another link.

    A symbolic link can be on any device, but a cloned disk has the same inodes too. So a row on
    the same device takes precedence.
    """
    digests = list({row.digest for row in rows})
    paths_by_device = defaultdict[tuple[bytes, int | None], dict[int | None, str]](dict)
    for row in runner.run_read(partial(origins.find_rows_by_digest, digests=digests)):
        if os.path.isfile(row.path):
            paths_by_device[row.digest, row.inode][row.device] = row.path
    return [
        (row.path, paths.get(row.device) or min(paths.values()))
        for row in rows
        if (paths := paths_by_device.get((row.digest, row.inode)))
    ]
