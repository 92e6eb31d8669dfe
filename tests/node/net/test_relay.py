"""Peers that listen nowhere stand in for those behind NAT. tests/namespaces has a real one."""

import socket

import pytest
import trio
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId, StopMessage

from node.net import blob_receiver, circuit, discovery, reachability, relay, reservations
from node.net.addresses import relays_of
from node.net.interface import Reachability, UnreachableError
from node.net.rate_limits import Rate
from protocol.errors import PeerError
from tests.node.net.peers import key, libp2p_id, listen_address, noise, until

pytestmark = pytest.mark.usefixtures("quick_maintenance")
RESERVE = HopMessage(type=HopMessage.RESERVE)


async def hidden(peers, number, first, relays=1):
    """Start a peer that cannot be dialled, and wait until `first` can tell others its relays."""
    network = await peers.start(number, join=first, listen=None)
    await until(lambda: len(relays_of(first.host.get_peerstore(), libp2p_id(number))) == relays)
    return network


async def two_hidden(peers):
    first = await peers.start(0, relay=True)
    return first, await hidden(peers, 1, first), await hidden(peers, 2, first)


def connect_to(number):
    return HopMessage(type=HopMessage.CONNECT, peer=PeerId(id=libp2p_id(number).to_bytes()))


def connections(network, number):
    return circuit.open_connections(network.host, libp2p_id(number))


async def status_of(network, number, message, protocol=circuit.HOP_PROTOCOL):
    """The status with which peer `number` answers. The stream stays open."""
    stream = await circuit.open_stream(connections(network, number)[0], protocol)
    await circuit.send(stream, message)
    return (await circuit.receive(stream, type(message))).status


def serve_file(network, path, data):
    async def provide(caller, name):
        return path

    path.write_bytes(data)
    network.serve_blobs(provide)


async def test_two_hidden_peers_share_one_circuit_that_the_relay_cannot_read(peers, monkeypatch):
    first, one, other = await two_hidden(peers)
    secret, seen, write = noise(2000), bytearray(), circuit.Circuit.write

    async def tapped(self, data):
        seen.extend(data)
        await write(self, data)

    async def whoami(caller, request):
        return caller + request

    async def ask():
        assert await one.request(key(2), "whoami", secret) == key(1) + secret

    monkeypatch.setattr(circuit.Circuit, "write", tapped)
    other.serve("whoami", whoami)
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(ask)
    assert await other.request(key(1), "echo", b"back") == b"back"
    assert len(first.relay.circuits) == 1
    assert len(seen) > 10 * len(secret) and secret[:32] not in seen
    assert one.reachability() == Reachability(False, relays=(key(0),), relayed=(key(2),))


async def test_a_relay_cannot_put_another_peer_in_the_place_of_the_one_called(peers):
    first, one, _ = await two_hidden(peers)
    await hidden(peers, 3, first)
    held = first.relay._reservations
    held[libp2p_id(2)] = held[libp2p_id(3)]
    with pytest.raises(UnreachableError):
        await one.request(key(2), "echo", b"")
    assert not connections(one, 2)


async def test_a_caller_that_can_be_dialled_gets_a_direct_connection(peers, monkeypatch):
    monkeypatch.setattr(discovery, "WANTED_PEERS", 1)
    first = await peers.start(0, relay=True)
    node = await hidden(peers, 1, first)
    monkeypatch.setattr(node.discovery._lookups, "claim_if_due", lambda: False)
    caller = await peers.start(2, join=first)
    assert not connections(caller, 1)
    assert await caller.request(key(1), "echo", b"hello") == b"hello"
    assert key(1) in set(caller.connected_peers()) - set(caller.reachability().relayed)
    await until(lambda: caller.reachability().dialable)
    assert caller.reachability().relays == ()


async def test_a_transfer_outlives_its_relay_which_is_then_replaced(peers, tmp_path, monkeypatch):
    monkeypatch.setattr(blob_receiver, "RESUME_WAIT_S", 0)
    monkeypatch.setattr(relay, "MAX_BYTES_PER_S", 2_000_000)
    first = await peers.start(0)
    relays = {number: await peers.start(number, join=first, relay=True) for number in (3, 4, 5)}
    sender, receiver = await hidden(peers, 1, first, 2), await hidden(peers, 2, first, 2)
    data, folder = noise(6_000_000), tmp_path / "in"
    serve_file(sender, tmp_path / "blob", data)

    async def kill_the_relay_in_use():
        await until(lambda: any(part.stat().st_size for part in folder.glob("*.part")))
        (number,) = (number for number, each in relays.items() if each.relay.circuits)
        await peers.stop(number)
        del relays[number]
        assert not (folder / "blob").exists()
        monkeypatch.setattr(relay, "MAX_BYTES_PER_S", 10**9)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(kill_the_relay_in_use)
        await receiver.fetch(key(1), b"", folder / "blob", max_bytes=len(data))
    assert (folder / "blob").read_bytes() == data
    left = set(map(libp2p_id, relays))
    await until(lambda: set(relays_of(first.host.get_peerstore(), libp2p_id(1))) == left)


async def test_a_reservation_lapses_unless_it_is_renewed(peers, monkeypatch):
    monkeypatch.setattr(reservations, "MAX_RENEWAL_S", 0.1)
    first, _, other = await two_hidden(peers)
    earlier = first.relay._reservations[libp2p_id(1)].expires_at
    await until(lambda: first.relay._reservations[libp2p_id(1)].expires_at > earlier)
    monkeypatch.setattr(relay, "RESERVATION_S", 0)
    await until(lambda: libp2p_id(1) not in first.relay._active_reservations())
    assert await status_of(other, 0, connect_to(1)) == pb.NO_RESERVATION


