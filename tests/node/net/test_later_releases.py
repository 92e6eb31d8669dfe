"""What a later release may send is declined at no cost to its sender, within the usual rates.

Peer 0 is today's node, and peer 1 stands in for the later one.
"""

import msgpack
import pytest
from libp2p.host.exceptions import StreamFailure
from libp2p.kad_dht.common import PROTOCOL_ID as DHT_PROTOCOL
from libp2p.kad_dht.pb.kademlia_pb2 import Message as DhtMessage
from libp2p.pubsub.pb.rpc_pb2 import RPC
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.utils.varint import encode_varint_prefixed

from node.net import autonat, circuit, libp2p_patches, request_response, wire
from node.net.gossip import scoring
from node.net.gossip.pubsub import MAX_TOPICS_PER_PEER
from node.net.interface import MAX_GOSSIP_BYTES, GossipVerdict, RefusedError, UnreachableError
from node.net.rate_limits import Rate, RateLimiter
from protocol.errors import PeerError
from protocol.messages import VERSION, PoolRequest, unseal
from tests.node.net.peers import (
    connection,
    inbox,
    key,
    libp2p_id,
    override_responses,
    port_of,
    seed,
    until,
)
from tests.node.net.stopped_clock import OnAStoppableClock, until_idle
from tests.node.net.three_peers import signed
from tests.protocol.samples import NETWORK

pytestmark = pytest.mark.usefixtures("no_lookup_on_joining")
FEW = Rate(per_s=1, burst=4)
MANY = 3 * scoring.GRAYLIST_ABOVE
LATER_PROTOCOL = "/peertune/exchange/2.0.0"
LATER_TYPE = 99
LATER_FIELD = b"\x9a\x06\x03new"  # Protobuf field 99, which holds three bytes.


def envelope(version, sender=1, body=b""):
    """An envelope whose signature is wrong by today's rules."""
    fields = {"body": body, "kind": PoolRequest.TAG, "network": NETWORK, "sender": key(sender)}
    return msgpack.packb(fields | {"signature": bytes(64), "version": version})


async def ignore_all_but_next(data):
    return GossipVerdict.ACCEPT if data == b"next" else GossipVerdict.IGNORE


def unsigned(data, topics=("news",)):
    message = signed(data, 0, topics=topics)
    message.signature = bytes(64)
    return message


BREAKS_TODAYS_RULES = {
    "its handler raises": lambda version: signed(envelope(version), 0),
    "another key published it": lambda version: signed(envelope(version, sender=9), 0),
    "it is too long": lambda version: signed(envelope(version, body=bytes(MAX_GOSSIP_BYTES)), 0),
    "it has two topics": lambda version: signed(envelope(version), 0, topics=("news", "later")),
    "it is signed in another way": lambda version: unsigned(envelope(version)),
}


