"""A quarantine's write-ahead log: a header, then an entry or a state on each line."""

import fcntl
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from eulerdb.duplicates.quarantine.moves import Move, MoveError, create_directories, sync_directory
from eulerdb.duplicates.quarantine.results import MovedFile
from eulerdb.errors import Error, InputError
from eulerdb.ingest.exclusions import QUARANTINE_MANIFEST
from eulerdb.ingest.files import describe_error
from eulerdb.store import text

type State = Literal["pending", "moved", "cancelled", "restored"]

_FORMAT, _VERSION = "eulerdb-quarantine", 1
_MAX_INTEGER = 2**63 * 10**9  # the range of `time_t`, in nanoseconds


class Entry(NamedTuple):
    """All that is needed to restore one file and its row. docs/quarantine.md has the fields."""

    id: str
    key: str
    file: str
    sha256: str
    bytes: int
    mode: int
    atime_ns: int
    mtime_ns: int
    device: int
    keep: str
    keep_path: str
    keep_sha256: str
    fields: dict[str, Any]
    carried: dict[str, Any]
    has_original: bool
    learned: dict[str, Any]


class Manifest:
    """`entries` and `states` are by id, in the order of the moves, without the closed ones."""

    def __init__(self, directory: str, collection: str, descriptor: int) -> None:
        self.directory, self._descriptor = directory, descriptor
        self.entries: dict[str, Entry] = {}
        self.states: dict[str, State] = {}
        self._path = os.path.join(directory, QUARANTINE_MANIFEST)
        header = {"format": _FORMAT, "version": _VERSION, "collection": collection}
        self._length = 0  # of the valid records
        self._prefix = _encode_record(header)  # what the next append must write first
        self._read_records(collection)

    def write_entry(self, entry: Entry) -> None:
        """Append a new entry, or replace the one that has its id."""
        if problem := self._find_problem(entry._asdict()):
            raise MoveError(f"Its manifest entry {problem}.")
        self._append_record(entry._asdict())

    def write_state(self, entry: Entry, state: State) -> None:
        self._append_record({"id": entry.id, "state": state})

    def get_moves(self, entry: Entry) -> tuple[Move, Move]:
        """Return the move into the quarantine, and the move back."""
        path = os.path.join(self.directory, entry.file)
        if os.path.realpath(parent := os.path.dirname(path)) != parent:
            raise MoveError("Its directory in the quarantine is a symbolic link.")
        if PurePath(os.path.realpath(os.path.dirname(entry.key))).is_relative_to(self.directory):
            raise MoveError("Its path leads into the quarantine directory.")
        details = entry.id, entry.sha256, entry.mode, (entry.atime_ns, entry.mtime_ns)
        return Move(entry.key, path, *details), Move(path, entry.key, *details)

    def to_moved_file(self, entry: Entry) -> MovedFile:
        path = os.path.join(self.directory, entry.file)
        return MovedFile(entry.key, path, entry.keep, entry.bytes)

    def _append_record(self, record: dict[str, Any]) -> None:
        data = self._prefix + _encode_record(record)
        os.ftruncate(self._descriptor, self._length)  # drops a torn last line
        written_count = 0
        while written_count < len(data):
            written_count += os.write(self._descriptor, data[written_count:])
        os.fsync(self._descriptor)
        self._length, self._prefix = self._length + len(data), b""
        self._apply_record(record)

    def _read_records(self, collection: str) -> None:
        with open(self._descriptor, "rb", closefd=False) as file:
            for line_number, line in enumerate(file, 1):
                is_terminated = line.endswith(b"\n")
                try:
                    record = json.loads(line)
                except ValueError, RecursionError:
                    is_header_prefix = self._prefix.startswith(line.rstrip(b"\0"))
                    if not is_terminated and (line_number > 1 or is_header_prefix):
                        return
                    record = None
                if line_number == 1:
                    self._validate_header(record, collection)
                elif problem := self._find_problem(record):
                    raise Error(f"{self._path} is corrupt: line {line_number} {problem}")
                else:
                    self._apply_record(record)
                self._length += len(line)
                self._prefix = b"" if is_terminated else b"\n"

    def _validate_header(self, header: Any, collection: str) -> None:
        if not isinstance(header, dict) or header.get("format") != _FORMAT:
            raise Error(f"{self._path} is not a quarantine manifest: line 1 is not its header")
        if (version := header.get("version")) != _VERSION:
            raise Error(f"{self._path} has version {version!r}, not {_VERSION}: upgrade eulerdb")
        if (owner := header.get("collection")) != collection:
            raise InputError(
                f"{self.directory} is the quarantine of collection {owner!r}, not {collection!r}"
            )

    def _find_problem(self, record: Any) -> str | None:
        if not isinstance(record, dict):
            return "is not a JSON object"
        if "state" in record:
            is_known = isinstance(record.get("id"), str) and record["id"] in self.entries
            is_valid = is_known and record["state"] in ("moved", "cancelled", "restored")
            return None if is_valid else "has an unknown 'id' or 'state'"
        for name, is_valid_value in _VALIDATORS.items():
            try:
                if is_valid_value(record[name]):
                    continue
            except KeyError, TypeError, ValueError:
                pass
            return f"has no valid {name!r}"
        return None

    def _apply_record(self, record: dict[str, Any]) -> None:
        entry_id, state = record["id"], record.get("state", "pending")
        if state in ("cancelled", "restored"):
            del self.entries[entry_id], self.states[entry_id]
            return
        self.states[entry_id] = state
        if state == "pending":
            self.entries[entry_id] = Entry._make(record[name] for name in Entry._fields)


