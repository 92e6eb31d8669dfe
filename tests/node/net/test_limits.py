"""What one peer can make another do or keep, outside gossip. Each at its limit, and one over."""

from contextlib import suppress

import pytest
import trio
from libp2p.crypto import ed25519
from libp2p.exceptions import BaseLibp2pError
from libp2p.host import ping
from libp2p.identity.identify import identify
from libp2p.identity.identify_push.identify_push import ID_PUSH
from libp2p.kad_dht.common import PROTOCOL_ID as DHT_PROTOCOL
from libp2p.kad_dht.pb.kademlia_pb2 import Message
from libp2p.peer.id import ID
from libp2p.peer.peerstore import create_signed_peer_record
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes
from multiaddr import Multiaddr

from node.net import connection_gater, libp2p_limits, libp2p_patches, peer_store, request_response
from node.net.interface import RefusedError, UnreachableError
from node.net.rate_limits import Rate, RateLimiter
from tests.node.net.peers import TIMEOUT_S, connection, key, libp2p_id, port_of, seed, until
from tests.node.net.stopped_clock import OnAStoppableClock, until_idle
from tests.node.net.test_libp2p_patches import stream_pair

pytestmark = pytest.mark.usefixtures("no_lookup_on_joining")
FEW = Rate(per_s=1, burst=4)
UNLIMITED = Rate(per_s=1, burst=10**9)


async def is_answered(stream, question):
    with suppress(BaseLibp2pError):
        await stream.write(question)
        return bool(await stream.read(2**16))
    return False


class TestRequestResponse(OnAStoppableClock):
    async def test_requests_are_refused_before_their_handler(self, peers, mock_clock, monkeypatch):
        monkeypatch.setattr(request_response, "REQUESTS", FEW)
        first, second = await peers.pair()
        third, handled = await peers.start(2, join=first), []
        second.request_response._outbound_requests = RateLimiter(UNLIMITED)

        async def note(caller, request):
            handled.append(caller)
            return b""

        first.serve("note", note)
        mock_clock.rate = 0
        for _ in range(4):
            await second.request(key(0), "note", b"")
        with pytest.raises(RefusedError, match="1 requests a second, after a burst of 4"):
            await second.request(key(0), "note", b"")
        await third.request(key(0), "note", b"")
        mock_clock.jump(1.01)
        await second.request(key(0), "note", b"")
        assert handled == [key(1)] * 4 + [key(2), key(1)]

    async def test_a_stock_node_waits_rather_than_be_refused(self, peers, monkeypatch, tmp_path):
        for name in ("REQUESTS", "FETCHES"):
            monkeypatch.setattr(request_response, name, Rate(per_s=40, burst=8))
        _, second = await peers.pair()

        for _ in range(20):
            await second.request(key(0), "echo", b"")
        for _ in range(20):
            with pytest.raises(RefusedError, match="serves no blobs"):
                await second.fetch(key(0), b"", tmp_path / "blob", max_bytes=1)

    async def test_bytes_of_requests_and_replies(self, peers, mock_clock, monkeypatch):
        monkeypatch.setattr(request_response, "REQUEST_BYTES", Rate(per_s=1, burst=3000))
        _, second = await peers.pair()
        mock_clock.rate = 0
        await second.request(key(0), "echo", bytes(1000))
        with pytest.raises(RefusedError, match="bytes of requests and replies"):
            await second.request(key(0), "echo", bytes(1001))
        await second.request(key(0), "echo", bytes(1000))

    async def test_fetches(self, peers, mock_clock, monkeypatch, tmp_path):
        monkeypatch.setattr(request_response, "FETCHES", FEW)
        _, second = await peers.pair()
        second.request_response._outbound_fetches = RateLimiter(UNLIMITED)
        mock_clock.rate = 0
        for reason in ["serves no blobs"] * 4 + ["allows you 1 fetches a second"]:
            with pytest.raises(RefusedError, match=reason):
                await second.fetch(key(0), b"", tmp_path / "blob", max_bytes=1)


