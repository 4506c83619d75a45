"""A user's marks that images are not duplicates. They hold digests, so they survive a move."""

import datetime
from collections import ChainMap, defaultdict
from functools import partial
from typing import Any, NamedTuple

from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import InputError, NotFoundError
from eulerdb.store import contents, items, verdicts
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.session import Session
from eulerdb.store.verdicts import ImageReference, VerdictRow


class Mark(NamedTuple):
    """One call of `Collection.not_duplicate`.

    Attributes:
        id: What `Collection.undo_mark` takes.
        key: The marked image's key, as it was at that time.
        others: The keys of the images that it is not a duplicate of.
        collection: The collection of `key`.
        created: When it was made; None for a mark of release 0.1.0.

    Example:
        >>> photos.undo_mark(photos.list_marks()[0].id)
    """

    id: str
    key: str
    others: list[str]
    collection: str
    created: datetime.datetime | None

    def to_json(self) -> dict[str, Any]:
        """Return the mark as `eulerdb not-duplicate --list --json` prints it.

        Example:
            >>> json.dumps(mark.to_json())
        """
        return self._asdict() | {"created": self.created and self.created.isoformat()}


def record_exclusion(
    runners: list[TransactionRunner], key: str, others: list[str], undo: bool
) -> None:
    """Record or undo a mark.

    `key` is looked up in the first collection first, and `others` in the one that it is not from.
    """
    images = [_find_images(runner, [key, *others]) for runner in runners]
    if key not in images[0]:
        images.reverse()
    try:
        mark = verdicts.Mark(
            ChainMap(*images)[key], map(ChainMap(*reversed(images)).__getitem__, others)
        )
    except KeyError as error:
        names = " or ".join(repr(runner.name) for runner in runners)
        raise NotFoundError(f"collection {names} has no image {error.args[0]!r}") from None
    if mark.others:
        write_mark = verdicts.undo_mark if undo else verdicts.insert_mark
        runners[0].run_write(lambda writer: write_mark(writer.session, mark))


def list_marks(session: Session, schema: CollectionSchema) -> list[Mark]:
    """Return the marks that were made in this collection or affect its images, newest first."""
    rows_by_id: dict[str, list[VerdictRow]] = defaultdict(list)
    for row in verdicts.fetch_verdict_rows(session):
        rows_by_id[row.public_id].append(row)
    digests = {
        digest for rows in rows_by_id.values() for row in rows for digest in (row.first, row.second)
    }
    keys = defaultdict(list)
    for item in sorted(contents.fetch_content_items(session, schema, sorted(digests))):
        keys[item.digest].append(item.key)
    marks = []
    for mark_id, rows in rows_by_id.items():
        row = rows[0]
        is_in_effect = any(keys[row.first] and keys[row.second] for row in rows)
        if row.marked_key and row.marked_collection:
            if is_in_effect or schema.name in (row.marked_collection, row.other_collection):
                others = [row.other_key or "" for row in rows]
                marks.append(
                    Mark(mark_id, row.marked_key, others, row.marked_collection, row.created)
                )
        elif is_in_effect:  # release 0.1.0 stored no keys, except that of an exempted file
            key = row.key or keys[row.first][0]
            marks.append(
                Mark(
                    mark_id,
                    key,
                    [other for other in keys[row.second] if other != key],
                    schema.name,
                    None,
                )
            )
    return sorted(
        marks, key=lambda mark: (-mark.created.timestamp() if mark.created else 0, mark.key)
    )


def undo_mark(runner: TransactionRunner, mark_id: str) -> bool:
    if not isinstance(mark_id, str):
        raise InputError(f"mark_id is the `id` of one of `list_marks()`, not {mark_id!r}")
    return runner.run_write(lambda writer: verdicts.delete_by_public_id(writer.session, mark_id))


def _find_images(runner: TransactionRunner, keys: list[str]) -> dict[str, ImageReference]:
    return {
        key: ImageReference(runner.name, key, item.digest)
        for key, item in runner.run_read(partial(items.find_items, keys=keys)).items()
        if item.digest
    }
