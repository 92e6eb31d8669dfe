"""Connections to 127.0.0.1 come from it, so a peer that listens on 127.0.0.2 looks hidden."""

import sys
from functools import partial

import pytest
import trio
from multiaddr import Multiaddr

from node.common.concurrency import background_tasks
from node.net import autonat, circuit, wire
from node.net.addresses import signed_addresses
from node.net.autonat import DialRequest, DialResponse
from node.net.interface import Reachability, UnreachableError
from node.net.rate_limits import Rate
from tests.node.net.peers import key, libp2p_id, listen_address, port_of, until

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")


async def ask(network, *ports):
    stream = await network.host.new_stream(libp2p_id(0), [autonat.PROTOCOL_ID])
    async with wire.channel_over(stream) as channel:
        await channel.send_frames(DialRequest(ports))
        return await channel.receive_header(DialResponse)


async def test_a_node_knows_nothing_until_a_peer_has_dialled_it(peers, quick_maintenance):
    first = await peers.start(0)
    assert first.reachability() == Reachability(dialable=None)
    await peers.start(1, join=first)
    await until(lambda: first.reachability() == Reachability(True, (listen_address(first),)))


@only_linux
async def test_a_node_that_peers_fail_to_dial_takes_a_relay(peers, quick_maintenance):
    first = await peers.start(0, relay=True)
    node = await peers.start(1, join=first, listen="/ip4/127.0.0.2/tcp/0")
    await until(lambda: node.reachability() == Reachability(False, (), (key(0),)))


@only_linux
async def test_a_port_that_is_forwarded_later_is_advertised_in_place_of_the_relay(
    peers, quick_maintenance, nursery, monkeypatch
):
    monkeypatch.setattr(autonat, "REQUESTS_PER_SUBNET", Rate(per_s=100, burst=100))
    monkeypatch.setattr(autonat, "PROBE_INTERVAL_S", 0.3)
    first = await peers.start(0, relay=True)
    node = await peers.start(1, join=first, listen="/ip4/127.0.0.2/tcp/0")
    await until(lambda: node.reachability().relays)
    listeners = await trio.open_tcp_listeners(port_of(node), host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, node.accept, listeners)
    outside = f"/ip4/127.0.0.1/tcp/{port_of(node)}"
    await until(lambda: node.reachability() == Reachability(True, (outside,)))
    expected = {Multiaddr(f"{outside}/p2p/{libp2p_id(1)}"), Multiaddr(node.addresses()[0])}
    await until(lambda: set(signed_addresses(first.host.get_peerstore(), libp2p_id(1))) == expected)


@pytest.mark.parametrize(("claims_success", "dialable"), [(True, False), (False, None)])
async def test_neither_an_empty_yes_nor_silence_keeps_a_node_from_relays(
    peers, quick_maintenance, claims_success, dialable
):
    async def answer(stream):
        async with wire.channel_over(stream) as channel:
            asked = await channel.receive_header(DialRequest)
            if claims_success:
                await channel.send_frames(DialResponse("127.0.0.1", asked.ports[0]))

    first = await peers.start(0, relay=True)
    first.host.set_stream_handler(autonat.PROTOCOL_ID, answer)
    node = await peers.start(1, join=first)
    await until(lambda: node.reachability() == Reachability(dialable, (), (key(0),)))


async def test_only_a_port_at_which_the_asking_key_answers_counts(peers, no_maintenance):
    first, node = await peers.pair()
    other = await peers.start(2, join=first)
    assert await ask(node, port_of(other)) == DialResponse("127.0.0.1")
    assert await ask(node, port_of(other), port_of(node)) == DialResponse(
        "127.0.0.1", port_of(node)
    )


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_DIALS", 1), ("REQUESTS_PER_SUBNET", Rate(per_s=0, burst=1))]
)
async def test_requests_are_bounded(peers, no_maintenance, monkeypatch, limit, value):
    monkeypatch.setattr(autonat, limit, value)
    _, node = await peers.pair()
    with pytest.raises(UnreachableError):
        await ask(node, *[port_of(node)] * (autonat.MAX_PORTS + 1))
    (silent,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    waiting = background_tasks(partial(ask, node, silent.socket.getsockname()[1]))
    async with silent, waiting, await silent.accept():
        with pytest.raises(UnreachableError):
            await ask(node, port_of(node))


async def test_nobody_is_dialled_for_a_request_that_came_through_a_relay(peers, quick_maintenance):
    first = await peers.start(1, relay=True)
    helper, node = [await peers.start(number, join=first, listen=None) for number in (0, 2)]
    await until(lambda: helper.reachability().relays)
    await circuit.dial_through(node.host, circuit.direct_connections(node.host)[0], libp2p_id(0))
    with pytest.raises(UnreachableError):
        await ask(node, port_of(first))
