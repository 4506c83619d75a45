"""Checking the server, and migrating the schema to the newest revision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import sqlalchemy
lazy from alembic import command, config, context, op

from eulerdb.errors import SchemaError
from eulerdb.store import row_security
from eulerdb.store.connectors import Connector
from eulerdb.store.psycopg_driver import translate_error
from eulerdb.store.session import Session

HEAD = "0003"
MIN_SERVER_VERSION = 15
_MIGRATION_LOCK_KEY = 0x65756C65726462  # "eulerdb"
_CALLER_LOCK_TIMEOUT = "30s"
_ALEMBIC_LOCK = threading.Lock()  # Alembic keeps its context in module globals


def get_migrations_directory() -> Path:
    """Return the directory: inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "migrations"
    return installed if installed.is_dir() else package.parent / "migrations"


def ensure_schema(connector: Connector) -> None:
    with connector.open_session(begins=False) as session:
        driver = session.driver
        if driver.server_version < MIN_SERVER_VERSION * 10000:
            raise SchemaError(
                f"the server is PostgreSQL {driver.get_server_parameter('server_version')}, "
                f"but eulerdb needs {MIN_SERVER_VERSION} or later"
            )
        for side in ("server", "client"):
            encoding = driver.get_server_parameter(f"{side}_encoding")
            if encoding != "UTF8" and (side, encoding) != ("server", "SQL_ASCII"):
                raise SchemaError(
                    f"the {side}'s encoding is {encoding}, which cannot store every key: use UTF8"
                )
        row_security.require_disabled(session)
        revision = read_revision(session)
    if revision != HEAD:
        require_known_revision(revision)
        with begin_schema_change(connector) as connection:
            run_migrations(connection)


def read_revision(session: Session) -> str | None:
    if not session.execute_sql("SELECT to_regclass('eulerdb.alembic_version') IS NOT NULL")[0][0]:
        return None
    rows = session.execute_sql("SELECT version_num FROM eulerdb.alembic_version")
    return rows[0][0] if rows else None


def require_known_revision(revision: str | None) -> None:
    if revision is not None and not (revision.isdigit() and int(revision) <= int(HEAD)):
        raise SchemaError(
            f"the database has schema revision {revision}, newer than this eulerdb's {HEAD}: "
            "upgrade eulerdb"
        )


def run_migrations(connection: sqlalchemy.Connection) -> None:
    """Upgrade to `HEAD` in the transaction of `connection`."""
    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(get_migrations_directory()).replace("%", "%%"))
    with _ALEMBIC_LOCK:
        # Alembic clears these globals when it ends, even inside a host application's migration.
        host_globals = [(module, dict(vars(module))) for module in (context, op)]
        try:
            command.upgrade(settings, "head")
        finally:
            for module, values in host_globals:
                vars(module).update(values)


@contextmanager
def begin_schema_change(connector: Connector) -> Iterator[sqlalchemy.Connection]:
    """Begin a transaction on a new connection, and take the migration lock."""
    try:
        with connector.get_engine().connect() as connection:
            connection.execution_options(isolation_level="READ COMMITTED")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK_KEY})")
            # A wait for a lock that the caller's transaction holds would never end.
            if connector.is_caller_connection:
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_CALLER_LOCK_TIMEOUT}'")
            # IF NOT EXISTS would ask for a privilege that the owner of an existing schema may lack.
            count_schemas = "SELECT count(*) FROM pg_namespace WHERE nspname = 'eulerdb'"
            if not connection.exec_driver_sql(count_schemas).scalar():
                connection.exec_driver_sql("CREATE SCHEMA eulerdb")
            yield connection
            connection.commit()
    except sqlalchemy.exc.DBAPIError as error:
        reason = translate_error(error.orig)
        raise SchemaError(f"cannot create or upgrade the schema eulerdb: {reason}") from error.orig
