"""Access control: a request needs the token, a loopback Host, and no cross-site Origin."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; img-src data: blob:; style-src 'self'; "
    "script-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; "
    "base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    """The token is the path's first segment, or a bearer token.

    A cookie is unsafe: browsers send it to every port, and so to other users' servers.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        headers = Headers(scope=scope)
        host, first_segment = headers.get("host", ""), scope["path"][1:].partition("/")[0]
        app = self._app
        if not _LOOPBACK_HOST.fullmatch(host) or headers.get("origin") not in (
            None,
            f"http://{host}",
        ):
            app = JSONResponse({"error": "the request's Host or Origin is not this server"}, 403)
        elif self._is_token(first_segment):
            scope = {**scope, "root_path": f"/{first_segment}"}
        elif not self._is_token(headers.get("authorization", "").removeprefix("Bearer ")):
            body = {"error": "the token is missing or wrong: use the URL that was printed"}
            app = JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send_with_headers)

    def _is_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(errors="replace"), self._token)
