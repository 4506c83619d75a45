"""A digest of all inputs of `duplicates`: the items, the marks and the status of the files."""

import hashlib
import os
from functools import partial

from eulerdb.engine.transactions import TransactionRunner
from eulerdb.store import verdicts, versions


def compute_change_token(runner: TransactionRunner) -> str:
    index_versions, verdict_rows = runner.run_read(
        lambda session, schema: (
            versions.fetch_index_versions(session, schema),
            verdicts.fetch_verdict_rows(session),
        )
    )
    digest = hashlib.sha256(ascii([index_versions, sorted(map(ascii, verdict_rows))]).encode())
    last_key = ""
    while page := runner.run_read(partial(versions.fetch_item_versions, last_key=last_key)):
        # Not only the files in groups: one that is restored can create a group.
        states = [(version, path and _read_file_status(path)) for _, path, version in page]
        digest.update(ascii(states).encode())
        last_key = page[-1][0]
    return digest.hexdigest()


def _read_file_status(path: str) -> tuple[int, ...] | None:
    """A program can restore the modification time after a write, but not `st_ctime_ns`."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
