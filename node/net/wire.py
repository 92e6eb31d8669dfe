"""The frames of the protocol that carries requests and blobs, each on a stream of its own.

A frame is a 4-byte big-endian length, then that many bytes.

    request:  → RequestHeader(service), body
              ← ResponseHeader(), body
    blob:     → RequestHeader(blob)
              ← ResponseHeader(waiting)…, ResponseHeader(blob), unframed bytes

In place of the last header, either may get ResponseHeader(refusal).
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio
from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol

from node.net.interface import MAX_MESSAGE_BYTES, RefusedError, UnreachableError
from protocol.codec import Count, Hash, R, Record, decode, encode
from protocol.errors import PeerError

logger = logging.getLogger(__name__)

PROTOCOL_ID = TProtocol("/peertune/exchange/1.0.0")
STALL_TIMEOUT_S = 60
HANDLER_TIMEOUT_S = 600
MAX_HEADER_BYTES = 16 * 1024
MAX_REFUSAL_CHARACTERS = 500
_LENGTH_BYTES = 4

T = TypeVar("T")


class UnreadableHeaderError(PeerError):
    """A header that arrived whole, but is malformed or has a later release's fields."""


class BlobRequest(Record, frozen=True):
    """The blob that a caller wants, and how much of it the caller already has."""

    name: bytes
    # What the caller already holds: the first `offset` bytes of the blob with this hash.
    partial_hash: Hash | None = None
    offset: Count = 0


class BlobOffer(Record, frozen=True):
    """The hash and size of the blob that follows, and the byte at which it starts."""

    hash: Hash
    size: Count
    offset: Count


class RequestHeader(Record, frozen=True):
    """The first frame on a stream, which names either a service or a blob."""

    service: str = ""
    blob: BlobRequest | None = None


class ResponseHeader(Record, frozen=True):
    """The frame before a reply or a blob. It can also be a refusal, or a keep-alive."""

    waiting: bool = False
    refusal: str | None = None
    blob: BlobOffer | None = None


class Channel:
    """A libp2p stream that carries frames, and whose every failure is a `PeerError`.

    A read waits as long as the caller lets it.
    """

    def __init__(self, stream: INetStream) -> None:
        self._stream = stream
        self.peer = stream.muxed_conn.peer_id

    async def send(self, data: bytes) -> None:
        try:
            with trio.fail_after(STALL_TIMEOUT_S):
                await self._stream.write(data)
        except Exception as error:
            raise UnreachableError(f"peer {self.peer} stopped reading") from error

    async def receive_some(self, max_bytes: int) -> bytes:
        try:
            data = await self._stream.read(max_bytes)
        except Exception as error:
            raise UnreachableError(f"peer {self.peer} hung up") from error
        if not data:
            raise UnreachableError(f"peer {self.peer} hung up")
        return data

    async def send_frames(self, *frames: Record | bytes) -> None:
        payloads = [encode(frame) if isinstance(frame, Record) else frame for frame in frames]
        await self.send(b"".join(len(each).to_bytes(_LENGTH_BYTES) + each for each in payloads))

    async def receive_frame(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes:
        size = int.from_bytes(await self._receive_exactly(_LENGTH_BYTES))
        if size > max_bytes:
            raise PeerError(f"peer {self.peer} sent {size} bytes, over the limit of {max_bytes}")
        return await self._receive_exactly(size)

    async def receive_header(self, kind: type[R]) -> R:
        frame = await self.receive_frame(MAX_HEADER_BYTES)
        try:
            return decode(frame, kind)
        except PeerError as error:
            raise UnreadableHeaderError(
                f"peer {self.peer} sent a {_printable(str(error))}"
            ) from error

    async def receive_response_header(self) -> ResponseHeader:
        header = await self.receive_header(ResponseHeader)
        if header.refusal is not None:
            raise RefusedError(_printable(header.refusal).strip() or "the peer gave no reason")
        return header

    async def _receive_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += await self.receive_some(size - len(data))
        return bytes(data)


@asynccontextmanager
async def channel_over(stream: INetStream) -> AsyncIterator[Channel]:
    """Wrap a stream. It is closed at the end, or reset after an error or a cancellation."""
    finish = stream.reset
    try:
        yield Channel(stream)
        finish = stream.close
    finally:
        # Neither waits for the peer: they only queue a frame.
        with trio.CancelScope(shield=True):
            await finish()


async def run_handler(what: str, handler: Callable[[], Awaitable[T]]) -> T | ResponseHeader:
    """Return the handler's result, or a refusal to send. Only a `PeerError` gives its reason."""
    with trio.move_on_after(HANDLER_TIMEOUT_S):
        try:
            return await handler()
        except Exception as error:
            cause: BaseException = error
            # A handler that opens a nursery raises its errors in a group.
            while isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) == 1:
                cause = cause.exceptions[0]
            if isinstance(cause, PeerError):
                return ResponseHeader(refusal=_printable(str(cause)))
            logger.exception("Serving %s failed", what)
            return ResponseHeader(refusal="the peer had an internal error")
    logger.warning("Serving %s took more than %s s", what, HANDLER_TIMEOUT_S)
    return ResponseHeader(refusal="the peer took too long")


def _printable(text: str) -> str:
    """Make text from a peer safe for a terminal or a log."""
    return "".join(each if each.isprintable() else " " for each in text[:MAX_REFUSAL_CHARACTERS])
