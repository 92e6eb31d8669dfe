"""One peer of the benchmark: the product's network, chain and announcements, with no roles.

It takes commands as JSON lines on standard input, and answers each with a line.
"""

import argparse
import json
import os
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import trio
from libp2p.io.trio import TrioTCPStream

from bootstrap.network_file import read_network_file
from node.chain.follower import open_chain
from node.common.concurrency import background_tasks, in_thread
from node.common.files import write_atomically
from node.common.logs import start_logging
from node.net.host import open_network
from node.net.interface import GossipVerdict
from node.peer.announcements import Announcements
from node.peer.task_inputs import TaskInputs
from node.reputation.exchange import AttestationExchange
from node.runtime.joining import dial_first_peers, fund_and_register
from node.runtime.services import NodeParts
from node.store.database import Database
from node.store.home import Home
from protocol.identity import Keys
from protocol.messages import Announcement, Item, Want
from protocol.task import task_id
from protocol.v1 import pay as pay_v1
from tests.benchmarks.network.flood import Flood
from tests.protocol.samples import SPEC, with_recipe

NICENESS = 10


class TimedAnnouncements(Announcements):
    """Records when each task's announcement first arrived, and when first by gossip."""

    def __init__(self, peer):
        super().__init__(
            peer.chain,
            peer.network,
            peer.messenger,
            peer.blob_store,
            lambda task, *_: _record_time(self.arrived, task.id),
        )
        self.arrived, self.gossiped, self.accepted = {}, {}, 0

    async def _validate(self, sender, message, sealed):
        verdict = await super()._validate(sender, message, sealed)
        if verdict is GossipVerdict.ACCEPT:
            _record_time(self.gossiped, message.task)
            self.accepted += 1
        return verdict


def _record_time(times, task):
    times.setdefault(task.hex(), time.monotonic())  # One clock for all of a machine's processes.


class Commands:
    def __init__(self, peer, nursery):
        self._peer, self._nursery = peer, nursery
        self._announcements = TimedAnnouncements(peer)
        self._own, self._announced = [], {}
        self._sent_bytes = 0
        self._flood = None
        nursery.start_soon(self._announcements.run)
        write = TrioTCPStream.write

        async def counted(stream, data):
            self._sent_bytes += len(data)
            await write(stream, data)

        TrioTCPStream.write = counted

    async def join_pool(self):
        """Stake as a verifier, since a task can be posted only for a model that has a pool."""
        chain = self._peer.chain
        await chain.send(
            chain.contracts.join(SPEC.model.id, self._peer.chain.contracts.rules.stake_wei)
        )

    async def post(self, seeds, delays_s, gossip):
        for seed, delay_s in zip(seeds, delays_s, strict=True):
            self._nursery.start_soon(self._post, with_recipe(seed=seed), delay_s, gossip)

    async def _post(self, spec, delay_s, gossip):
        await trio.sleep(delay_s)
        peer, file = self._peer, self._peer.network_file
        budget_wei = pay_v1.estimate(spec, file.tariff, peer.chain.contracts.rules).budget_wei
        terms = pay_v1.fair_terms(
            spec,
            file.tariff,
            peer.chain.contracts.rules,
            peer.keys.address,
            budget_wei,
            recheck=False,
        )
        message = Announcement(task_id(file.chain_id, file.market, terms), spec)
        write_atomically(
            peer.blob_store.path(Want(message.task, Item.ANNOUNCEMENT)),
            peer.messenger.seal(message),
        )
        await peer.chain.send(peer.chain.contracts.post(terms))
        self._own.append(message)
        _record_time(self._announced, message.task)
        if gossip:
            await peer.messenger.publish(message)

    async def repeat(self, delays_s):
        started = trio.current_time()
        for delay_s in delays_s:
            await trio.sleep_until(started + delay_s)
            await self._peer.messenger.publish(self._own[-1])
        return len(self._peer.messenger.seal(self._own[-1]))

    async def flood(self):
        self._flood = Flood(self._peer, self._own[-1])
        self._nursery.start_soon(self._flood.run)

    async def flooded(self):
        return self._flood.sent

    async def times(self):
        announcements = self._announcements
        return {
            "announced": self._announced,
            "arrived": announcements.arrived,
            "gossiped": announcements.gossiped,
        }

    async def counts(self):
        network = self._peer.network
        graylisted = filter(network.gossip.router.is_graylisted, network.gossip.pubsub.peers)
        return {
            "cpu_s": time.process_time(),
            "sent_bytes": self._sent_bytes,
            "accepted": self._announcements.accepted,
            "announced": len(self._announced),
            "connections": len(network.connected_peers()),
            "graylisted": len(list(graylisted)),
        }


async def serve(home, file, listen):
    keys = Keys(home.seed())
    with closing(Database(home.database_file)) as database:
        async with open_network(keys.peer_seed, [listen]) as network, background_tasks() as nursery:
            chain = await open_chain(file, keys, database)
            nursery.start_soon(chain.follow)
            await fund_and_register(chain, file, keys)
            peer = NodeParts(keys, file, network, chain, home, database)
            commands = Commands(peer, nursery)
            inputs = TaskInputs(chain, peer.messenger, peer.blob_store)
            exchange = AttestationExchange(chain, network, peer.messenger, inputs, database, file)
            nursery.start_soon(exchange.run)
            await dial_first_peers(network, file, keys)
            home.runtime_file.touch()
            while line := await in_thread(sys.stdin.readline):
                name, arguments = json.loads(line)
                print(json.dumps(await getattr(commands, name)(**arguments)), flush=True)


def yield_to_the_chain():
    """Lower this process's priority, or on busy cores the chain that all poll stops mining."""
    os.nice(NICENESS)
    # Linux weighs sessions against each other first. It takes one such change in 0.1 s.
    group = Path("/proc/self/autogroup")
    if not group.exists():
        return
    for _ in range(100):
        with suppress(OSError):
            group.write_text(str(NICENESS))
            return
        time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--home", type=Path)
    parser.add_argument("--join", type=Path)
    parser.add_argument("--listen", default="/ip4/127.0.0.1/tcp/0")
    parser.add_argument("--flooder", action="store_true")
    given, _ = parser.parse_known_args()
    if not given.flooder:  # Starved, it would send less than it is said to.
        yield_to_the_chain()
    start_logging("text", "info")
    trio.run(serve, Home(given.home), read_network_file(given.join), given.listen)
