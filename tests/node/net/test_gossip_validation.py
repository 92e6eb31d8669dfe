"""What a node does with each kind of gossip: its scoring, rates and sizes. See `three_peers`."""

from contextlib import suppress

import pytest
from libp2p.host.exceptions import StreamFailure
from libp2p.network.stream.exceptions import StreamEOF, StreamReset
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11
from libp2p.pubsub.pb.rpc_pb2 import RPC
from libp2p.utils.varint import encode_uvarint, encode_varint_prefixed

from node.net import wire
from node.net.gossip import router, scoring, validation
from node.net.rate_limits import Rate, RateLimiter
from protocol.errors import PeerError
from protocol.identity import Keys
from protocol.messages import PoolRequest, seal
from tests.node.net.peers import libp2p_id, seed, until
from tests.node.net.stopped_clock import OnAStoppableClock, until_idle
from tests.node.net.three_peers import message_id, signed
from tests.protocol.samples import MODEL, NETWORK, mutations

pytestmark = pytest.mark.usefixtures("no_lookup_on_joining")
FEW = Rate(per_s=1, burst=4)


class TestScoring(OnAStoppableClock):
    async def test_only_what_is_rejected_is_penalised(self, net, mock_clock):
        kinds = (b"IGNORE", b"KeyError", b"ACCEPT", b"REJECT", b"PeerError")
        for number, (data, penalty) in enumerate(zip(kinds, (0, 0, 0, 1, 2), strict=True)):
            await net.send(signed(data, number, seed(9)))
            await until_idle(lambda data=data: data in net.validated)
            assert (net.penalty(), net.penalty(9)) == (penalty, 0)

    async def test_a_graylisted_peer_is_pruned_and_ignored_until_readmitted(self, net, mock_clock):
        mesh, limit = net.router.mesh["news"], scoring.GRAYLIST_ABOVE
        await net.send(*(signed(b"REJECT", number) for number in range(limit)))
        await until_idle(lambda: net.penalty() == limit)
        assert libp2p_id(1) in mesh
        await net.send(signed(b"REJECT", limit))
        await until_idle(lambda: libp2p_id(1) not in mesh)
        assert libp2p_id(0) not in net.sender.gossip.router.mesh["news"]

        await net.send(signed(b"unheard", 20), control={"graft": [{"topicID": "news"}]})
        await net.node.publish("news", b"untold")
        await until_idle(lambda: net.relayed == [b"untold"])
        net.router.mesh_heartbeat()
        assert (b"unheard" in net.validated, net.sent_back, mesh) == (False, [], {libp2p_id(2)})

        mock_clock.jump(4 * scoring.PENALTY_HALF_LIFE_S)
        await net.send(signed(b"heard", 21))
        await until_idle(lambda: b"heard" in net.relayed)

    async def test_a_restart_does_not_clear_a_penalty(self, net, peers, mock_clock):
        await net.send(signed(b"REJECT", 0))
        await until_idle(net.penalty)
        mock_clock.rate = 1
        await peers.stop(1)
        await until(lambda: libp2p_id(1) not in net.node.gossip.pubsub.peers)
        await peers.start(1, join=net.node)
        assert net.penalty() > 0.5

    async def test_a_forgery_is_penalised_and_does_not_hide_the_original(self, net, mock_clock):
        original, forged = signed(b"true", 0, seed(9)), signed(b"true", 0, seed(9))
        forged.data = b"false"
        await net.send(forged, original)
        await until_idle(lambda: net.relayed == [b"true"])
        assert (net.validated, net.penalty()) == ([b"true"], 1)

    async def test_only_its_signer_may_publish_an_envelope(self, net, mock_clock):
        keys = Keys(b"a requester")
        envelope = seal(PoolRequest(MODEL), keys, NETWORK)
        await net.send(signed(envelope, 0), signed(envelope, 0, keys.peer_seed))
        await until_idle(lambda: net.relayed == [envelope])
        assert (net.validated, net.penalty()) == ([envelope], 1)

    async def test_a_message_in_the_wrong_format_is_penalised(self, net, mock_clock):
        padded, unnumbered, unkeyed = (signed(b"", number) for number in range(3))
        padded.key, unnumbered.seqno, unkeyed.from_id = bytes(2000), b"", b"nobody"
        await net.send(padded, unnumbered, unkeyed, signed(b"", 3, topics=("news", "news")))
        await until_idle(lambda: net.penalty() == 4)
        assert net.validated == []


