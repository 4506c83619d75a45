"""The Search page. Its script posts an image to `render_hits`."""

from contextlib import suppress
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response

from eulerdb import Explanation, NotFoundError
from eulerdb.reports import html
from eulerdb.web.parameters import (
    Limit,
    Upload,
    build_url,
    get_raw_parameter,
    parse_json_object,
)
from eulerdb.web.rendering import render_page
from eulerdb.web.state import AppState, State

_IMAGES_PER_PAGE = 60

router = APIRouter(include_in_schema=False)


def _build_hits_context(
    state: AppState, explanation: Explanation, key: str | None = None
) -> dict[str, Any]:
    previews = state.collection.previews([*explanation.hits.keys, *filter(None, [key])])
    thumbnail = previews[key].thumbnail if key in previews else None
    return {
        "explanation": explanation,
        "result": html.QueryResult(key or "", explanation.hits, thumbnail),
        "previews": previews,
    }


@router.get("/")
def show_search(
    request: Request, state: State, k: Limit = 20, feature: str = "", where: str = ""
) -> Response:
    key, options = get_raw_parameter(request, "key"), {"k": k, "feature": feature, "where": where}
    context: dict[str, Any] = {
        "key_url": lambda key: build_url("./", key=key, **options),
        "key": key,
    }
    if key:
        context |= _build_hits_context(state, state.search(None, key, k, feature, where), key)
    else:
        with suppress(NotFoundError):
            keys = state.collection.keys(
                parse_json_object("where", where), after=get_raw_parameter(request, "after")
            )
            page = list(islice(keys, _IMAGES_PER_PAGE + 1))
            context |= {
                "keys": page[:_IMAGES_PER_PAGE],
                "previews": state.collection.previews(page[:_IMAGES_PER_PAGE]),
            }
            context["next_url"] = len(page) > _IMAGES_PER_PAGE and build_url(
                "./", after=page[-2], **options
            )
    return render_page("search", state, features=state.collection.features, **options, **context)


@router.post("/hits")
def render_hits(
    state: State, image: Upload, k: Limit = 20, feature: str = "", where: str = ""
) -> Response:
    options = {"k": k, "feature": feature, "where": where}
    context = _build_hits_context(state, state.search(image, None, k, feature, where))
    return render_page(
        "hits", state, key_url=lambda key: build_url("./", key=key, **options), **context
    )
