"""Computing an image's fields, thumbnail and features, or reusing those of identical bytes."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from eulerdb.arrays import Array
from eulerdb.features.learned import Embedders, embed_images
from eulerdb.features.registry import IMAGE_FEATURES, extract_features
from eulerdb.ingest.sources import LoadedImage
from eulerdb.media.decode import DECODER_VERSION, decode_image, needs_redecoding
from eulerdb.store import contents, origins, reads
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.contents import Content
from eulerdb.store.session import Session


class Extraction(NamedTuple):
    """`working_image` is set while the learned features are still to be computed from it."""

    content: Content
    vectors: dict[str, Array]
    working_image: Image.Image | None = None


class ExtractedImage(NamedTuple):
    image: LoadedImage
    extraction: Extraction


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


def extract_image(data: bytes, digest: bytes, feature_names: Sequence[str]) -> Extraction:
    """Decode `data` and compute the built-in features. Needs neither files nor a database."""
    decoded = decode_image(data)
    content = Content(
        digest,
        decoded.format,
        decoded.width,
        decoded.height,
        len(data),
        decoded.taken,
        decoded.camera,
        decoded.thumbnail(),
        DECODER_VERSION,
    )
    has_learned = any(name not in IMAGE_FEATURES for name in feature_names)
    vectors = extract_features(decoded, feature_names)
    return Extraction(content, vectors, decoded.working if has_learned else None)


def add_learned_features(
    embedders: Embedders, feature_names: Sequence[str], extractions: Sequence[Extraction]
) -> list[Extraction]:
    images = [image for _, _, image in extractions if image is not None]
    learned = iter(embed_images(embedders, feature_names, images) if images else ())
    return [
        Extraction(content, vectors if image is None else vectors | next(learned))
        for content, vectors, image in extractions
    ]


def is_outdated(data: bytes, decoder_version: int) -> bool:
    """Return whether `data` decodes differently than it did with `decoder_version`."""
    return decoder_version < DECODER_VERSION and needs_redecoding(data, decoder_version)


def read_stored_extractions(
    session: Session, schema: CollectionSchema, images: Sequence[LoadedImage]
) -> dict[bytes, Extraction | None]:
    """Return an schema for each digest that the collection has: None if it cannot be reused."""
    data_by_digest = {image.digest: image.data for image in images}
    duplicates = origins.find_exact_duplicates(session, schema, list(data_by_digest))
    extractions: dict[bytes, Extraction | None] = dict.fromkeys(duplicates)
    item_ids = {
        digest: item_id
        for digest, (item_id, decoder_version) in duplicates.items()
        if not is_outdated(data_by_digest[digest], decoder_version)
    }
    if not item_ids:
        return extractions
    stored_contents = contents.fetch_contents(session, list(item_ids))
    indexes, sorted_ids = list(schema.indexes.values()), np.array(sorted(item_ids.values()))
    _, values = reads.fetch_vectors_by_feature(session, schema, indexes, sorted_ids)
    incomplete_ids = {item_id for rows in values for item_id in rows.missing_ids.tolist()}
    for digest, item_id in item_ids.items():
        if digest in stored_contents and item_id not in incomplete_ids:
            vectors = (rows.stored[rows.ids == item_id] for rows in values)
            extractions[digest] = Extraction(
                stored_contents[digest], dict(zip(schema.indexes, vectors))
            )
    return extractions