class TestRates(OnAStoppableClock):
    async def test_a_fast_forwarder_is_slowed_but_loses_nothing(self, net, mock_clock):
        net.validator._messages = RateLimiter(FEW)
        await net.send(*(signed(b"", 0, seed(10 + number)) for number in range(6)))
        for count in (4, 5, 6):
            await until_idle(lambda count=count: len(net.validated) == count)
            mock_clock.jump(1.01)
        assert net.penalty() == 0

    async def test_bytes(self, net, mock_clock):
        size = RPC(publish=[signed(bytes(1000), 0)]).ByteSize()
        net.validator._bytes = RateLimiter(Rate(per_s=size, burst=2 * size))
        for number in range(3):
            await net.send(signed(bytes(1000), number))
        await until_idle(lambda: len(net.validated) == 2)
        mock_clock.jump(1.01)
        await until_idle(lambda: len(net.validated) == 3)

    async def test_control_messages(self, net, mock_clock):
        net.validator._controls = RateLimiter(FEW)
        topics = net.node.gossip.pubsub.peer_topics
        await net.send(subscriptions=[{"subscribe": True, "topicid": name} for name in "abcd"])
        await until_idle(lambda: set(topics) == {"news", *"abc"})  # The RPC itself counts as one.
        mock_clock.jump(1.01)
        await until_idle(lambda: "d" in topics)

    async def test_a_flooding_author_is_relayed_no_further_than_its_share(self, net, mock_clock):
        share = scoring.AUTHOR_MESSAGES.burst
        await net.send(*(signed(b"flood", number) for number in range(share + 1)))
        await net.send(signed(b"another's", 0, seed(9)))
        await until_idle(lambda: b"another's" in net.relayed)
        assert net.validated.count(b"flood") == net.relayed.count(b"flood") == share
        assert net.neighbour.gossip.router.scores.penalty(libp2p_id(0).to_bytes()) == 0

    async def test_a_stock_author_keeps_within_its_share(self, net, mock_clock, nursery):
        allowed = scoring.AUTHOR_MESSAGES.with_margin().burst
        for _ in range(int(allowed) + 1):
            nursery.start_soon(net.neighbour.publish, "news", b"")
        await until_idle(lambda: len(net.validated) == allowed)

    async def test_slow_messages_hold_up_only_their_forwarder(self, net, mock_clock):
        slots = scoring.MAX_HANDLERS_PER_PEER
        await net.send(*(signed(b"hang", number) for number in range(slots + 1)))
        await net.neighbour.publish("news", b"honest")
        await until_idle(lambda: sorted(net.validated) == [b"hang"] * slots + [b"honest"])
        mock_clock.jump(validation.HANDLER_TIMEOUT_S + 1)
        await until_idle(lambda: net.validated.count(b"hang") == slots + 1)
        assert net.penalty() == 0

    async def test_a_busy_forwarder_cannot_hold_a_message_back(self, net, mock_clock):
        slots, message = scoring.MAX_HANDLERS_PER_PEER, signed(b"wanted", 0, seed(9))
        await net.send(*(signed(b"hang", number) for number in range(slots)), message)
        await until_idle(lambda: len(net.validated) == slots)
        net.neighbour.gossip.router.send_message(libp2p_id(0), message)
        await until_idle(lambda: b"wanted" in net.validated)
        mock_clock.jump(validation.HANDLER_TIMEOUT_S + 1)
        await net.send(signed(b"last", slots))
        await until_idle(lambda: net.validated[slots:] == [b"wanted", b"last"])


class TestSizes(OnAStoppableClock):
    @pytest.mark.parametrize("over", [0, 1])
    @pytest.mark.parametrize("limit", ["bytes", "parts", "names"])
    async def test_an_rpc(self, net, mock_clock, limit, over):
        net.validator._controls = RateLimiter(Rate(per_s=1, burst=10**6))
        net.stream.muxed_stream.send_window = 10**9
        if limit == "bytes":
            rpc = RPC(senderRecord=bytes(validation.MAX_RPC_BYTES - 4 + over))
        elif limit == "parts":
            rpc = RPC(control={"graft": [{}] * (validation.MAX_RPC_PARTS + over)})
        else:
            names = [b""] * (validation.MAX_RPC_MESSAGE_IDS + over)
            rpc = RPC(control={"iwant": [{"messageIDs": names}]})
        last = encode_varint_prefixed(RPC(publish=[signed(b"", 0)]).SerializeToString())
        body = b"" if limit == "bytes" and over else rpc.SerializeToString()
        await net.stream.write(encode_uvarint(rpc.ByteSize()) + body + last)
        await until_idle(lambda: (net.penalty(), len(net.validated)) == (over, 1 - over))

    async def test_streams(self, net, mock_clock):
        for number in range(validation.MAX_STREAMS_PER_PEER - 2):  # It has two already.
            net.stream = await net.sender.host.new_stream(libp2p_id(0), [PROTOCOL_ID_V11])
            await net.send(signed(b"", number))
        await until_idle(lambda: len(net.validated) == validation.MAX_STREAMS_PER_PEER - 2)
        with pytest.raises((StreamFailure, StreamReset, StreamEOF)):
            await (await net.sender.host.new_stream(libp2p_id(0), [PROTOCOL_ID_V11])).read(1)

    async def test_topics(self, net, mock_clock):
        names = ["a" * (validation.MAX_TOPIC_CHARACTERS + 1), *map(str, range(32))]
        await net.send(subscriptions=[{"subscribe": True, "topicid": name} for name in names])
        topics = net.node.gossip.pubsub.peer_topics
        await until_idle(lambda: set(topics) == {"news", *names[1:-1]})


