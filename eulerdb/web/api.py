"""The JSON API."""

import json
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from eulerdb import Explanation
from eulerdb.reports.summaries import count_removable
from eulerdb.web.grouping import GroupingStatus
from eulerdb.web.parameters import (
    GroupRelation,
    Limit,
    StoredKey,
    Upload,
    get_raw_parameter,
    parse_json_object,
    parse_query,
)
from eulerdb.web.state import State

Feature = Annotated[str, Query(description="Only this feature.")]
Start = Annotated[int, Query(ge=0, description="The number of results to skip.")]
Where = Annotated[str, Query(description='A filter in JSON, such as {"shop": "north"}.')]

_BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
_IMAGE_BODY = {
    "requestBody": {"required": True, "content": {"application/octet-stream": _BINARY_SCHEMA}}
}


class AsciiJSONResponse(JSONResponse):
    """ASCII escapes preserve the surrogates that stand for a file name's non-UTF-8 bytes."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class Hit(BaseModel):
    key: str
    distance: float
    is_copy: bool = Field(alias="copy")
    region: list[int] | None = Field(description="Left, top, right and bottom, in pixels.")
    metadata: dict[str, Any]
    query_region: list[int] | None
    mirrored: bool
    rotation: int
    relation: Literal["identical", "copy", "variant", "similar"]
    score: float = Field(description="The confidence in `copy`, from 0 to 1.")


class SearchResponse(BaseModel):
    hits: list[Hit]


class AddResponse(BaseModel):
    key: str


class ErrorResponse(BaseModel):
    error: str


router = APIRouter(
    prefix="/api",
    default_response_class=AsciiJSONResponse,
    responses={"4XX": {"model": ErrorResponse}},
)


def _to_search_response(explanation: Explanation) -> Response:
    return AsciiJSONResponse({"hits": [hit._asdict() for hit in explanation.hits]})


@router.post("/search", response_model=SearchResponse, openapi_extra=_IMAGE_BODY)
def search_by_image(
    state: State, image: Upload, k: Limit = 10, feature: Feature = "", where: Where = ""
) -> Response:
    """Copies of the image in the body, then variants, then look-alikes."""
    return _to_search_response(state.search(image, None, k, feature, where))


@router.get("/search", response_model=SearchResponse)
def search_by_key(
    state: State, key: StoredKey, k: Limit = 10, feature: Feature = "", where: Where = ""
) -> Response:
    """The same for a stored image, which is excluded from the hits."""
    return _to_search_response(state.search(None, key, k, feature, where))


@router.post("/images", response_model=AddResponse, openapi_extra=_IMAGE_BODY)
def add_image(
    request: Request, state: State, image: Upload, key: str = "", metadata: str = ""
) -> Response:
    """Store the image in the body, replacing any with that key. The default key is its SHA-256."""
    fields = parse_json_object("metadata", metadata)
    return AsciiJSONResponse(
        {"key": state.collection.add(image, get_raw_parameter(request, "key"), fields)}
    )


@router.delete("/images")
def delete_image(state: State, key: StoredKey) -> Response:
    return AsciiJSONResponse({"deleted": state.collection.delete([key])})


@router.get("/images")
def list_keys(
    request: Request, state: State, after: str = "", limit: Limit = 100, where: Where = ""
) -> Response:
    """A page of `keys`, in order. Give its last as `after` for the next."""
    keys = state.collection.keys(
        parse_json_object("where", where), after=get_raw_parameter(request, "after")
    )
    return AsciiJSONResponse({"keys": list(islice(keys, limit))})


@router.get(
    "/thumbnail",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": _BINARY_SCHEMA}}},
)
def get_thumbnail(state: State, key: StoredKey) -> Response:
    return Response(state.collection.thumbnail(key), media_type="image/jpeg")


def _to_progress_response(status: GroupingStatus) -> Response:
    return AsciiJSONResponse(dict(zip(("done", "images"), status.progress)), 202)


@router.get("/duplicates")
def list_duplicates(
    state: State,
    relation: GroupRelation = "equivalent",
    start: Start = 0,
    limit: Limit = 100,
    refresh: bool = False,
) -> Response:
    """A page of `groups`, and their totals; or until they are found, 202 and the progress."""
    status = state.grouping.fetch_status(relation, refresh)
    if (groups := status.groups) is None:
        return _to_progress_response(status)
    removable_count, removable_bytes = count_removable(groups)
    return AsciiJSONResponse(
        {
            "total": len(groups),
            "groups": [group.to_json() for group in groups[start : start + limit]],
            "removable_count": removable_count,
            "removable_bytes": removable_bytes,
            "retained_pair_count": len(groups.retained_pairs),
        }
    )


@router.get("/retained-pairs")
def list_retained_pairs(
    state: State, relation: GroupRelation = "equivalent", start: Start = 0, limit: Limit = 100
) -> Response:
    """A page of the `pairs` that both stay, and their `total`; or 202 and the progress."""
    status = state.grouping.fetch_status(relation)
    if status.groups is None:
        return _to_progress_response(status)
    pairs = status.groups.retained_pairs
    page = [pair._asdict() for pair in pairs[start : start + limit]]
    return AsciiJSONResponse({"total": len(pairs), "pairs": page})


@router.post("/not-duplicate")
def mark_not_duplicate(
    request: Request,
    state: State,
    key: StoredKey,
    other: Annotated[list[str], Query()],
    undo: bool = False,
) -> Response:
    """Keep an image out of groups with each `other`."""
    other_keys = parse_query(request.scope["query_string"]).get("other", other)
    state.collection.not_duplicate(key, other_keys, undo=undo)
    return AsciiJSONResponse({"ok": True})


@router.get("/marks")
def list_marks(state: State) -> Response:
    """The `marks` of not-duplicate that concern the collection, newest first."""
    return AsciiJSONResponse({"marks": [mark.to_json() for mark in state.collection.list_marks()]})


@router.delete("/marks")
def undo_mark(state: State, mark_id: Annotated[str, Query(alias="id")]) -> Response:
    return AsciiJSONResponse({"deleted": int(state.collection.undo_mark(mark_id))})


@router.get("/info")
def get_info(state: State) -> Response:
    """The sizes of the collection and its trees."""
    return AsciiJSONResponse(state.collection.info())
