"""The JSON-RPC 2.0 envelope: from a request's bytes to its reply's."""

import inspect
import json
import logging

from bootstrap.chain.blocks import Json, to_hex
from bootstrap.chain.errors import (
    InternalError,
    InvalidParamsError,
    InvalidRequestError,
    LimitExceededError,
    ParseError,
    RpcError,
    UnknownMethodError,
)
from bootstrap.chain.methods import Methods
from protocol.bounded_json import parse_json
from protocol.errors import excerpt

MAX_BATCH = 100
MAX_BATCH_REPLY_BYTES = 16 * 2**20

logger = logging.getLogger(__name__)


class RpcDispatcher:
    """The JSON-RPC layer: it parses requests, calls their methods and encodes the replies."""

    def __init__(self, methods: Methods) -> None:
        self._methods = methods
        self._signatures = {name: inspect.signature(method) for name, method in methods.items()}

    def answer(self, body: bytes) -> bytes:
        """Return the reply to a request or a batch, which is empty if all were notifications."""
        try:
            request = parse_json(body)
        except ValueError as error:
            return _failure(None, ParseError(f"parse error: {error}"))
        if not isinstance(request, list):
            return self._answer_one(request)
        if not 0 < len(request) <= MAX_BATCH:
            return _failure(None, InvalidRequestError(f"a batch holds 1 to {MAX_BATCH} requests"))
        replies, size_bytes = [], 0
        for item in request:
            if reply := self._answer_one(item, has_room=size_bytes < MAX_BATCH_REPLY_BYTES):
                replies.append(reply)
                size_bytes += len(reply)
        return b"[" + b",".join(replies) + b"]" if replies else b""

    def _answer_one(self, request: object, *, has_room: bool = True) -> bytes:
        if not (
            isinstance(request, dict)
            and isinstance(request.get("method"), str)
            and isinstance(request.get("id"), str | int | None)
        ):
            return _failure(None, InvalidRequestError("invalid request"))
        request_id = request.get("id")
        try:
            if not has_room:
                raise LimitExceededError("response too large")
            reply = _reply(request_id, {"result": self._invoke(request)})
        except RpcError as error:
            reply = _failure(request_id, error)
        except Exception:
            logger.exception("%s failed", request["method"])
            reply = _failure(request_id, InternalError("internal error"))
        return reply if "id" in request else b""

    def _invoke(self, request: Json) -> object:
        name, arguments = request["method"], request.get("params") or []
        if name not in self._methods:
            raise UnknownMethodError(
                f"the method {excerpt(name):.80} does not exist/is not available"
            )
        if not isinstance(arguments, list):
            raise InvalidParamsError("non-array args")
        while arguments and arguments[-1] is None:
            arguments.pop()
        try:
            self._signatures[name].bind(*arguments)
        except TypeError as error:
            raise InvalidParamsError(str(error)) from error
        return self._methods[name](*arguments)


def _reply(request_id: object, content: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", "id": request_id, **content}).encode()


def _failure(request_id: object, error: RpcError) -> bytes:
    details: Json = {"code": error.code, "message": str(error)}
    if error.data is not None:
        details["data"] = to_hex(error.data)
    return _reply(request_id, {"error": details})
