"""What the flooding peer sends to the benchmark's other peers, past its own node's pacing.

None of it is invalid: that would get it graylisted, and end the flood.
"""

import itertools
from collections import Counter
from contextlib import suppress

import trio
from libp2p.pubsub.pb import rpc_pb2
from nacl.signing import SigningKey

from node.net.addresses import id_of
from node.net.rate_limits import Rate, RateLimiter
from protocol.errors import PeerError
from protocol.hashing import digest
from protocol.identity import Keys
from protocol.messages import Announcement, seal

MESSAGES_PER_S = 300  # To each peer: three times what one reads.
REQUESTS_PER_S = 150  # To one peer: three times what it answers.
BATCH = 30
KINDS = ("valid", "not on chain", "unregistered")
MAX_S = 300


class Flood:
    def __init__(self, peer, announcement):
        self.sent = Counter()
        self._peer, self._announcement = peer, announcement
        self._topic = peer.messenger.topic(Announcement)
        self._numbers = itertools.count(peer.network.gossip.pubsub.counter + 1)
        self._strangers = [Keys(b"stranger %d" % number) for number in range(64)]

    async def run(self):
        with trio.move_on_after(MAX_S):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._gossip)
                self._peer.network.request_response._outbound_requests = RateLimiter(
                    Rate(REQUESTS_PER_S, 1)
                )
                for _ in range(4):
                    nursery.start_soon(self._ask, min(self._peer.network.connected_peers()))

    async def _gossip(self):
        gossip, started = self._peer.network.gossip, trio.current_time()
        for turn in itertools.count(1):
            batch = [KINDS[place % len(KINDS)] for place in range(BATCH)]
            rpc = rpc_pb2.RPC(publish=[self._message(kind) for kind in batch])
            self.sent.update(batch)
            for queue in gossip.pubsub.peer_queues.values():
                queue.push(rpc)
            await trio.sleep_until(started + turn * BATCH / MESSAGES_PER_S)

    def _message(self, kind):
        number, keys, message = next(self._numbers), self._peer.keys, self._announcement
        if kind == "not on chain":
            message = Announcement(digest("no task", number), message.spec)
        if kind == "unregistered":
            keys = self._strangers[number % len(self._strangers)]
        data = seal(message, keys, self._peer.network_file.id)
        author = id_of(keys.peer_key).to_bytes()
        wrapped = rpc_pb2.Message(
            data=data, topicIDs=[self._topic], from_id=author, seqno=number.to_bytes(8)
        )
        content = b"libp2p-pubsub:" + wrapped.SerializeToString()
        wrapped.signature = SigningKey(keys.peer_seed).sign(content).signature
        return wrapped

    async def _ask(self, target):
        while True:
            self.sent["requests"] += 1
            with suppress(PeerError):
                await self._peer.network.request(target, Announcement.TAG, self._announcement.task)
                self.sent["requests answered"] += 1
