"""Size limits for one image, and the memory limit for all decodes of a process."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from eulerdb.errors import ImageError

MAX_BYTES = 256 * 2**20
MAX_PIXELS = 128_000_000
MAX_JPEG_PIXELS = 256_000_000
MAX_DECODE_MEMORY = 2**30  # with the loader's 850 MB, a load stays under 2 GB
MIN_TRIM_BYTES = 16 * 2**20  # after a smaller decode, `trim_heap` costs more than it frees

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise ImageError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")


def check_pixel_count(size: tuple[int, int], max_pixels: int = MAX_PIXELS) -> None:
    if size[0] * size[1] > max_pixels:
        raise ImageError(
            f"{size[0]}×{size[1]} pixels is past the limit of {max_pixels // 10**6} megapixels"
        )


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep one image's worth for each thread."""
    if _malloc_trim is not None:
        _malloc_trim(0)


class WeightedSemaphore:
    """Admits threads in FIFO order, so that small weights cannot starve a large one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._condition = threading.Condition(self._lock)
        self._waiters: deque[object] = deque()
        self._weights: dict[object, int] = {}

    @contextmanager
    def acquire(self, weight: int) -> Iterator[None]:
        """Block until `weight` is available. A weight above `capacity` runs exclusively."""
        ticket = object()
        try:
            with self._lock:
                if self._waiters or not self._has_capacity(weight):
                    self._wait_in_queue(ticket, weight)
                self._weights[ticket] = weight
            yield
        finally:
            with self._lock:
                self._weights.pop(ticket, None)
                if self._waiters:
                    self._condition.notify_all()

    def _has_capacity(self, weight: int) -> bool:
        return not self._weights or sum(self._weights.values()) + weight <= self.capacity

    def _wait_in_queue(self, ticket: object, weight: int) -> None:
        self._waiters.append(ticket)
        try:
            self._condition.wait_for(
                lambda: self._waiters[0] is ticket and self._has_capacity(weight)
            )
        finally:
            self._waiters.remove(ticket)
            self._condition.notify_all()


decode_memory = WeightedSemaphore(MAX_DECODE_MEMORY)
if hasattr(os, "register_at_fork"):  # the threads that hold weights do not exist in a child
    os.register_at_fork(after_in_child=decode_memory.reset)
