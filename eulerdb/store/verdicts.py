"""The pairs of images that users have marked as not being duplicates.

A *mark* is one call of `not_duplicate`. It owns one row for each other image, so two marks that
cover the same pair are undone independently. Rows of release 0.1.0 have an empty `mark_id`.
"""

import datetime
import hashlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

lazy import sqlalchemy as sa
lazy from sqlalchemy.dialects import postgresql

from eulerdb.store import text
from eulerdb.store.session import Session
from eulerdb.store.statements import compile_once
lazy from eulerdb.store.expressions import (
    bind,
    bind_array,
    bind_columns,
    unnest_arrays,
    unnest_columns,
)
lazy from eulerdb.store.schema import verdicts

Exemption = tuple[bytes, str, str | None]  # digest, stored key, and collection or None for all


class ImageReference(NamedTuple):
    collection: str
    key: str
    digest: bytes


class Mark:
    """The statement that `image` is a duplicate of none of `others`."""

    def __init__(self, image: ImageReference, others: Iterable[ImageReference]) -> None:
        self.image, self.others = image, sorted(set(others) - {image})
        identity = json.dumps([image, *self.others], default=bytes.hex)
        self.id = hashlib.sha256(identity.encode()).digest()

    def build_columns(self) -> tuple[list[bytes], list[bytes], str]:
        """Return the columns `first` and `second`, and the `key` of all rows.

        Digests cannot separate identical files, so then the marked key is exempted from groups.
        """
        digest, other_digests = self.image.digest, [other.digest for other in self.others]
        if digest in other_digests:
            digests = [digest] * len(other_digests)
            return digests, digests, text.encode_keys([self.image.key])[0][0]
        return (
            [min(digest, other) for other in other_digests],
            [max(digest, other) for other in other_digests],
            "",
        )


class VerdictRow(NamedTuple):
    """In a row of release 0.1.0, `mark_id` is empty, and all that follows `key` is None."""

    mark_id: bytes
    first: bytes
    second: bytes
    key: str
    marked_collection: str | None
    marked_key: str | None
    other_collection: str | None
    other_key: str | None
    created: datetime.datetime | None

    @property
    def public_id(self) -> str:
        """The id of the row's mark. Each row of release 0.1.0 counts as a mark of its own."""
        content = self.first + self.second + text.escape_text(self.key).encode()
        return (self.mark_id or hashlib.sha256(content).digest()).hex()


def is_exempt(exemptions: set[Exemption], image: ImageReference) -> bool:
    stored_key = text.encode_keys([image.key])[0][0]
    return any((image.digest, stored_key, name) in exemptions for name in (None, image.collection))


@compile_once
def _select_verdicts() -> sa.Executable:
    collection = sa.func.nullif(verdicts.c.marked_collection, verdicts.c.other_collection)
    return sa.select(verdicts.c.first, verdicts.c.second, verdicts.c["key"], collection)


def fetch_verdicts(session: Session) -> tuple[list[tuple[bytes, bytes]], set[Exemption]]:
    """Return the pairs of digests that must not share a group, and the exemptions.

    An exemption across two collections applies only in the marked one: both may have the key.
    """
    rows = session.execute(_select_verdicts())
    return [row[:2] for row in rows if not row[2]], {row[1:] for row in rows if row[2]}


@compile_once
def _select_verdict_rows() -> sa.Executable:
    return sa.select(*(verdicts.c[name] for name in VerdictRow._fields)).order_by(
        verdicts.c.position
    )


def fetch_verdict_rows(session: Session) -> list[VerdictRow]:
    return [
        VerdictRow._make(
            text.unescape_text(value) if isinstance(value, str) else value for value in row
        )
        for row in session.execute(_select_verdict_rows())
    ]


