"""Peer 1 sends peer 0 whatever it likes on a gossip stream. Peer 2 is an honest neighbour."""

from contextlib import suppress

import pytest
from libp2p.host.exceptions import StreamFailure
from libp2p.network.stream.exceptions import StreamEOF, StreamReset
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pb.rpc_pb2 import RPC
from libp2p.utils.varint import encode_uvarint, encode_varint_prefixed
from nacl.signing import SigningKey

from node.net import wire
from node.net.gossip import router, scoring, validation
from node.net.interface import GossipVerdict
from node.net.rate_limits import Allowances, Rate
from protocol.errors import PeerError
from protocol.identity import Keys
from protocol.messages import PoolRequest, seal
from tests.node.net.peers import hang, inbox, libp2p_id, seed, until, until_meshed
from tests.node.net.stopped_clock import OnAStoppableClock, settled
from tests.protocol.samples import MODEL, NETWORK, mutations

pytestmark = pytest.mark.usefixtures("no_lookup_on_joining")
FEW = Rate(per_s=1, burst=4)


def signed(data, number, secret=None, topics=("news",)):
    """A message by the author with this secret, by default peer 1."""
    signer = SigningKey(secret or seed(1))
    author = libp2p_id(0).to_bytes()[:-32] + bytes(signer.verify_key)
    message = rpc_pb2.Message(data=data, topicIDs=topics, from_id=author, seqno=number.to_bytes(8))
    message.signature = signer.sign(b"libp2p-pubsub:" + message.SerializeToString()).signature
    return message


def name_of(message):
    return message.from_id + message.seqno


class Scene:
    """Peer 0's handler gives the judgement that a message spells, and otherwise accepts."""

    async def start(self, peers, clock):
        self.node, self.sender = await peers.pair()
        self.neighbour = await peers.start(2, join=self.node)
        self.intake, self.router = self.node.gossip.intake, self.node.gossip.router
        self.judged = []
        await self.node.subscribe("news", self.judge)
        self.told, self.relayed = await inbox(self.sender), await inbox(self.neighbour)
        for number in (1, 2):
            await until_meshed(self.node, number)
        await until_meshed(self.neighbour, 0)
        self.stream = await self.sender.host.new_stream(libp2p_id(0), [PROTOCOL_ID_V11])
        clock.rate = 0
        await settled(lambda: True)
        return self

    async def judge(self, data):
        self.judged.append(data)
        if data == b"hang":
            await hang()
        if data in (b"PeerError", b"KeyError"):
            raise PeerError("bad") if data == b"PeerError" else KeyError
        return GossipVerdict.__members__.get(data.decode("latin-1"), GossipVerdict.ACCEPT)

    async def send(self, *messages, **parts):
        rpc = RPC(publish=messages, **parts)
        await self.stream.write(encode_varint_prefixed(rpc.SerializeToString()))

    def penalty(self, number=1):
        return self.router.scores.penalty(libp2p_id(number).to_bytes())

    def sent_to_sender(self):
        """From now on, collects the RPCs that peer 0 queues for peer 1."""
        sent = []
        self.node.gossip.pubsub.peer_queues[libp2p_id(1)].push = lambda rpc, **_: sent.append(rpc)
        return sent


@pytest.fixture
async def scene(peers, mock_clock):
    return await Scene().start(peers, mock_clock)


