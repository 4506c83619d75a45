"""Reading an image's original bytes, from the database or from its file."""

import hashlib
from contextlib import suppress

import numpy as np

from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import DamageError, ImageError, NotFoundError
from eulerdb.media.sources import read_image_bytes
from eulerdb.store import contents, items
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.contents import Original
from eulerdb.store.session import Session


def fetch_original(runner: TransactionRunner, key: str) -> Original:
    def read_row(session: Session, schema: CollectionSchema) -> Original:
        runner.get_image_features(schema.features)
        ids = np.array([item.id for item in items.find_items(session, schema, [key]).values()])
        for _, (original,) in contents.iter_originals(session, ids):
            return original
        raise schema.create_missing_key_error(key)

    return runner.run_read(read_row)


def read_verified_bytes(original: Original) -> bytes:
    """Return the stored bytes, or else those of the file. Either must match the stored digest."""
    data = original.data
    if data is None and original.path:
        with suppress(ImageError):
            data = read_image_bytes(original.path)
    if data is not None and hashlib.sha256(data).digest() == original.digest:
        return data
    if original.data is not None:
        raise DamageError(f"the stored bytes of {original.key!r} are altered")
    detail = ", and its file is missing or changed" if original.path else ""
    raise NotFoundError(f"{original.key!r} was stored without its original{detail}")
