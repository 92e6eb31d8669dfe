"""Asks a running node what it speaks, with stock libp2p and none of peertune's own code."""

import msgpack
import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.io.utils import read_exactly
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.pubsub.pb.rpc_pb2 import RPC
from libp2p.utils import read_varint_prefixed_bytes
from multiaddr import Multiaddr

from tests.release.devnet import PATIENCE_S

_REQUESTS = ("Announcement", "Attestations", "Bid", "NetworkFile", "Progress")
_UNKNOWN_REQUEST = "NoSuchRequest"


def what_it_speaks(multiaddr):
    """Return the node's libp2p protocols, its gossip topics and the requests that it serves."""
    return trio.run(_interview, info_from_p2p_addr(Multiaddr(multiaddr)))


async def _interview(peer):
    host = new_host(key_pair=create_new_key_pair())
    topics, has_greeted = set(), trio.Event()

    async def hear_greeting(stream):
        greeting = RPC.FromString(await read_varint_prefixed_bytes(stream))
        topics.update(each.topicid for each in greeting.subscriptions)
        has_greeted.set()

    async def refusal(service):
        stream = await host.new_stream(peer.peer_id, ["/peertune/exchange/1.0.0"])
        await stream.write(_frame(msgpack.packb({"service": service})) + _frame(b""))
        size = int.from_bytes(await read_exactly(stream, 4))
        answer = msgpack.unpackb(await read_exactly(stream, size))
        await stream.close()
        return answer.get("refusal", "").replace(service, "")

    host.set_stream_handler("/meshsub/1.1.0", hear_greeting)
    with trio.fail_after(PATIENCE_S):
        async with host.run(listen_addrs=[]):
            await host.connect(peer)
            stream = await host.new_stream(peer.peer_id, ["/ipfs/id/1.0.0"])
            protocols = Identify.FromString(await read_varint_prefixed_bytes(stream)).protocols
            unknown = await refusal(_UNKNOWN_REQUEST)
            served = [service for service in _REQUESTS if await refusal(service) != unknown]
            await has_greeted.wait()
    return {"protocols": sorted(protocols), "topics": sorted(topics), "requests": served}


def _frame(data):
    return len(data).to_bytes(4) + data