class TestScoring(OnAStoppableClock):
    async def test_only_what_is_rejected_is_blamed(self, scene, mock_clock):
        kinds = (b"IGNORE", b"KeyError", b"ACCEPT", b"REJECT", b"PeerError")
        for number, (data, penalty) in enumerate(zip(kinds, (0, 0, 0, 1, 2), strict=True)):
            await scene.send(signed(data, number, seed(9)))
            await settled(lambda data=data: data in scene.judged)
            assert (scene.penalty(), scene.penalty(9)) == (penalty, 0)

    async def test_a_shunned_peer_is_pruned_and_unheard_until_pardoned(self, scene, mock_clock):
        mesh, limit = scene.router.mesh["news"], scoring.SHUN_ABOVE
        await scene.send(*(signed(b"REJECT", number) for number in range(limit)))
        await settled(lambda: scene.penalty() == limit)
        assert libp2p_id(1) in mesh
        await scene.send(signed(b"REJECT", limit))
        await settled(lambda: libp2p_id(1) not in mesh)
        assert libp2p_id(0) not in scene.sender.gossip.router.mesh["news"]

        await scene.send(signed(b"unheard", 20), control={"graft": [{"topicID": "news"}]})
        await scene.node.publish("news", b"untold")
        await settled(lambda: scene.relayed == [b"untold"])
        scene.router.mesh_heartbeat()
        assert (b"unheard" in scene.judged, scene.told, mesh) == (False, [], {libp2p_id(2)})

        mock_clock.jump(4 * scoring.PENALTY_HALF_LIFE_S)
        await scene.send(signed(b"heard", 21))
        await settled(lambda: b"heard" in scene.relayed)

    async def test_a_restart_does_not_clear_a_penalty(self, scene, peers, mock_clock):
        await scene.send(signed(b"REJECT", 0))
        await settled(scene.penalty)
        mock_clock.rate = 1
        await peers.stop(1)
        await until(lambda: libp2p_id(1) not in scene.node.gossip.pubsub.peers)
        await peers.start(1, join=scene.node)
        assert scene.penalty() > 0.5

    async def test_a_forgery_is_blamed_and_does_not_hide_the_original(self, scene, mock_clock):
        original, forged = signed(b"true", 0, seed(9)), signed(b"true", 0, seed(9))
        forged.data = b"false"
        await scene.send(forged, original)
        await settled(lambda: scene.relayed == [b"true"])
        assert (scene.judged, scene.penalty()) == ([b"true"], 1)

    async def test_only_its_signer_may_publish_an_envelope(self, scene, mock_clock):
        keys = Keys(b"a requester")
        envelope = seal(PoolRequest(MODEL), keys, NETWORK)
        await scene.send(signed(envelope, 0), signed(envelope, 0, keys.peer_seed))
        await settled(lambda: scene.relayed == [envelope])
        assert (scene.judged, scene.penalty()) == ([envelope], 1)

    async def test_a_message_out_of_form_is_blamed(self, scene, mock_clock):
        padded, unnumbered, unkeyed = (signed(b"", number) for number in range(3))
        padded.key, unnumbered.seqno, unkeyed.from_id = bytes(2000), b"", b"nobody"
        await scene.send(padded, unnumbered, unkeyed, signed(b"", 3, topics=("news", "news")))
        await settled(lambda: scene.penalty() == 4)
        assert scene.judged == []


