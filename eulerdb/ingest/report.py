"""The outcome of an ingest."""

import os
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

SkipReason = Literal["not an image", "excluded", "trash", "snapshot", "cache", "quarantine"]


class Failure(NamedTuple):
    """An image that could not be stored or exported.

    Attributes:
        key: Its key.
        reason: The error's message.

    Example:
        >>> for key, reason in photos.ingest("~/Pictures").failed:
        ...     print(key, reason)
    """

    key: str
    reason: str


class SkippedFile(NamedTuple):
    """A file that `ingest` skipped, or a directory that it did not enter.

    Attributes:
        path: The absolute path. A directory's ends with a separator.
        reason: "not an image", "excluded", "trash", "snapshot", "cache" or "quarantine".

    Example:
        >>> [file.path for file in report.skipped_files if file.reason == "trash"]
    """

    path: str
    reason: SkipReason

    @property
    def extension(self) -> str:
        """In lower case with its dot; empty if there is none; "/" for a directory."""
        return "/" if self.path.endswith(os.sep) else os.path.splitext(self.path)[1].lower()


class KeptRow(NamedTuple):
    """An item whose file is missing, but which was not pruned.

    Attributes:
        key: Its key.
        reason: Why it was kept.

    Example:
        >>> dict(photos.ingest("~/Pictures", prune=True).kept)
    """

    key: str
    reason: str


@dataclass
class Report:
    """The outcome of `Collection.ingest`.

    Attributes:
        added: The number of new items.
        updated: The number of items that were replaced or moved.
        unchanged: The number of items that were up to date.
        moved: The number of updated items whose files had moved.
        pruned: The number of items deleted because their files are missing.
        failed: The images that could not be stored, each with the reason.
        kept: The items whose files are missing, but which were not pruned.
        skipped_files: The skipped paths. `skipped` is their number, and `skipped_by_reason` and
            `skipped_by_extension` break it down.
        total: The number of inputs, of which `done` are processed. It is None until a stream ends.
        bytes_to_read: The size of the new and changed files, if that is known in advance.

    Example:
        >>> report = photos.ingest("~/Pictures")
        >>> print(report.added, report.skipped_by_reason)
    """

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    moved: int = 0
    pruned: int = 0
    failed: list[Failure] = field(default_factory=list)
    kept: list[KeptRow] = field(default_factory=list)
    skipped_files: list[SkippedFile] = field(default_factory=list, repr=False)
    total: int | None = None
    bytes_to_read: int | None = None

    @property
    def skipped(self) -> int:
        return len(self.skipped_files)

    @property
    def skipped_by_reason(self) -> dict[str, int]:
        return dict(Counter(file.reason for file in self.skipped_files).most_common())

    @property
    def skipped_by_extension(self) -> dict[str, int]:
        return dict(Counter(file.extension for file in self.skipped_files).most_common())

    @property
    def done(self) -> int:
        return self.added + self.updated + self.unchanged + self.skipped + len(self.failed)

    def __str__(self) -> str:
        moved = f" ({self.moved} moved)" if self.moved else ""
        pruned = f", {self.pruned} pruned" if self.pruned else ""
        kept = f", {len(self.kept)} missing but kept" if self.kept else ""
        return (
            f"{self.added} added, {self.updated} updated{moved}, {self.unchanged} unchanged, "
            f"{len(self.failed)} failed, {self.skipped} skipped{pruned}{kept}"
        )

    def to_json(self, list_skipped: bool = False) -> dict[str, Any]:
        """Return the report as a dict of JSON values, as `eulerdb ingest --json` prints it.

        Args:
            list_skipped: Whether to include `skipped_files`.

        Example:
            >>> json.dumps(photos.ingest("~/Pictures").to_json())
        """
        counts = ["added", "updated", "unchanged", "moved", "pruned"]
        counts += ["skipped", "skipped_by_reason", "skipped_by_extension"]
        lists = ["failed", "kept", *(["skipped_files"] if list_skipped else [])]
        return {name: getattr(self, name) for name in counts} | {
            name: [entry._asdict() for entry in getattr(self, name)] for name in lists
        }
