"""Opening streams to peers, answering theirs, and the round trip of a request."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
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
from node.net.interface import MAX_MESSAGE_BYTES, BlobProvider, RequestHandler, UnreachableError
from node.net.wire import Answer, Channel, Opening
from protocol.errors import LocalError, PeerError

# Further calls queue here, well short of the number of streams at which a peer resets them.
MAX_REQUESTS_PER_PEER = 32
MAX_FETCHES_PER_PEER = 8


class Exchange:
    def __init__(self, host: IHost, discovery: Discovery) -> None:
        self.handlers: dict[str, RequestHandler] = {}
        self.provider: BlobProvider = _no_blobs
        self._host = host
        self._discovery = discovery
        self._request_turns: WeakValueDictionary[bytes, trio.Semaphore] = WeakValueDictionary()
        self._fetch_turns: WeakValueDictionary[bytes, trio.Semaphore] = WeakValueDictionary()
        host.set_stream_handler(wire.PROTOCOL_ID, self._answer)

    async def request(self, peer: bytes, service: str, data: bytes, timeout_s: float) -> bytes:
        _check_size(data, f"a request to {service}")
        turns = self._request_turns.setdefault(peer, trio.Semaphore(MAX_REQUESTS_PER_PEER))
        with trio.move_on_after(timeout_s):
            async with turns, wire.channel_over(await self._open(id_of(peer))) as channel:
                await channel.send_frames(Opening(service=service), data)
                await channel.receive_answer()
                return await channel.receive_frame()
        raise UnreachableError(f"peer {id_of(peer)} did not answer {service} in {timeout_s:g} s")

    @asynccontextmanager
    async def blob_channel(self, peer: bytes) -> AsyncIterator[Channel]:
        turns = self._fetch_turns.setdefault(peer, trio.Semaphore(MAX_FETCHES_PER_PEER))
        async with turns, wire.channel_over(await self._open(id_of(peer))) as channel:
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

    async def _answer(self, stream: INetStream) -> None:
        async with wire.channel_over(stream) as channel:
            caller = key_of(channel.peer)
            if caller is None:
                raise PeerError(f"peer {channel.peer} has no Ed25519 key")
            with trio.fail_after(wire.STALL_TIMEOUT_S):
                opening = await channel.receive_header(Opening)
                request = b"" if opening.blob else await channel.receive_frame()
            if opening.blob:
                provide = partial(self.provider, caller, opening.blob.name)
                await send_blob(channel, opening.blob, provide)
                return
            handle = partial(self._handle, opening.service, caller, request)
            reply = await wire.outcome_of(opening.service, handle)
            if isinstance(reply, Answer):
                await channel.send_frames(reply)
            else:
                await channel.send_frames(Answer(), reply)

    async def _handle(self, service: str, caller: bytes, request: bytes) -> bytes:
        if service not in self.handlers:
            raise PeerError(f"the peer does not serve {service}")
        reply = await self.handlers[service](caller, request)
        _check_size(reply, f"the reply from {service}")
        return reply


def _check_size(data: bytes, what: str) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise LocalError(f"{what} has {len(data)} bytes, over the limit of {MAX_MESSAGE_BYTES}")


async def _no_blobs(caller: bytes, name: bytes) -> NoReturn:
    raise PeerError("the peer serves no blobs")
