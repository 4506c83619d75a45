"""Rendering the pages' templates, and pagination."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2
from fastapi import Response
from fastapi.responses import HTMLResponse

from eulerdb.reports import html
from eulerdb.web.parameters import build_url
from eulerdb.web.state import AppState


@cache
def _get_environment() -> jinja2.Environment:
    loaders = [jinja2.PackageLoader("eulerdb.web"), jinja2.PackageLoader("eulerdb.reports")]
    return html.get_environment().overlay(loader=jinja2.ChoiceLoader(loaders))


def render_page(template: str, state: AppState, status: int = 200, /, **values: Any) -> Response:
    values = {"key_url": lambda key: build_url("./", key=key), "build_url": build_url} | values
    page = _get_environment().get_template(f"{template}.html")
    return HTMLResponse(
        page.render(values, collection=state.collection.name, template=template), status
    )


def paginate(items: Any, page: int, page_size: int) -> tuple[Sequence[Any], dict[str, int]]:
    """Return the items of one page, and the values for pagination.html."""
    page_count = max(1, math.ceil(len(items) / page_size))
    page = min(page, page_count)
    return items[(page - 1) * page_size : page * page_size], {
        "page": page,
        "pages": page_count,
        "offset": (page - 1) * page_size,
    }
