"""Sources of sessions: eulerdb's own pool, or the caller's SQLAlchemy Engine or Connection."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

lazy import sqlalchemy

from eulerdb.errors import InputError, ServerError
from eulerdb.store import address, psycopg_driver
from eulerdb.store.driver import create_connection_error
from eulerdb.store.pool import SessionPool, create_closed_error
from eulerdb.store.psycopg_driver import PsycopgDriver
from eulerdb.store.session import Session

_CONNECT_TIMEOUT_SECONDS = "10"
# PGHOSTADDR, PGCHANNELBINDING and the like are meant for some other server, so each parameter
# that has a variable is passed explicitly. libpq rejects an empty value for some of them.
_EMBEDDED_DEFAULTS = address.LIBPQ_DEFAULTS | {
    "connect_timeout": _CONNECT_TIMEOUT_SECONDS,
    "sslmode": "disable",
    "sslcertmode": "allow",
    "gssencmode": "disable",
    "min_protocol_version": "3.0",
    "max_protocol_version": "3.0",
}
_EMBEDDED_PARAMETERS = {
    name: _EMBEDDED_DEFAULTS[name]
    for name in address.LIBPQ_VARIABLES
    if name not in ("service", "servicefile", "application_name")
}
# At these isolation levels, a read takes the snapshot that later statements also use.
_SNAPSHOT_LEVELS = ("REPEATABLE READ", "SERIALIZABLE")


class Connector(ABC):
    is_caller_connection = False  # whether all sessions are one connection, the caller's

    @abstractmethod
    def open_session(
        self, *, writes: bool = False, begins: bool = True
    ) -> AbstractContextManager[Session]:
        """Return a session for one call.

        With `begins=False`, it begins no transaction on a caller's Connection.
        """

    def open_dedicated_session(self) -> AbstractContextManager[Session]:
        """Return a session whose holder may wait for other threads that need sessions too."""
        return self.open_session(writes=True)

    @abstractmethod
    def get_engine(self) -> sqlalchemy.Engine:
        """Return an engine for migrations, which use a connection of their own."""

    @abstractmethod
    def close(self) -> None: ...


def create_connector(target: Any) -> Connector:
    if target is None or isinstance(target, str | os.PathLike):
        return PoolConnector(address.parse_target(target))
    if not isinstance(target, sqlalchemy.Engine | sqlalchemy.Connection):
        raise InputError(
            "connect takes a URL, a directory, or a SQLAlchemy Engine or Connection, "
            f"not {type(target).__name__}"
        )
    if target.dialect.driver != "psycopg" or target.dialect.is_async:
        raise InputError(
            f"the engine's driver is {target.dialect.driver}, but eulerdb needs synchronous "
            "psycopg 3: create it from a URL that starts with postgresql+psycopg://"
        )
    return SQLAlchemyConnector(target)


class PoolConnector(Connector):
    """Connects to a server by its parameters, or to the embedded server in a directory."""

    def __init__(self, target: Path | address.Parameters) -> None:
        self._server = address.create_embedded_server(target) if isinstance(target, Path) else None
        self._parameters = {} if isinstance(target, Path) else target
        self._pool = SessionPool(self._create_session)
        self._is_closed = False

    def open_session(
        self, *, writes: bool = False, begins: bool = True
    ) -> AbstractContextManager[Session]:
        return self._pool.open_session()

    @contextmanager
    def open_dedicated_session(self) -> Iterator[Session]:
        session = self._create_session()
        with closing(session.driver):
            yield session

    def get_engine(self) -> sqlalchemy.Engine:
        return sqlalchemy.create_engine(
            "postgresql+psycopg://", creator=self._open_connection, poolclass=sqlalchemy.NullPool
        )

    def close(self) -> None:
        self._is_closed = True
        self._pool.close()
        if self._server is not None:
            self._server.release_lease()

    def _create_session(self) -> Session:
        driver = PsycopgDriver(self._open_connection())
        driver.configure_owned_connection()
        return Session(driver)

    def _open_connection(self) -> Any:
        if self._is_closed:
            raise create_closed_error()
        parameters = {
            "fallback_application_name": "eulerdb",
            "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT_SECONDS),
            **self._parameters,
        }
        if self._server is not None:
            parameters |= _EMBEDDED_PARAMETERS | self._server.acquire_lease()
        return psycopg_driver.open_connection(parameters | {"client_encoding": "UTF8"})


class SQLAlchemyConnector(Connector):
    """Restores each connection's state, except for a transaction that a call begins."""

    def __init__(self, source: sqlalchemy.Engine | sqlalchemy.Connection) -> None:
        self.is_caller_connection = source is not source.engine
        self._source = source
        self._connection_lock = threading.RLock()
        self._is_closed = False

    @contextmanager
    def open_session(self, *, writes: bool = False, begins: bool = True) -> Iterator[Session]:
        if self._is_closed:
            raise create_closed_error()
        source = self._source
        try:
            if isinstance(source, sqlalchemy.Engine):
                with _get_live_connection(source) as connection:
                    yield from _borrow_session(connection, joins_transaction=False)
            else:
                with self._connection_lock:
                    if begins and not source.in_transaction() and (writes or _has_snapshot(source)):
                        source.begin()
                    yield from _borrow_session(source, begins and source.in_transaction())
        except sqlalchemy.exc.DBAPIError as error:
            raise create_connection_error(error.orig) from None
        except sqlalchemy.exc.SQLAlchemyError as error:
            raise ServerError(f"cannot use the connection: {error.args[0]}") from error

    def get_engine(self) -> sqlalchemy.Engine:
        return self._source.engine

    def close(self) -> None:
        self._is_closed = True


def create_driver(connection: sqlalchemy.Connection) -> PsycopgDriver:
    """Return the driver for the DBAPI connection inside `connection`."""
    return PsycopgDriver(connection.connection.driver_connection)


def _borrow_session(
    connection: sqlalchemy.Connection, joins_transaction: bool
) -> Iterator[Session]:
    driver = create_driver(connection)
    try:
        with driver.configure_borrowed_connection(joins_transaction):
            yield Session(driver)
    finally:
        if not driver.is_reusable:
            connection.invalidate()


def _has_snapshot(connection: sqlalchemy.Connection) -> bool:
    level = create_driver(connection).get_isolation_level(connection.default_isolation_level)
    return level in _SNAPSHOT_LEVELS


def _get_live_connection(engine: sqlalchemy.Engine) -> sqlalchemy.Connection:
    """Discard the dead connections that the engine's pool holds after a server restart."""
    while True:
        connection = engine.connect()
        if create_driver(connection).is_alive():
            return connection
        connection.invalidate()
        connection.close()
