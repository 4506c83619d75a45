"""Parsing a request's parameters and body, and building URLs."""

import json
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs, urlencode

from fastapi import Depends, HTTPException, Query, Request

from eulerdb import InputError

MAX_UPLOAD_BYTES = 64 * 2**20


def parse_json_object(name: str, text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from error
    if not isinstance(value, dict | None):
        raise InputError(f'{name} must be a JSON object, such as {{"shop": "north"}}')
    return value


def build_url(page: str, /, **values: object) -> str:
    parameters = {name: value for name, value in values.items() if value not in (None, "")}
    query = urlencode(parameters, errors="surrogateescape")
    return f"{page}?{query}" if query else page


def parse_query(query: bytes) -> dict[str, list[str]]:
    """Parse a query or a form with its non-UTF-8 bytes preserved, as file names need."""
    return parse_qs(query.decode("latin-1"), errors="surrogateescape")


def get_raw_parameter(request: Request, name: str) -> str | None:
    values = parse_query(request.scope["query_string"]).get(name)
    return values[-1] if values else None


async def _get_key(request: Request, key: str) -> str:
    return get_raw_parameter(request, "key") or key


async def _read_upload(request: Request) -> bytes:
    size_error = HTTPException(413, f"the upload is larger than {MAX_UPLOAD_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_UPLOAD_BYTES:
        raise size_error
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise InputError("send the image itself as the body, not a form")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_UPLOAD_BYTES:
            raise size_error
    return bytes(data)


StoredKey = Annotated[str, Depends(_get_key)]
Upload = Annotated[bytes, Depends(_read_upload)]
Limit = Annotated[int, Query(ge=1, le=1000, description="The maximum number of results.")]
GroupRelation = Literal["identical", "equivalent", "copy", "variant"]
PageNumber = Annotated[int, Query(ge=1)]