class TestRates(OnAStoppableClock):
    async def test_a_fast_forwarder_is_slowed_but_loses_nothing(self, scene, mock_clock):
        scene.intake._messages = Allowances(FEW)
        await scene.send(*(signed(b"", 0, seed(10 + number)) for number in range(6)))
        for count in (4, 5, 6):
            await settled(lambda count=count: len(scene.judged) == count)
            mock_clock.jump(1.01)
        assert scene.penalty() == 0

    async def test_bytes(self, scene, mock_clock):
        size = RPC(publish=[signed(bytes(1000), 0)]).ByteSize()
        scene.intake._bytes = Allowances(Rate(per_s=size, burst=2 * size))
        for number in range(3):
            await scene.send(signed(bytes(1000), number))
        await settled(lambda: len(scene.judged) == 2)
        mock_clock.jump(1.01)
        await settled(lambda: len(scene.judged) == 3)

    async def test_control_messages(self, scene, mock_clock):
        scene.intake._controls = Allowances(FEW)
        topics = scene.node.gossip.pubsub.peer_topics
        await scene.send(subscriptions=[{"subscribe": True, "topicid": name} for name in "abcd"])
        await settled(lambda: set(topics) == {"news", *"abc"})  # The RPC itself counts as one.
        mock_clock.jump(1.01)
        await settled(lambda: "d" in topics)

    async def test_a_flooding_author_is_relayed_no_further_than_its_share(self, scene, mock_clock):
        share = scoring.AUTHORED.burst
        await scene.send(*(signed(b"flood", number) for number in range(share + 1)))
        await scene.send(signed(b"another's", 0, seed(9)))
        await settled(lambda: b"another's" in scene.relayed)
        assert scene.judged.count(b"flood") == scene.relayed.count(b"flood") == share
        assert scene.neighbour.gossip.router.scores.penalty(libp2p_id(0).to_bytes()) == 0

    async def test_a_stock_author_keeps_within_its_share(self, scene, mock_clock, nursery):
        allowed = scoring.AUTHORED.with_margin().burst
        for _ in range(int(allowed) + 1):
            nursery.start_soon(scene.neighbour.publish, "news", b"")
        await settled(lambda: len(scene.judged) == allowed)

    async def test_slow_messages_hold_up_only_their_forwarder(self, scene, mock_clock):
        slots = scoring.MAX_HANDLERS_PER_PEER
        await scene.send(*(signed(b"hang", number) for number in range(slots + 1)))
        await scene.neighbour.publish("news", b"honest")
        await settled(lambda: sorted(scene.judged) == [b"hang"] * slots + [b"honest"])
        mock_clock.jump(validation.HANDLER_TIMEOUT_S + 1)
        await settled(lambda: scene.judged.count(b"hang") == slots + 1)
        assert scene.penalty() == 0

    async def test_a_busy_forwarder_cannot_hold_a_message_back(self, scene, mock_clock):
        slots, message = scoring.MAX_HANDLERS_PER_PEER, signed(b"wanted", 0, seed(9))
        await scene.send(*(signed(b"hang", number) for number in range(slots)), message)
        await settled(lambda: len(scene.judged) == slots)
        scene.neighbour.gossip.router.send_message(libp2p_id(0), message)
        await settled(lambda: b"wanted" in scene.judged)
        mock_clock.jump(validation.HANDLER_TIMEOUT_S + 1)
        await scene.send(signed(b"last", slots))
        await settled(lambda: scene.judged[slots:] == [b"wanted", b"last"])


class TestSizes(OnAStoppableClock):
    @pytest.mark.parametrize("over", [0, 1])
    @pytest.mark.parametrize("limit", ["bytes", "parts", "names"])
    async def test_an_rpc(self, scene, mock_clock, limit, over):
        scene.intake._controls = Allowances(Rate(per_s=1, burst=10**6))
        scene.stream.muxed_stream.send_window = 10**9
        if limit == "bytes":
            rpc = RPC(senderRecord=bytes(validation.MAX_RPC_BYTES - 4 + over))
        elif limit == "parts":
            rpc = RPC(control={"graft": [{}] * (validation.MAX_RPC_PARTS + over)})
        else:
            names = [b""] * (validation.MAX_RPC_NAMES + over)
            rpc = RPC(control={"iwant": [{"messageIDs": names}]})
        last = encode_varint_prefixed(RPC(publish=[signed(b"", 0)]).SerializeToString())
        body = b"" if limit == "bytes" and over else rpc.SerializeToString()
        await scene.stream.write(encode_uvarint(rpc.ByteSize()) + body + last)
        await settled(lambda: (scene.penalty(), len(scene.judged)) == (over, 1 - over))

    async def test_streams(self, scene, mock_clock):
        for number in range(validation.MAX_STREAMS_PER_PEER - 2):  # It has two already.
            scene.stream = await scene.sender.host.new_stream(libp2p_id(0), [PROTOCOL_ID_V11])
            await scene.send(signed(b"", number))
        await settled(lambda: len(scene.judged) == validation.MAX_STREAMS_PER_PEER - 2)
        with pytest.raises((StreamFailure, StreamReset, StreamEOF)):
            await (await scene.sender.host.new_stream(libp2p_id(0), [PROTOCOL_ID_V11])).read(1)

    async def test_topics(self, scene, mock_clock):
        names = ["a" * (validation.MAX_TOPIC_CHARACTERS + 1), *map(str, range(32))]
        await scene.send(subscriptions=[{"subscribe": True, "topicid": name} for name in names])
        topics = scene.node.gossip.pubsub.peer_topics
        await settled(lambda: set(topics) == {"news", *names[1:-1]})


