"""The specification of a feature, as users declare it and as the table `features` stores it."""

import math
import re
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

from eulerdb.errors import InputError, SchemaError
from eulerdb.validation import validate_integer, validate_name, validate_number

MAX_DIM = 4096
MAX_KDTREE_DIM = 12
TREE_SETTINGS = ("min_size", "max_size", "dist_threshold")
_MAX_LEAF_SIZE = 100_000


@dataclass(frozen=True)
class Feature:
    """A kind of vector, its metric, and the settings of its k-d tree.

    `Collection.features` lists them. To declare one, use `Vector`, `Euler` or `Learned`.

    Attributes:
        name, dim, metric, p: As in `Vector`.
        min_size, max_size, dist_threshold: As in `Euler`.
        version: The version of the extractor or model, or None for your own vectors.
        learned: Whether an `Embedder` computes it.

    Example:
        >>> [(feature.name, feature.dim) for feature in photos.features]
    """

    name: str
    dim: int
    metric: str = "l2"
    _: KW_ONLY
    p: float | None = None
    min_size: int | None = None
    max_size: int | None = None
    dist_threshold: float | None = None
    version: int | str | None = None
    learned: bool | None = None

    def __post_init__(self) -> None:
        validate_name("feature", self.name)
        self._set_field("dim", validate_integer("dim", self.dim, 1, MAX_DIM))
        self._normalize_metric()
        for name in ("min_size", "max_size"):
            if getattr(self, name) is not None:
                self._set_field(
                    name, validate_integer(name, getattr(self, name), 1, _MAX_LEAF_SIZE)
                )
        if self.dist_threshold is not None:
            threshold = validate_number("dist_threshold", self.dist_threshold, 0)
            self._set_field("dist_threshold", threshold if threshold < math.inf else None)
        if self.min_size and self.max_size and self.min_size > self.max_size:
            raise InputError(f"min_size {self.min_size} is above max_size {self.max_size}")
        if self.dim > MAX_KDTREE_DIM and self.tree_settings:
            raise InputError(
                f"min_size, max_size and dist_threshold apply up to {MAX_KDTREE_DIM} dimensions, "
                f"and {self.name!r} has {self.dim}"
            )

    def _set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _normalize_metric(self) -> None:
        if self.metric == "lp":
            self._set_field("metric", f"l{validate_number('p', self.p, 1):.15g}")
            self._set_field("p", None)
        if self.p is not None:
            raise InputError(f"p requires metric='lp', not {self.metric!r}")
        if not re.fullmatch(r"cosine|hamming|linf|l[1-9]\d*(\.\d+)?", str(self.metric)):
            raise InputError(
                f"metric is 'l2', 'l1', 'linf', 'lp' with p, 'cosine' or 'hamming', "
                f"not {self.metric!r}"
            )

    @property
    def from_images(self) -> bool:
        return self.version is not None

    @property
    def tree_settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in TREE_SETTINGS}
        return {name: value for name, value in settings.items() if value is not None}

    def to_json(self) -> dict[str, Any]:
        """Return the attributes that are not None, as a dict of JSON values.

        Example:
            >>> photos.features[0].to_json()
        """
        return {name: value for name, value in asdict(self).items() if value is not None}


class Vector(Feature):
    """A feature whose vectors you supply.

    Args:
        name: The feature's name, of 1 to 200 printable characters.
        dim: The number of dimensions, from 1 to 4,096; for "hamming", the number of bits.
        metric: "l2", "l1", "linf", any other order such as "l3", "cosine" or "hamming".
        p: The order, with `metric="lp"`.
        min_size, max_size, dist_threshold: The k-d tree's settings, as in `Euler`. They apply up
            to 12 dimensions.
        version, learned: Inherited from `Feature` for image features. Leave them None.

    Raises:
        InputError: An argument is outside these limits.

    Example:
        >>> points = db.collection("points", [eulerdb.Vector("v", dim=128, metric="cosine")])
    """


@dataclass(frozen=True, kw_only=True)
class UnsupportedFeature(Feature):
    """A stored feature that this release can list, but neither compute nor search."""

    spec: dict[str, Any] = field(hash=False)
    reason: str

    def __post_init__(self) -> None:
        """Skip validation: a later release may allow other values."""

    def to_json(self) -> dict[str, Any]:
        return dict(self.spec)

    def create_error(self) -> SchemaError:
        return SchemaError(f"feature {self.name!r} {self.reason}: upgrade eulerdb")
