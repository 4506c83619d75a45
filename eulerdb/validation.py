"""Validation of scalar arguments."""

import math
import numbers
from typing import Any

from eulerdb.errors import InputError

MAX_NAME_LENGTH = 200


def validate_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int, or raise an `InputError` that names the parameter `name`."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and low <= int(value) <= high):
        raise InputError(f"{name} must be an integer {_format_limits(low, high)}, not {value!r}")
    return int(value)


def validate_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """Return `value` as a float, or raise an `InputError` that names the parameter `name`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= float(value) <= high):
        raise InputError(f"{name} must be a number {_format_limits(low, high)}, not {value!r}")
    return float(value)


def validate_name(kind: str, name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(
            f"a {kind}'s name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r}"
        )
    return name


def _format_limits(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
