"""Authentication, which keeps out this machine's other users, and other sites' pages."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from node.api.errors import error_response

# Any port, so that a tunnel works. It is the name that gives a rebound DNS record away.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)


class AuthMiddleware:
    """Middleware that requires a loopback Host, no foreign Origin, and the home's token."""

    def __init__(self, app: ASGIApp, token: bytes) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            refusal = self._refusal(scope) if scope["type"] == "http" else None
            await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = Headers(raw=list(scope["headers"])), scope["path"]
        hosts = headers.getlist("host")
        if len(hosts) != 1 or not _LOOPBACK.fullmatch(hosts[0]):
            message = "The Host header must name this machine: 127.0.0.1 or localhost."
            return error_response(path, 403, message, code="foreign_host")
        if any(each.lower() != f"http://{hosts[0].lower()}" for each in headers.getlist("origin")):
            message = "The Origin header names another site, whose pages may not call this node."
            return error_response(path, 403, message, code="foreign_origin")
        if _is_public(scope["method"], path) or self._has_token(headers):
            return None
        message = "Send the token in the home's api.token as a bearer token."
        refusal = error_response(path, 401, message, code="invalid_api_key")
        refusal.headers["www-authenticate"] = "Bearer"
        return refusal

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), self._token)
        return scheme.lower() == "bearer" and is_right


def _is_public(method: str, path: str) -> bool:
    """Allow the dashboard's files and metrics: a scraper must not hold a token that spends."""
    return method in ("GET", "HEAD") and (path in ("/", "/metrics") or path.startswith("/assets/"))
