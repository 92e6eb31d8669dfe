import pytest
import trio

from node.net import blob_files, blob_receiver, blob_sender, wire
from node.net.interface import RefusedError, UnreachableError
from node.net.wire import BlobOffer, ResponseHeader
from protocol.errors import LocalError, PeerError
from protocol.hashing import content_hash
from tests.node.net.peers import connection, hang, key, noise, override_responses, until

DATA = noise(3_000_000)
HASH = content_hash(DATA)


class Transfer:
    """Peer 0 serves `source` to peer 1."""

    def __init__(self, sender, receiver, folder):
        self.sender, self.receiver = sender, receiver
        self.source, self.destination = folder / "source", folder / "fetched" / "blob"
        self.source.write_bytes(DATA)
        self.destination.parent.mkdir()
        self.offsets = []
        sender.serve_blobs(self.provide)

    async def provide(self, caller, name):
        if (caller, name) != (key(1), b"blob"):
            raise RefusedError("not yours")
        return self.source

    async def fetch(self, name=b"blob", *, max_bytes=10**9, **options):
        await self.receiver.fetch(key(0), name, self.destination, max_bytes=max_bytes, **options)
        assert self.files() == [self.destination]
        return self.destination.read_bytes()

    def files(self):
        return list(self.destination.parent.iterdir())

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.files())

    def leave_partial(self, data, digest=HASH):
        self.destination.with_name(f"blob.{digest.hex()}.part").write_bytes(data)

    def send_chunks(self, chunk_bytes, afterwards):
        async def script(channel, header):
            offset = header.blob.offset
            self.offsets.append(offset)
            offer = ResponseHeader(blob=BlobOffer(HASH, len(DATA), offset))
            await channel.send_frames(offer)
            await channel.send(DATA[offset : offset + chunk_bytes])
            if offset + chunk_bytes < len(DATA):
                await until(lambda: self.stored_bytes() > offset + chunk_bytes - 10_000)
                await afterwards()

        override_responses(self.sender, script)


@pytest.fixture
async def transfer(peers, tmp_path, monkeypatch):
    monkeypatch.setattr(blob_receiver, "RESUME_WAIT_S", 0)
    return Transfer(*await peers.pair(), tmp_path)


@pytest.mark.parametrize("size", [0, 1, 10_000_000])
async def test_a_blob_arrives_whole(transfer, size):
    data = noise(size)
    transfer.source.write_bytes(data)
    assert await transfer.fetch(max_bytes=size, expected_hash=content_hash(data)) == data


async def test_the_provider_decides_who_gets_what(transfer):
    with pytest.raises(RefusedError, match="not yours"):
        await transfer.fetch(b"other")
    with pytest.raises(RefusedError, match="serves no blobs"):
        await transfer.sender.fetch(key(1), b"blob", transfer.destination, max_bytes=1)
    transfer.source.unlink()
    with pytest.raises(RefusedError, match=r"^the peer had an internal error$"):
        await transfer.fetch()


async def test_nothing_is_stored_of_a_blob_too_large_or_of_another_hash(transfer):
    with pytest.raises(PeerError, match="over the limit"):
        await transfer.fetch(max_bytes=len(DATA) - 1)
    with pytest.raises(PeerError, match="has hash"):
        await transfer.fetch(expected_hash=bytes(32))
    assert transfer.files() == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (ResponseHeader(blob=BlobOffer(HASH, 5, 0)), "do not match their hash"),
        (ResponseHeader(blob=BlobOffer(HASH, 5, 1)), "not asked for"),
        (ResponseHeader(), "without a blob"),
    ],
)
async def test_a_wrong_answer_leaves_nothing(transfer, answer, message):
    override_responses(
        transfer.sender, lambda channel, _: channel.send_frames(answer, b"wrong bytes")
    )
    with pytest.raises(PeerError, match=message):
        await transfer.fetch()
    assert transfer.files() == []