class TestGossip(OnAStoppableClock):
    async def assert_only_the_next_is_forwarded(self, net):
        await net.send(signed(b"next", 0, seed(8)))
        await until_idle(lambda: net.relayed)
        cached = [message.data for message in net.router.recent_messages("news")]
        assert net.relayed == cached == [b"next"]
        assert libp2p_id(1) in net.router.mesh["news"]

    async def test_ignored_messages_cost_nothing_and_go_no_further(self, net, mock_clock):
        await net.send(*(signed(b"IGNORE", number, seed(9)) for number in range(MANY)))
        await until_idle(lambda: len(net.validated) == MANY)
        net.router.mesh_heartbeat()
        await self.assert_only_the_next_is_forwarded(net)
        assert net.penalty() == 0

    @pytest.mark.parametrize(("version", "penalty"), [(VERSION, 1), (VERSION + 1, 0)])
    @pytest.mark.parametrize("how", BREAKS_TODAYS_RULES)
    async def test_todays_rules_penalise_only_todays_version(
        self, net, mock_clock, how, version, penalty
    ):
        async def validate(data):
            if data != b"next":
                unseal(data, PoolRequest, NETWORK)
            return GossipVerdict.ACCEPT

        await net.node.subscribe("news", validate)
        await net.send(BREAKS_TODAYS_RULES[how](version))
        await self.assert_only_the_next_is_forwarded(net)
        assert net.penalty() == penalty

    async def test_nothing_on_an_unknown_topic_is_checked_or_forwarded(self, net, mock_clock):
        forwarded = await inbox(net.neighbour, "later")
        await until_idle(lambda: "later" in net.node.gossip.pubsub.peer_topics)
        too_long = signed(bytes(MAX_GOSSIP_BYTES + 1), 1, topics=["later"])
        await net.send(
            signed(b"", 0, topics=["later"]),
            too_long,
            unsigned(b"", ["later"]),
            control={"graft": [{"topicID": "later"}]},
        )
        await self.assert_only_the_next_is_forwarded(net)
        assert (net.penalty(), forwarded, set(net.router.mesh)) == (0, [], {"news"})

    @pytest.mark.parametrize(
        ("data", "topic"),
        [(b"IGNORE", "news"), (b"", "later"), (envelope(VERSION + 1), "news")],
        ids=["ignored", "unknown topic", "later version"],
    )
    async def test_declined_messages_count_against_the_rate(self, net, mock_clock, data, topic):
        await net.node.subscribe("news", ignore_all_but_next)
        net.validator._messages = RateLimiter(FEW)
        declined = [signed(data, number, topics=[topic]) for number in range(FEW.burst)]
        await net.send(*declined, signed(b"next", 0, seed(8)))
        await until_idle(lambda: net.validator._messages.available(libp2p_id(1)) == -1)
        assert net.relayed == []
        mock_clock.jump(1.01)
        await until_idle(lambda: net.relayed == [b"next"])

    async def test_unknown_parts_of_an_rpc_are_skipped_within_the_rate(self, net, mock_clock):
        net.validator._controls = RateLimiter(FEW)
        later_control = RPC(control={"idontwant": [{"messageIDs": [b"x"]}]}).SerializeToString()
        for frame in (LATER_FIELD, later_control):
            await net.stream.write(encode_varint_prefixed(frame))
        await self.assert_only_the_next_is_forwarded(net)
        assert (net.penalty(), net.validator._controls.available(libp2p_id(1))) == (0, 2)

    async def test_unknown_topics_do_not_crowd_out_ours(self, net, mock_clock):
        await inbox(net.node, "sport")
        topics = [*map(str, range(2 * MAX_TOPICS_PER_PEER)), "sport"]
        await net.send(subscriptions=[{"subscribe": True, "topicid": name} for name in topics])
        subscribers = net.node.gossip.pubsub.peer_topics
        await until_idle(lambda: libp2p_id(1) in subscribers.get("sport", ()))
        assert len(subscribers) == MAX_TOPICS_PER_PEER + 1


