"""Run by `eulerdb.store.migrate`, which brings the connection and holds the lock."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table_schema="eulerdb"
)
with context.begin_transaction():
    context.run_migrations()
