"""Serves the routes on loopback, to whoever can read the token in the home."""

import hmac
import logging
import secrets
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.trio import serve
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from node.api.routes import Routes
from node.files import write_whole
from node.store.home import Home
from protocol.errors import PeertuneError, UserError


async def start_api(routes: Routes, home: Home, nursery: trio.Nursery) -> str:
    """Returns its URL, once it is listening."""
    if not home.api_token_file.exists():
        write_whole(home.api_token_file, secrets.token_urlsafe(32).encode())
    expected = b"Bearer " + home.api_token_file.read_bytes().strip()
    app = Starlette(routes=routes.table(), exception_handlers={PeertuneError: _explain})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(raw=list(scope.get("headers", []))).get("authorization", "")
        if scope["type"] == "lifespan" or hmac.compare_digest(given.encode("latin-1"), expected):
            await app(scope, receive, send)
        else:
            error = {"error": "Send the token in the home's api.token as a bearer token."}
            await JSONResponse(error, 401)(scope, receive, send)

    config = Config()
    config.bind = ["127.0.0.1:0"]
    config.errorlog = logging.getLogger("hypercorn")
    asgi: Any = guarded
    urls: Any = await nursery.start(serve, asgi, config)
    return str(urls[0])


def _explain(_request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, UserError) else 503)
