"""Parsing the target of `connect` into the embedded server's directory or libpq's parameters."""

import difflib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

import platformdirs
import psycopg
from psycopg.conninfo import conninfo_to_dict

from eulerdb.errors import InputError, ServerError
lazy from eulerdb.store.embedded.server import EmbeddedServer

Parameters = dict[str, str]

_LIBPQ_OPTIONS = psycopg.pq.Conninfo.parse(b"")
LIBPQ_VARIABLES = {
    option.keyword.decode(): option.envvar.decode() for option in _LIBPQ_OPTIONS if option.envvar
}
LIBPQ_DEFAULTS = {
    option.keyword.decode(): (option.compiled or b"").decode() for option in _LIBPQ_OPTIONS
}
# Keywords of other drivers' connection strings.
_FOREIGN_KEYWORDS = ("server", "hostname", "database", "db", "username", "uid", "pwd", "dsn")
_MIN_TYPO_SIMILARITY = 0.75  # one wrong or transposed letter in four

_EXPLICIT_PATH = re.compile(r"(\.\.?|~\w*)?[/\\](?!/)|[A-Za-z]:[/\\](?!/)")
_SERVER_ADDRESS = re.compile(
    r"""  .*://  |  \w\w+:/  |  .*:.*@                  # a URL, or a login with a password
    | (jdbc|pgsql|postgres(ql)?(\+\w+)?):               # a scheme without slashes
    | (//)? ( [^\s/]+@[^\s/]+                           # user@host
            | [a-z][\w.,:-]*:\d+                        # host:port
            | [\w.,:-]+:\d{4,5}                         # with a leading digit; not a time of day
            | (localhost | \d+(\.\d+){3} | \[[\da-f:.]+\] | ::1) (:\d*)?
            | [\w.-]+\.(com|net|org|io|cloud|internal)
            ) ([/?,]|$)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)

_MALFORMED_URL_MESSAGE = (
    "cannot read the database URL: write postgresql://user:password@host:port/database, "
    "with @, /, % and spaces in the password percent-encoded"
)
_AMBIGUOUS_TARGET_MESSAGE = (
    "the database is not a valid PostgreSQL URL or libpq connection string: write "
    "postgresql://user@host:port/database or 'host=... dbname=...', or start a directory with ./"
)


def parse_target(target: str | os.PathLike[str] | None) -> Path | Parameters:
    """Messages never quote the target, since any part of a malformed URL may be its password."""
    if target is None:
        target = os.environ.get("EULERDB_URL") or platformdirs.user_data_path("eulerdb", False)
    if not isinstance(target, str) or _EXPLICIT_PATH.match(target):
        return Path(target)
    if url := re.fullmatch(r"\s*postgres(?:ql)?(\+\w+)?://(.*?)\s*", target, re.DOTALL | re.I):
        return _parse_url(url[2], is_sqlalchemy=bool(url[1]))
    if any(map(_resembles_keyword, re.findall(r"""(?:^|[\s;&?,'"])(\w+)\s*=""", target))):
        return _parse_conninfo(target, _AMBIGUOUS_TARGET_MESSAGE)
    if not target.strip() or _SERVER_ADDRESS.match(target.strip()):
        raise InputError(_AMBIGUOUS_TARGET_MESSAGE)
    return Path(target)


def _resembles_keyword(word: str) -> bool:
    """Return whether `word` is a connection keyword, allowing for a typo in one of libpq's."""
    keywords = [keyword for keyword in LIBPQ_DEFAULTS if abs(len(keyword) - len(word)) <= 1]
    return word.lower() in _FOREIGN_KEYWORDS or bool(
        difflib.get_close_matches(word.lower(), keywords, 1, _MIN_TYPO_SIMILARITY)
    )


def _parse_url(address: str, is_sqlalchemy: bool) -> Parameters:
    """Parse the part of a URL that follows `://`."""
    location = re.split(r"\?\w+=", address)[0]
    login = location.rpartition("@")[0]
    if "@" in login or "/" in login:
        raise InputError(_MALFORMED_URL_MESSAGE)
    query = address[len(location) :]
    if is_sqlalchemy:  # it encodes a space as "+", which libpq takes literally
        query = query.replace("+", "%20")
    parameters = _parse_conninfo(f"postgresql://{location}{query}", _MALFORMED_URL_MESSAGE)
    # SQLAlchemy lists servers as ?host=a:5432&host=b:5433, of which libpq keeps only the last.
    hosts, ports = (
        list(map(unquote, re.findall(rf"[?&]{name}=([^&]*)", query))) for name in ("host", "port")
    )
    if len(hosts) > 1 or (hosts and re.fullmatch(r"[\w.-]+:\d+", hosts[0])):
        matches = [re.fullmatch(r"([^:]*|\[.*\]):(\d+)", host) for host in hosts]
        hosts = [match[1].strip("[]") if match else host for match, host in zip(matches, hosts)]
        parameters["host"] = ",".join(hosts)
        if any(matches):
            if ports:
                raise InputError("the database URL has both host=name:port and port=: use one form")
            ports = [match[2] if match else parameters.get("port", "") for match in matches]
    return parameters | ({"port": ",".join(ports)} if ports else {})


def _parse_conninfo(text: str, error_message: str) -> Parameters:
    try:
        parameters = {name: str(value) for name, value in conninfo_to_dict(text).items()}
    except psycopg.Error, ValueError:
        raise InputError(error_message) from None
    if not re.fullmatch(r"[\d,]*", parameters.get("port", "")):
        raise InputError(error_message)
    return parameters


def create_embedded_server(directory: Path) -> EmbeddedServer:
    if os.name != "posix":
        raise ServerError("the embedded server needs Linux or macOS: give a PostgreSQL URL")
    return EmbeddedServer(directory)


def to_url(parameters: Parameters) -> str:
    query_parameters = {
        name: value for name, value in parameters.items() if name not in ("user", "dbname")
    }
    query = urlencode(query_parameters, quote_via=quote, safe="/")
    return f"postgresql://{parameters['user']}@/{parameters['dbname']}?{query}"
