"""Features that a user's function computes. The database keeps their names, never their code."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eulerdb.errors import InputError
from eulerdb.features.registry import IMAGE_FEATURES
from eulerdb.features.spec import Feature

_MAX_MAGNITUDE = 1e17  # as for users' own vectors


class Embedder(Protocol):
    """The protocol of a learned feature: a callable from images to vectors, compared by cosine.

    It takes a sequence of upright RGB Pillow images of at most 500 pixels a side, and returns an
    array of shape (len(images), dim). No vector may be zero, or have a value that is not finite.

    Attributes:
        name: The feature's name, which must differ from the built-in ones.
        dim: The number of dimensions.
        version: Any text that changes whenever the vectors would.

    Example:
        >>> class Tiny:
        ...     name, dim, version = "tiny", 48, "1"
        ...
        ...     def __call__(self, images):
        ...         return [np.ravel(image.resize((4, 4))) + 1.0 for image in images]
        >>> photos = db.collection("photos", learned=Tiny())
    """

    @property
    def name(self) -> str: ...

    @property
    def dim(self) -> int: ...

    @property
    def version(self) -> str: ...

    def __call__(self, images: Sequence[Image.Image], /) -> Any: ...


@dataclass(frozen=True)
class Learned:
    """An `Embedder` that calls a plain function.

    Args:
        name: The feature's name, which must differ from the built-in ones.
        dim: The number of dimensions.
        function: Takes a sequence of Pillow images, and returns an array of shape (len(images),
            dim).
        version: Any text that changes whenever the vectors would.

    Example:
        >>> photos = db.collection("photos", learned=eulerdb.Learned("clip", 512, model.encode))
    """

    name: str
    dim: int
    function: Callable[[Sequence[Image.Image]], Any]
    version: str = "1"

    def __call__(self, images: Sequence[Image.Image], /) -> Any:
        return self.function(images)


Embedders = Mapping[str, Embedder]
NO_EMBEDDERS: Embedders = frozendict()


def create_learned_feature(embedder: Embedder) -> Feature:
    if not all(hasattr(embedder, name) for name in ("name", "dim", "version")):
        raise InputError("a learned feature needs a name, a dim and a version: see eulerdb.Learned")
    if embedder.name in IMAGE_FEATURES:
        raise InputError(f"{embedder.name!r} is the name of a built-in feature")
    return Feature(
        embedder.name, embedder.dim, "cosine", version=str(embedder.version), learned=True
    )


def require_embedders(embedders: Embedders, features: Iterable[str]) -> list[Embedder]:
    """Return the embedders of the learned features among `features`, or raise `InputError`."""
    names = [name for name in features if name not in IMAGE_FEATURES]
    for name in names:
        if name not in embedders:
            raise InputError(
                f"the collection has the learned feature {name!r}, whose model you must give: "
                "`learned=` in Python, or `--learned` on the command line"
            )
    return [embedders[name] for name in names]


def embed_images(
    embedders: Embedders, features: Iterable[str], images: Sequence[Image.Image]
) -> list[dict[str, NDArray[Any]]]:
    """Return, for each image, its vectors of the learned features among `features`."""
    vectors_by_image: list[dict[str, NDArray[Any]]] = [{} for _ in images]
    for embedder in require_embedders(embedders, features):
        rows = np.asarray(embedder([image.copy() for image in images]))
        if rows.shape != (len(images), embedder.dim) or rows.dtype.kind not in "buif":
            raise InputError(
                f"{embedder.name!r} gave {rows.dtype} of shape {rows.shape}, "
                f"not numbers of shape {(len(images), embedder.dim)}"
            )
        rows = rows.astype(np.float32)
        if not ((np.abs(rows) < _MAX_MAGNITUDE).all() and rows.any(axis=1).all()):
            raise InputError(f"{embedder.name!r} gave a vector that is zero or not finite")
        for vectors, row in zip(vectors_by_image, rows):
            vectors[embedder.name] = row
    return vectors_by_image