@compile_once
def _insert_mark() -> sa.Executable:
    array_types = {
        "first": sa.LargeBinary,
        "second": sa.LargeBinary,
        "other_collection": sa.Text,
        "other_key": sa.Text,
    }
    arrays = sa.func.unnest(*(bind_array(name, type_) for name, type_ in array_types.items()))
    rows = arrays.table_valued(*array_types, with_ordinality="position").render_derived("others")
    values: dict[str, Any] = {
        **rows.c,
        **bind_columns(
            verdicts, "key", "mark_id", "marked_digest", "marked_collection", "marked_key"
        ),
        "position": rows.c.position - 1,
        "created": sa.func.statement_timestamp(),
    }
    insert = postgresql.insert(verdicts).from_select(list(values), sa.select(*values.values()))
    return insert.on_conflict_do_nothing()


def insert_mark(session: Session, mark: Mark) -> None:
    """Repeating a mark changes nothing."""
    first, second, key = mark.build_columns()
    session.execute(
        _insert_mark(),
        first=first,
        second=second,
        key=key,
        mark_id=mark.id,
        marked_digest=mark.image.digest,
        marked_collection=mark.image.collection,
        marked_key=text.escape_text(mark.image.key),
        other_collection=[other.collection for other in mark.others],
        other_key=[text.escape_text(other.key) for other in mark.others],
    )


@compile_once
def _move_exemptions() -> sa.Executable:
    moves = unnest_arrays(digest=sa.LargeBinary, old_key=sa.Text, new_key=sa.Text)
    other = verdicts.alias()
    is_repeated = sa.exists().where(
        other.c.mark_id == verdicts.c.mark_id,
        other.c.first == verdicts.c.first,
        other.c["key"] == moves.c.new_key,
    )
    return (
        sa.update(verdicts)
        .where(verdicts.c.first == moves.c.digest, verdicts.c["key"] == moves.c.old_key)
        .where(~is_repeated)
        .values(key=moves.c.new_key)
    )


def move_exemptions(session: Session, moves: Iterable[tuple[bytes, str, str]]) -> None:
    """For each (digest, old key, new key) of a moved file, exempt the new key instead."""
    digests, old_keys, new_keys = map(list, zip(*moves))
    session.execute(
        _move_exemptions(),
        digest=digests,
        old_key=text.encode_keys(old_keys)[0],
        new_key=text.encode_keys(new_keys)[0],
    )


@compile_once
def _delete_mark() -> sa.Executable:
    statement = sa.delete(verdicts).where(verdicts.c.mark_id == bind("mark_id", sa.LargeBinary))
    return statement.returning(verdicts.c.position)


def delete_mark(session: Session, mark_id: bytes) -> bool:
    """Return whether the mark existed."""
    return bool(session.execute(_delete_mark(), mark_id=mark_id))


@compile_once
def _delete_pairs() -> sa.Executable:
    pairs = sa.select(unnest_columns(verdicts, "first", "second"))
    is_unattributed = sa.func.length(verdicts.c.mark_id) == 0
    return sa.delete(verdicts).where(
        sa.tuple_(verdicts.c.first, verdicts.c.second).in_(pairs),
        verdicts.c["key"] == bind("key", sa.Text),
        is_unattributed | (verdicts.c.marked_digest == bind("digest", sa.LargeBinary)),
    )


def undo_mark(session: Session, mark: Mark) -> None:
    """Delete the rows of `mark`, or of the same single pair in the opposite order.

    If neither exists, the keys may have moved, or `mark.others` may be part of a mark. Then delete
    these pairs from the marks of the same image, and from the verdicts of release 0.1.0.
    """
    if delete_mark(session, mark.id):
        return
    if len(mark.others) == 1 and delete_mark(session, Mark(mark.others[0], [mark.image]).id):
        return
    first, second, key = mark.build_columns()
    session.execute(_delete_pairs(), first=first, second=second, key=key, digest=mark.image.digest)


def delete_by_public_id(session: Session, public_id: str) -> bool:
    """Return whether the mark existed."""
    for row in fetch_verdict_rows(session):
        if row.public_id == public_id and row.mark_id:
            return delete_mark(session, row.mark_id)
        if row.public_id == public_id:
            key = text.escape_text(row.key)
            session.execute(
                _delete_pairs(), first=[row.first], second=[row.second], key=key, digest=b""
            )
            return True
    return False
