"""What a `Session` needs of a PostgreSQL driver, and the errors that a driver raises."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from eulerdb.errors import ServerError

type Row = tuple[Any, ...]

_DISK_FULL = "53100"


class SerializationError(ServerError):
    """The transaction conflicts with a concurrent one at its isolation level."""


class UniqueViolationError(ServerError):
    """A row has the same key as an existing one."""


_ERROR_CLASSES = {"40001": SerializationError, "23505": UniqueViolationError}


def create_server_error(message: str, sqlstate: str | None) -> ServerError:
    cause = "'s disk is full" if sqlstate == _DISK_FULL else ""
    error_class = _ERROR_CLASSES.get(sqlstate or "", ServerError)
    return error_class(f"PostgreSQL{cause}: {_get_first_line(message)}", sqlstate)


def create_connection_error(error: BaseException | None) -> ServerError:
    reason = _get_first_line(str(error)).removeprefix("connection failed: ")
    return ServerError(f"cannot connect to PostgreSQL: {reason}")


def _get_first_line(message: str) -> str:
    return " ".join(message.strip().partition("\n")[0].split())


class Driver(Protocol):
    """One connection, used by one thread at a time.

    SQL has the placeholders `$1`, `$2`, .... Every method raises the driver's errors as the result
    of `create_server_error`.
    """

    prepares_statements: bool  # whether `fetch_row` and `fetch_column` keep prepared statements

    @property
    def in_transaction(self) -> bool:
        """False only if the connection is idle, and the next statement would commit by itself."""

    @property
    def server_version(self) -> int:
        """The major version times 10,000, plus the minor version."""

    def get_server_parameter(self, name: str) -> str | None:
        """Return a setting that the server reports by itself, such as `server_encoding`."""

    def get_connection_parameters(self) -> dict[str, str]:
        """Return the libpq parameters with which another client reaches the same database."""

    def is_alive(self) -> bool:
        """Return whether the server has kept the connection open, without a round trip."""

    def is_direct(self) -> bool:
        """Return whether no pooler, such as pgbouncer, is in between."""

    def close(self) -> None: ...

    def execute(self, sql: str, values: Sequence[Any]) -> list[Row]:
        """Execute one statement with Python values. Ctrl-C must cancel it."""

    def describe_columns(self, sql: str) -> list[tuple[str, int]]:
        """Execute a query, and return the name and type OID of each column."""

    def execute_script(self, script: bytes) -> None:
        """Execute any number of statements, without parameters."""

    def roll_back(self, script: bytes) -> None:
        """Execute a ROLLBACK, and keep the prepared statements. Ignore a closed connection."""

    def fetch_row(self, sql: str, values: Sequence[bytes], prepare: bool) -> list[bytes]:
        """Return the first row. Values and results are in binary format, with NULL as b""."""

    def fetch_column(self, sql: str, values: Sequence[bytes]) -> list[bytes | None]:
        """Return the first column. Values and results are in binary format."""

    def send_prepared(self, sql: str, values: Sequence[bytes]) -> bool:
        """Start `fetch_row` without waiting. Return False, and send nothing, if that cannot be."""

    def receive_row(self) -> list[bytes]:
        """Wait for the result of `send_prepared`."""

    def copy_rows(self, sql: str, types: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Execute a binary COPY FROM STDIN of Python values, which have these SQL types."""

    def copy_bytes(self, sql: bytes, chunks: Iterable[bytes | bytearray]) -> None:
        """Execute a COPY FROM STDIN of encoded data."""
