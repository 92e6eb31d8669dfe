"""Error responses: {"error": message} on the node's own routes, and elsewhere OpenAI's form."""

import re

from starlette.responses import JSONResponse

from protocol.errors import UserError

_OWN_PATH = re.compile(r"/(api/|assets/|\Z)")
_TYPES = {401: "authentication_error", 403: "permission_error"}


class ApiError(UserError):
    """A user's error that has its own status or code, or that names the parameter at fault."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def error_response(
    path: str, status: int, message: str, param: str | None = None, code: str | None = None
) -> JSONResponse:
    message = message.encode(errors="replace").decode()  # It may quote half a surrogate pair.
    if _OWN_PATH.match(path):
        return JSONResponse({"error": message}, status)
    is_ours = status >= 500
    kind = "server_error" if is_ours else _TYPES.get(status, "invalid_request_error")
    error = {"message": message, "type": kind, "param": param, "code": code}
    # Without this header, the client would repeat a 409.
    return JSONResponse({"error": error}, status, {"x-should-retry": str(is_ours).lower()})