class TestStreams(OnAStoppableClock):
    async def test_openings_of_any_protocol(self, peers, mock_clock):
        first, second = await peers.pair()
        await until(lambda: first.gossip.pubsub.peers and second.gossip.pubsub.peers)
        mock_clock.rate = 0
        first.host._openings = RateLimiter(FEW)
        for _ in range(4):
            await second.request(key(0), "echo", b"")
        with pytest.raises(UnreachableError, match="would not open a stream"):
            await second.request(key(0), "echo", b"")

    async def test_streams_left_half_open(self, peers, monkeypatch):
        first, second = await peers.pair()
        await until(lambda: first.gossip.pubsub.peers and second.gossip.pubsub.peers)
        monkeypatch.setattr(libp2p_patches, "MAX_UNFINISHED_STREAMS", 6)
        muxed = connection(first, 1)
        for _ in range(4):  # Gossip has two more.
            await stream_pair(first, second)
        assert not muxed.is_closed
        with suppress(BaseLibp2pError):
            await second.host.new_stream(libp2p_id(0), ["/test"])
        await until(lambda: muxed.is_closed)

    async def test_the_peer_with_most_unread_bytes_is_dropped(self, peers, monkeypatch):
        monkeypatch.setattr(libp2p_patches, "MAX_UNREAD_BYTES_IN_ALL", 1_000_000)
        first, second = await peers.pair()
        third = await peers.start(2, join=first)
        (_, unread), (_, other) = await stream_pair(first, second), await stream_pair(first, third)
        unread.muxed_stream.send_window = other.muxed_stream.send_window = 10**9
        await unread.write(bytes(700_000))
        await other.write(bytes(300_000))
        await third.request(key(0), "echo", b"")
        await until_idle(lambda: connection(first, 1)._unread_bytes() == 700_000)
        await other.write(bytes(100_000))
        await until(lambda: first.connected_peers() == [key(2)])

    async def test_pings_and_identify_share_a_rate(self, peers, mock_clock):
        _, second = await peers.pair()
        mock_clock.rate = 0

        async def opened(protocol):
            return await second.host.new_stream(libp2p_id(0), [protocol])

        assert await is_answered(await opened(identify.ID), b"")
        stream, left = await opened(ping.ID), libp2p_limits.PROBES.burst - 1
        answers = [await is_answered(stream, bytes(32)) for _ in range(left + 1)]
        assert answers == [True] * left + [False]
        with suppress(BaseLibp2pError):
            assert not await is_answered(await opened(identify.ID), b"")

    async def test_identify_cannot_be_pushed(self, peers):
        _, second = await peers.pair()
        with pytest.raises(BaseLibp2pError):
            await second.host.new_stream(libp2p_id(0), [ID_PUSH])


class TestHandshakes:
    async def test_fresh_keys_share_their_address(self, peers, monkeypatch):
        monkeypatch.setattr(connection_gater, "source_of", lambda ip: ip)
        monkeypatch.setattr(connection_gater, "MAX_INBOUND_PER_ADDRESS", 2)
        first, _ = await peers.pair()
        await peers.start(2, join=first)
        late = await peers.start(3)
        with pytest.raises(UnreachableError):
            await late.join(first.addresses())
        await peers.stop(2)
        await until(lambda: len(first.connected_peers()) == 1)
        await late.join(first.addresses())

    @pytest.mark.parametrize(
        ("proposals", "refusals"),
        [
            ([b"x"] * libp2p_limits.MAX_NEGOTIATION_LINES, libp2p_limits.MAX_NEGOTIATION_LINES - 1),
            ([b"x" * (libp2p_limits.MAX_NEGOTIATION_LINE_BYTES - less) for less in (1, 0)], 1),
        ],
    )
    async def test_negotiation_is_short(self, peers, proposals, refusals):
        first, received_bytes = await peers.start(0), b""
        async with await trio.open_tcp_stream("127.0.0.1", port_of(first)) as socket:
            with trio.fail_after(TIMEOUT_S), suppress(trio.BrokenResourceError):
                for line in (b"/multistream/1.0.0", *proposals):
                    await socket.send_all(encode_varint_prefixed(line + b"\n"))
                    received_bytes += await socket.receive_some()
                assert await socket.receive_some() == b""
        assert received_bytes.count(b"na\n") == refusals


