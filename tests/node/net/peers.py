"""Real peers on loopback, all in this process."""

import random

import trio
from nacl.signing import SigningKey

from node.net import wire
from node.net.addresses import id_of
from node.net.host import open_network
from node.net.interface import GossipVerdict

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
TIMEOUT_S = 20


def seed(number):
    return bytes([number]) * 32


def key(number):
    return bytes(SigningKey(seed(number)).verify_key)


def libp2p_id(number):
    return id_of(key(number))


def noise(size, number=0):
    return random.Random(number).randbytes(size)


def listen_address(network):
    return network.addresses()[0].partition("/p2p/")[0]


def port_of(network):
    return int(listen_address(network).rpartition("/")[2])


def connection(network, number):
    """The Yamux connection from `network` to peer `number`."""
    return network.swarm.get_connections(libp2p_id(number))[0].muxed_conn


async def until(condition):
    with trio.fail_after(TIMEOUT_S):
        while not condition():
            await trio.sleep(0.01)


async def echo(caller, request):
    return request


async def hang(*arguments):
    await trio.sleep_forever()


async def inbox(network, topic="news", verdict=GossipVerdict.ACCEPT):
    """Subscribe, and return the list in which messages arrive."""
    received = []

    async def handler(data):
        received.append(data)
        return verdict

    await network.subscribe(topic, handler)
    return received


async def until_meshed(network, number, topic="news"):
    await until(lambda: libp2p_id(number) in network.gossip.router.mesh[topic])


def override_responses(network, script):
    """Replace a peer's side of the wire protocol with `script(channel, header)`."""

    async def handler(stream):
        async with wire.channel_over(stream) as channel:
            await script(channel, await channel.receive_header(wire.RequestHeader))

    network.host.set_stream_handler(wire.PROTOCOL_ID, handler)


class Peers:
    def __init__(self, nursery):
        self._nursery = nursery
        self._running = {}

    async def start(self, number, join=None, listen=LOOPBACK, relay=False):
        """Start peer `number`, serving "echo"."""
        scope, stopped = trio.CancelScope(), trio.Event()

        async def run(task_status):
            with scope:
                addresses = [listen] if listen else []
                async with open_network(seed(number), addresses, relay=relay) as network:
                    network.serve("echo", echo)
                    task_status.started(network)
                    await trio.sleep_forever()
            stopped.set()

        network = await self._nursery.start(run)
        self._running[number] = scope, stopped
        if join is not None:
            await network.join(join.addresses())
        return network

    async def pair(self):
        first = await self.start(0)
        second = await self.start(1, join=first)
        await until(first.connected_peers)
        return first, second

    async def stop(self, number):
        scope, stopped = self._running.pop(number)
        scope.cancel()
        await stopped.wait()