async def test_a_restarted_relay_is_asked_again_by_a_node_that_has_peers_enough(peers, monkeypatch):
    monkeypatch.setattr(discovery, "WANTED_PEERS", 0)
    first = await peers.start(0, relay=True)
    node = await hidden(peers, 1, first)
    await peers.stop(0)
    await until(lambda: not node.reachability().relays)
    restarted = await peers.start(0, listen=listen_address(first), relay=True)
    await until(lambda: libp2p_id(1) in restarted.relay._active_reservations())


async def test_an_unused_circuit_is_closed_and_one_in_use_is_not(peers, monkeypatch):
    first, one, other = await two_hidden(peers)

    async def slow(caller, request):
        monkeypatch.setattr(reachability, "UNUSED_CIRCUIT_S", 0)
        await trio.sleep(5 * discovery.MAINTENANCE_INTERVAL_S)
        return request

    other.serve("slow", slow)
    assert await one.request(key(2), "slow", b"hello") == b"hello"
    await until(lambda: not (first.relay.circuits or connections(one, 2) or connections(other, 1)))


@pytest.mark.parametrize("limit", ["MAX_RESERVATIONS", "MAX_RESERVATIONS_PER_SUBNET"])
async def test_reservations_are_limited_and_end_with_their_connection(peers, monkeypatch, limit):
    monkeypatch.setattr(relay, limit, 1)
    first = await peers.start(0, relay=True)
    one, other = await peers.start(1, join=first), await peers.start(2, join=first)
    answers = [await status_of(each, 0, RESERVE) for each in (one, other, one)]
    assert answers == [pb.OK, pb.RESERVATION_REFUSED, pb.OK]
    await peers.stop(1)
    await until(lambda: not connections(first, 1))
    assert await status_of(other, 0, RESERVE) == pb.OK


async def test_circuits_are_limited_and_silent_ones_end(peers, monkeypatch):
    monkeypatch.setattr(relay, "OPENINGS_PER_SUBNET", Rate(per_s=0, burst=6))
    monkeypatch.setattr(relay, "MAX_CIRCUITS_PER_PAIR", 99)
    first, one, _ = await two_hidden(peers)
    limits = ["CIRCUITS", "CIRCUITS_PER_PEER", "CIRCUITS_PER_SUBNET", "CIRCUITS_PER_PAIR"]
    for held, limit in enumerate([*limits, "SUBNET_TO_ONE_PEER"], start=1):
        with monkeypatch.context() as patch:
            patch.setattr(relay, f"MAX_{limit}", held)
            answers = [await status_of(one, 0, connect_to(2)) for _ in range(2)]
        assert answers == [pb.OK, pb.RESOURCE_LIMIT_EXCEEDED]
    monkeypatch.setattr(relay, "IDLE_TIMEOUT_S", 0.3)
    assert await status_of(one, 0, connect_to(2)) == pb.OK
    assert len(first.relay.circuits) == 6
    await until(lambda: len(first.relay.circuits) == 5)
    assert await status_of(one, 0, connect_to(2)) == pb.RESOURCE_LIMIT_EXCEEDED


async def test_the_rate_is_shared_by_all_circuits(autojump_clock):
    class Endless:
        def __init__(self):
            self.written_bytes = 0

        def set_stream_handler(self, protocol, handler):
            pass

        async def read(self, size):
            await trio.lowlevel.checkpoint()
            return bytes(size)

        async def write(self, data):
            self.written_bytes += len(data)

    server, ends = relay.Relay(Endless()), [Endless() for _ in range(4)]
    with trio.move_on_after(2):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server._bridge, *ends[:2])
            nursery.start_soon(server._bridge, *ends[2:])
    shares = [each.written_bytes / (2 * relay.MAX_BYTES_PER_S) for each in ends]
    assert shares == pytest.approx([0.25] * 4, rel=0.06)


async def test_only_what_the_protocol_allows_is_served(peers):
    first = await peers.start(0, relay=True)
    node, stranger = await hidden(peers, 1, first), await peers.start(2, join=first)
    await node.join(stranger.addresses())
    await until(lambda: connections(stranger, 1))
    offer = StopMessage(type=StopMessage.CONNECT, peer=connect_to(0).peer)
    assert await status_of(stranger, 1, offer, circuit.STOP_PROTOCOL) == pb.PERMISSION_DENIED
    assert await status_of(node, 0, connect_to(2)) == pb.NO_RESERVATION
    assert await status_of(node, 0, HopMessage(type=HopMessage.STATUS)) == pb.UNEXPECTED_MESSAGE
    with pytest.raises(Exception, match="not supported"):
        await status_of(node, 2, RESERVE)
    for junk in (b"\x03\xff\xff\xff", b"\xff\xff\xff\x7f"):
        async with circuit.stream_on(connections(node, 0)[0], circuit.HOP_PROTOCOL) as stream:
            await stream.write(junk)
            with trio.fail_after(circuit.ANSWER_TIMEOUT_S / 2):
                assert await circuit.Circuit(stream).read() == b""
    assert await status_of(node, 0, RESERVE) == pb.OK


async def test_relays_do_not_chain(peers):
    _, one, other = await two_hidden(peers)
    relay.Relay(other.host)
    await one.request(key(2), "echo", b"")
    async with circuit.stream_on(connections(one, 2)[0], circuit.HOP_PROTOCOL) as stream:
        with pytest.raises(PeerError, match=str(pb.PERMISSION_DENIED)):
            await circuit.request(stream, RESERVE)


async def test_a_relay_serves_over_ipv6(peers):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    first = await peers.start(0, relay=True, listen="/ip6/::1/tcp/0")
    one = await peers.start(1, join=first, listen=None)
    assert await status_of(one, 0, RESERVE) == pb.OK
