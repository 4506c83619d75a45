"""From what a user searches for to the queries that the planner takes."""

import hashlib
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from eulerdb.arrays import Array, Doubles, Floats
from eulerdb.engine.reader import IndexReader
from eulerdb.errors import DamageError
from eulerdb.features import keypoints
from eulerdb.features.learned import NO_EMBEDDERS, Embedders, embed_images
from eulerdb.features.registry import REGISTRY, extract_features
from eulerdb.index.metrics import Metric
from eulerdb.index.space import VectorSpace
from eulerdb.matching.image import MatchImage
from eulerdb.media.decode import DecodedImage, decode_image
from eulerdb.media.sources import decode_source
from eulerdb.store.contents import Preview
from eulerdb.store.filters import Filter

NO_KEYPOINTS = keypoints.unpack_keypoints(np.empty((0, keypoints.ROW_DTYPE.itemsize), np.uint8))


@dataclass(slots=True)
class VectorQuery:
    """A search of one index. Items with the SHA-256 `digest` come first, at distance 0."""

    point: Floats
    weights_and_box: Doubles  # the weight of each axis, optionally followed by a box's corners
    metric: Metric
    k: int = 0  # no limit
    radius: float = math.inf
    recall: float = 1.0
    plan: str = "auto"
    where: Filter | None = None
    digest: bytes | None = None


class QueryImage(NamedTuple):
    """An image to search for, with its stored vectors by feature name."""

    digest: bytes
    image: MatchImage
    vectors: dict[str, Array]


class QueryInput:
    """A vector or an image. An image is decoded once, however often the search is retried."""

    def __init__(self, source: Any, embedders: Embedders = NO_EMBEDDERS) -> None:
        self._source, self._embedders = source, embedders
        self._vectors: dict[str, Array] = {}

    @property
    def is_vector(self) -> bool:
        source = self._source
        return type(source) in (list, tuple) or (
            isinstance(source, np.ndarray) and source.ndim == 1
        )

    def to_point(self, space: VectorSpace) -> tuple[Floats, bytes | None]:
        """Return the point in `space`, and the digest if the input is an image."""
        if not space.feature.from_images or self.is_vector:
            return space.to_query(self._source), None
        query = self.to_query_image([space.feature.name])
        return space.to_query(query.vectors[space.feature.name]), query.digest

    def to_query_image(self, feature_names: Iterable[str]) -> QueryImage:
        if isinstance(self._source, QueryImage):
            return self._source
        digest, image = self._decoded
        missing = [name for name in feature_names if name not in self._vectors]
        self._vectors |= extract_features(image, missing)
        self._vectors |= embed_images(self._embedders, missing, [image.working])[0]
        size, image_keypoints = (image.width, image.height), _unpack_keypoints(self._vectors)
        match_image = MatchImage(image.working, size, image_keypoints, image.taken, image.camera)
        return QueryImage(digest, match_image, self._vectors)

    @cached_property
    def _decoded(self) -> tuple[bytes, DecodedImage]:
        data, image = decode_source(self._source, decode_image)
        return hashlib.sha256(data).digest(), image


def fetch_query_image(reader: IndexReader, item_id: int) -> QueryImage:
    """Return a stored image as a query. Its thumbnail takes the place of the working image."""
    indexes = reader.schema.supported_indexes
    stored = reader.fetch_vectors_by_feature(list(indexes.values()), np.array([item_id]))
    vectors = {
        name: indexes[name].space.to_item_value(rows.stored) for name, rows in stored.items()
    }
    preview = reader.fetch_previews([item_id])[item_id]
    return QueryImage(preview.digest, decode_preview(preview, _unpack_keypoints(vectors)), vectors)


def decode_preview(preview: Preview, image_keypoints: keypoints.BinaryKeypoints) -> MatchImage:
    try:
        thumbnail = Image.open(io.BytesIO(preview.thumbnail), formats=["JPEG"]).convert("RGB")
    except OSError as error:
        raise DamageError(f"the thumbnail of content {preview.digest.hex()} is corrupt") from error
    size = (preview.width, preview.height)
    return MatchImage(thumbnail, size, image_keypoints, preview.taken, preview.camera)


def _unpack_keypoints(vectors: dict[str, Array]) -> keypoints.BinaryKeypoints:
    for name, stored in vectors.items():
        if name in REGISTRY and REGISTRY[name].has_keypoints:
            return keypoints.unpack_keypoints(stored)
    return NO_KEYPOINTS
