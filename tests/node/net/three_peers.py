"""Peer 1 sends peer 0 whatever it likes on a gossip stream. Peer 2 is an honest neighbour."""

from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pb.rpc_pb2 import RPC
from libp2p.utils.varint import encode_varint_prefixed
from nacl.signing import SigningKey

from node.net.interface import GossipVerdict
from protocol.errors import PeerError
from tests.node.net.peers import hang, inbox, libp2p_id, seed, until_meshed
from tests.node.net.stopped_clock import until_idle


def signed(data, number, secret=None, topics=("news",)):
    """A message by the author with this secret, by default peer 1."""
    signer = SigningKey(secret or seed(1))
    author = libp2p_id(0).to_bytes()[:-32] + bytes(signer.verify_key)
    message = rpc_pb2.Message(data=data, topicIDs=topics, from_id=author, seqno=number.to_bytes(8))
    message.signature = signer.sign(b"libp2p-pubsub:" + message.SerializeToString()).signature
    return message


def message_id(message):
    return message.from_id + message.seqno


class ThreePeers:
    """Peer 0's handler gives the verdict that a message spells, and otherwise accepts."""

    async def start(self, peers, clock):
        self.node, self.sender = await peers.pair()
        self.neighbour = await peers.start(2, join=self.node)
        self.validator, self.router = self.node.gossip.validator, self.node.gossip.router
        self.validated = []
        await self.node.subscribe("news", self.validate)
        self.sent_back, self.relayed = await inbox(self.sender), await inbox(self.neighbour)
        for number in (1, 2):
            await until_meshed(self.node, number)
        await until_meshed(self.neighbour, 0)
        self.stream = await self.sender.host.new_stream(libp2p_id(0), [PROTOCOL_ID_V11])
        clock.rate = 0
        await until_idle(lambda: True)
        return self

    async def validate(self, data):
        self.validated.append(data)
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
