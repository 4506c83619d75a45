"""What `Collection.quarantine_duplicates` and `Collection.restore_quarantine` return."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class MovedFile(NamedTuple):
    """A file that is moved into a quarantine directory, or back out of it.

    Attributes:
        key: Its key, which is its path outside the quarantine.
        quarantine_path: Its path inside the quarantine.
        keep: The key of the image that is kept instead.
        bytes: Its size.

    Example:
        >>> [(file.key, file.keep) for file in report.moved_files]
    """

    key: str
    quarantine_path: str
    keep: str
    bytes: int


class UnmovedFile(NamedTuple):
    """A duplicate that is not quarantined, or a quarantined file that is not restored.

    Attributes:
        key: Its key.
        reason: Why, in a sentence.
        failed: Whether a move was attempted. If false, a rule excluded the file from the plan.

    Example:
        >>> [file.reason for file in report.skipped_files if file.failed]
    """

    key: str
    reason: str
    failed: bool


@dataclass
class QuarantineReport:
    """The outcome of a quarantine or of a restore. `confirm` gets the plan in the same form.

    Attributes:
        directory: The real path of the quarantine directory.
        moved_files: The files that are moved, and `moved` their number.
        skipped_files: The files that are not, and `skipped` their number.
        bytes: The total size of the moved files.

    Example:
        >>> report = photos.quarantine_duplicates("~/Quarantine")
        >>> report.moved, report.skipped, report.bytes
    """

    directory: str
    moved_files: list[MovedFile] = field(default_factory=list)
    skipped_files: list[UnmovedFile] = field(default_factory=list)

    @property
    def moved(self) -> int:
        return len(self.moved_files)

    @property
    def skipped(self) -> int:
        return len(self.skipped_files)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.moved_files)

    def to_json(self) -> dict[str, Any]:
        """Return the report as `eulerdb quarantine --json` prints it.

        Example:
            >>> json.dumps(report.to_json())
        """
        return {
            "moved": self.moved,
            "skipped": self.skipped,
            "bytes": self.bytes,
            "directory": self.directory,
            "moved_files": [file._asdict() for file in self.moved_files],
            "skipped_files": [file._asdict() for file in self.skipped_files],
        }
