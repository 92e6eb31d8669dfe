"""The HTTP server. It listens on loopback, and answers whoever can read the home's token."""

import logging
import secrets
import tempfile
from collections.abc import Sequence
from typing import Any, Protocol
from urllib.parse import urlsplit

import trio
from hypercorn.config import Config
from hypercorn.trio import serve
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute

from bootstrap.ports import is_free
from node.api.auth import AuthMiddleware
from node.api.draining import DrainBodyMiddleware
from node.api.errors import ApiError, error_response
from node.common.files import write_atomically
from node.store.database import Database
from node.store.home import Home
from protocol.codec import TaggedRecord
from protocol.errors import PeertuneError, UserError


class RouteTable(Protocol):
    """Anything that gives the server routes."""

    def table(self) -> Sequence[BaseRoute]: ...


class ApiPort(TaggedRecord, frozen=True):
    """The stored record of the port that the API last listened on."""

    TAG = "ApiPort"

    port: int


def choose_api_port(asked: int | None, database: Database) -> int:
    """Choose the port asked for, or else the last run's, which scripts may name. 0 is any."""
    if asked is None:
        last = database.get(ApiPort, "")
        return last.port if last and is_free(last.port) else 0
    if not is_free(asked):
        raise UserError(f"Port {asked} is taken or not allowed. Pass another --api-port.")
    return asked


def remember_api_port(url: str, database: Database) -> None:
    database.put("", ApiPort(urlsplit(url).port or 0))


async def start_api(
    routes: RouteTable, home: Home, nursery: trio.Nursery, *others: RouteTable, port: int = 0
) -> str:
    """Start the server in `nursery`, and return its URL once it is listening."""
    expected = (PeertuneError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(
        routes=[route for each in (routes, *others) for route in each.table()],
        exception_handlers=dict.fromkeys(expected, _handle_error),
    )
    config = Config()
    config.bind = [f"127.0.0.1:{port}"]
    config.errorlog = logging.getLogger("hypercorn")
    guarded: Any = DrainBodyMiddleware(AuthMiddleware(app, _token(home)))
    urls: Any = await nursery.start(_serve, guarded, config, home)
    return str(urls[0])


async def _serve(app: Any, config: Config, home: Home, task_status: Any) -> None:
    # Starlette spools an upload to a temporary file, and the system's folder may be in memory.
    tempfile.tempdir = str(home.path)
    try:
        await serve(app, config, task_status=task_status)
    finally:
        tempfile.tempdir = None


def _token(home: Home) -> bytes:
    """Read the token. A missing or emptied file gets a new one, or anyone would have it."""
    if not (home.api_token_file.exists() and home.api_token_file.read_bytes().strip()):
        write_atomically(home.api_token_file, secrets.token_urlsafe(32).encode())
    return home.api_token_file.read_bytes().strip()


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    path = request.scope["path"]
    match error:
        case ApiError():
            return error_response(path, error.status, str(error), error.param, error.code)
        case PeertuneError():
            return error_response(path, 400 if isinstance(error, UserError) else 503, str(error))
        case HTTPException():
            return error_response(
                path, error.status_code, f"{error.detail}: {request.method} {path}."
            )
        case ClientDisconnect():
            return error_response(path, 400, "The request was cut short.")
        case _:  # Starlette raises it again, and so it is logged.
            return error_response(path, 500, "The node failed unexpectedly. See its log.")
