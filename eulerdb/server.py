"""Controlling the embedded server, and running psql. None of this imports NumPy or numba."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from eulerdb.errors import InputError
from eulerdb.store import address
lazy from eulerdb.store import clients, connectors, migrate

type Target = str | os.PathLike[str] | None


@contextmanager
def prestart_server(target: Target = None) -> Iterator[None]:
    """Start the embedded server in a background thread, and keep it running for a `with` block.

    A program can import modules or load a model meanwhile. If the server fails to start, the next
    `connect` reports why.

    Args:
        target: A URL or a directory, as in `connect`. For a URL this does nothing.

    Raises:
        InputError: `target` is a malformed URL.

    Example:
        >>> with eulerdb.prestart_server("./data"):
        ...     model = load_model()
        ...     db = eulerdb.connect("./data")
    """
    with ExitStack() as stack:
        if isinstance(directory := address.parse_target(target), Path):
            server = address.create_embedded_server(directory)
            stack.callback(server.release_lease)
            stack.enter_context(ThreadPoolExecutor(1)).submit(server.acquire_lease)
        yield


def start_server(directory: Target = None) -> str:
    """Start the embedded server, and keep it running without clients until `stop_server`.

    Args:
        directory: The server's directory. The default is that of `connect`.

    Returns:
        The server's URL, for other tools.

    Raises:
        InputError: `directory` is a URL.
        ServerError: The server cannot be started.

    Example:
        >>> url = eulerdb.start_server("./data")
    """
    path = _resolve_directory(directory)
    server = address.create_embedded_server(path)
    try:
        url = address.to_url(server.acquire_lease())
        with closing(connectors.create_connector(path)) as connector:
            migrate.ensure_schema(connector)
        server.enable_keep_alive()
    finally:
        server.release_lease()
    return url


def stop_server(directory: Target = None) -> bool:
    """Undo `start_server`.

    Args:
        directory: The server's directory. The default is that of `connect`.

    Returns:
        Whether the server has stopped. If not, it stops when its last eulerdb client closes.

    Raises:
        InputError: `directory` is a URL.

    Example:
        >>> eulerdb.stop_server("./data")
    """
    return address.create_embedded_server(_resolve_directory(directory)).disable_keep_alive()


def run_psql(arguments: Iterable[str] = (), target: Target = None) -> int:
    """Run psql on a database, with this process's standard streams.

    Args:
        arguments: psql's command-line arguments, without the connection parameters.
        target: A URL or a directory, as in `connect`.

    Returns:
        psql's exit status.

    Raises:
        ServerError: The server is unreachable, or psql is not installed.

    Example:
        >>> eulerdb.run_psql(["-c", "TABLE eulerdb.clusters"])
    """
    if isinstance(arguments, str):
        raise InputError("arguments must be a list of strings, such as ['-c', 'SELECT 1']")
    with closing(connectors.create_connector(target)) as connector:
        migrate.ensure_schema(connector)
        with connector.open_session() as session:
            parameters = clients.get_parameters(session)
        return clients.run_psql(parameters, list(arguments))


def _resolve_directory(target: Target) -> Path:
    directory = address.parse_target(target)
    if not isinstance(directory, Path):
        raise InputError("the embedded server needs a directory, but --db or EULERDB_URL is a URL")
    return directory
