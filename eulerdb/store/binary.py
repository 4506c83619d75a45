"""PostgreSQL's binary format for integers, arrays and COPY, encoded with NumPy."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from eulerdb.arrays import Array, Ints

_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_COPY_TRAILER = b"\xff\xff"
_COPY_CHUNK_BYTES = 2**20
_ARRAY_HEADER = struct.Struct(">5i")  # dimensions, has NULL, element type, length, lower bound
_ARRAY_ELEMENT = np.dtype([("length", ">i4"), ("value", ">i8")])
_INT8_OID = 20

encode_int8 = struct.Struct(">q").pack


def encode_int8_array(values: Ints) -> bytes:
    elements = np.empty(len(values), _ARRAY_ELEMENT)
    elements["length"], elements["value"] = 8, values
    return _ARRAY_HEADER.pack(1, 0, _INT8_OID, len(values), 1) + elements.tobytes()


def decode_ints(data: bytes | None, dtype: str = ">i8") -> Ints:
    """Decode the result of `string_agg(int8send(...), '')`."""
    return np.frombuffer(data or b"", dtype).astype(np.int64)


def iter_copy_chunks(columns: Mapping[str, Array]) -> Iterator[bytes]:
    """Encode arrays of numbers. Each row of a 2-d array becomes a bytea, in native byte order."""
    fields: list[Any] = [("field count", ">i2")]
    for name, column in columns.items():
        dtype = column.dtype if column.ndim == 2 else column.dtype.newbyteorder(">")
        fields += [(f"{name} length", ">i4"), (name, dtype, column.shape[1:])]
    row_dtype, row_count = np.dtype(fields), len(next(iter(columns.values())))
    chunk_rows = max(1, _COPY_CHUNK_BYTES // row_dtype.itemsize)
    yield _COPY_HEADER
    for start in range(0, row_count, chunk_rows):
        rows = np.empty(min(chunk_rows, row_count - start), row_dtype)
        rows["field count"] = len(columns)
        for name, column in columns.items():
            rows[f"{name} length"] = row_dtype[name].itemsize
            rows[name] = column[start : start + chunk_rows]
        yield rows.tobytes()
    yield _COPY_TRAILER
