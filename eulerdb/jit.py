"""Decorators that compile kernels with numba, and the disk cache of their machine code."""

import hashlib
import logging
import os
import pickle
import secrets
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import event, serialize
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

type AnyFunction = Callable[..., Any]

_CHECKSUM_BYTES = 4


@cache
def _hash_package_sources() -> int:
    """Kernels inline functions and constants of other modules, which numba does not track."""
    checksum = zlib.crc32(numba.__version__.encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return checksum


class _OverloadFiles:
    """Stores each compiled signature in one file, with a checksum seeded by `source_hash`.

    numba's own layout has an index file and data files. An interrupted or concurrent write can
    leave a current index that points to another version's machine code.
    """

    def __init__(self, path_prefix: str, source_hash: int) -> None:
        self._path_prefix, self._source_hash = path_prefix, source_hash

    def load(self, key: object) -> Any:
        """Return the compiled code, or None if its file is missing, stale or corrupt."""
        with suppress(OSError):
            data = self._get_path(key).read_bytes()
            checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if payload and checksum == self._compute_checksum(payload):
                stored_key, compiled = pickle.loads(payload)
                return compiled if stored_key == key else None
        return None

    def save(self, key: object, compiled: object) -> None:
        payload, path = serialize.dumps((key, compiled)), self._get_path(key)
        temporary_path = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            temporary_path.write_bytes(self._compute_checksum(payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _get_path(self, key: object) -> Path:
        key_hash = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
        return Path(f"{self._path_prefix}.{key_hash}.nbc")

    def _compute_checksum(self, payload: bytes) -> bytes:
        return zlib.crc32(payload, self._source_hash).to_bytes(_CHECKSUM_BYTES)


class _DiskCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: AnyFunction) -> None:
        super().__init__(function)
        path_prefix = os.path.join(self.cache_path, self._impl.filename_base)
        self._cache_file = _OverloadFiles(path_prefix, _hash_package_sources())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The base method first imports numba's whole compiler, which loading does not need."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # after a failed write, the next process compiles again
            super().save_overload(signature, compiled)


class _CompilationLogger(event.Listener):  # type: ignore[misc]
    """Logs one warning in each process that compiles a kernel."""

    has_logged = False

    def on_start(self, compile_event: Any) -> None:
        dispatcher = compile_event.data["dispatcher"]
        if not self.has_logged and dispatcher.py_func.__module__.startswith("eulerdb."):
            self.has_logged = True
            frequency = (
                "once for each install"
                if isinstance(dispatcher._cache, _DiskCache)
                else "each time until NUMBA_CACHE_DIR is writable"
            )
            logging.getLogger("eulerdb").warning("eulerdb is compiling kernels, %s.", frequency)

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationLogger())


def _compile_lazily[Function: AnyFunction](function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError, AttributeError):  # no writable directory; NUMBA_DISABLE_JIT
        dispatcher._cache = _DiskCache(function)
    return cast(Function, dispatcher)


def kernel[Function: AnyFunction](function: Function) -> Function:
    """Compile on first use, with IEEE arithmetic."""
    return _compile_lazily(function, fastmath=False)


def summing_kernel[Function: AnyFunction](function: Function) -> Function:
    """Compile with reassociation of sums allowed, so that reductions use SIMD instructions."""
    return _compile_lazily(function, fastmath={"reassoc", "contract", "nsz"})


def leaf_kernel[Function: AnyFunction](function: Function) -> Function:
    """Compile a function that allocates nothing, without reference counting of its arrays."""
    return _compile_lazily(function, fastmath=False, _nrt=False)


def pixel_kernel[Function: AnyFunction](function: Function) -> Function:
    """Compile a loop over finite numbers that allocates nothing, with all fast-math flags."""
    return _compile_lazily(function, fastmath=True, _nrt=False)


def _define_popcount(context: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


popcount: Callable[[Any], int] = intrinsic(_define_popcount)


def _define_prefetch(context: Any, array: Any, byte_offset: Any) -> Any:
    def emit_call(target: Any, builder: Any, signature: Any, args: Any) -> None:
        start = target.make_array(array)(target, builder, args[0]).data
        byte_pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = builder.gep(builder.bitcast(start, byte_pointer), [args[1]])
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
        builder.call(function, [address, word(0), word(3), word(1)])

    return numba.void(array, numba.int64), emit_call


prefetch: Callable[[Any, int], None] = intrinsic(_define_prefetch)
"""Prefetch the cache line at `byte_offset` into an array. An offset out of bounds is safe."""
