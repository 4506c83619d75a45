"""The schema `eulerdb` as of the newest migration. A test holds the two equal.

The migrations document each column with `COMMENT`, and set the storage parameters. The schema can
hold other objects too: a role named `eulerdb` creates its own tables there.

Importing this module imports SQLAlchemy, so other modules import it lazily.
"""

from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Sequence,
    SmallInteger,
    String,
    Table,
    Text,
    UniqueConstraint,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

# The names that PostgreSQL gives to unnamed constraints.
metadata = MetaData(
    schema="eulerdb",
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "fk": "%(table_name)s_%(column_0_N_name)s_fkey",
    },
)

VIEW_NAMES = ("images", "vectors", "tree", "clusters", "cluster_members")
FUNCTION_NAMES = ("number_at", "floats", "unpack")

_ORDERED_TEXT = Text(collation="C")


def _declare_required(name: str, type_: Any, *args: Any, default: Any = None) -> Column[Any]:
    """Return a NOT NULL column. `default` is the server's."""
    return Column(name, type_, *args, nullable=False, server_default=default, autoincrement=False)


collections = Table(
    "collections",
    metadata,
    _declare_required("id", BigInteger),
    _declare_required("name", _ORDERED_TEXT),
    _declare_required("edition", BigInteger),
    _declare_required("created", DateTime(timezone=True), default=func.now()),
    PrimaryKeyConstraint("id"),
    UniqueConstraint("name"),
)

features = Table(
    "features",
    metadata,
    _declare_required("id", BigInteger),
    _declare_required(
        "collection_id", BigInteger, ForeignKey(collections.c.id, ondelete="CASCADE")
    ),
    _declare_required("name", _ORDERED_TEXT),
    _declare_required("position", Integer),
    _declare_required("spec", JSONB),
    _declare_required("version", BigInteger, default=text("0")),
    _declare_required("facts", JSONB, default="{}"),
    PrimaryKeyConstraint("id"),
    UniqueConstraint("collection_id", "name"),
)

item_ids = Sequence("item_ids", metadata=metadata)

items = Table(
    "items",
    metadata,
    _declare_required("id", BigInteger),
    _declare_required("collection_id", BigInteger),
    _declare_required("key", _ORDERED_TEXT),
    Column("long_key", _ORDERED_TEXT),
    Column("metadata", JSONB),
    Column("digest", LargeBinary),
    Column("path", Text),
    Column("stamp", BigInteger),
    Column("inode", BigInteger),
    Column("device", BigInteger),
    Column("stat_time_ns", BigInteger),
    Column("decoder_version", SmallInteger),
    PrimaryKeyConstraint("id"),
    UniqueConstraint("collection_id", "key"),
    Index(
        "items_metadata",
        "metadata",
        postgresql_using="gin",
        postgresql_ops={"metadata": "jsonb_path_ops"},
        postgresql_with={"gin_pending_list_limit": 512},
        postgresql_where=text("metadata IS NOT NULL"),
    ),
    Index("items_digest", "digest", postgresql_where=text("digest IS NOT NULL")),
)

contents = Table(
    "contents",
    metadata,
    Column("id", BigInteger, Identity(always=True), primary_key=True),
    _declare_required("digest", LargeBinary),
    _declare_required("format", Text),
    _declare_required("width", Integer),
    _declare_required("height", Integer),
    _declare_required("bytes", BigInteger),
    Column("taken", Text),
    Column("camera", Text),
    _declare_required("thumbnail", LargeBinary),
    Column("original", LargeBinary),
    _declare_required("decoder_version", SmallInteger, default=text("1")),
    Index("contents_digest", "digest"),
)

content_checks = Table(
    "content_checks",
    metadata,
    Column("id", BigInteger, Identity(always=True), primary_key=True),
    _declare_required("digest", LargeBinary),
)

verdicts = Table(
    "verdicts",
    metadata,
    _declare_required("first", LargeBinary),
    _declare_required("second", LargeBinary),
    _declare_required("key", _ORDERED_TEXT),
    _declare_required("mark_id", LargeBinary, default=""),
    _declare_required("position", Integer, default=text("0")),
    Column("marked_digest", LargeBinary),
    Column("marked_collection", _ORDERED_TEXT),
    Column("marked_key", _ORDERED_TEXT),
    Column("other_collection", _ORDERED_TEXT),
    Column("other_key", _ORDERED_TEXT),
    Column("created", DateTime(timezone=True)),
    PrimaryKeyConstraint("mark_id", "position", "first", "second", "key"),
)

feature_values = Table(
    "feature_values",
    metadata,
    _declare_required("feature_id", BigInteger),
    _declare_required("item_id", BigInteger),
    _declare_required("data", LargeBinary),
    PrimaryKeyConstraint("item_id", "feature_id"),
)

# The delta log.
changes = Table(
    "changes",
    metadata,
    _declare_required("id", BigInteger),
    _declare_required("collection_id", BigInteger),
    _declare_required("entries", BigInteger, default=text("0")),
    _declare_required("added", ARRAY(BigInteger), default="{}"),
    _declare_required("removed", ARRAY(BigInteger), default="{}"),
    _declare_required("relabelled", ARRAY(BigInteger), default="{}"),
    PrimaryKeyConstraint("collection_id", "id"),
)

nodes = Table(
    "nodes",
    metadata,
    _declare_required("feature_id", BigInteger),
    _declare_required("id", Integer),
    _declare_required("section", Integer),
    _declare_required("parent", Integer),
    _declare_required("depth", Integer),
    _declare_required("children", Integer),
    _declare_required("axis", Integer),
    _declare_required("split", Double),
    _declare_required("radius", Double),
    _declare_required("size", BigInteger),
    _declare_required("built", BigInteger),
    _declare_required("churn", BigInteger),
    _declare_required("block", BigInteger),
    _declare_required("blocks", Integer),
    _declare_required("span", Integer),
    _declare_required("stamp", BigInteger),
    _declare_required("shape", LargeBinary),
    PrimaryKeyConstraint("feature_id", "section", "id"),
)

blocks = Table(
    "blocks",
    metadata,
    _declare_required("feature_id", BigInteger),
    _declare_required("id", BigInteger),
    _declare_required("data", LargeBinary),
    PrimaryKeyConstraint("feature_id", "id"),
)

alembic_version = Table(
    "alembic_version",
    metadata,
    _declare_required("version_num", String(32)),
    PrimaryKeyConstraint("version_num", name="alembic_version_pkc"),
)

TABLE_NAMES = tuple(table.name for table in metadata.tables.values())
SEQUENCE_NAMES = (item_ids.name,)
