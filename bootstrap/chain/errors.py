"""The errors that are sent back to a JSON-RPC caller, worded as geth words them."""

from protocol.errors import PeerError, excerpt


class RpcError(PeerError):
    """A refused request, with its JSON-RPC error code."""

    code = -32000
    data: bytes | None = None


class ParseError(RpcError):
    """A request body that is not JSON."""

    code = -32700


class InvalidRequestError(RpcError):
    """JSON that is not a request, or a batch of the wrong size."""

    code = -32600


class UnknownMethodError(RpcError):
    """A request for a method that this chain does not serve."""

    code = -32601


class InvalidParamsError(RpcError):
    """A request whose parameters do not fit its method."""

    code = -32602


class InternalError(RpcError):
    """A failure of the server itself."""

    code = -32603


class LimitExceededError(RpcError):
    """A request whose reply would be too large."""

    code = -32005


class ExecutionRevertedError(RpcError):
    """A call that the contract reverted. `data` is the contract's output."""

    code = 3

    def __init__(self, output: bytes) -> None:
        reason = _reason(output)
        super().__init__(f"execution reverted: {reason}" if reason else "execution reverted")
        self.data = output


def _reason(output: bytes) -> str:
    """Return the text in an ABI-encoded `Error(string)`."""
    if output[:4] != bytes.fromhex("08c379a0"):
        return ""
    length = int.from_bytes(output[36:68])
    return excerpt(output[68 : 68 + length].decode(errors="replace"))
