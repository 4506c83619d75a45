"""The row versions from which a change token is computed."""

lazy import sqlalchemy as sa

from eulerdb.store import text
from eulerdb.store.catalog import CollectionSchema
from eulerdb.store.driver import Row
from eulerdb.store.session import Session
from eulerdb.store.statements import compile_once
lazy from eulerdb.store.expressions import IN_COLLECTION, bind, bind_id
lazy from eulerdb.store.schema import changes, features, items

_PAGE_SIZE = 20_000


@compile_once
def _select_item_versions() -> sa.Executable:
    """`xmin` reveals an update that was reverted; the row, a second update in one transaction."""
    version = sa.func.concat_ws(" ", sa.literal_column("xmin"), *items.c)
    query = sa.select(items.c.key, items.c.path, version)
    query = query.where(IN_COLLECTION, items.c.key > bind("last_key", sa.Text))
    return query.order_by(items.c.key).limit(_PAGE_SIZE)


def fetch_item_versions(
    session: Session, schema: CollectionSchema, last_key: str
) -> list[tuple[str, str | None, str]]:
    """Return (stored key, path, version) for the page of items after the stored `last_key`."""
    rows = session.execute(_select_item_versions(), collection_id=schema.id, last_key=last_key)
    return [(key, text.unescape_text(path), version) for key, path, version in rows]


@compile_once
def _select_index_versions() -> sa.Executable:
    return sa.union_all(
        *(
            sa.select(table.c.id, counter).where(table.c.collection_id == bind_id("collection_id"))
            for table, counter in ((features, features.c.version), (changes, changes.c.entries))
        )
    )


def fetch_index_versions(session: Session, schema: CollectionSchema) -> list[Row]:
    """These reveal an item that was added and deleted again, which leaves no row in `items`."""
    return sorted(session.execute(_select_index_versions(), collection_id=schema.id))
