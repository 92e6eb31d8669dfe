"""Requests and blob fetches between two peers, with their rate limits."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn
from weakref import WeakValueDictionary

import trio
from libp2p.abc import IHost, INetStream
from libp2p.exceptions import BaseLibp2pError
from libp2p.peer.id import ID

from node.net import wire
from node.net.addresses import id_of, key_of
from node.net.blob_sender import send_blob
from node.net.discovery import Discovery
from node.net.interface import (
    MAX_MESSAGE_BYTES,
    MAX_REQUEST_BYTES,
    BlobProvider,
    RequestHandler,
    UnreachableError,
)
from node.net.rate_limits import Rate, RateLimiter
from node.net.wire import Channel, RequestHeader, ResponseHeader
from protocol.errors import LocalError, PeerError

# Further calls queue here, well short of the number of streams at which a peer resets them.
MAX_REQUESTS_PER_PEER = 32
MAX_FETCHES_PER_PEER = 8
REQUESTS = Rate(per_s=50, burst=400)
REQUEST_BYTES = Rate(per_s=2 * 2**20, burst=64 * 2**20)  # Of requests and their replies.
FETCHES = Rate(per_s=20, burst=128)


class RequestResponse:
    """Both ends of the protocol in `wire`: it opens streams to peers, and serves theirs."""

    def __init__(self, host: IHost, discovery: Discovery) -> None:
        self.handlers: dict[str, RequestHandler] = {}
        self.provider: BlobProvider = _no_blobs
        self._host = host
        self._discovery = discovery
        self._request_slots: WeakValueDictionary[bytes, trio.Semaphore] = WeakValueDictionary()
        self._fetch_slots: WeakValueDictionary[bytes, trio.Semaphore] = WeakValueDictionary()
        self._requests: RateLimiter[bytes] = RateLimiter(REQUESTS)
        self._request_bytes: RateLimiter[bytes] = RateLimiter(REQUEST_BYTES)
        self._fetches: RateLimiter[bytes] = RateLimiter(FETCHES)
        # This node waits rather than be refused.
        self._outbound_requests: RateLimiter[bytes] = RateLimiter(REQUESTS.with_margin())
        self._outbound_fetches: RateLimiter[bytes] = RateLimiter(FETCHES.with_margin())
        host.set_stream_handler(wire.PROTOCOL_ID, self._handle_stream)

    async def request(self, peer: bytes, service: str, data: bytes, timeout_s: float) -> bytes:
        _check_size(data, MAX_REQUEST_BYTES, f"a request to {service}")
        slots = self._request_slots.setdefault(peer, trio.Semaphore(MAX_REQUESTS_PER_PEER))
        with trio.move_on_after(timeout_s):
            await self._outbound_requests.acquire(peer)
            async with slots, wire.channel_over(await self._open(id_of(peer))) as channel:
                await channel.send_frames(RequestHeader(service=service), data)
                await channel.receive_response_header()
                return await channel.receive_frame()
        raise UnreachableError(f"peer {id_of(peer)} did not answer {service} in {timeout_s:g} s")

    @asynccontextmanager
    async def blob_channel(self, peer: bytes) -> AsyncIterator[Channel]:
        slots = self._fetch_slots.setdefault(peer, trio.Semaphore(MAX_FETCHES_PER_PEER))
        await self._outbound_fetches.acquire(peer)
        async with slots, wire.channel_over(await self._open(id_of(peer))) as channel:
            yield channel

    async def _open(self, peer: ID) -> INetStream:
        # The first try may meet a connection that has just died. Nothing was asked on it yet.
        for _ in range(2):
            await self._discovery.connect(peer)
            try:
                return await self._host.new_stream(peer, [wire.PROTOCOL_ID])
            except BaseLibp2pError as error:
                failure = error
        raise UnreachableError(f"peer {peer} would not open a stream") from failure

    async def _handle_stream(self, stream: INetStream) -> None:
        async with wire.channel_over(stream) as channel:
            caller = key_of(channel.peer)
            if caller is None:
                raise PeerError(f"peer {channel.peer} has no Ed25519 key")
            with trio.fail_after(wire.STALL_TIMEOUT_S):
                try:
                    header = await channel.receive_header(RequestHeader)
                except wire.UnreadableHeaderError:
                    await self._refuse_unreadable(channel, caller)
                request = b"" if header.blob else await channel.receive_frame(MAX_REQUEST_BYTES)
            if header.blob:
                provide = partial(self._provide, caller, header.blob.name)
                await send_blob(channel, header.blob, provide)
                return
            handle = partial(self._handle, header.service, caller, request)
            reply = await wire.run_handler(header.service, handle)
            if isinstance(reply, ResponseHeader):
                await channel.send_frames(reply)
            else:
                await channel.send_frames(ResponseHeader(), reply)

    async def _refuse_unreadable(self, channel: Channel, caller: bytes) -> NoReturn:
        """Say why, and discard what follows until the caller hangs up, which raises."""
        if self._requests.try_acquire(caller):
            reason = "the peer cannot read this request, and may run an earlier release"
        else:
            reason = str(_rate_limit_error(self._requests.rate, "requests"))
        await channel.send_frames(ResponseHeader(refusal=reason))
        while True:  # After a reset, the caller might drop the refusal unread.
            await channel.receive_some(MAX_REQUEST_BYTES)

    async def _provide(self, caller: bytes, name: bytes) -> Path:
        if not self._fetches.try_acquire(caller):
            raise _rate_limit_error(self._fetches.rate, "fetches")
        return await self.provider(caller, name)

    async def _handle(self, service: str, caller: bytes, request: bytes) -> bytes:
        if not self._requests.try_acquire(caller):
            raise _rate_limit_error(self._requests.rate, "requests")
        if self._request_bytes.available(caller) < len(request):
            raise _rate_limit_error(self._request_bytes.rate, "bytes of requests and replies")
        self._request_bytes.charge(caller, len(request))
        if service not in self.handlers:
            raise PeerError(f"the peer does not serve {service}")
        reply = await self.handlers[service](caller, request)
        _check_size(reply, MAX_MESSAGE_BYTES, f"the reply from {service}")
        self._request_bytes.charge(caller, len(reply))
        return reply


def _rate_limit_error(rate: Rate, what: str) -> PeerError:
    return PeerError(
        f"slow down: the peer allows you {rate.per_s:,.0f} {what} a second, "
        f"after a burst of {rate.burst:,.0f}"
    )


def _check_size(data: bytes, max_bytes: int, what: str) -> None:
    if len(data) > max_bytes:
        raise LocalError(f"{what} has {len(data)} bytes, over the limit of {max_bytes}")


async def _no_blobs(caller: bytes, name: bytes) -> NoReturn:
    raise PeerError("the peer serves no blobs")
