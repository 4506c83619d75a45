"""Encoding keys and metadata for PostgreSQL.

Its text type can store neither NUL nor the surrogates with which Python represents the undecodable
bytes of a file name. Each is escaped as U+FFFD and four hex digits, and so is U+FFFD itself.
"""

import datetime
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, cast

import numpy as np

from eulerdb.errors import InputError

Key = str | int | os.PathLike[str]
Metadata = Mapping[str, Any]

MAX_KEY_BYTES = 2000  # a B-tree index entry must fit a third of a page
LONG_KEY_PREFIX_LENGTH = 400
_ESCAPE_CHARACTER = "\ufffd"
_UNSTORABLE = re.compile("[\0\ud800-\udfff\ufffd]")
_UNSTORABLE_IN_JSON = re.compile(r"\\\\|\\u0000|[\ud800-\udfff\ufffd]")
_STRING_OR_LARGE_FLOAT = re.compile(r'"(?:[^"\\]|\\.)*+"|(\d(?:\.\d+)?e\+\d+)')
_ESCAPED = re.compile(f"{_ESCAPE_CHARACTER}([0-9a-f]{{4}})")


def escape_text[Text: str | None](text: Text) -> Text:
    if text is None:
        return text
    return cast(
        Text, _UNSTORABLE.sub(lambda match: f"{_ESCAPE_CHARACTER}{ord(match[0]):04x}", text)
    )


def unescape_text[Text: str | None](text: Text) -> Text:
    if text is None or _ESCAPE_CHARACTER not in text:
        return text
    return cast(Text, _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text))


def decode_joined_keys(joined: bytes) -> list[str]:
    """Split stored keys that are separated by NUL, and unescape them."""
    text = joined.decode()
    return (
        list(map(unescape_text, text.split("\0")))
        if _ESCAPE_CHARACTER in text
        else text.split("\0")
    )


def normalize_key(key: Any) -> str:
    if isinstance(key, os.PathLike):
        key = os.fspath(key)
    if isinstance(key, bool) or not isinstance(key, str | int | np.integer) or key == "":
        raise InputError(f"a key is text that is not empty, or an integer, not {key!r}")
    return str(key)


def normalize_keys(keys: Key | Iterable[Key]) -> list[str]:
    """Return a list of strings. `keys` may also be a single key."""
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        return [normalize_key(keys)]
    key_list = keys.tolist() if isinstance(keys, np.ndarray) else keys
    return [key if type(key) is str and key else normalize_key(key) for key in key_list]


def encode_keys(keys: list[str]) -> tuple[list[str], list[str | None]]:
    """Return the columns `key` and `long_key`."""
    if _UNSTORABLE.search("".join(keys)):
        keys = [escape_text(key) for key in keys]
    if max(map(len, keys), default=0) <= MAX_KEY_BYTES // 4:
        return keys, [None] * len(keys)
    long_keys = [key if len(key.encode()) > MAX_KEY_BYTES else None for key in keys]
    return [_shorten_key(key) if long else key for key, long in zip(keys, long_keys)], long_keys


def _shorten_key(key: str) -> str:
    digest = hashlib.sha256(key.encode()).hexdigest()
    return f"{key[:LONG_KEY_PREFIX_LENGTH]}{_ESCAPE_CHARACTER}#{digest}"


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not JSON")


_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_to_json_value).encode


def _escape_in_json(match: re.Match[str]) -> str:
    return (
        match[0] if match[0] == "\\\\" else escape_text("\0" if match[0] == "\\u0000" else match[0])
    )


def _expand_exponent(match: re.Match[str]) -> str:
    """jsonb returns 1e+23 as an integer, but keeps a decimal point that is written out."""
    return f"{Decimal(match[1]):.1f}" if match[1] else match[0]


def to_json(value: Any) -> str:
    try:
        encoded = _UNSTORABLE_IN_JSON.sub(_escape_in_json, _encode_json(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"metadata and filters must be JSON values: {error}") from error
    return _STRING_OR_LARGE_FLOAT.sub(_expand_exponent, encoded) if "e+" in encoded else encoded


def from_json(text: str) -> Any:
    return json.loads(_ESCAPED.sub(r"\\u\1", text) if _ESCAPE_CHARACTER in text else text)


def encode_metadata(metadata: Metadata | None) -> str | None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InputError(f"metadata is a dict, not {type(metadata).__name__}")
    return to_json(metadata) if metadata else None
