"""Serving a blob: announce its hash and size, then send the bytes that the caller lacks."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import trio

from node.net import blob_files, wire
from node.net.interface import UnreachableError
from node.net.wire import BlobOffer, BlobRequest, Channel, ResponseHeader

KEEPALIVE_INTERVAL_S = 10


async def send_blob(
    channel: Channel, request: BlobRequest, provide: Callable[[], Awaitable[Path]]
) -> None:
    async def prepare() -> tuple[BinaryIO, BlobOffer]:
        path = await provide()
        digest = await blob_files.cached_hash(path)
        size = path.stat().st_size
        resumes = request.partial_hash == digest and request.offset <= size
        offset = request.offset if resumes else 0
        return path.open("rb"), BlobOffer(hash=digest, size=size, offset=offset)

    prepared = trio.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_keep_alive, channel, prepared)
        outcome = await wire.run_handler("a blob", prepare)
        prepared.set()
    if isinstance(outcome, ResponseHeader):
        await channel.send_frames(outcome)
        return
    file, offer = outcome
    with file:
        await channel.send_frames(ResponseHeader(blob=offer))
        file.seek(offer.offset)
        while chunk := await trio.to_thread.run_sync(file.read, blob_files.CHUNK_BYTES):
            await channel.send(chunk)


async def _keep_alive(channel: Channel, prepared: trio.Event) -> None:
    # A caller that leaves does not stop the provider: the file is then ready for its next try.
    with suppress(UnreachableError):
        while True:
            with trio.move_on_after(KEEPALIVE_INTERVAL_S):
                await prepared.wait()
                return
            await channel.send_frames(ResponseHeader(waiting=True))