class TestControl(OnAStoppableClock):
    async def test_only_unseen_messages_are_asked_for(self, scene, mock_clock):
        seen, unseen = signed(b"", 0), signed(b"", 1)
        await scene.send(seen)
        sent = scene.sent_to_sender()
        offer = {"topicID": "news", "messageIDs": [name_of(seen), name_of(unseen), b"junk"]}
        await scene.send(control={"ihave": [offer]})
        await settled(lambda: sent)
        assert [list(rpc.control.iwant[0].messageIDs) for rpc in sent] == [[name_of(unseen)]]

    async def test_what_a_peer_asks_for_counts_against_its_rate(self, scene, mock_clock):
        message = signed(b"", 0)
        await scene.send(message)
        await settled(lambda: scene.relayed)
        scene.intake._messages, sent = Allowances(FEW), scene.sent_to_sender()
        await scene.send(control={"iwant": [{"messageIDs": [name_of(message)] * 100}] * 5})
        await settled(lambda: sent == [RPC(publish=[message])] * 4)

    async def test_a_prune_is_bounded_and_leaves_with_its_peer(self, scene, peers, mock_clock):
        backoffs = []
        add_back_off = scene.router._add_back_off
        scene.router._add_back_off = lambda *args: backoffs.append(args[3]) or add_back_off(*args)
        prunes = [{"topicID": topic, "backoff": 10**9} for topic in ("unknown", "news")]
        await scene.send(control={"prune": prunes})
        await settled(lambda: backoffs == [router.MAX_BACKOFF_S])
        mock_clock.rate = 1
        await peers.stop(1)
        await until(lambda: scene.router.back_off == {"news": {}})

    async def test_a_peer_that_does_not_read_loses_its_stream(self, scene, mock_clock, monkeypatch):
        monkeypatch.setattr(wire, "STALL_TIMEOUT_S", 1)
        streams = scene.node.gossip.pubsub.peers
        stalled = streams[libp2p_id(1)]
        stalled.muxed_stream.send_window = 0
        await scene.node.publish("news", b"")
        await settled(lambda: scene.relayed)
        mock_clock.jump(1.01)
        await settled(lambda: streams.get(libp2p_id(1)) not in (None, stalled))


def test_a_damaged_rpc_is_refused_or_holds_only_what_was_signed():
    original = signed(seal(PoolRequest(MODEL), Keys(b"a"), NETWORK), 7, Keys(b"a").peer_seed)
    offer = {"topicID": "news", "messageIDs": [name_of(original)]}
    passed = []
    for frame in mutations(
        RPC(publish=[original], control={"ihave": [offer]}).SerializeToString(), 2000
    ):
        with suppress(PeerError):
            for message in validation._parse(frame).publish:
                if not validation._fault_in_form(message) and message.topicIDs == ["news"]:
                    is_signed = not validation._fault_in_authorship(message)
                    passed += [(name_of(message), message.data)] * is_signed
    assert set(passed) == {(name_of(original), original.data)}


class TestCrowding(OnAStoppableClock):
    @pytest.mark.parametrize("room", [1, 0])
    async def test_a_full_mesh_refuses_a_graft(self, scene, mock_clock, room):
        mesh, sent = scene.router.mesh["news"], scene.sent_to_sender()
        mesh.discard(libp2p_id(1))
        scene.router.degree_high = len(mesh) + room
        await scene.send(control={"graft": [{"topicID": "news"}]})
        await settled(lambda: libp2p_id(1) in mesh or any(rpc.control.prune for rpc in sent))
        assert (libp2p_id(1) in mesh) == bool(room)

    async def test_few_large_messages_wait_for_a_neighbour(self, scene, mock_clock):
        message = signed(bytes(30_000), 0)
        for _ in range(100):  # With no checkpoint, so that none is written meanwhile.
            scene.router.send_message(libp2p_id(1), message)
        queued = len(scene.node.gossip.pubsub.peer_queues[libp2p_id(1)])
        assert queued == router.MAX_QUEUED_BYTES // message.ByteSize() + 1
