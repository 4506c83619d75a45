"""Converting the arguments of `ingest` and `add` to the pipeline's inputs."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from eulerdb.errors import ImageError, InputError
from eulerdb.ingest.files import (
    File,
    PathName,
    Walker,
    describe_error,
    read_file,
    stat_file,
    to_file_key,
)
from eulerdb.ingest.report import Failure, SkippedFile
from eulerdb.media.limits import MAX_BYTES
from eulerdb.media.sources import read_image_bytes
from eulerdb.store import text

Source = PathName | Iterable[Any]


class Payload(NamedTuple):
    data: bytes
    digest: bytes

    @classmethod
    def from_bytes(cls, data: bytes) -> Payload:
        return cls(data, hashlib.sha256(data).digest())


class ImageInput(NamedTuple):
    """An image to store: a `file`, a `payload`, or both if the file has been read.

    `fields` are merged into the key's stored fields, or replace them if `replaces_fields`.
    """

    key: str
    fields: text.Metadata
    replaces_fields: bool = False
    file: File | None = None
    payload: Payload | None = None

    @property
    def size(self) -> int:
        if self.payload:
            return len(self.payload.data)
        return min(self.file.size, MAX_BYTES) if self.file else 0


class LoadedImage(NamedTuple):
    """An input and its bytes. `source.payload` is None."""

    source: ImageInput
    data: bytes
    digest: bytes


def load_image(source: ImageInput) -> LoadedImage:
    file, payload = source.file, source.payload
    if payload is None:
        assert file is not None
        file, data = read_file(file)
        payload = Payload.from_bytes(data)
    return LoadedImage(source._replace(file=file, payload=None), *payload)


def normalize_fields(metadata: text.Metadata | None) -> dict[str, Any]:
    """Return `metadata` as the database will return it."""
    fields: dict[str, Any] = text.from_json(text.encode_metadata(metadata) or "{}")
    return fields


def create_input(
    image: Any, key: text.Key | None, fields: text.Metadata, replaces_fields: bool
) -> ImageInput:
    """Anything but a file is read at once, since its owner may close or reuse it."""
    key_text = None if key is None else text.normalize_key(key)
    if not isinstance(image, str | os.PathLike):
        payload = Payload.from_bytes(read_image_bytes(image))
        return ImageInput(key_text or payload.digest.hex(), fields, replaces_fields, None, payload)
    try:
        file = stat_file(to_file_key(image))
    except (OSError, ValueError) as error:
        raise ImageError(f"{os.fspath(image)}: {describe_error(error)}") from error
    return ImageInput(key_text or file.path, fields, replaces_fields, file)


class Sources:
    """The inputs of one ingest. `is_path_list` means that they can all be listed in advance."""

    def __init__(self, source: Source, fields: text.Metadata, walker: Walker) -> None:
        is_single_image = isinstance(source, bytes | bytearray | memoryview) or (
            isinstance(source, np.ndarray) and source.ndim in (2, 3)
        )
        if is_single_image or not isinstance(source, str | os.PathLike | Iterable):
            raise InputError(f"ingest takes paths or an iterable, not {type(source).__name__}")
        entries = source.items() if isinstance(source, Mapping) else source
        self._entries: Iterable[Any] = (
            [entries] if isinstance(entries, str | os.PathLike) else entries
        )
        self._fields, self._walker = fields, walker
        self.is_path_list = isinstance(self._entries, Sized) and all(
            isinstance(entry, str | os.PathLike) for entry in self._entries
        )

    def __iter__(self) -> Iterator[ImageInput | Failure | SkippedFile]:
        if self.is_path_list:
            yield from self._walk_paths(self._entries)
            return
        for position, entry in enumerate(self._entries, 1):
            if isinstance(entry, str | os.PathLike):
                yield from self._walk_paths([entry])
            else:
                yield self._parse_record(entry, position)

    def _walk_paths(
        self, paths: Iterable[PathName]
    ) -> Iterator[ImageInput | Failure | SkippedFile]:
        for entry in self._walker.walk(map(to_file_key, paths)):
            if isinstance(entry, File):
                yield ImageInput(entry.path, self._fields, file=entry)
            else:
                yield entry

    def _parse_record(self, record: Any, position: int) -> ImageInput | Failure:
        has_key = isinstance(record, Sequence) and not isinstance(
            record, bytes | bytearray | memoryview
        )
        key, image, metadata, *_ = (*record, None, None, None) if has_key else (None, record, None)
        try:
            if has_key and len(record) not in (2, 3):
                raise InputError("a record is (key, image) or (key, image, metadata)")
            if image is None or (has_key and key is None):
                raise InputError(f"it has no {'image' if image is None else 'key'}")
            fields = {**self._fields, **normalize_fields(metadata)}
            return create_input(image, key, fields, replaces_fields=metadata is not None)
        except InputError as error:
            return Failure(f"record {position}" if key is None else str(key), str(error))
