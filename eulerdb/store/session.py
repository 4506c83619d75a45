"""Statements, COPY and transactions on one connection, whatever its driver."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from eulerdb.arrays import Array
from eulerdb.errors import ServerError
from eulerdb.store.binary import iter_copy_chunks
from eulerdb.store.driver import Driver, Row
from eulerdb.store.statements import Statement


@dataclass
class Usage:
    statements: int = 0
    bytes_fetched: int = 0


class Session:
    """`execute` takes and returns Python values, and Ctrl-C cancels it while it waits for a lock.

    The `fetch_` methods are faster. They take and return bytes in PostgreSQL's binary format.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.usage: Usage | None = None
        self._last_fetched_sql = ""
        self._prefetched: tuple[str, Sequence[bytes]] | None = None  # the SQL and its values

    @property
    def in_transaction(self) -> bool:
        return self.driver.in_transaction

    def execute(self, statement: Statement, /, **parameters: Any) -> list[Row]:
        self._start_statement()
        return self.driver.execute(statement.sql, statement.get_values(parameters))

    def execute_sql(self, sql: str) -> list[Row]:
        """Execute SQL that has no parameters, such as a utility statement."""
        self._start_statement()
        return self.driver.execute(sql, ())

    def fetch_row(self, statement: Statement, /, **parameters: bytes) -> list[bytes]:
        """Return the statement's only row, with NULL as b"", or [] if it has no result columns."""
        return self._fetch_row(statement.sql, statement.get_values(parameters), True)

    def fetch_row_unprepared(self, statement: Statement, /, **parameters: bytes) -> list[bytes]:
        """`fetch_row` for a statement whose best plan depends on its parameters."""
        return self._fetch_row(statement.sql, statement.get_values(parameters), False)

    def fetch_column(self, statement: Statement, /, **parameters: bytes) -> list[bytes | None]:
        self._start_statement()
        self._last_fetched_sql = statement.sql
        column = self.driver.fetch_column(statement.sql, statement.get_values(parameters))
        if self.usage is not None:
            self.usage.bytes_fetched += sum(len(value or b"") for value in column)
        return column

    def prefetch_if_repeated(self, statement: Statement, /, **parameters: bytes) -> None:
        """Send a short prepared query at once, if it was also this session's last fetch.

        A later `fetch_row` of the same query takes the result. The condition predicts that no
        other statement will come in between, which would make this one a wasted round trip.
        """
        if self._last_fetched_sql is statement.sql:
            self.finish_prefetch()
            values = statement.get_values(parameters)
            if self.driver.send_prepared(statement.sql, values):
                self._prefetched = (statement.sql, values)
                if self.usage is not None:
                    self.usage.statements += 1

    def finish_prefetch(self) -> None:
        """Wait for the prefetched query, if there is one, and discard its result."""
        if self._prefetched is not None:
            self._prefetched = None
            with suppress(ServerError):
                self.driver.receive_row()

    def copy_rows(
        self, table: str, types: Mapping[str, str], rows: Iterable[Sequence[Any]]
    ) -> None:
        """Insert `rows`. `types` maps each column's name to its SQL type."""
        self.driver.copy_rows(_build_copy_sql(table, types), list(types.values()), rows)

    def copy_columns(self, table: str, columns: Mapping[str, Array]) -> None:
        """Insert arrays of numbers. Each row of a 2-d array becomes a bytea."""
        self.driver.copy_bytes(_build_copy_sql(table, columns).encode(), iter_copy_chunks(columns))

    @contextmanager
    def transaction(self, mode: str = "READ COMMITTED") -> Iterator[None]:
        """Begin a transaction with the isolation level `mode`, or a savepoint inside one."""
        is_nested = self.in_transaction
        if is_nested:  # `execute` lets the driver begin a caller's transaction first
            self.execute_sql("SAVEPOINT eulerdb")
        else:
            self._fetch_row(f"BEGIN ISOLATION LEVEL {mode}", (), True)
        try:
            yield
        except BaseException:
            self.driver.roll_back(
                b"ROLLBACK TO eulerdb; RELEASE eulerdb" if is_nested else b"ROLLBACK"
            )
            self._prefetched = None  # the rollback has discarded its result
            raise
        self._fetch_row("RELEASE eulerdb" if is_nested else "COMMIT", (), True)

    def _start_statement(self) -> None:
        self.finish_prefetch()
        if self.usage is not None:
            self.usage.statements += 1

    def _fetch_row(self, sql: str, values: Sequence[bytes], prepare: bool) -> list[bytes]:
        self._last_fetched_sql = sql
        if self._prefetched == (sql, values):
            self._prefetched = None
            row = self.driver.receive_row()
        else:
            self._start_statement()
            row = self.driver.fetch_row(sql, values, prepare)
        if self.usage is not None:
            self.usage.bytes_fetched += sum(map(len, row))
        return row


def _build_copy_sql(table: str, columns: Iterable[str]) -> str:
    return f"COPY eulerdb.{table} ({', '.join(columns)}) FROM STDIN (FORMAT binary)"
