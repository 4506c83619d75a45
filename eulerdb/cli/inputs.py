"""Reading the commands' inputs: JSON options, lists of paths or keys, and arrays."""

import json
import os
import sys
from pathlib import Path
from typing import Any

lazy import numpy as np

from eulerdb.errors import Error, InputError
from eulerdb.usertext import read_text


def parse_json_option(option: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{option} is not JSON: {error}") from error


def read_stdin_paths() -> list[str]:
    """Split at NUL if there is any, as from `find -print0`, or else at line ends."""
    data = sys.stdin.buffer.read().removeprefix(b"\xef\xbb\xbf")
    paths = data.split(b"\0") if b"\0" in data else data.splitlines()
    return [os.fsdecode(path) for path in paths if path.strip()]


def read_array(path: str) -> Any:
    """Memory-map a .npy file as a 2-d array. A 1-d array becomes one row."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise Error(
            f"{path}: not a .npy file of numbers: {getattr(error, 'strerror', error)}"
        ) from error
    if array.ndim not in (1, 2):
        raise Error(f"{path}: expected one vector a row, but the shape is {array.shape}")
    return np.atleast_2d(np.asarray(array))


def read_lines(path: Path) -> list[str]:
    return read_text(path).rstrip("\n").split("\n")
