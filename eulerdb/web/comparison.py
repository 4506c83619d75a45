"""The side-by-side view of two stored images that the current groups list together."""

from contextlib import suppress

from eulerdb import (
    Collection,
    Groups,
    ImageError,
    Member,
    NotFoundError,
    Rendition,
    compare_images,
    create_rendition,
)
from eulerdb.reports.comparison import ImagePair, Pane


def build_pair(collection: Collection, groups: Groups, key: str, other: str) -> ImagePair | None:
    """Compare the member `other` with its group's first-ranked `key`, or a pair that both stay.

    What is removable comes from `groups`: a stored original does not show that its file is gone.
    """
    for group in groups:
        first = min(group.members, key=lambda member: member.rank)
        if first.key == key != other and other in group.keys:
            member = group.members[group.keys.index(other)]
            pair = _compare_keys(collection, key, other)
            return pair._replace(
                panes=list(map(_describe_member, pair.panes, (first, member), strict=True)),
                relation=member.relation,
                score=member.score,
                removable_bytes=member.bytes if member.removable else 0,
            )
    for retained in groups.retained_pairs:
        if (retained.key, retained.other_key) == (key, other):
            return _compare_keys(collection, key, other)._replace(reason=retained.reason)
    return None


def _describe_member(pane: Pane, member: Member) -> Pane:
    label = "Suggested to keep" if member.rank == 0 else "Not removable"
    return pane._replace(
        name=member.path or member.key,
        byte_count=member.bytes,
        label="Removable" if member.removable else label,
        reason=f"{member.reason} {pane.reason}".strip(),
        is_kept=member.rank == 0,
    )


def _compare_keys(collection: Collection, *keys: str) -> ImagePair:
    (first, data), (second, other_data) = (_load_pane(collection, key) for key in keys)
    if data is None or other_data is None:
        return ImagePair([first, second], None, None, "", 0, None)
    result = compare_images(data, other_data)
    panes = [
        first._replace(regions=result.changed_regions),
        second._replace(regions=result.other_changed_regions),
    ]
    return ImagePair(panes, result.relation, result.score, "", 0, result.transform)


def _load_pane(collection: Collection, key: str) -> tuple[Pane, bytes | None]:
    """Return the pane, and the original's bytes if they can be read and decoded."""
    with suppress(NotFoundError, ImageError):
        data = collection.image(key)
        return Pane(key, len(data), create_rendition(data), [], "Stays"), data
    if (preview := collection.previews([key]).get(key)) is None:
        raise NotFoundError(f"collection {collection.name!r} has no image {key!r}")
    scale = create_rendition(preview.thumbnail).width / preview.width
    rendition = Rendition(preview.thumbnail, "jpeg", preview.width, preview.height, scale)
    reason = "Its original cannot be read, so this is its thumbnail."
    return Pane(key, None, rendition, [], "Stays", reason), None
