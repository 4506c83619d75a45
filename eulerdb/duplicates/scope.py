"""The one or two collections that are searched for duplicates, and the state of their files."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import NamedTuple

from eulerdb.duplicates.placement import Placement, compute_placement
from eulerdb.duplicates.results import FileState
from eulerdb.engine.originals import fetch_original, read_verified_bytes
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import DamageError, NotFoundError
from eulerdb.ingest.extraction import count_usable_cores
from eulerdb.store import contents, verdicts
from eulerdb.store.contents import Content, ContentItem
from eulerdb.store.verdicts import ImageReference

_DIGESTS_PER_STATEMENT = 500
_MAX_THREADS = 4  # more would mostly wait for the GIL


class StoredImage(NamedTuple):
    """An item, with the state that its file has now. `inode` includes the device."""

    runner: TransactionRunner
    item: ContentItem
    state: FileState | None
    inode: tuple[int, int] | None
    placement: Placement

    @property
    def is_current(self) -> bool:
        return self.state in (None, "present")

    @property
    def can_be_kept(self) -> bool:
        return self.is_current and not self.placement.system_directory

    def describe_location(self) -> str:
        """Return a predicate that says why this image cannot replace a file."""
        if not self.is_current:
            return f"has a {self.state} file"
        kind = self.placement.system_directory
        return f"is in a {kind} directory" if kind else "has no file"

    def can_replace(self, other: StoredImage) -> bool:
        """Return whether `other` may be deleted if this image covers its content.

        A file is replaced only by another file: not by a row, nor by a second name of itself.
        """
        is_other_file = self.inode is not None and self.inode != other.inode
        return self.can_be_kept and other.is_current and (other.inode is None or is_other_file)


class Scope:
    def __init__(self, runners: list[TransactionRunner], preferred_directories: list[str]) -> None:
        self.runners, self._preferred_directories = runners, preferred_directories
        has_one_connection = any(runner.connector.is_caller_connection for runner in runners)
        self.thread_count = 1 if has_one_connection else min(count_usable_cores(), _MAX_THREADS)
        self.cannot_link, self._exemptions = runners[0].run_read(
            lambda session, _: verdicts.fetch_verdicts(session)
        )
        self._images: dict[bytes, list[StoredImage]] = {}

    def iter_digest_counts(
        self, runner: TransactionRunner, page_size: int
    ) -> Iterator[dict[bytes, int]]:
        """Yield the digests of one collection a page at a time, each with its number of items."""
        last = b""
        while page := runner.run_read(
            partial(contents.list_digests_after, last=last, limit=page_size)
        ):
            yield dict(page)
            last = page[-1][0]

    def fetch_contents(
        self, runner: TransactionRunner, digests: list[bytes]
    ) -> dict[bytes, Content]:
        return runner.run_read(lambda session, _: contents.fetch_contents(session, digests))

    def load_images(self, digests: Iterable[bytes]) -> None:
        """Fetch the items with these digests, and hash their files."""
        new_digests = sorted({digest for digest in digests if digest not in self._images})
        for batch in batched(new_digests, _DIGESTS_PER_STATEMENT, strict=False):
            images = defaultdict(list)
            for runner in self.runners:
                for item in runner.run_read(
                    partial(contents.fetch_content_items, digests=list(batch))
                ):
                    reference = ImageReference(runner.name, item.key, item.digest)
                    if not verdicts.is_exempt(self._exemptions, reference):
                        images[item.digest].append(self._inspect_item(runner, item))
            self._images |= {digest: _drop_aliases(images[digest]) for digest in batch}

    def get_images(self, digest: bytes) -> list[StoredImage]:
        """Return the loaded images with `digest`, from the best to keep to the worst."""
        return self._images[digest]

    def is_spanned_by(self, digests: Iterable[bytes]) -> bool:
        """Return whether each collection has a loaded image with one of `digests`."""
        runners = {image.runner for digest in digests for image in self._images[digest]}
        return len(runners) == len(self.runners)

    def read_original(self, digest: bytes) -> bytes | None:
        """Return the bytes with `digest` from a file or from the database, if either has them."""
        for image in self._images[digest]:
            with suppress(NotFoundError, DamageError):
                if image.state == "present":
                    return read_verified_bytes(
                        contents.Original("", digest, "", image.item.path, None)
                    )
                original = fetch_original(image.runner, image.item.key)
                return read_verified_bytes(original._replace(digest=digest))
        return None

    def _inspect_item(self, runner: TransactionRunner, item: ContentItem) -> StoredImage:
        state, inode = (
            inspect_file(item.path, item.size, item.digest) if item.path else (None, None)
        )
        placement = compute_placement(item.key, item.path, self._preferred_directories)
        return StoredImage(runner, item, state, inode, placement)


def inspect_file(path: str, size: int, digest: bytes) -> tuple[FileState, tuple[int, int] | None]:
    """Return whether the file still has `digest`; and if so, its device and inode."""
    try:
        status = os.stat(path)
        if status.st_size == size:
            with open(path, "rb") as file:
                if hashlib.file_digest(file, "sha256").digest() == digest:
                    return "present", (status.st_dev, status.st_ino)
    except OSError:
        return "missing", None
    return "changed", None


def _drop_aliases(images: list[StoredImage]) -> list[StoredImage]:
    """Sort `images`, and keep only the best of each file's names within a collection."""
    distinct: dict[tuple[TransactionRunner, object], StoredImage] = {}
    for image in sorted(images, key=lambda image: (not image.is_current, image.placement)):
        distinct.setdefault((image.runner, image.inode or image.item.key), image)
    return list(distinct.values())