class Pair:
    """Two connected peers. Peer 0 hangs up once a few streams are left unfinished."""

    async def start(self, peers, monkeypatch):
        self.node = await peers.start(0, relay=True)
        self.later = await peers.start(1, join=self.node)
        await until(lambda: self.node.gossip.pubsub.peers and self.later.gossip.pubsub.peers)
        self._connection = connection(self.node, 1)
        monkeypatch.setattr(libp2p_patches, "MAX_UNFINISHED_STREAMS", MANY // 2)
        return self

    async def open(self, *protocols):
        return await self.later.host.new_stream(libp2p_id(0), protocols)

    async def ask(self, protocol, header, *frames):
        async with wire.channel_over(await self.open(protocol)) as channel:
            await channel.send_frames(msgpack.packb(header), *frames)
            return await channel.receive_response_header()

    async def assert_no_penalty(self):
        assert await self.later.request(key(0), "echo", b"fine") == b"fine"
        assert connection(self.node, 1) is self._connection
        assert self.node.gossip.router.scores.penalty(libp2p_id(1).to_bytes()) == 0


@pytest.fixture
async def pair(peers, monkeypatch):
    return await Pair().start(peers, monkeypatch)


class TestProtocols(OnAStoppableClock):
    async def test_an_unknown_protocol_is_declined(self, pair):
        for _ in range(MANY):
            with pytest.raises(StreamFailure):
                await pair.open(LATER_PROTOCOL)
        await pair.assert_no_penalty()

    async def test_a_caller_can_fall_back_to_todays_protocol(self, pair):
        stream = await pair.open(LATER_PROTOCOL, wire.PROTOCOL_ID)
        assert stream.get_protocol() == wire.PROTOCOL_ID

    async def test_unknown_protocols_count_against_the_rate(self, pair, mock_clock):
        mock_clock.rate = 0
        pair.node.host._openings = RateLimiter(FEW)
        for _ in range(FEW.burst):
            with pytest.raises(StreamFailure):
                await pair.open(LATER_PROTOCOL)
        with pytest.raises(UnreachableError, match="would not open a stream"):
            await pair.later.request(key(0), "echo", b"")
        mock_clock.jump(1.01)
        await pair.assert_no_penalty()

    async def test_an_unknown_dht_query_is_declined(self, pair):
        query = encode_varint_prefixed(DhtMessage(type=LATER_TYPE).SerializeToString())
        for _ in range(MANY):
            async with wire.channel_over(stream := await pair.open(DHT_PROTOCOL)) as channel:
                await stream.write(query)
                with pytest.raises(UnreachableError):
                    await channel.receive_some(1)
        await pair.assert_no_penalty()


LATER_REQUESTS = pytest.mark.parametrize(
    ("header", "reason"),
    [
        ({"service": "later"}, "does not serve later"),
        ({"later": 1, "service": "echo"}, "may run an earlier release"),
        ({"blob": {"later": 1, "name": b""}}, "may run an earlier release"),
    ],
)


class TestRequests(OnAStoppableClock):
    @LATER_REQUESTS
    async def test_the_refusal_says_why(self, pair, header, reason):
        for _ in range(MANY):
            with pytest.raises(RefusedError, match=reason):
                await pair.ask(wire.PROTOCOL_ID, header, b"a body")
        await pair.assert_no_penalty()

    @LATER_REQUESTS
    async def test_refusals_count_against_the_rate(self, pair, mock_clock, header, reason):
        mock_clock.rate = 0
        pair.node.request_response._requests = RateLimiter(FEW)
        for expected in [reason] * FEW.burst + ["slow down"]:
            with pytest.raises(RefusedError, match=expected):
                await pair.ask(wire.PROTOCOL_ID, header, b"a body")
        mock_clock.jump(1.01)
        await pair.assert_no_penalty()

    async def test_a_longer_request_costs_only_its_stream(self, pair):
        body = bytes(request_response.MAX_REQUEST_BYTES + 1)
        for _ in range(MANY):
            with pytest.raises(UnreachableError, match="hung up"):
                await pair.ask(wire.PROTOCOL_ID, {"service": "later"}, body)
        await pair.assert_no_penalty()

    async def test_a_later_response_fails_only_its_request(self, pair):
        async def respond(channel, header):
            await channel.receive_frame()
            await channel.send_frames(msgpack.packb({"later": 1}), b"a body")

        override_responses(pair.later, respond)
        for _ in range(MANY):
            with pytest.raises(PeerError, match="unknown field `later`"):
                await pair.node.request(key(1), "echo", b"")
        await pair.assert_no_penalty()


class TestAutoNat:
    async def test_a_later_request_is_not_dialled_for(self, pair):
        header = {"later": 1, "ports": [port_of(pair.later)]}
        for _ in range(MANY):
            with pytest.raises(UnreachableError, match="hung up"):
                await pair.ask(autonat.PROTOCOL_ID, header, b"a second frame")
        assert pair.later.reachability_manager.autonat.inbound_sockets == 0
        await pair.assert_no_penalty()

    async def test_a_later_response_counts_as_none(self, pair, nursery):
        async def respond(stream):
            async with wire.channel_over(stream) as channel:
                await channel.receive_header(autonat.DialRequest)
                await channel.send_frames(msgpack.packb({"ip": "127.0.0.1", "later": 1}))

        pair.later.host.set_stream_handler(autonat.PROTOCOL_ID, respond)
        client = pair.node.reachability_manager.autonat
        client.send_due_probes(nursery)
        await until(client.needs_relays)
        assert client.is_dialable() is None
        await pair.assert_no_penalty()


class TestRelay:
    async def status_of(self, pair, data):
        (direct,) = circuit.direct_connections(pair.later.host)
        async with circuit.stream_on(direct, circuit.HOP_PROTOCOL) as stream:
            await stream.write(encode_varint_prefixed(data))
            return (await circuit.receive(stream, pb.HopMessage)).status

    async def test_an_unknown_type_of_message_is_declined(self, pair):
        message = pb.HopMessage(type=LATER_TYPE).SerializeToString()
        for _ in range(MANY):
            assert await self.status_of(pair, message) == pb.UNEXPECTED_MESSAGE
        await pair.assert_no_penalty()

    async def test_an_unknown_field_is_skipped(self, pair):
        message = pb.HopMessage(type=pb.HopMessage.RESERVE).SerializeToString()
        assert await self.status_of(pair, message + LATER_FIELD) == pb.OK

    async def test_a_later_relay_keeps_its_reservation(self, pair, nursery):
        client = pair.later.reachability_manager.relay_client
        client.refresh(nursery)
        await until(client.relays)
        (direct,) = circuit.direct_connections(pair.node.host)
        async with circuit.stream_on(direct, circuit.STOP_PROTOCOL) as stream:
            await circuit.send(stream, pb.StopMessage(type=LATER_TYPE))
            assert (await circuit.receive(stream, pb.StopMessage)).status == pb.UNEXPECTED_MESSAGE
        assert client.relays() == [libp2p_id(0)]
