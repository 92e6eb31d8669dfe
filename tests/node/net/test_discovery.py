from functools import partial

import pytest
import trio.testing
from multiaddr import Multiaddr

from node.common.concurrency import background_tasks
from node.net.addresses import best_addresses
from node.net.interface import UnreachableError
from node.net.peer_id import peer_id, peer_key_of
from node.runtime import joining
from node.store.database import Database
from protocol.errors import UserError
from tests.node.net.peers import inbox, key, libp2p_id, listen_address, until


async def test_joining_nobody_or_oneself_does_nothing(peers):
    first = await peers.start(0)
    assert await first.join([]) == []
    assert await first.join(first.addresses()) == []


@pytest.mark.parametrize(
    "address",
    [
        "nonsense",
        "/ip4/127.0.0.1/tcp/1",
        "/ip4/127.0.0.1/tcp/1/p2p/short",
        f"/p2p/{peer_id(key(1))}",
        f"/ip4/127.0.0.1/udp/1/p2p/{peer_id(key(1))}",
    ],
)
async def test_a_malformed_address_is_a_user_error(peers, address):
    with pytest.raises(UserError):
        await (await peers.start(0)).join([address])


async def test_join_returns_those_that_answered(peers):
    alive, dead, joiner = [await peers.start(number) for number in range(3)]
    await peers.stop(1)
    with pytest.raises(UnreachableError, match="No bootstrap peer answered"):
        await joiner.join(dead.addresses())
    assert await joiner.join(dead.addresses() + alive.addresses()) == [key(0)]
    assert joiner.connected_peers() == [key(0)]


async def test_a_peer_with_another_key_is_not_accepted(peers):
    impostor, joiner = await peers.start(0), await peers.start(1)
    with pytest.raises(UnreachableError):
        await joiner.join([f"{listen_address(impostor)}/p2p/{peer_id(key(2))}"])
    assert joiner.connected_peers() == []


async def test_a_request_finds_its_peer_through_the_dht(peers, no_lookup_on_joining):
    first, _ = await peers.pair()
    third = await peers.start(2, join=first)
    await until(lambda: len(first.host.get_peerstore().peers_with_addrs()) == 2)
    assert third.connected_peers() == [key(0)]
    assert await third.request(key(1), "echo", b"found") == b"found"


async def test_the_network_outlives_its_bootstrap_peer(peers):
    first = await peers.start(0)
    others = [await peers.start(number, join=first) for number in range(1, 9)]
    inboxes = [await inbox(network) for network in others]
    await until(lambda: all(len(network.connected_peers()) == 8 for network in others))
    await peers.stop(0)
    await others[0].publish("news", b"still here")
    await until(lambda: all(inboxes[1:]))
    assert await others[0].request(key(8), "echo", b"hello") == b"hello"
    latecomer = await peers.start(9, join=others[3])
    assert await latecomer.request(key(1), "echo", b"hello") == b"hello"


async def test_peers_that_missed_each_other_meet_later(peers, quick_maintenance, monkeypatch):
    monkeypatch.setattr("node.net.discovery.JOIN_LOOKUP_TIMEOUT_S", 0)
    first, second = await peers.pair()
    await peers.start(2, join=first)
    await until(lambda: key(2) in second.connected_peers())


async def test_a_peer_that_moves_to_a_new_port_is_found_again(peers, no_lookup_on_joining):
    first, second = await peers.pair()
    third = await peers.start(2, join=first)
    await third.join(second.addresses())
    await peers.stop(1)
    with pytest.raises(UnreachableError):
        await third.request(key(1), "echo", b"")
    moved = await peers.start(1, join=first)
    await until(lambda: moved.host.get_addrs() == first.swarm.peerstore.addrs(moved.host.get_id()))
    assert await third.request(key(1), "echo", b"back") == b"back"


async def test_a_restarted_bootstrap_peer_is_redialled(peers, quick_maintenance):
    first, _ = await peers.pair()
    await peers.stop(0)
    restarted = await peers.start(0, listen=listen_address(first))
    await until(lambda: restarted.connected_peers() == [key(1)])


async def test_a_restarted_node_finds_its_peers_with_no_bootstrap_peer(
    peers, no_maintenance, tmp_path, monkeypatch
):
    monkeypatch.setattr(joining, "SAVE_PEERS_EVERY_S", 0.01)
    database = Database(tmp_path / "state.sqlite")

    def noted():
        known = database.get(joining.KnownPeers, "")
        return {peer_key_of(address) for address in known.multiaddrs} if known else set()

    first, _ = await peers.pair()
    node = await peers.start(2, join=first)
    async with background_tasks(partial(joining.save_known_peers, node, database, trio.Event())):
        await until(lambda: noted() == {key(0), key(1)})
    await peers.stop(0)
    await peers.stop(2)

    node, met = await peers.start(2), trio.Event()
    async with background_tasks(partial(joining.save_known_peers, node, database, met)):
        await until(met.is_set)
        await trio.testing.wait_all_tasks_blocked()
    assert node.connected_peers() == [key(1)]
    assert noted() == {key(0), key(1)}
    database.close()


def test_only_two_plain_addresses_of_a_peer_are_kept():
    places = ["/ip4/127.0.0.1/tcp/1", "/dns4/a.invalid/tcp/1", "/ip4/192.0.2.1/udp/1"]
    places += [f"/ip4/192.0.2.{number}/tcp/1" for number in (1, 2, 3)]
    kept = best_addresses(libp2p_id(1), list(map(Multiaddr, [*places, b"\xff\xff\xff\x01"])))
    assert kept == [f"{place}/p2p/{peer_id(key(1))}" for place in places[3:5]]
