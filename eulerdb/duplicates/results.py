"""What `Collection.duplicates` returns."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from eulerdb.relations import Relation

type FileState = Literal["present", "missing", "changed"]


@dataclass(frozen=True)
class Member:
    """One image of a group.

    Attributes:
        key: The image's key.
        collection: The name of its collection.
        width, height: The upright size in pixels.
        bytes: The size of the original.
        identical_to: The first key of the group that has the same bytes, if that is another.
        file: "present", "missing" or "changed"; None if the image came from no file.
        sha256: The digest of the original, in hexadecimal.
        rank: The order in which to keep the members. The group's `keep` has rank 0.
        path: The file that the image came from, if any.
        relation: How it relates to `keep`: "identical", "equivalent", "copy" or "variant".
        score: The confidence, from 0 to 1, that it is at least a copy of `keep`.
        removable: Whether it can be deleted without loss, as long as `keep` stays.
        reason: Why it is kept, or is or is not removable, in a sentence.

    Example:
        >>> [(member.key, member.relation, member.reason) for member in group.members]
    """

    key: str
    collection: str
    width: int
    height: int
    bytes: int
    identical_to: str | None
    file: FileState | None
    sha256: str
    rank: int
    path: str | None
    relation: Relation
    score: float
    removable: bool
    reason: str


@dataclass(frozen=True)
class Group:
    """Images that each match the one to keep.

    Attributes:
        members: The images, in the order of their keys.
        keys: Their keys.
        keep: The key to keep, and `keeper` its member. Both are None in a group of copies whose
            files are all missing, changed or in a trash, snapshot or cache directory.
        identical: Whether all members have the same bytes.
        removable_bytes: The total size of the removable members.

    Example:
        >>> sum(group.removable_bytes for group in photos.duplicates())
    """

    members: list[Member]

    @property
    def keys(self) -> list[str]:
        return [member.key for member in self.members]

    @property
    def keeper(self) -> Member | None:
        return next((member for member in self.members if member.rank == 0), None)

    @property
    def keep(self) -> str | None:
        return self.keeper.key if self.keeper else None

    @property
    def identical(self) -> bool:
        return len({member.sha256 for member in self.members}) == 1

    @property
    def removable_bytes(self) -> int:
        return sum(member.bytes for member in self.members if member.removable)

    def notes(self) -> list[str]:
        """Return a word for each member: "keep", "missing", "changed", or else its relation.

        Example:
            >>> dict(zip(group.keys, group.notes()))
        """
        return [
            "keep" if member.rank == 0
            else str(member.file) if member.file in ("missing", "changed")
            else member.relation
            for member in self.members
        ]  # fmt: skip

    def to_json(self) -> dict[str, Any]:
        """Return the group as `eulerdb duplicates --json` prints it.

        Example:
            >>> json.dumps(group.to_json())
        """
        summary = {"keys": self.keys, "keep": self.keep, "identical": self.identical}
        return summary | {"removable_bytes": self.removable_bytes} | asdict(self)


class RetainedPair(NamedTuple):
    """Two images that show the same picture, or may, but of which neither is removable.

    Attributes:
        key, other_key: The first and the second image.
        reason: Why both stay.

    Example:
        >>> [pair.reason for pair in photos.duplicates().retained_pairs]
    """

    key: str
    other_key: str
    reason: str


class Groups(list[Group]):
    """A list of groups, which a notebook shows with thumbnails.

    Attributes:
        retained_pairs: The pairs that both stay, because each holds something that the other
            lacks, or because a file is missing, changed or unreadable.

    Example:
        >>> len(photos.duplicates().retained_pairs)
    """

    html_renderer: Callable[[Groups], str] | None = None

    def __init__(
        self, groups: Iterable[Group] = (), retained_pairs: Iterable[RetainedPair] = ()
    ) -> None:
        super().__init__(groups)
        self.retained_pairs = list(retained_pairs)

    def _repr_html_(self) -> str | None:
        return self.html_renderer(self) if self.html_renderer else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Groups, (list(self), self.retained_pairs)