@contextmanager
def open_manifest(directory: str, collection: str, *, create: bool = False) -> Iterator[Manifest]:
    """Lock and read the manifest. The kernel releases the lock if the process is killed."""
    path = os.path.join(directory, QUARANTINE_MANIFEST)
    flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW | (os.O_CREAT if create else 0)
    descriptor = None
    try:
        try:
            if create:
                create_directories(directory, 0o700)
            descriptor = os.open(path, flags, 0o600)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise Error(f"{path} is not a regular file")
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sync_directory(directory)
            manifest = Manifest(directory, collection, descriptor)
        except BlockingIOError:
            raise Error(f"another quarantine or restore is running in {directory}") from None
        except OSError as error:
            raise Error(f"cannot open {path}: {describe_error(error)}") from error
        yield manifest
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _encode_record(record: dict[str, Any]) -> bytes:
    """The output is ASCII, so undecodable bytes in names and terminal escapes are both safe."""
    return json.dumps(record).encode() + b"\n"


def _is_normalized_path(path: Any) -> bool:
    return (
        b"\0" not in os.fsencode(path)
        and os.path.normpath(path) == path != "."
        and ".." not in PurePath(path).parts
    )


def _is_absolute_path(path: Any) -> bool:
    return _is_normalized_path(path) and os.path.isabs(path)


def _is_relative_path(path: Any) -> bool:
    return _is_normalized_path(path) and not os.path.isabs(path) and path != QUARANTINE_MANIFEST


def _is_integer(value: Any) -> bool:
    return type(value) is int and abs(value) < _MAX_INTEGER


def _is_metadata(value: Any) -> bool:
    return isinstance(value, dict) and bool(text.to_json(value))


_match_sha256 = re.compile("[0-9a-f]{64}").fullmatch
_VALIDATORS: dict[str, Callable[[Any], object]] = {
    "id": re.compile("[0-9a-f]{16}").fullmatch,
    "key": _is_absolute_path,
    "file": _is_relative_path,
    "sha256": _match_sha256,
    "bytes": _is_integer,
    "mode": lambda mode: _is_integer(mode) and 0 <= mode <= 0o777,
    "atime_ns": _is_integer,
    "mtime_ns": _is_integer,
    "device": _is_integer,
    "keep": lambda key: isinstance(key, str) and key,
    "keep_path": _is_absolute_path,
    "keep_sha256": _match_sha256,
    "fields": _is_metadata,
    "carried": _is_metadata,
    "has_original": lambda value: isinstance(value, bool),
    "learned": lambda features: (
        _is_metadata(features)
        and all(item["version"] is not None and item["vector"] for item in features.values())
    ),
}
