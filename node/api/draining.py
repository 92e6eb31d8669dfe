"""Draining a request's unread body, so that an error reaches a client that is still sending."""

import trio
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TIMEOUT_S = 60


class DrainBodyMiddleware:
    """Middleware that reads what is left of a request before it ends the response.

    Hypercorn queues the unread part. Once that queue is full, the connection hangs for good.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names = {name for name, _ in scope.get("headers", ())}
        is_unread = bool(names & {b"content-length", b"transfer-encoding"})

        async def tracking_receive() -> Message:
            nonlocal is_unread
            message = await receive()
            is_unread = message.get("more_body", False)
            return message

        async def draining_send(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and is_unread:
                await send({**message, "more_body": True})
                with trio.move_on_after(_TIMEOUT_S):
                    while is_unread:
                        await tracking_receive()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, tracking_receive, draining_send)
