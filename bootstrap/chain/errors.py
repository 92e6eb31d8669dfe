"""Refusals that are sent back to a JSON-RPC caller, worded as geth words them."""

from protocol.errors import PeerError, excerpt


class RpcError(PeerError):
    code = -32000
    data: bytes | None = None


class ParseError(RpcError):
    code = -32700


class InvalidRequestError(RpcError):
    code = -32600


class UnknownMethodError(RpcError):
    code = -32601


class InvalidParamsError(RpcError):
    code = -32602


class InternalError(RpcError):
    code = -32603


class LimitExceededError(RpcError):
    code = -32005


class ExecutionRevertedError(RpcError):
    code = 3

    def __init__(self, output: bytes) -> None:
        reason = _reason(output)
        super().__init__(f"execution reverted: {reason}" if reason else "execution reverted")
        self.data = output


def _reason(output: bytes) -> str:
    """The text in an ABI-encoded `Error(string)`."""
    if output[:4] != bytes.fromhex("08c379a0"):
        return ""
    length = int.from_bytes(output[36:68])
    return excerpt(output[68 : 68 + length].decode(errors="replace"))