async def test_a_cancelled_fetch_is_resumed_by_a_restarted_node(transfer, peers):
    transfer.send_chunks(1_000_000, trio.sleep_forever)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(transfer.fetch)
        await until(transfer.stored_bytes)
        nursery.cancel_scope.cancel()
    assert not transfer.destination.exists()
    held_bytes = transfer.stored_bytes()
    await peers.stop(1)
    transfer.receiver = await peers.start(1, join=transfer.sender)
    transfer.send_chunks(len(DATA), None)
    assert await transfer.fetch() == DATA
    assert transfer.offsets == [0, held_bytes]


@pytest.mark.parametrize(
    ("partial", "digest", "sent_bytes"),
    [
        pytest.param(DATA[:1000], HASH, len(DATA) - 1000, id="the start"),
        pytest.param(DATA, HASH, 0, id="everything"),
        pytest.param(DATA + b"more", HASH, len(DATA), id="too much"),
        pytest.param(b"older blob", bytes(32), len(DATA), id="another hash"),
        pytest.param(bytes(1000), HASH, 2 * len(DATA) - 1000, id="damaged"),
    ],
)
async def test_only_what_the_partial_file_lacks_is_sent(
    transfer, monkeypatch, partial, digest, sent_bytes
):
    expected = []
    store = blob_receiver.BlobDownload._store

    async def spy(self, channel, offered):
        expected.append(offered.size - offered.offset)
        await store(self, channel, offered)

    monkeypatch.setattr(blob_receiver.BlobDownload, "_store", spy)
    transfer.leave_partial(partial, digest)
    assert await transfer.fetch() == DATA
    assert sum(expected) == sent_bytes


async def test_a_fetch_resumes_by_itself_after_lost_connections(transfer):
    transfer.send_chunks(1_200_000, lambda: connection(transfer.sender, 1).close())
    assert await transfer.fetch() == DATA
    assert len(set(transfer.offsets)) == 3


async def test_a_stalled_fetch_gives_up(transfer, monkeypatch):
    async def stall(channel, header):
        await channel.send_frames(ResponseHeader(blob=BlobOffer(HASH, len(DATA), 0)))
        await trio.sleep_forever()

    monkeypatch.setattr(wire, "STALL_TIMEOUT_S", 0.2)
    override_responses(transfer.sender, stall)
    with pytest.raises(UnreachableError):
        await transfer.fetch()


async def test_a_slow_provider_is_waited_for_up_to_a_limit(transfer, monkeypatch):
    monkeypatch.setattr(blob_sender, "KEEPALIVE_INTERVAL_S", 0.01)
    answers = []
    receive_response_header = wire.Channel.receive_response_header

    async def spy(self):
        answers.append(await receive_response_header(self))
        return answers[-1]

    async def slow(caller, name):
        await until(lambda: answers.count(ResponseHeader(waiting=True)) >= 3)
        return transfer.source

    monkeypatch.setattr(wire.Channel, "receive_response_header", spy)
    transfer.sender.serve_blobs(slow)
    assert await transfer.fetch() == DATA
    monkeypatch.setattr(wire, "HANDLER_TIMEOUT_S", 0.05)
    transfer.sender.serve_blobs(hang)
    with pytest.raises(RefusedError, match="too long"):
        await transfer.fetch()


async def test_a_served_file_is_hashed_once(transfer, monkeypatch):
    hashed = []
    real_hash = blob_files._hash
    monkeypatch.setattr(blob_files, "_hash", lambda path: hashed.append(path) or real_hash(path))
    await transfer.fetch()
    await transfer.fetch()
    assert hashed.count(transfer.source) == 1


async def test_fetches_to_one_destination_claim_if_dues(transfer):
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(transfer.fetch)
    assert transfer.destination.read_bytes() == DATA


async def test_an_unwritable_destination_is_our_own_fault(transfer):
    with pytest.raises(LocalError, match="Cannot write"):
        await transfer.receiver.fetch(key(0), b"blob", transfer.source / "blob", max_bytes=1)
