"""Reading users' text files, and escaping users' text for display."""

import io
import json
import os
import unicodedata
from pathlib import Path

from eulerdb.errors import Error

_UNSAFE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
_BIDI_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def escape_unprintable(text: str, encoding: str = "utf-8") -> str:
    """Escape control characters, bidirectional controls, and what `encoding` cannot represent."""
    if not text.isprintable():
        text = "".join(
            ascii(char)[1:-1]
            if unicodedata.category(char) in _UNSAFE_CATEGORIES or char in _BIDI_CONTROLS
            else char
            for char in text
        )
    return text.encode(encoding, "backslashreplace").decode(encoding)


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a UTF-8 or UTF-16 file, with universal newlines."""
    encoding_error = Error(f"{path}: not UTF-8 or UTF-16 text: save it as UTF-8")
    try:
        data = Path(path).expanduser().read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise encoding_error from error
    if "\0" in text:
        raise encoding_error
    return text
