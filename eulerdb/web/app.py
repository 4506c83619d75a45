"""Creating the ASGI application, and serving it."""

import re
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from itertools import islice

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from eulerdb import Collection, Error, InputError, NotFoundError, ServerError
from eulerdb.reports import comparison, html
from eulerdb.web import api, duplicates_page, index_page, pages
from eulerdb.web.auth import AuthMiddleware
from eulerdb.web.rendering import render_page
from eulerdb.web.state import AppState

_STATUS_CODES = {InputError: 400, NotFoundError: 404, ServerError: 503, Exception: 500}


def create_app(collection: Collection, token: str) -> AuthMiddleware:
    # Swagger UI and ReDoc would load scripts from other hosts.
    app = FastAPI(
        title="eulerdb",
        version=metadata.version("eulerdb"),
        openapi_url="/api/openapi.json",
        docs_url=None,
        redoc_url=None,
        exception_handlers=dict.fromkeys(
            (Error, HTTPException, RequestValidationError), _handle_error
        ),
    )
    app.state.shared = AppState(collection)
    app.include_router(api.router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.include_router(pages.router)
    app.include_router(duplicates_page.router)
    app.include_router(index_page.router)
    app.mount("/static", StaticFiles(packages=[("eulerdb.web", "static")]))

    @app.get("/results.css", include_in_schema=False)
    async def get_stylesheet() -> Response:
        return Response(html.get_environment().globals["style"], media_type="text/css")

    @app.get("/viewer.js", include_in_schema=False)
    async def get_viewer_script() -> Response:
        return Response(comparison.read_viewer_script(), media_type="text/javascript")

    return AuthMiddleware(app, token)


async def _handle_error(request: Request, error: Exception) -> Response:
    status = next(
        status for error_type, status in _STATUS_CODES.items() if isinstance(error, error_type)
    )
    message = str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, message = (
            400,
            "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors()),
        )
    if "text/html" in request.headers.get("accept", "") and "/api/" not in request.url.path:
        return render_page("error", request.app.state.shared, status, message=message)
    return api.AsciiJSONResponse({"error": message}, status)


def _warm_caches(collection: Collection) -> None:
    """Load the kernels and the coarse quantizers while the user opens the page."""
    with suppress(Error):
        for key in islice(collection, 1):
            collection.search(collection.thumbnail(key))


def run_server(
    collection: Collection, port: int, token: str | None, on_ready: Callable[[str, str], object]
) -> None:
    """Listen on loopback until interrupted. `on_ready` is called with the URL and the token."""
    token = token or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise InputError("the token must have at least 16 letters, digits, hyphens or underscores")
    if not all(feature.from_images for feature in collection.features):
        raise InputError(f"collection {collection.name!r} holds vectors, and the page shows images")
    app = create_app(collection, token)
    config = uvicorn.Config(
        app,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=3,
    )
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise Error(f"cannot listen on port {port}: {error.strerror}") from error
    with listener, suppress(KeyboardInterrupt):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/", token)
        threading.Thread(target=_warm_caches, args=[collection], daemon=True).start()
        uvicorn.Server(config).run([listener])
