"""The limit on the size of a JSON request's body."""

from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from node.api.errors import ApiError

MAX_BODY_BYTES = 64 * 1024


class _BodyLimitMiddleware:
    """Starlette's `max_body_size`, whose refusal in plain text is raised as the API's own error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = RequestBodyLimitMiddleware(app, max_body_size=MAX_BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_or_raise(message: Message) -> None:
            if message.get("status") == 413:
                raise ApiError(f"The request is over {MAX_BODY_BYTES:,} bytes.", status=413)
            await send(message)

        await self._app(scope, receive, send_or_raise)


# The `middleware` of each route that reads its body whole.
LIMIT_BODY = (Middleware(_BodyLimitMiddleware),)
