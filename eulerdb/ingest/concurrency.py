"""Bounded batches, bounded work in flight, and compaction in the background."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from eulerdb.engine.compaction import CompactionPolicy
from eulerdb.engine.transactions import TransactionRunner
from eulerdb.engine.writer import Writer
from eulerdb.errors import Error, ImageError
from eulerdb.ingest.report import Failure

_MAX_IMAGES_PER_COMPACTION = 8192  # stored while one compaction runs

logger = logging.getLogger("eulerdb")


class PendingTask[Value, Result](NamedTuple):
    """The work for one image of `size` bytes. `result` is a Future unless no work was needed."""

    key: str
    size: int
    value: Value
    result: Future[Result] | Result


def iter_batches[Value](
    values: Iterable[Value], get_size: Callable[[Value], int], max_count: int, max_bytes: int
) -> Iterator[list[Value]]:
    batch, byte_count = list[Value](), 0
    for value in values:
        batch.append(value)
        byte_count += get_size(value)
        if len(batch) >= max_count or byte_count >= max_bytes:
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


def iter_results[Value, Result](
    tasks: Iterator[PendingTask[Value, Result]],
    failures: list[Failure],
    *,
    min_count: int,
    max_count: int,
    max_bytes: int,
) -> Generator[tuple[Value, Result]]:
    """Yield (value, result) in order, and append each ImageError to `failures`.

    More than `min_count` tasks stay in flight, and beyond that up to `max_count` or `max_bytes`,
    so that the workers continue while the consumer writes a batch.
    """
    pending, byte_count = deque[PendingTask[Value, Result]](), 0
    try:
        while True:
            while len(pending) <= min_count or (
                len(pending) < max_count and byte_count < max_bytes
            ):
                if (task := next(tasks, None)) is None:
                    break
                pending.append(task)
                byte_count += task.size
            if not pending:
                return
            task = pending.popleft()
            byte_count -= task.size
            try:
                result = task.result.result() if isinstance(task.result, Future) else task.result
            except ImageError as error:
                failures.append(Failure(task.key, str(error)))
            except Exception as error:
                raise Error(f"a worker failed on {task.key}: {error!r}") from error
            else:
                yield task.value, result
    finally:
        for task in pending:
            if isinstance(task.result, Future):
                task.result.cancel()


class BackgroundCompactor:
    """Compacts on its own connection, so that extraction continues. Ctrl-C does not wait for it."""

    def __init__(self, runner: TransactionRunner) -> None:
        self._runner, self._image_count = runner, 0
        self._thread: threading.Thread | None = None

    def notify_stored(self, image_count: int) -> None:
        self._image_count += image_count
        is_idle = self._thread is None or not self._thread.is_alive()
        if is_idle or self._image_count >= _MAX_IMAGES_PER_COMPACTION:
            self.join()
            self._image_count = 0
            self._thread = threading.Thread(target=self._compact_if_due, daemon=True)
            self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _compact_if_due(self) -> None:
        try:
            self._runner.run_write(partial(Writer.compact_if_due, policy=CompactionPolicy.BULK))
        except Exception as error:  # the images are committed, and a later write compacts them
            logger.warning(
                "background compaction of collection %r failed: %s", self._runner.name, error
            )