class TestDHT(OnAStoppableClock):
    async def ask(self, stream, **fields):
        with suppress(BaseLibp2pError):
            await stream.write(encode_varint_prefixed(Message(**fields).SerializeToString()))
            return bool(await read_varint_prefixed_bytes(stream))
        return False

    async def test_queries_on_one_stream(self, peers, mock_clock):
        first, second = await peers.pair()
        mock_clock.rate = 0
        first.discovery._dht._queries = RateLimiter(FEW)
        stream = await second.host.new_stream(libp2p_id(0), [DHT_PROTOCOL])
        answers = [await self.ask(stream, type=Message.FIND_NODE, key=key(5)) for _ in range(5)]
        assert answers == [True] * 4 + [False]

    @pytest.mark.parametrize("over", [0, 1])
    async def test_a_querys_size(self, peers, over):
        _, second = await peers.pair()
        stream = await second.host.new_stream(libp2p_id(0), [DHT_PROTOCOL])
        padding = bytes(libp2p_limits.MAX_DHT_QUERY_BYTES - 5 + over)
        assert await self.ask(stream, type=Message.PING, key=padding) == (not over)

    async def test_nothing_is_stored(self, peers):
        first, second = await peers.pair()
        stream = await second.host.new_stream(libp2p_id(0), [DHT_PROTOCOL])
        address = Multiaddr("/ip4/127.0.0.1/tcp/1").to_bytes()
        provider = Message.Peer(id=libp2p_id(1).to_bytes(), addrs=[address])
        assert not await self.ask(
            stream, type=Message.ADD_PROVIDER, key=key(5), providerPeers=[provider]
        )
        assert not first.discovery._dht.provider_store.get_providers(key(5))

    async def test_silent_streams_keep_nobody_out(self, peers):
        first, second = await peers.pair()
        third = await peers.start(2, join=first)
        for _ in range(20):
            await second.host.new_stream(libp2p_id(0), [DHT_PROTOCOL])
        stream = await third.host.new_stream(libp2p_id(0), [DHT_PROTOCOL])
        assert await self.ask(stream, type=Message.FIND_NODE, key=key(5))


class TestPeerStore:
    def addresses(self, count):
        return [Multiaddr(f"/ip4/127.0.0.1/tcp/{port + 1}") for port in range(count)]

    async def test_strangers_push_out_neither_our_keys_nor_our_peers(self, peers):
        _, second = await peers.pair()
        store, address = second.swarm.peerstore, self.addresses(1)
        for number in range(peer_store.MAX_STORED_PEERS):
            store.add_addrs(ID(number.to_bytes(4)), address)
        assert len(store.peer_ids()) == peer_store.MAX_STORED_PEERS
        assert store.privkey(libp2p_id(1))
        assert store.addrs(libp2p_id(0))

    async def test_only_a_peers_latest_addresses_are_kept(self, peers):
        store = (await peers.start(0)).swarm.peerstore
        addresses = self.addresses(peer_store.MAX_ADDRESSES_PER_PEER + 1)
        for address in (*addresses, Multiaddr(f"/dns4/{'a.' * 100}invalid/tcp/1")):
            store.add_addrs(libp2p_id(1), [address])
        assert store.addrs(libp2p_id(1)) == addresses[1:]

    @pytest.mark.parametrize(("count", "is_kept"), [(16, True), (200, False)])
    async def test_a_long_record_is_not_handed_on(self, peers, count, is_kept):
        store = (await peers.start(0)).swarm.peerstore
        secret = ed25519.create_new_key_pair(seed(1)).private_key
        record = create_signed_peer_record(libp2p_id(1), self.addresses(count), secret)
        assert store.consume_peer_record(record, 60)
        assert len(store.addrs(libp2p_id(1))) == peer_store.MAX_ADDRESSES_PER_PEER
        assert (store.get_peer_record(libp2p_id(1)) is not None) == is_kept
