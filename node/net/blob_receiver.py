"""Downloading a blob into a partial file, which is named after the hash that it must reach."""

import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

import trio

from node.net import blob_files, wire
from node.net.interface import UnreachableError
from node.net.wire import BlobOffer, BlobRequest, Channel, RequestHeader
from protocol.errors import LocalError, PeerError

MAX_RESUMES = 8
MAX_RESUMES_WITHOUT_PROGRESS = 2
RESUME_WAIT_S = 1


@dataclass
class BlobDownload:
    """One fetch of a blob, which resumes after lost connections and checks the hash."""

    open_channel: Callable[[], AbstractAsyncContextManager[Channel]]
    name: bytes
    destination: Path
    max_bytes: int
    expected_hash: bytes | None
    _received_bytes: int = 0

    async def run(self) -> None:
        try:
            self.destination.parent.mkdir(parents=True, exist_ok=True)
            had_partial = bool(self._partials())
            if await self._finish_if_valid(await self._receive_with_resumes()):
                return
            # The bad bytes may date from an earlier fetch, for which this peer is not to blame.
            if had_partial and await self._finish_if_valid(await self._receive_with_resumes()):
                return
        except OSError as error:
            raise LocalError(f"Cannot write {self.destination}: {error.strerror}.") from error
        raise PeerError(f"the bytes sent for {self.destination.name} do not match their hash")

    async def _receive_with_resumes(self) -> bytes:
        retries_left = 0
        for _ in range(MAX_RESUMES):
            received_before = self._received_bytes
            try:
                return await self._receive()
            except UnreachableError:
                if self._received_bytes > received_before:
                    retries_left = MAX_RESUMES_WITHOUT_PROGRESS
                if retries_left == 0:
                    raise
                retries_left -= 1
            await trio.sleep(RESUME_WAIT_S)
        return await self._receive()

    async def _receive(self) -> bytes:
        """Fill the partial file, and return the hash that the peer announced for it."""
        request = self._request()
        async with self.open_channel() as channel:
            await channel.send_frames(RequestHeader(blob=request))
            try:
                offer = await _await_offer(channel)
                self._check(offer, request)
                await self._store(channel, offer)
            except trio.TooSlowError:
                raise UnreachableError(
                    f"peer {channel.peer} stalled while sending {self.destination.name}"
                ) from None
        return offer.hash

    def _request(self) -> BlobRequest:
        for digest, path in self._partials().items():
            if self.expected_hash in (None, digest):
                return BlobRequest(self.name, partial_hash=digest, offset=path.stat().st_size)
        return BlobRequest(self.name)

    def _check(self, offer: BlobOffer, request: BlobRequest) -> None:
        what = f"the peer's {self.destination.name}"
        if offer.size > self.max_bytes:
            raise PeerError(f"{what} has {offer.size} bytes, over the limit of {self.max_bytes}")
        if self.expected_hash is not None and offer.hash != self.expected_hash:
            raise PeerError(f"{what} has hash {offer.hash.hex()}, not {self.expected_hash.hex()}")
        held_bytes = request.offset if offer.hash == request.partial_hash else 0
        if offer.offset > min(held_bytes, offer.size):
            raise PeerError(f"{what} starts at byte {offer.offset}, which was not asked for")

    async def _store(self, channel: Channel, offer: BlobOffer) -> None:
        for digest, path in self._partials().items():
            if digest != offer.hash:
                path.unlink()
        with self._partial(offer.hash).open("ab") as file:
            file.truncate(offer.offset)
            missing_bytes = offer.size - offer.offset
            while missing_bytes:
                with trio.fail_after(wire.STALL_TIMEOUT_S):
                    chunk = await channel.receive_some(min(missing_bytes, blob_files.CHUNK_BYTES))
                file.write(chunk)  # A hop to a thread costs more than this copy into the cache.
                missing_bytes -= len(chunk)
                self._received_bytes += len(chunk)

    async def _finish_if_valid(self, digest: bytes) -> bool:
        partial = self._partial(digest)
        if await blob_files.uncached_hash(partial) != digest:
            partial.unlink()
            return False
        await blob_files.flush_to_disk(partial)
        partial.replace(self.destination)
        return True

    def _partial(self, digest: bytes) -> Path:
        return self.destination.with_name(f"{self.destination.name}.{digest.hex()}.part")

    def _partials(self) -> dict[bytes, Path]:
        pattern = re.compile(re.escape(self.destination.name) + r"\.([0-9a-f]{64})\.part")
        return {
            bytes.fromhex(match[1]): path
            for path in self.destination.parent.iterdir()
            if (match := pattern.fullmatch(path.name))
        }


async def _await_offer(channel: Channel) -> BlobOffer:
    # The margin lets the peer's own refusal, at its limit, arrive first.
    with trio.fail_after(wire.HANDLER_TIMEOUT_S + wire.STALL_TIMEOUT_S / 2):
        while True:
            with trio.fail_after(wire.STALL_TIMEOUT_S):
                header = await channel.receive_response_header()
            if header.blob is not None:
                return header.blob
            if not header.waiting:
                raise PeerError(f"peer {channel.peer} answered a fetch without a blob")
