"""A request's body, read up to a limit."""

from starlette.requests import Request

from node.api.errors import RefusalError

MAX_BODY_BYTES = 64 * 1024


async def read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise RefusalError(f"The request is over {MAX_BODY_BYTES:,} bytes.", status=413)
    return body
