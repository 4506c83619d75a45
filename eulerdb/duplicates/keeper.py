"""Whether one original is removable in favour of another, and why.

A file is removable only if it is equivalent to the other, and holds nothing that the other lacks.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Transpose

from eulerdb.matching.equivalence import Equivalence, have_same_aspect, match_rasters
from eulerdb.matching.provenance import Derivation, find_derivations
from eulerdb.matching.rasters import BLOCK_SIDE, Box, Raster
from eulerdb.matching.regions import find_changed_regions
from eulerdb.media.originals import DecodedOriginal
from eulerdb.media.properties import FURTHER_FRAMES, RAW_DATA
from eulerdb.media.tiles import swaps_axes
from eulerdb.relations import Relation

# Programs flatten transparency on these. The colours under transparent pixels do not count: a
# cut-out that still stores its background is an edit.
BACKGROUNDS = ("white", "black")

# The operations that move the stored top left corner to the right, and to the bottom.
_REVERSES_X = (
    Transpose.FLIP_LEFT_RIGHT,
    Transpose.ROTATE_180,
    Transpose.ROTATE_270,
    Transpose.TRANSVERSE,
)
_REVERSES_Y = (
    Transpose.FLIP_TOP_BOTTOM,
    Transpose.ROTATE_180,
    Transpose.ROTATE_90,
    Transpose.TRANSVERSE,
)
# The predicate of the removable file, and that of the kept one.
_PREDICATES = {
    Derivation.SAME_PIXELS: ("has the same pixels as {kept}", ""),
    Derivation.CONVERSION: (
        "is a conversion of {kept} to another format, with no further detail",
        "is the source of a converted file",
    ),
    Derivation.RECOMPRESSION: (
        "is a recompression of {kept}",
        "has lost the least to compression",
    ),
    Derivation.REDUCTION: ("is a smaller version of {kept}", "has the most detail"),
    Derivation.ENLARGEMENT: (
        "is an enlargement of {kept}, with no further detail",
        "has all the detail of its enlargement",
    ),
}


@dataclass(frozen=True)
class Verdict:
    """If both files are removable, they are interchangeable, and one of them must stay.

    `relation` is None if the pictures differ, and "copy" if only a part of the files was compared.
    `template` is a sentence that names neither file, or calls them {removable} and {kept}.
    `keep_reasons` are predicates for the kept file, such as "has GPS data".
    """

    relation: Relation | None
    template: str
    is_first_removable: bool = False
    is_second_removable: bool = False
    keep_reasons: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        """The sentence to show beside the removable file, or beside either if both stay."""
        return self.template.format(removable="It", kept="the kept file")

    @property
    def pair_reason(self) -> str:
        """The sentence to show beside the two files, in their order."""
        if self.is_second_removable:
            return self.template.format(removable="The second file", kept="the first")
        return self.template.format(removable="The first file", kept="the second")


def compare_originals(first: DecodedOriginal, second: DecodedOriginal) -> Verdict:
    """Decide whether two originals are equivalent, and which of them is removable."""
    if first.properties.is_other_capture(second.properties):
        return Verdict(None, "They were taken at different times.")
    if (equivalence := _match_originals(first, second)) is None:
        return Verdict(None, "The pictures differ.")
    for payload in (RAW_DATA, FURTHER_FRAMES):
        if count := sum(payload in original.properties.payloads for original in (first, second)):
            holder = "only one has" if count == 1 else "each has its own"
            return Verdict("copy", f"They show the same picture, but {holder} {payload.kind}.")
    derivations = find_derivations(equivalence)
    extras = list_extras(first, second), list_extras(second, first)
    is_removable = [bool(derivations[index]) and not extras[index] for index in (0, 1)]
    if not any(is_removable):
        return Verdict("equivalent", _explain_retention(derivations, extras))
    index = is_removable.index(True)
    derivation, kept_extras = derivations[index], extras[1 - index]
    assert derivation is not None
    predicate, keep_reason = _PREDICATES[derivation]
    lacking = f", and lacks {join_phrases(kept_extras)} that {{kept}} has" if kept_extras else ""
    keep_reasons = filter(None, [keep_reason, *(f"has {extra}" for extra in kept_extras)])
    template = f"{{removable}} {predicate}{lacking}."
    return Verdict("equivalent", template, is_removable[0], is_removable[1], tuple(keep_reasons))


def list_extras(original: DecodedOriginal, other: DecodedOriginal) -> list[str]:
    """Name what `original` holds, besides detail, that `other` lacks."""
    properties, other_properties = original.properties, other.properties
    extras = {field.kind for field in properties.metadata - other_properties.metadata}
    extras |= {
        payload.kind
        for payload in properties.payloads
        if payload.fingerprint is None or payload not in other_properties.payloads
    }
    if properties.has_transparency and not other_properties.has_transparency:
        extras.add("transparency")
    if original.profile is not None and not original.has_same_profile(other):
        extras.add("a colour profile")
    if other_properties.is_corrupt and not properties.is_corrupt:
        extras.add("undamaged data")
    return sorted(extras)


def locate_changes(
    first: DecodedOriginal, second: DecodedOriginal, homography: NDArray[np.floating] | None = None
) -> list[Box]:
    """Return the changed regions in the upright pixels of `first`. See `find_changed_regions`."""
    rasters = (_create_raster(original, "white", to_srgb=True) for original in (first, second))
    return find_changed_regions(next(rasters), next(rasters), homography)


def join_phrases(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _explain_retention(
    derivations: tuple[Derivation | None, Derivation | None], extras: tuple[list[str], list[str]]
) -> str:
    if all(extras):
        first, second = sorted(map(join_phrases, extras))
        if first == second:
            return f"Each has {first} that the other may lack."
        return f"One has {first} that the other lacks, and the other has {second}."
    if not any(derivations):
        return "They show the same picture, but it is unclear which is the original."
    lacking = join_phrases(extras[0] or extras[1])
    return f"One is closer to the original, but lacks {lacking} that the other has."


def _match_originals(first: DecodedOriginal, second: DecodedOriginal) -> Equivalence | None:
    if not have_same_aspect(first.size, second.size):
        return None
    has_two_alphas = first.alpha is not None and second.alpha is not None

    def create_rasters(background: str, to_srgb: bool) -> tuple[Raster, Raster]:
        return (
            _create_raster(first, background, to_srgb=to_srgb),
            _create_raster(second, background, to_srgb=to_srgb),
        )

    for background, to_srgb in _iter_renderings(first, second):
        equivalence = match_rasters(*create_rasters(background, to_srgb))
        # Two backgrounds determine the alpha channel.
        if equivalence and (not has_two_alphas or match_rasters(*create_rasters("black", to_srgb))):
            return equivalence
    return None


def _iter_renderings(first: DecodedOriginal, second: DecodedOriginal) -> Iterator[tuple[str, bool]]:
    """Yield each `(background, to_srgb)` under which one file may have been saved as the other."""
    if first.has_same_profile(second):
        conversions = [False]  # a conversion would clip the colours outside sRGB
    else:  # a program that removes a profile may or may not apply it
        conversions = [True, False] if None in (first.profile, second.profile) else [True]
    has_one_alpha = (first.alpha is None) != (second.alpha is None)
    for background in BACKGROUNDS if has_one_alpha else BACKGROUNDS[:1]:
        for to_srgb in conversions:
            yield background, to_srgb


def _create_raster(original: DecodedOriginal, background: str, *, to_srgb: bool) -> Raster:
    image, properties = original.render_image(background, to_srgb=to_srgb), original.properties
    raster = Raster(
        image,
        properties.format,
        is_lossless=properties.is_lossless and not properties.has_full_palette,
        is_indexed=properties.palette_size > 0,
        has_palette=properties.has_full_palette,
        has_capture_time=properties.get_exif_value("DateTimeOriginal") is not None,
    )
    if properties.quantization is None:
        return raster
    steps = np.array(properties.quantization, np.float32).reshape(2, BLOCK_SIDE, BLOCK_SIDE)
    luma_steps, chroma_steps = steps.swapaxes(1, 2) if swaps_axes(original.transpose) else steps
    grid_origin = (
        image.width % BLOCK_SIDE if original.transpose in _REVERSES_X else 0,
        image.height % BLOCK_SIDE if original.transpose in _REVERSES_Y else 0,
    )
    raster = replace(raster, luma_steps=luma_steps, chroma_steps=chroma_steps)
    is_converted = original.is_converted or image is not original.colours
    return raster if is_converted else replace(raster, grid_origin=grid_origin)
