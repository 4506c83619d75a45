"""What a search returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat, starmap
from typing import Any, NamedTuple, overload

from eulerdb.engine.trace import ReadTrace
from eulerdb.relations import Relation

Region = tuple[int, int, int, int]


class Hit(NamedTuple):
    """One result of a search.

    Attributes:
        key: The item's key.
        distance: The distance from the query, in the feature's metric. In a search by an image it
            is 0 for identical bytes, up to 1 for a copy, and above 1 for any other hit.
        copy: Whether the item is the same picture as the query, however edited.
        region: For a copy or a variant, the shared part in the stored image, as (left, top,
            right, bottom) in upright pixels.
        metadata: The item's metadata.
        query_region: For a copy or a variant, the shared part in the query.
        mirrored: Whether the query is the stored image mirrored from left to right.
        rotation: The degrees by which the query is then rotated anticlockwise.
        relation: "identical", "copy", "variant" or "similar". A search reads no originals, so it
            reports an equivalent image as "copy".
        score: The confidence in `copy`, from 0 to 1. It is at least 0.5 exactly for copies.

    Example:
        >>> hit = photos.search("query.jpg")[0]
        >>> hit.key, hit.copy, hit.region
    """

    key: str
    distance: float
    copy: bool
    region: Region | None
    metadata: dict[str, Any]
    query_region: Region | None = None
    mirrored: bool = False
    rotation: int = 0
    relation: Relation = "similar"
    score: float = 0.0

    @property
    def note(self) -> str:
        """The orientation of a copy in words, such as "mirrored, turned 90°"."""
        rotation = f"turned {self.rotation}°" if 1 < self.rotation < 359 else ""
        return ", ".join(filter(None, ["mirrored" if self.mirrored else "", rotation]))


class Hits(Sequence[Hit]):
    """A sequence of `Hit`, best first.

    Attributes:
        keys: The hits' keys.
        distances: The hits' distances.
        box: After a range search by box, each axis's (low, high).

    Example:
        >>> hits = photos.search("query.jpg")
        >>> dict(zip(hits.keys, hits.distances))
    """

    __slots__ = ("_hits", "box", "distances", "html_renderer", "keys")

    def __init__(
        self, keys: list[str], distances: list[float], hits: list[Hit] | None = None
    ) -> None:
        """Without `hits`, each `Hit` is built on demand, which large results need for speed."""
        self.keys, self.distances, self._hits = keys, distances, hits
        self.box: list[tuple[float, float]] | None = None
        self.html_renderer: Callable[[Hits], str] | None = None

    @classmethod
    def from_list(cls, hits: list[Hit]) -> Hits:
        """Return a `Hits` of the given hits.

        Args:
            hits: The hits, best first.

        Example:
            >>> eulerdb.Hits.from_list([hit for hit in hits if hit.copy])
        """
        return cls([hit.key for hit in hits], [hit.distance for hit in hits], hits)

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Hit]:
        if self._hits is not None:
            return iter(self._hits)
        empty_metadata: Iterator[object] = starmap(dict, repeat(()))
        defaults = map(repeat, Hit._field_defaults.values())
        fields = zip(
            self.keys, self.distances, repeat(False), repeat(None), empty_metadata, *defaults
        )
        return map(tuple.__new__, repeat(Hit), fields)

    @overload
    def __getitem__(self, index: int) -> Hit: ...

    @overload
    def __getitem__(self, index: slice) -> list[Hit]: ...

    def __getitem__(self, index: int | slice) -> Hit | list[Hit]:
        if self._hits is not None:
            return self._hits[index]
        if isinstance(index, slice):
            return list(Hits(self.keys[index], self.distances[index]))
        return Hit(self.keys[index], self.distances[index], False, None, {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hits | list) and list(self) == list(other)

    def __add__(self, other: Iterable[Hit]) -> list[Hit]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Hit]) -> list[Hit]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))

    def _repr_html_(self) -> str | None:
        return self.html_renderer(self) if self.html_renderer else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hits, (self.keys, self.distances, self._hits), (None, {"box": self.box})


@dataclass
class Explanation(ReadTrace):
    """What one search did.

    Attributes:
        hits: The search's result.
        plan: The plans that it used, joined by "+".
        clusters: The ids of the leaves that it scanned.
        plans, clusters_by_feature: `plan` and `clusters`, by feature.
        leaves: The number of those leaves.
        pages: The number of their blocks.
        pages_fetched: The number of those blocks that were not cached.
        rows: The number of rows that it scanned.
        statements: The number of SQL statements.
        bytes_fetched: The size of their results.
        milliseconds: The elapsed time.

    Example:
        >>> photos.explain("query.jpg").statements
    """

    milliseconds: float = 0.0
    hits: Hits = field(default_factory=lambda: Hits([], []))

    @property
    def plan(self) -> str:
        return "+".join(dict.fromkeys(self.plans.values()))

    @property
    def clusters(self) -> list[int]:
        return [node for nodes in self.clusters_by_feature.values() for node in nodes]

    @property
    def leaves(self) -> int:
        return len(self.clusters)

    def __str__(self) -> str:
        return (
            f"plan: {self.plan}, features: {' '.join(self.plans)}, "
            f"hits: {len(self.hits)}, "
            f"rows: {self.rows}, leaves: {self.leaves}, pages: {self.pages} "
            f"({self.pages_fetched} fetched), statements: {self.statements}, "
            f"bytes: {self.bytes_fetched}, time: {self.milliseconds:.2f} ms"
        )
