"""Collections and their features."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

lazy import sqlalchemy as sa
lazy from sqlalchemy.dialects import postgresql

from eulerdb.errors import InputError, NotFoundError
from eulerdb.features.registry import parse_stored_feature
from eulerdb.features.spec import Feature, UnsupportedFeature
from eulerdb.index.factory import create_tree_type
from eulerdb.index.space import VectorSpace
from eulerdb.index.tree import generate_id
from eulerdb.index.tree_type import TreeType
from eulerdb.store import row_security
from eulerdb.store.session import Session
from eulerdb.store.statements import Statement, compile_once
lazy from eulerdb.store.expressions import (
    IN_COLLECTION,
    bind,
    bind_id,
    bind_json,
    match_any,
    match_feature,
)
lazy from eulerdb.store.schema import (
    blocks,
    changes,
    collections,
    content_checks,
    feature_values,
    features,
    items,
    nodes,
)

_MAX_LISTED_NAMES = 20

# These are raw, since every search or every write executes them.
_SELECT_SCHEMA = Statement(
    f"""SELECT c.id, c.edition, f.id, f.spec::text FROM eulerdb.collections c
    JOIN eulerdb.features f ON f.collection_id = c.id
    WHERE c.name = :name AND NOT {row_security.IS_ENABLED} ORDER BY f.position"""
)
_EDITION_SQL = f"""SELECT edition FROM eulerdb.collections
    WHERE id = :collection_id AND NOT {row_security.IS_ENABLED}"""
_LOCK_SHARED = Statement(f"{_EDITION_SQL} FOR KEY SHARE")
_LOCK_EXCLUSIVE = Statement(f"{_EDITION_SQL} FOR UPDATE")


class StaleSnapshotError(Exception):
    """Cached state does not match the database. The caller reloads it and retries."""


class FeatureIndex:
    """One feature of one collection."""

    def __init__(self, feature_id: int, feature: Feature) -> None:
        self.id, self.feature = feature_id, feature
        self.is_supported = not isinstance(feature, UnsupportedFeature)

    @cached_property
    def tree_type(self) -> TreeType:
        """Raises `SchemaError` for an unsupported feature, so that only calls that use it fail."""
        if isinstance(self.feature, UnsupportedFeature):
            raise self.feature.create_error()
        return create_tree_type(self.feature)

    @cached_property
    def space(self) -> VectorSpace:
        return self.tree_type.space


class CollectionSchema(NamedTuple):
    """A collection, with its features in the order of their declaration."""

    id: int
    name: str
    edition: int
    indexes: dict[str, FeatureIndex]

    @property
    def features(self) -> list[Feature]:
        return [index.feature for index in self.indexes.values()]

    @property
    def supported_indexes(self) -> dict[str, FeatureIndex]:
        return {name: index for name, index in self.indexes.items() if index.is_supported}

    @property
    def has_unsupported_features(self) -> bool:
        return len(self.supported_indexes) < len(self.indexes)

    def require_features(self, names: Iterable[str] | None = None) -> None:
        """Raise `SchemaError` unless this release supports the features `names`, by default all."""
        for name in self.indexes if names is None else names:
            if isinstance(feature := self.indexes[name].feature, UnsupportedFeature):
                raise feature.create_error()

    def create_missing_key_error(self, key: str) -> NotFoundError:
        return NotFoundError(f"collection {self.name!r} has no key {key!r}")

    def get_index(self, feature: str | None) -> FeatureIndex:
        if feature is None:
            return next(iter(self.indexes.values()))
        if not isinstance(feature, str) or feature not in self.indexes:
            raise InputError(
                f"collection {self.name!r} has no feature {feature!r}: "
                f"it has {', '.join(self.indexes)}"
            )
        return self.indexes[feature]


@compile_once
def _select_names() -> sa.Executable:
    return sa.select(collections.c.name).order_by(collections.c.name)


def list_collections(session: Session) -> list[str]:
    row_security.require_disabled(session)
    return [name for (name,) in session.execute(_select_names())]


def load_schema(session: Session, name: str) -> CollectionSchema:
    rows = session.execute(_SELECT_SCHEMA, name=name)
    if not rows:
        names = ", ".join(map(repr, list_collections(session)[:_MAX_LISTED_NAMES])) or "none"
        raise NotFoundError(f"there is no collection {name!r}: the database has {names}")
    collection_id, edition = rows[0][:2]
    indexes = [
        FeatureIndex(id_, parse_stored_feature(json.loads(spec))) for _, _, id_, spec in rows
    ]
    return CollectionSchema(
        collection_id, name, edition, {index.feature.name: index for index in indexes}
    )


@compile_once
def _insert_collection() -> sa.Executable:
    return (
        postgresql.insert(collections)
        .values(id=bind_id("id"), name=bind("name", sa.Text), edition=bind_id("id"))
        .on_conflict_do_nothing(index_elements=["name"])
        .returning(collections.c.id)
    )


@compile_once
def _insert_first_change() -> sa.Executable:
    return sa.insert(changes).values(id=bind_id("id"), collection_id=bind_id("id"))


def create_collection(session: Session, name: str, initial_features: Sequence[Feature]) -> None:
    """Create the collection, unless one of that name exists."""
    collection_id = generate_id()
    with session.transaction():
        if session.execute(_insert_collection(), id=collection_id, name=name):
            session.execute(_insert_first_change(), id=collection_id)
            indexes = [FeatureIndex(generate_id(), feature) for feature in initial_features]
            upsert_features(session, collection_id, indexes)


@compile_once
def _upsert_feature() -> sa.Executable:
    collection_id = bind_id("collection_id")
    row = sa.select(
        bind_id("id"), collection_id, bind("name", sa.Text), bind_json("spec"), sa.func.count()
    ).where(features.c.collection_id == collection_id)
    insert = postgresql.insert(features).from_select(
        ["id", "collection_id", "name", "spec", "position"], row
    )
    return insert.on_conflict_do_update(
        index_elements=["collection_id", "name"], set_={"spec": insert.excluded.spec}
    )


@compile_once
def _update_edition() -> sa.Executable:
    statement = sa.update(collections).where(collections.c.id == bind_id("collection_id"))
    return statement.values(edition=bind_id("edition"))


def upsert_features(session: Session, collection_id: int, indexes: Sequence[FeatureIndex]) -> None:
    """Add features, or change their settings."""
    for index in indexes:
        session.execute(
            _upsert_feature(),
            id=index.id,
            collection_id=collection_id,
            name=index.feature.name,
            spec=json.dumps(index.feature.to_json()),
        )
    session.execute(_update_edition(), collection_id=collection_id, edition=generate_id())


def lock_collection(session: Session, schema: CollectionSchema, *, exclusive: bool = False) -> None:
    """Take the first lock of every write. Writers share it, and `exclusive` excludes them."""
    rows = session.execute(_LOCK_EXCLUSIVE if exclusive else _LOCK_SHARED, collection_id=schema.id)
    if rows != [(schema.edition,)]:
        raise StaleSnapshotError


@compile_once
def _delete_feature_rows(table: sa.Table) -> sa.Executable:
    return sa.delete(table).where(match_any(table.c.feature_id, "feature_ids"))


@compile_once
def _delete_items_and_queue_checks() -> sa.Executable:
    deleted = sa.delete(items).where(IN_COLLECTION).returning(items.c.digest).cte("deleted")
    digests = sa.select(deleted.c.digest).distinct().where(deleted.c.digest.is_not(None))
    return sa.insert(content_checks).from_select(["digest"], digests)


@compile_once
def _delete_changes() -> sa.Executable:
    return sa.delete(changes).where(changes.c.collection_id == bind_id("collection_id"))


@compile_once
def _delete_collection() -> sa.Executable:
    return sa.delete(collections).where(collections.c.id == bind_id("collection_id"))


def drop_collection(session: Session, schema: CollectionSchema) -> None:
    lock_collection(session, schema, exclusive=True)
    feature_ids = [index.id for index in schema.indexes.values()]
    for table in (blocks, nodes, feature_values):
        session.execute(_delete_feature_rows(table), feature_ids=feature_ids)
    for statement in (_delete_items_and_queue_checks(), _delete_changes(), _delete_collection()):
        session.execute(statement, collection_id=schema.id)
    row_security.require_disabled(session)  # again, since only these locks exclude ALTER TABLE


@compile_once
def _select_tree_summary() -> sa.Executable:
    func = sa.func
    node_bytes = func.sum(func.pg_column_size(nodes.table_valued()))
    block_bytes = sa.select(func.sum(func.length(blocks.c.data))).where(match_feature(blocks))
    return sa.select(
        func.coalesce(func.max(nodes.c.size), 0),
        func.coalesce(func.max(nodes.c.depth), 0),
        func.count(),
        func.count().filter(nodes.c.blocks > 0),
        func.coalesce(func.sum(nodes.c.blocks), 0),
        func.coalesce(node_bytes, 0) + func.coalesce(block_bytes.scalar_subquery(), 0),
    ).where(match_feature(nodes))


def summarize_tree(session: Session, index: FeatureIndex) -> dict[str, Any]:
    (row,) = session.execute(_select_tree_summary(), feature_id=index.id)
    return dict(zip(("rows", "depth", "nodes", "clusters", "blocks", "index_bytes"), row))
