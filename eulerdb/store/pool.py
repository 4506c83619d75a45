"""A bounded pool of sessions, on psycopg_pool.

psycopg_pool connects in a background thread and retries there, so a caller would see a wrong
password only as a timeout. Its elements here are therefore *slots*, whose creation cannot fail. The
thread that checks a slot out connects it, and reconnects it if the server has closed it.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout
from psycopg_pool.pool import MaintenanceTask

from eulerdb.errors import InputError, ServerError
from eulerdb.store.session import Session

MAX_CONNECTIONS = 16
CHECKOUT_TIMEOUT_SECONDS = 300.0
SHRINK_INTERVAL_SECONDS = 5.0  # one unused connection is closed in each interval
LAST_CONNECTION_IDLE_SECONDS = 600.0
_NESTED_CHECKOUT_TIMEOUT_SECONDS = 0.05


def create_closed_error() -> InputError:
    return InputError("the database is closed: connect again")


class _Slot:
    """Holds at most one session. It has the attributes of a connection that psycopg_pool uses."""

    pgconn = SimpleNamespace(transaction_status=TransactionStatus.IDLE)

    def __init__(self, is_overflow: bool = False) -> None:
        self.session: Session | None = None
        self.is_overflow = is_overflow  # whether it is outside the pool, and is used only once

    @classmethod
    def connect(cls, conninfo: str) -> _Slot:
        return cls()

    def close(self) -> None:
        session, self.session = self.session, None
        if session is not None:
            session.driver.close()


class _SlotPool(ConnectionPool[Any]):
    """Keeps the last released slot checked out, since `getconn` and `putconn` are slow."""

    def __init__(self) -> None:
        # Appending to and popping from a list are atomic, so these need no lock.
        self._cached_slots: list[_Slot] = []
        self._waiting_threads: list[int] = []
        self._last_release_time = time.monotonic()
        self.process_id = os.getpid()
        super().__init__(
            connection_class=_Slot,
            min_size=0,
            max_size=MAX_CONNECTIONS,
            max_idle=SHRINK_INTERVAL_SECONDS,
            max_lifetime=math.inf,
            num_workers=1,
            name=f"eulerdb-pool-{id(self):x}",
            open=True,
        )
        self.schedule_task(_ReturnIdleSlot(self), self.max_idle)

    def __del__(self) -> None:
        if self.process_id == os.getpid():  # a forked child has the locks, but not their threads
            super().__del__()

    def acquire_slot(self, timeout: float) -> _Slot:
        if slot := self._pop_cached_slot():
            return slot
        self._waiting_threads.append(thread_id := threading.get_ident())
        try:  # a slot may have been cached just before this thread was listed
            return self._pop_cached_slot() or self.getconn(timeout)
        finally:
            self._waiting_threads.remove(thread_id)

    def release_slot(self, slot: _Slot) -> None:
        self._last_release_time = time.monotonic()
        self._cached_slots.append(slot)
        if self._waiting_threads or len(self._cached_slots) > 1 or self.closed:
            self._return_cached_slot()

    def return_idle_slot(self) -> None:
        if time.monotonic() - self._last_release_time > LAST_CONNECTION_IDLE_SECONDS:
            self._return_cached_slot()

    def close(self, timeout: float = 5.0) -> None:
        if threading.current_thread().name.startswith(self.name):
            # The garbage collector runs finalizers in any thread, and a thread cannot join itself.
            threading.Thread(target=self.close).start()
            return
        super().close(timeout)
        self._return_cached_slot()  # a closed pool closes what it is given

    def _pop_cached_slot(self) -> _Slot | None:
        try:
            return self._cached_slots.pop()
        except IndexError:
            return None

    def _return_cached_slot(self) -> None:
        if slot := self._pop_cached_slot():
            self.putconn(slot)


class _ReturnIdleSlot(MaintenanceTask):
    def _run(self, pool: ConnectionPool[Any]) -> None:
        assert isinstance(pool, _SlotPool)
        pool.schedule_task(self, pool.max_idle)
        pool.return_idle_slot()


class SessionPool:
    """Threads may share it. A forked child gets connections of its own."""

    def __init__(self, create_session: Callable[[], Session]) -> None:
        self._create_session = create_session
        self._slots = _SlotPool()
        self._holder_threads: list[int] = []  # a thread's id, once for each session that it holds
        self._is_closed = False

    def open_session(self) -> _Checkout:
        if self._slots.process_id != os.getpid() and not self._is_closed:
            self._slots, self._holder_threads = _SlotPool(), []
        return _Checkout(self)

    def close(self) -> None:
        """Close the idle connections. Each of the others is closed when it is released."""
        self._is_closed = True
        if self._slots.process_id == os.getpid():  # otherwise the sockets are the parent's
            self._slots.close()

    def _acquire_slot(self, slots: _SlotPool, is_nested: bool) -> _Slot:
        if self._is_closed:
            raise create_closed_error()
        try:
            return slots.acquire_slot(
                _NESTED_CHECKOUT_TIMEOUT_SECONDS if is_nested else CHECKOUT_TIMEOUT_SECONDS
            )
        except PoolClosed:
            raise create_closed_error() from None
        except PoolTimeout:
            if is_nested:  # every holder of a slot could be waiting for a second one
                return _Slot(is_overflow=True)
            raise ServerError(
                f"all {MAX_CONNECTIONS} connections were in use for {CHECKOUT_TIMEOUT_SECONDS:g} "
                "seconds: use fewer threads, or pass a SQLAlchemy Engine with a larger pool"
            ) from None


class _Checkout:
    """One use of a session. A generator-based context manager would slow a warm search by 3%."""

    def __init__(self, pool: SessionPool) -> None:
        self._pool, self._slots, self._holders = pool, pool._slots, pool._holder_threads

    def __enter__(self) -> Session:
        thread_id = self._thread_id = threading.get_ident()
        slot = self._slot = self._pool._acquire_slot(self._slots, thread_id in self._holders)
        self._holders.append(thread_id)
        try:
            if slot.session is None or not slot.session.driver.is_alive():
                slot.close()
                slot.session = self._pool._create_session()
            return slot.session
        except BaseException:
            self._release_slot()
            raise

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        try:
            if error_type is None and self._slot.session is not None:
                self._slot.session.finish_prefetch()
        finally:
            self._release_slot()

    def _release_slot(self) -> None:
        slot = self._slot
        self._holders.remove(self._thread_id)
        if (session := slot.session) is not None:
            session.usage = None
            if slot.is_overflow or session.driver.in_transaction:
                slot.close()
        if not slot.is_overflow:
            self._slots.release_slot(slot)
