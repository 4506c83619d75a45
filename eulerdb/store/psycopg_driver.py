"""The `Driver` for psycopg 3."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any

import psycopg
from psycopg import generators, pq

from eulerdb.errors import ServerError
from eulerdb.store.driver import Row, create_connection_error, create_server_error

_MAX_PREPARED_STATEMENTS = 200
_EXECUTIONS_BEFORE_PREPARING = 2
_BINARY = 1
_IDLE, _ACTIVE = pq.TransactionStatus.IDLE, pq.TransactionStatus.ACTIVE
_FATAL_ERROR = pq.ExecStatus.FATAL_ERROR


def translate_error(error: BaseException | None) -> ServerError:
    assert isinstance(error, psycopg.Error)
    message = " ".join((error.diag.message_primary or "").split()) or str(error)
    return create_server_error(message, error.sqlstate)


def _translate_errors[**Arguments, Result](
    method: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    @functools.wraps(method)
    def call_method(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return method(*args, **kwargs)
        except psycopg.Error as error:
            raise translate_error(error) from error

    return call_method


def open_connection(parameters: Mapping[str, Any]) -> psycopg.Connection[Any]:
    try:
        return psycopg.connect(**parameters, prepare_threshold=None)
    except psycopg.Error as error:
        raise create_connection_error(error) from None


class PsycopgDriver:
    """The binary methods call libpq directly, since a cursor costs more than a round trip."""

    def __init__(self, connection: Any) -> None:
        assert isinstance(connection, psycopg.Connection)
        self.prepares_statements = False
        self._connection, self._pgconn = connection, connection.pgconn
        self._prepared_names: dict[str, bytes] = {}  # by SQL

    @functools.cached_property
    def _cursor(self) -> psycopg.RawCursor[Row]:
        return psycopg.RawCursor(self._connection, row_factory=psycopg.rows.tuple_row)

    def configure_owned_connection(self) -> None:
        """Use autocommit, and prepare statements unless a pooler might lose them."""
        self._connection.autocommit = True
        self.prepares_statements = self.is_direct()
        if self.prepares_statements:
            self._connection.prepare_threshold = _EXECUTIONS_BEFORE_PREPARING

    @contextmanager
    def configure_borrowed_connection(self, joins_transaction: bool) -> Iterator[None]:
        """Join the caller's transaction, or else use autocommit until the block ends."""
        connection = self._connection
        begins_implicitly = self._pgconn.transaction_status == _IDLE and not connection.autocommit
        uses_autocommit = begins_implicitly and not joins_transaction
        if uses_autocommit:
            connection.autocommit = True
        elif begins_implicitly:
            self._begin_transaction()
        try:
            yield
        finally:
            if uses_autocommit and self.is_reusable:
                connection.autocommit = False

    def get_isolation_level(self, default_level: str | None) -> str | None:
        """Return the level of the next transaction, or None in autocommit mode."""
        if self._connection.autocommit:
            return None
        level = self._connection.isolation_level
        return default_level if level is None else level.name.replace("_", " ")

    @property
    def is_reusable(self) -> bool:
        """False if the connection is closed, or an interrupted statement is still running."""
        return not self._connection.closed and self._pgconn.transaction_status != _ACTIVE

    # The methods of `Driver`

    @property
    def in_transaction(self) -> bool:
        return not (self._pgconn.transaction_status == _IDLE and self._connection.autocommit)

    @property
    def server_version(self) -> int:
        return self._connection.info.server_version

    def get_server_parameter(self, name: str) -> str | None:
        return self._connection.info.parameter_status(name)

    def get_connection_parameters(self) -> dict[str, str]:
        info = self._connection.info
        parameters = {
            option.keyword.decode(): os.fsdecode(option.val or b"") for option in self._pgconn.info
        }
        parameters |= {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
        return parameters | {"password": info.password}

    def is_alive(self) -> bool:
        try:  # a server that has exited sent an error message, and then the end of the stream
            self._pgconn.consume_input()
            self._pgconn.consume_input()
        except psycopg.OperationalError:
            return False
        return True

    @_translate_errors
    def is_direct(self) -> bool:
        # A pooler reports a process id of its own when the client connects.
        row = self._cursor.execute("SELECT pg_backend_pid()", prepare=False).fetchone()
        return row == (self._connection.info.backend_pid,)

    def close(self) -> None:
        self._connection.close()

    @_translate_errors
    def execute(self, sql: str, values: Sequence[Any]) -> list[Row]:
        cursor = self._cursor.execute(sql.encode(), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def describe_columns(self, sql: str) -> list[tuple[str, int]]:
        self.execute(sql, ())
        return [(column.name, column.type_code) for column in self._cursor.description or ()]

    @_translate_errors
    def execute_script(self, script: bytes) -> None:
        self._cursor.execute(script, prepare=False)

    @_translate_errors
    def roll_back(self, script: bytes) -> None:
        if not self._connection.closed:  # after a ROLLBACK of its own, psycopg would DEALLOCATE ALL
            self._pgconn.exec_(script)

    @_translate_errors
    def fetch_row(self, sql: str, values: Sequence[bytes], prepare: bool) -> list[bytes]:
        return _get_first_row(self._execute_binary(sql, values, prepare))

    @_translate_errors
    def fetch_column(self, sql: str, values: Sequence[bytes]) -> list[bytes | None]:
        result = self._execute_binary(sql, values, True)
        return list(map(result.get_value, range(result.ntuples), repeat(0)))

    @_translate_errors
    def send_prepared(self, sql: str, values: Sequence[bytes]) -> bool:
        if (name := self._prepared_names.get(sql)) is not None:
            self._pgconn.send_query_prepared(name, values, [_BINARY] * len(values), _BINARY)
        return name is not None

    @_translate_errors
    def receive_row(self) -> list[bytes]:
        pgconn, results = self._pgconn, []
        while True:
            if pgconn.is_busy():
                pgconn.consume_input()
            if pgconn.is_busy():  # waiting through psycopg is slow, and is usually not needed
                results += self._connection.wait(generators.execute(pgconn))
                break
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        return _get_first_row(self._check_result(results[-1]))

    @_translate_errors
    def copy_rows(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        with self._cursor.copy(sql.encode()) as copy:
            copy.set_types(types)
            for row in rows:
                copy.write_row(row)

    @_translate_errors
    def copy_bytes(self, sql: bytes, chunks: Iterable[bytes | bytearray]) -> None:
        with self._cursor.copy(sql) as copy:
            for chunk in chunks:
                copy.write(chunk)

    @_translate_errors
    def _begin_transaction(self) -> None:
        """psycopg defers BEGIN to its first statement, which the binary methods would bypass."""
        self._connection.execute("", prepare=False)

    def _execute_binary(self, sql: str, values: Sequence[bytes], prepare: bool) -> pq.abc.PGresult:
        pgconn, names, formats = self._pgconn, self._prepared_names, [_BINARY] * len(values)
        with self._connection.lock:
            name = names.get(sql)
            if name is None:
                if not (
                    prepare and self.prepares_statements and len(names) < _MAX_PREPARED_STATEMENTS
                ):
                    return self._check_result(
                        pgconn.exec_params(sql.encode(), values, None, formats, _BINARY)
                    )
                name = b"eulerdb_%d" % len(names)
                self._check_result(pgconn.prepare(name, sql.encode()))
                names[sql] = name
            return self._check_result(pgconn.exec_prepared(name, values, formats, _BINARY))

    def _check_result(self, result: pq.abc.PGresult) -> pq.abc.PGresult:
        if result.status == _FATAL_ERROR:
            raise psycopg.errors.error_from_result(result, self._connection.info.encoding)
        return result


def _get_first_row(result: pq.abc.PGresult) -> list[bytes]:
    return [result.get_value(0, column) or b"" for column in range(result.nfields)]
