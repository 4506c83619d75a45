"""Comparing two images directly, without a database."""

import os
from typing import NamedTuple

import numpy as np

from eulerdb.duplicates.keeper import compare_originals, locate_changes
from eulerdb.matching.geometry import invert_transform
from eulerdb.matching.verification import match_images
from eulerdb.media.originals import decode_original
from eulerdb.media.sources import ImageSource, decode_source
from eulerdb.relations import Relation
from eulerdb.search.query import QueryInput
from eulerdb.search.results import Region

_MATCH_REASONS = {
    "copy": "One was made from the other, or both from a third.",
    "variant": "They are two captures of one scene, or two instances of one template.",
}


class Comparison(NamedTuple):
    """How a first image relates to a second.

    Attributes:
        relation: "identical", "equivalent", "copy", "variant" or "similar". The last also stands
            for unrelated images.
        score: The confidence, from 0 to 1, that the relation is "copy" or stronger.
        changed_regions: Where the pictures differ, as (left, top, right, bottom) in the first
            image's upright pixels. Images that cannot be aligned differ in the whole frame.
        other_changed_regions: The same in the second image's pixels.
        reason: The evidence for the relation, in a sentence.
        removable: Whether the first and the second can be deleted without loss if the other stays.
        transform: For a copy or a variant, the 3 × 3 homography from the first image's pixels to
            the second's.

    Example:
        >>> eulerdb.compare_images("a.jpg", "b.jpg").relation
    """

    relation: Relation
    score: float
    changed_regions: list[Region]
    other_changed_regions: list[Region]
    reason: str
    removable: tuple[bool, bool] = (False, False)
    transform: list[list[float]] | None = None


def compare_images(first: ImageSource, second: ImageSource) -> Comparison:
    """Return how two images relate, and where they differ. This needs no database.

    Args:
        first, second: Each a path, bytes, a binary file, a Pillow image or an array.

    Raises:
        ImageError: One of them cannot be read as an image.

    Example:
        >>> comparison = eulerdb.compare_images("original.jpg", "captioned.jpg")
        >>> comparison.relation, comparison.changed_regions
    """
    (data, original), (other_data, other_original) = (
        decode_source(source, decode_original) for source in (first, second)
    )
    if _is_same_file(first, second):
        return Comparison("identical", 1.0, [], [], "Both paths name the same file.")
    if data == other_data:
        return Comparison("identical", 1.0, [], [], "They have the same bytes.", (True, True))
    verdict = compare_originals(original, other_original)
    if verdict.relation:
        removable = verdict.is_first_removable, verdict.is_second_removable
        return Comparison(verdict.relation, 1.0, [], [], verdict.pair_reason, removable)
    images = (QueryInput(source).to_query_image(["sift"]).image for source in (data, other_data))
    if (match := match_images(*images)) is None:
        frames: list[list[Region]] = [[(0, 0, *image.size)] for image in (original, other_original)]
        return Comparison("similar", 0.0, frames[0], frames[1], "They share no picture or scene.")
    side, other_side = max(original.size), max(other_original.size)
    transform = np.diag([other_side, other_side, 1]) @ match.transform / [side, side, 1]
    return Comparison(
        match.relation,
        match.score,
        locate_changes(original, other_original, match.transform),
        locate_changes(other_original, original, invert_transform(match.transform)),
        _MATCH_REASONS[match.relation],
        transform=transform.tolist(),
    )


def _is_same_file(*sources: ImageSource) -> bool:
    paths = [os.path.expanduser(path) for path in sources if isinstance(path, str | os.PathLike)]
    return len(paths) == 2 and os.path.samefile(*paths)
