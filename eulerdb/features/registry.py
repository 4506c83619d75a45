"""The built-in image features. Each is one entry of REGISTRY.

The extractors are imported lazily, so that listing the features does not import numba.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from eulerdb.errors import InputError
from eulerdb.features.spec import Feature, UnsupportedFeature
lazy from eulerdb.arrays import Array
lazy from eulerdb.features import colour, euler, keypoints, texture
lazy from eulerdb.features.views import ImageViews
lazy from eulerdb.media.decode import DecodedImage

type Extractor = Callable[[ImageViews], Array]

MAX_KEYPOINTS = 320
KEYPOINT_FRAME_BYTES = 6


class Fusion(NamedTuple):
    """A global feature's part in the fused L1 distance, which ranks look-alikes."""

    weight: float
    typical_distance: float  # between two unrelated photos
    supplies_candidates: bool


@dataclass(frozen=True, kw_only=True)
class FeatureTraits:
    """The defaults are those of learned features, and of users' own vectors."""

    max_rows_per_item: int = 1
    is_standardized: bool = False  # distances divide each axis by its σ in the collection
    is_optional: bool = True  # `evaluate` may advise dropping it

    @property
    def has_keypoints(self) -> bool:
        return self.max_rows_per_item > 1


@dataclass(frozen=True, kw_only=True)
class BuiltInFeature(FeatureTraits):
    feature: Feature  # its name, dimension and metric, and the version that `extractor` computes
    extractor: Extractor
    fusion: Fusion | None
    readable_versions: tuple[int, ...] = (1,)  # stored values that compare with the extractor's


REGISTRY = {
    entry.feature.name: entry
    for entry in (
        BuiltInFeature(
            feature=Feature("euler", 4, "l2", version=1),
            extractor=lambda views: euler.extract_euler_vector(views.working_grey),
            fusion=Fusion(0.01, 400, supplies_candidates=False),
            is_standardized=True,
            is_optional=False,
        ),
        BuiltInFeature(
            feature=Feature("euler_curve", 32, "l1", version=1),
            extractor=lambda views: euler.extract_euler_curve(views.small_grey),
            fusion=Fusion(1.0, 420, supplies_candidates=False),
        ),
        BuiltInFeature(
            feature=Feature("colour", 349, "l1", version=1),
            extractor=lambda views: colour.extract_colour(views.small_rgb),
            fusion=Fusion(2.7, 4700, supplies_candidates=True),
        ),
        BuiltInFeature(
            feature=Feature("texture", 279, "l1", version=1),
            extractor=lambda views: texture.extract_texture(views.structures, views.small_rgb),
            fusion=Fusion(2.1, 2500, supplies_candidates=True),
        ),
        BuiltInFeature(
            feature=Feature("edges", 176, "l1", version=1),
            extractor=lambda views: texture.extract_edges(views.structures),
            fusion=Fusion(1.2, 1650, supplies_candidates=True),
        ),
        BuiltInFeature(
            feature=Feature("sift", 128, "hamming", version=1),
            extractor=lambda views: keypoints.extract_keypoints(views.working_grey, MAX_KEYPOINTS),
            fusion=None,
            max_rows_per_item=MAX_KEYPOINTS,
            is_optional=False,
        ),
    )
}
IMAGE_FEATURES = {name: entry.feature for name, entry in REGISTRY.items()}
BUILT_IN_FEATURES = tuple(REGISTRY)
_DEFAULT_TRAITS = FeatureTraits()


def Euler(
    min_size: int | None = None, max_size: int | None = None, dist_threshold: float | None = None
) -> Feature:
    """Return the feature "euler" with the k-d tree settings of Bishnu et al.

    Args:
        min_size: A node with fewer rows is never split. The default is half of `max_size`.
        max_size: Two sibling leaves are merged if they have at most this many rows together, and
            are nearer than `dist_threshold`. The default is what fits a page.
        dist_threshold: The limit on the minimum median distance from a row of one sibling to the
            other sibling, in raw units. By default there is none.

    Raises:
        InputError: A setting is negative, or `min_size` is above `max_size`.

    Example:
        >>> coil = db.collection("coil", [eulerdb.Euler(20, 30, 300)])
    """
    return replace(
        IMAGE_FEATURES["euler"], min_size=min_size, max_size=max_size, dist_threshold=dist_threshold
    )


def extract_features(image: DecodedImage, names: Iterable[str]) -> dict[str, Array]:
    """Return the stored vectors of the built-in features among `names`."""
    views = ImageViews(image)
    return {name: REGISTRY[name].extractor(views) for name in names if name in REGISTRY}


def get_traits(feature: Feature) -> FeatureTraits:
    return REGISTRY.get(feature.name, _DEFAULT_TRAITS) if feature.from_images else _DEFAULT_TRAITS


def resolve_feature(feature: Feature | str) -> Feature:
    """Return `feature` itself, or the built-in feature of that name."""
    if isinstance(feature, Feature):
        return feature
    if not isinstance(feature, str) or feature not in REGISTRY:
        hint = (
            "; pass a learned feature as `--learned` or `learned=`" if feature == "dinov2" else ""
        )
        raise InputError(f"unknown feature {feature!r}: choose from {', '.join(REGISTRY)}{hint}")
    return IMAGE_FEATURES[feature]


def are_compatible(requested: Feature, stored: Feature) -> bool:
    """Return whether values computed for `requested` can be compared with those of `stored`."""
    traits, identity = get_traits(requested), ("name", "dim", "metric", "learned")
    versions = traits.readable_versions if isinstance(traits, BuiltInFeature) else ()
    return stored.version in (requested.version, *versions) and all(
        getattr(requested, name) == getattr(stored, name) for name in identity
    )


def parse_stored_feature(spec: dict[str, Any]) -> Feature:
    """Return an `UnsupportedFeature` for an unknown version, built-in name, key or value."""
    settings = {field.name: spec[field.name] for field in fields(Feature) if field.name in spec}
    try:
        feature = Feature(**settings)
    except InputError as error:
        reason = f"has a setting that this eulerdb does not support ({error})"
    else:
        built_in = IMAGE_FEATURES.get(feature.name)
        needs_extractor = feature.from_images and not feature.learned
        if unknown_keys := sorted(spec.keys() - settings.keys()):
            reason = f"has the settings {unknown_keys}, which this eulerdb does not support"
        elif not needs_extractor or (built_in and are_compatible(built_in, feature)):
            return feature
        else:
            reason = f"is stored in version {feature.version}, which this eulerdb cannot compute"
    return UnsupportedFeature(**settings, spec=spec, reason=reason)
