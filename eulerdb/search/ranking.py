"""The order of verified copies."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from eulerdb.arrays import Doubles
from eulerdb.matching.geometry import compute_area, invert_transform, transform_points
from eulerdb.matching.image import MatchImage
from eulerdb.matching.originality import is_pasted
from eulerdb.matching.verification import Match

_DISTANCE_DIGITS = 4  # further digits depend on the processor's order of summation
_MIN_WHOLE_SHARE = 0.9  # of an image's area
_FRAME_TOLERANCE = 0.02  # of the long side
_MAX_EXTRA_DIFFERENCE = 0.05  # of an original over its crop, whose thumbnail has more detail
_MAX_REORDERED = 20
_COLOUR_NOISE = 6.0  # levels; the two images are sampled at different scales
_COLOUR_WEIGHT = 0.001  # for each further level
_MAX_COLOUR_DIFFERENCE = 0.1
_SAMPLE_RADII = np.linspace(0.1, 0.9, 8)[
    :, None, None
]  # from the centre of a polygon to its outline


class VerifiedMatch(NamedTuple):
    """A stored image, and its match. The query is the match's first image."""

    digest: bytes
    image: MatchImage
    match: Match


def rank_copies(query: MatchImage, copies: Mapping[int, VerifiedMatch]) -> list[tuple[float, int]]:
    """Return `(distance, item_id)` pairs, best first. An original precedes its own crop."""
    ranking = sorted((_compute_distance(query, copy), id_) for id_, copy in copies.items())
    for index in range(1, min(len(ranking), _MAX_REORDERED)):
        item_id = ranking[index][1]
        for position, (distance, other_id) in enumerate(ranking[:index]):
            if _is_original_of(copies[item_id], copies[other_id]):
                del ranking[index]
                ranking.insert(position, (distance, item_id))
                break
    return ranking


def _compute_distance(query: MatchImage, copy: VerifiedMatch) -> float:
    """The part of the query that the stored image lacks counts as different."""
    match = copy.match
    coverage = min(compute_area(match.first_polygon) / query.area, 1)
    similarity = (1 - match.difference) * (1 - _measure_colour_difference(query, copy))
    return round(1 - similarity * coverage, _DISTANCE_DIGITS)


def _measure_colour_difference(query: MatchImage, copy: VerifiedMatch) -> float:
    """`Match.difference` ignores tone and colour, so a grey print would tie with its original."""
    vertices = copy.match.first_polygon
    outline = np.concatenate([vertices, (vertices + np.roll(vertices, 1, axis=0)) / 2])
    centre = outline.mean(axis=0)
    points = (centre + _SAMPLE_RADII * (outline - centre)).reshape(-1, 2)
    other_points = transform_points(copy.match.transform, points)
    errors = _summarize_colours(query, points) - _summarize_colours(copy.image, other_points)
    excess = max(float(np.abs(errors).max()) - _COLOUR_NOISE, 0)
    return min(_COLOUR_WEIGHT * excess, _MAX_COLOUR_DIFFERENCE)


def _summarize_colours(image: MatchImage, points: Doubles) -> Doubles:
    """Return the mean red, green, blue and saturation at `points`."""
    side = len(image.colours)
    columns, rows = (points / image.extent * side).clip(0, side - 1).astype(int).T
    colours = image.colours[rows, columns]
    return np.append(colours.mean(axis=0), np.ptp(colours, axis=1).mean())


def _is_original_of(original: VerifiedMatch, crop: VerifiedMatch) -> bool:
    """A crop that the query shows whole, and alone, remains the better match."""
    if (
        compute_area(crop.match.second_polygon) > _MIN_WHOLE_SHARE * crop.image.area
        or original.match.difference > crop.match.difference + _MAX_EXTRA_DIFFERENCE
    ):
        return False
    crop_to_original = original.match.transform @ invert_transform(crop.match.transform)
    frame = transform_points(crop_to_original, crop.image.corners)
    is_inside = (frame > -_FRAME_TOLERANCE) & (frame < original.image.extent + _FRAME_TOLERANCE)
    return (
        bool(is_inside.all())
        and compute_area(frame) < _MIN_WHOLE_SHARE * original.image.area
        and not is_pasted(original.image, frame)
    )