class TestControl(OnAStoppableClock):
    async def test_only_unseen_messages_are_asked_for(self, net, mock_clock):
        seen, unseen = signed(b"", 0), signed(b"", 1)
        await net.send(seen)
        sent = net.sent_to_sender()
        offer = {"topicID": "news", "messageIDs": [message_id(seen), message_id(unseen), b"junk"]}
        await net.send(control={"ihave": [offer]})
        await until_idle(lambda: sent)
        assert [list(rpc.control.iwant[0].messageIDs) for rpc in sent] == [[message_id(unseen)]]

    async def test_what_a_peer_asks_for_counts_against_its_rate(self, net, mock_clock):
        message = signed(b"", 0)
        await net.send(message)
        await until_idle(lambda: net.relayed)
        net.validator._messages, sent = RateLimiter(FEW), net.sent_to_sender()
        await net.send(control={"iwant": [{"messageIDs": [message_id(message)] * 100}] * 5})
        await until_idle(lambda: sent == [RPC(publish=[message])] * 4)

    async def test_a_prune_is_bounded_and_leaves_with_its_peer(self, net, peers, mock_clock):
        backoffs = []
        add_back_off = net.router._add_back_off
        net.router._add_back_off = lambda *args: backoffs.append(args[3]) or add_back_off(*args)
        prunes = [{"topicID": topic, "backoff": 10**9} for topic in ("unknown", "news")]
        await net.send(control={"prune": prunes})
        await until_idle(lambda: backoffs == [router.MAX_BACKOFF_S])
        mock_clock.rate = 1
        await peers.stop(1)
        await until(lambda: net.router.back_off == {"news": {}})

    async def test_a_peer_that_does_not_read_loses_its_stream(self, net, mock_clock, monkeypatch):
        monkeypatch.setattr(wire, "STALL_TIMEOUT_S", 1)
        streams = net.node.gossip.pubsub.peers
        stalled = streams[libp2p_id(1)]
        stalled.muxed_stream.send_window = 0
        await net.node.publish("news", b"")
        await until_idle(lambda: net.relayed)
        mock_clock.jump(1.01)
        await until_idle(lambda: streams.get(libp2p_id(1)) not in (None, stalled))


def test_a_damaged_rpc_is_refused_or_holds_only_what_was_signed():
    original = signed(seal(PoolRequest(MODEL), Keys(b"a"), NETWORK), 7, Keys(b"a").peer_seed)
    offer = {"topicID": "news", "messageIDs": [message_id(original)]}
    passed = []
    for frame in mutations(
        RPC(publish=[original], control={"ihave": [offer]}).SerializeToString(), 2000
    ):
        with suppress(PeerError):
            for message in validation._parse(frame).publish:
                is_well_formed = not validation._format_error(message) and message.topicIDs == [
                    "news"
                ]
                if is_well_formed and not validation._authorship_error(message):
                    passed.append((message_id(message), message.data))
    assert set(passed) == {(message_id(original), original.data)}


class TestCrowding(OnAStoppableClock):
    @pytest.mark.parametrize("room", [1, 0])
    async def test_a_full_mesh_refuses_a_graft(self, net, mock_clock, room):
        mesh, sent = net.router.mesh["news"], net.sent_to_sender()
        mesh.discard(libp2p_id(1))
        net.router.degree_high = len(mesh) + room
        await net.send(control={"graft": [{"topicID": "news"}]})
        await until_idle(lambda: libp2p_id(1) in mesh or any(rpc.control.prune for rpc in sent))
        assert (libp2p_id(1) in mesh) == bool(room)

    async def test_few_large_messages_wait_for_a_neighbour(self, net, mock_clock):
        message = signed(bytes(30_000), 0)
        for _ in range(100):  # With no checkpoint, so that none is written meanwhile.
            net.router.send_message(libp2p_id(1), message)
        queued = len(net.node.gossip.pubsub.peer_queues[libp2p_id(1)])
        assert queued == router.MAX_QUEUED_BYTES // message.ByteSize() + 1
