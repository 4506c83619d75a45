"""Opening a database, and the operations on it as a whole."""

import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

lazy import sqlalchemy

from eulerdb.collection import Collection
from eulerdb.engine.cache import ClientCache
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.errors import InputError
from eulerdb.features.learned import Embedder, create_learned_feature
from eulerdb.features.registry import resolve_feature
from eulerdb.features.spec import Feature
from eulerdb.store import backups, catalog
from eulerdb.store.connectors import create_connector
from eulerdb.store.migrate import ensure_schema
from eulerdb.validation import validate_number


def connect(
    target: str | os.PathLike[str] | sqlalchemy.Engine | sqlalchemy.Connection | None = None,
    *,
    cache_mb: float = 256,
) -> Database:
    """Open a database, and create or upgrade its schema `eulerdb`.

    Args:
        target: A PostgreSQL URL or libpq string; a directory for the embedded server; or a
            SQLAlchemy Engine or Connection. On a Connection, the caller commits. The default is
            `EULERDB_URL`, or else the embedded server in the user's data directory.
        cache_mb: The size limit of the in-memory cache of leaves, in MiB. 0 disables it.

    Returns:
        The open database, which is also a context manager.

    Raises:
        InputError: `target` is malformed, or `cache_mb` is outside 0 to 32,000.
        ServerError: The server cannot be started or reached.
        SchemaError: The schema is newer than this release, or cannot be created.

    Example:
        >>> with eulerdb.connect("postgresql://localhost/shop") as db:
        ...     print(db.collections())
    """
    return Database(target, validate_number("cache_mb", cache_mb, 0, 32_000))


class Database:
    """An open database, from `connect`. Threads may share one.

    Example:
        >>> with eulerdb.connect() as db:
        ...     photos = db.collection("photos")
    """

    def __init__(self, target: object, cache_mb: float) -> None:
        self._cache = ClientCache(int(cache_mb * 2**20))
        self._connector = create_connector(target)
        # Collections keep the cache alive, and so the connections too.
        self._close = weakref.finalize(self._cache, self._connector.close)
        try:
            ensure_schema(self._connector)
        except BaseException:
            self.close()
            raise

    def collection(
        self,
        name: str,
        features: Iterable[Feature | Embedder | str] | None = None,
        *,
        learned: Embedder | None = None,
    ) -> Collection:
        """Return a collection. If it does not exist, its first write creates it.

        Args:
            name: The collection's name.
            features: Its features: names of built-in ones, `Euler`, `Vector` or `Embedder` objects.
                The default is the stored ones or, for a new collection, all built-in ones.
            learned: An `Embedder` that computes one more feature. It is required whenever you add
                an image or search by one.

        Raises:
            InputError: A name is invalid, unknown or repeated, or `features` mixes image features
                with `Vector`.

        Example:
            >>> photos = db.collection("photos")
            >>> points = db.collection("points", [eulerdb.Vector("v", dim=128)])
        """
        is_iterable = isinstance(features, Iterable) and not isinstance(features, str)
        declared: list[Any] = list(features) if is_iterable else [features]  # type: ignore[arg-type]
        declared = [entry for entry in (*declared, learned) if entry is not None]
        embedders = {
            create_learned_feature(entry).name: entry for entry in declared if callable(entry)
        }
        specs = [resolve_feature(entry) for entry in declared if not callable(entry)]
        runner = TransactionRunner(self._connector, self._cache, name, specs, embedders)
        if len({feature.name for feature in runner.declared_features}) < len(declared):
            raise InputError("two features have the same name")
        if len({feature.from_images for feature in runner.declared_features}) > 1:
            raise InputError("a collection holds either images or your own vectors")
        if features and not specs:
            runner.initial_features = runner.declared_features
        return Collection(runner)

    def backup(self, file: str | os.PathLike[str]) -> None:
        """Write all collections to a file, with pg_dump.

        Args:
            file: The path of a new file.

        Raises:
            Error: `file` exists or cannot be written, or pg_dump fails.

        Example:
            >>> db.backup("photos.dump")
        """
        backups.write_backup(self._connector, os.path.expanduser(file))

    def restore(self, file: str | os.PathLike[str]) -> None:
        """Load and migrate a backup in one transaction.

        The database keeps its own "not a duplicate" marks, owners and grants.

        Args:
            file: The path of a file that `backup` wrote.

        Raises:
            Error: The database already has a collection, or `file` is not a readable backup.

        Example:
            >>> eulerdb.connect("./new-directory").restore("photos.dump")
        """
        backups.restore_backup(self._connector, os.path.expanduser(file))

    def collections(self) -> list[str]:
        """Return the names of the collections.

        Raises:
            ServerError: The server is unreachable.

        Example:
            >>> "photos" in db.collections()
        """
        with self._connector.open_session() as session:
            return catalog.list_collections(session)

    def close(self) -> None:
        """Close the connections. A caller's Engine or Connection stays open.

        Example:
            >>> db.close()
        """
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
