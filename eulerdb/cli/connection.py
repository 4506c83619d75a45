"""Opening the database, the collection and the model that a command's options name."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import eulerdb
from eulerdb.errors import InputError
lazy from eulerdb import Collection, Database, Embedder
lazy from eulerdb.dinov2 import Dinov2


def load_embedder(learned: str | None) -> Embedder | None:
    if not learned:
        return None
    if learned != "dinov2" and not os.path.isdir(os.path.expanduser(learned)):
        raise InputError(f"--learned takes dinov2 or a model's directory, not {learned!r}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return Dinov2() if learned == "dinov2" else Dinov2(learned)


@contextmanager
def open_database(target: str | None) -> Iterator[Database]:
    """The embedded server starts while the first use of `connect` imports the rest of eulerdb."""
    with eulerdb.prestart_server(target), eulerdb.connect(target) as database:
        yield database


@contextmanager
def open_collection(
    target: str | None, name: str, features: list[str] | None = None, learned: str | None = None
) -> Iterator[Collection]:
    with open_database(target) as database:
        yield database.collection(name, features, learned=load_embedder(learned))
