"""Each of these fails if the patch that it names is taken out."""

import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import trio
import trio.testing
from libp2p.kad_dht.common import PROTOCOL_ID as DHT_PROTOCOL
from libp2p.network.stream.exceptions import StreamEOF, StreamReset
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11 as GOSSIP_PROTOCOL
from libp2p.pubsub.pb import rpc_pb2
from libp2p.stream_muxer.yamux import yamux
from libp2p.utils.varint import encode_varint_prefixed
from multiaddr import Multiaddr

from node.net import libp2p_patches
from node.net.interface import GossipVerdict, UnreachableError
from tests.node.net.peers import (
    TIMEOUT_S,
    connection,
    hang,
    inbox,
    key,
    libp2p_id,
    listen_address,
    noise,
    port_of,
    until,
    until_meshed,
)

pytestmark = pytest.mark.usefixtures("no_maintenance")


@pytest.fixture
def mock_clock():
    """Real time, which a test can also skip through."""
    return trio.testing.MockClock(rate=1)


async def stream_pair(first, second):
    """Both ends of a stream that peer 1 opens to peer 0."""
    accepted = []

    async def hold(stream):
        accepted.append(stream)
        await trio.sleep_forever()

    first.host.set_stream_handler("/test", hold)
    opened = await second.host.new_stream(libp2p_id(0), ["/test"])
    await until(lambda: accepted)
    return accepted[0], opened


async def gossiping_pair(peers):
    """Peer 0, peer 1, and what peer 1 receives."""
    first, second = await peers.pair()
    await inbox(first)
    received = await inbox(second)
    await until_meshed(first, 1)
    return first, second, received


def stop_writing(muxed):
    muxed.secured_conn.write = hang


def test_libp2p_leaves_the_terminal_and_the_root_logger_alone():
    code = """
import logging, trio
from node.net.host import open_network

async def main():
    async with (
        open_network(b"a" * 32, ["/ip4/127.0.0.1/tcp/0"]) as first,
        open_network(b"b" * 32, []) as second,
    ):
        await second.join(first.addresses())
        logging.getLogger("libp2p.pubsub").error("noise")

trio.run(main)
print(logging.root.handlers)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")


class TestYamux:
    async def test_a_writer_waits_for_a_paused_reader(self, peers, mock_clock, nursery):
        reader, writer = await stream_pair(*await peers.pair())
        data, received = noise(1_000_000), b""
        nursery.start_soon(writer.write, data)
        await until(lambda: writer.muxed_stream.send_window == 0)
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(6)
        await trio.testing.wait_all_tasks_blocked()
        while len(received) < len(data):
            received += await reader.read(len(data))
        assert received == data

    async def test_small_reads_send_no_window_updates(self, peers):
        reader, writer = await stream_pair(*await peers.pair())
        await writer.write(bytes(100))
        window = writer.muxed_stream.send_window
        for _ in range(100):
            await reader.read(1)
        await reader.write(b"!")
        await writer.read(1)
        assert writer.muxed_stream.send_window == window

    async def test_a_cancelled_task_can_close_its_stream(self, peers):
        reader, writer = await stream_pair(*await peers.pair())
        with trio.CancelScope() as scope:
            scope.cancel()
            await writer.close()
        with trio.fail_after(TIMEOUT_S), pytest.raises(StreamEOF):
            await reader.read(1)

    async def test_a_reset_frees_unread_bytes(self, peers):
        reader, writer = await stream_pair(*await peers.pair())
        await writer.write(bytes(1000))
        await reader.read(1)
        await reader.reset()
        assert not reader.muxed_conn.stream_buffers.get(reader.muxed_stream.stream_id)

    async def test_a_stopped_node_closes_the_sockets_that_it_dialled(self, peers):
        first, _second = await peers.pair()
        await peers.stop(1)
        await until(lambda: not first.connected_peers())

    async def test_cancelling_a_write_spares_the_connection(self, peers):
        first, second = await peers.pair()
        muxed = connection(second, 0)
        for steps in range(20):
            _, writer = await stream_pair(first, second)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(writer.write, bytes(200_000))
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        assert await second.request(key(0), "echo", b"fine") == b"fine"
        assert connection(second, 0) is muxed

    async def test_a_peer_that_never_reads_our_replies_is_dropped(self, peers, monkeypatch):
        monkeypatch.setattr(libp2p_patches, "MAX_UNSENT_BYTES", 10_000)
        first, second = await peers.pair()
        stop_writing(connection(first, 1))
        ping = libp2p_patches._frame_header(yamux.TYPE_PING, yamux.FLAG_SYN, 0, 0)
        await connection(second, 0)._write_frame(ping * 2000)
        await until(lambda: not first.connected_peers())

    async def test_a_peer_that_ignores_its_window_is_dropped(self, peers, monkeypatch):
        monkeypatch.setattr(libp2p_patches, "MAX_UNREAD_BYTES", 500_000)
        first, second = await peers.pair()
        _, writer = await stream_pair(first, second)
        writer.muxed_stream.send_window = 10**9
        with suppress(StreamReset):
            await writer.write(bytes(1_000_000))
        await until(lambda: not first.connected_peers())

    async def test_a_frozen_peer_is_dropped(self, peers, mock_clock):
        first, second = await peers.pair()
        muxed = connection(first, 1)
        for _ in range(libp2p_patches.MAX_MISSED_PINGS + 1):
            await first.request(key(1), "echo", b"")
            mock_clock.jump(libp2p_patches.PING_INTERVAL_S)
            await trio.lowlevel.checkpoint()
        await first.request(key(1), "echo", b"")
        assert not muxed.is_closed
        frozen = connection(second, 0)
        stop_writing(frozen)
        for _ in range(libp2p_patches.MAX_MISSED_PINGS + 2):
            mock_clock.jump(libp2p_patches.PING_INTERVAL_S)
            await trio.testing.wait_all_tasks_blocked()
        await until(lambda: muxed.is_closed)


class TestSwarm:
    async def test_connections_that_ended_do_not_count_against_the_limit(self, peers):
        first = await peers.start(0)
        first.swarm._inbound_limiter.total_tokens = 2  # The limit that `listen` would apply.
        for number in range(1, 5):
            await peers.start(number, join=first)
            await peers.stop(number)

    async def test_a_failed_handshake_closes_only_its_socket(self, peers):
        first = await peers.start(0)
        async with await trio.open_tcp_stream("127.0.0.1", port_of(first)) as socket:
            await socket.send_all(b"\x06hello\n")
            async for _ in socket:
                pass
        await peers.start(1, join=first)

    async def test_a_peer_is_dialled_again_right_after_a_failure(self, peers):
        first, second = await peers.pair()
        await peers.stop(0)
        with pytest.raises(UnreachableError):
            await second.request(key(0), "echo", b"")
        await peers.start(0, listen=listen_address(first))
        assert await second.request(key(0), "echo", b"back") == b"back"

    async def test_a_silent_address_does_not_hide_a_good_one(self, peers, monkeypatch):
        monkeypatch.setattr(libp2p_patches, "DIAL_STAGGER_S", 0.05)
        first, second = await peers.start(0), await peers.start(1)
        silent = [(await trio.open_tcp_listeners(0, host="127.0.0.1"))[0] for _ in range(2)]
        before, after = (f"/ip4/127.0.0.1/tcp/{each.socket.getsockname()[1]}" for each in silent)
        addresses = [Multiaddr(text) for text in (before, listen_address(first), after)]
        second.swarm.peerstore.add_addrs(libp2p_id(0), addresses)
        async with silent[0], silent[1]:
            assert await second.request(key(0), "echo", b"found") == b"found"

    async def test_libp2p_dials_nobody_by_itself(self, peers):
        first, second = await peers.start(0), await peers.start(1)
        second.swarm.peerstore.add_addrs(libp2p_id(0), [Multiaddr(listen_address(first))])
        dialled = []
        second.swarm.dial_peer = dialled.append
        await second.swarm.auto_connector.maybe_connect()
        await trio.testing.wait_all_tasks_blocked()
        assert dialled == []


class TestHost:
    async def test_no_task_outlives_the_node(self, peers, monkeypatch):
        detached = []
        monkeypatch.setattr(trio.lowlevel, "spawn_system_task", detached.append)
        await peers.pair()
        assert detached == []

    async def test_a_malformed_gossip_rpc_costs_only_its_stream(self, peers):
        _, second = await peers.pair()
        muxed = connection(second, 0)
        stream = await second.host.new_stream(libp2p_id(0), [GOSSIP_PROTOCOL])
        await stream.write(encode_varint_prefixed(b"\xff\xff\xff"))
        with trio.fail_after(TIMEOUT_S), pytest.raises((StreamReset, StreamEOF)):
            await stream.read(1)
        assert await second.request(key(0), "echo", b"fine") == b"fine"
        assert connection(second, 0) is muxed

    async def test_inbound_streams_are_bounded_for_each_peer(self, peers, monkeypatch):
        first, second = await peers.pair()
        third = await peers.start(2, join=first)
        for _ in range(6):
            await stream_pair(first, second)
        monkeypatch.setattr(libp2p_patches, "MAX_INBOUND_STREAMS_PER_PEER", 6)
        with pytest.raises(UnreachableError, match="would not open a stream"):
            await second.request(key(0), "echo", b"")
        assert await third.request(key(0), "echo", b"fine") == b"fine"


class TestDHT:
    async def test_a_silent_stream_is_reset(self, peers, monkeypatch):
        _, second = await peers.pair()
        monkeypatch.setattr(libp2p_patches, "DHT_STREAM_TIMEOUT_S", 0.05)
        stream = await second.host.new_stream(libp2p_id(0), [DHT_PROTOCOL])
        with trio.fail_after(TIMEOUT_S), pytest.raises((StreamReset, StreamEOF)):
            await stream.read(1)

    async def test_a_newcomer_enters_the_routing_table(self, peers):
        first, second = await peers.start(0), await peers.start(1)
        # A gossip greeting would give the address away first.
        first.host.remove_stream_handler(GOSSIP_PROTOCOL)
        await second.join(first.addresses())
        await until(lambda: first.discovery._dht.routing_table.peer_in_table(libp2p_id(1)))


class TestRouter:
    @pytest.fixture
    async def router(self, peers):
        """A router that believes ten peers to be subscribed, with nobody in its mesh."""
        network = await peers.start(0)
        await inbox(network)
        others = {libp2p_id(number) for number in range(1, 11)}
        network.gossip.pubsub.peer_topics["news"] = others
        network.gossip.router.peer_protocol = dict.fromkeys(others, GOSSIP_PROTOCOL)
        return network.gossip.router

    async def test_a_full_mesh_is_left_alone(self, router):
        router.mesh_heartbeat()
        assert len(router.mesh["news"]) == router.degree
        assert router.mesh_heartbeat() == ({}, {})

    async def test_each_peer_gets_only_its_own_grafts_and_prunes(self, router):
        one, two = libp2p_id(1), libp2p_id(2)
        sent = []

        def record(peer, rpc, priority):
            sent.extend((peer, each.topicID) for each in [*rpc.control.graft, *rpc.control.prune])

        router.send_rpc = record
        await router._emit_control_msgs({one: ["a"], two: ["b"]}, {one: ["c"]}, {})
        assert [topic for peer, topic in sent if peer == two] == ["b"]

    async def test_our_own_messages_go_to_every_subscriber(self, router):
        own = libp2p_id(0)
        assert len(set(router._get_peers_to_send(["news"], own, own))) == 10


class TestPubsub:
    async def test_a_malformed_key_is_survived(self, peers):
        first, _, received = await gossiping_pair(peers)
        message = rpc_pb2.Message(
            from_id=b"nobody", seqno=b"1", topicIDs=["news"], signature=b"x", key=b"\xff\xff"
        )
        first.gossip.router.send_rpc(libp2p_id(1), rpc_pb2.RPC(publish=[message]))
        await first.publish("news", b"fine")
        await until(lambda: received == [b"fine"])

    async def test_a_restarted_publisher_is_received(self, peers):
        first, second, received = await gossiping_pair(peers)
        for _ in range(30):
            await first.publish("news", b"before")
        await until(lambda: len(received) == 30)
        await peers.stop(0)
        await (await peers.start(0, join=second)).publish("news", b"after")
        await until(lambda: b"after" in received)

    async def test_no_thread_outlives_the_node(self, peers):
        before = set(threading.enumerate())
        await peers.start(0)
        await peers.stop(0)
        assert not [each for each in set(threading.enumerate()) - before if "cleanup" in each.name]

    async def test_copies_are_not_validated_while_the_first_is(self, peers):
        first, second, _ = await gossiping_pair(peers)
        validated = []

        async def slow(data):
            validated.append(data)
            await trio.sleep_forever()

        await second.subscribe("news", slow)
        await first.publish("news", b"twice")
        copy = rpc_pb2.RPC(publish=first.gossip.router.mcache.msgs.values())
        first.gossip.router.send_rpc(libp2p_id(1), copy)
        await until(lambda: validated)
        await first.publish("news", b"last")
        await until(lambda: b"last" in validated)
        assert validated == [b"twice", b"last"]

    async def test_a_publisher_does_not_validate_its_own_messages(self, peers):
        first, second = await peers.pair()
        own, received = await inbox(first, verdict=GossipVerdict.REJECT), await inbox(second)
        await first.publish("news", b"mine")
        await until(lambda: received)
        assert own == []

    async def test_messages_carry_no_signed_record(self, peers):
        first, second, received = await gossiping_pair(peers)
        await until_meshed(second, 0)
        records = []
        second.swarm.peerstore.consume_peer_record = lambda *record: records.append(record) or True
        for _ in range(10):
            await first.publish("news", b"")
        await until(lambda: len(received) == 10)
        assert len(records) < 10

    async def test_a_burst_is_delivered(self, peers):
        first, _, received = await gossiping_pair(peers)
        async with trio.open_nursery() as nursery:
            for number in range(100):
                nursery.start_soon(first.publish, "news", b"%d" % number)
        await until(lambda: len(received) == 100)

    async def test_a_failed_negotiation_is_tried_again(self, peers):
        first, second = await peers.start(0), await peers.start(1)
        received = await inbox(first)
        first.host.remove_stream_handler(GOSSIP_PROTOCOL)
        attempts = []
        new_stream = second.host.new_stream

        async def spy(peer, protocols):
            try:
                return await new_stream(peer, protocols)
            finally:
                attempts.extend(protocols)

        second.host.new_stream = spy
        await second.join(first.addresses())
        await until(lambda: GOSSIP_PROTOCOL in attempts)
        first.host.set_stream_handler(GOSSIP_PROTOCOL, first.gossip.validator.handle_stream)
        await second.publish("news", b"at last")
        await until(lambda: received)

    async def test_a_topic_joined_during_the_greeting_is_announced(self, peers):
        first, second = await peers.start(0), await peers.start(1)
        pubsub = second.gossip.pubsub
        greetings = [pubsub.get_hello_packet()]
        current = pubsub.get_hello_packet
        pubsub.get_hello_packet = lambda: greetings.pop() if greetings else current()
        await inbox(second)
        await second.join(first.addresses())
        await until(lambda: "news" in first.gossip.pubsub.peer_topics)

    async def test_gossip_moves_to_a_second_connection(self, peers):
        first, second, received = await gossiping_pair(peers)
        await until_meshed(second, 0)
        old = connection(second, 0)
        await second.swarm.dial_addr(Multiaddr(listen_address(first)), libp2p_id(0))
        await until(lambda: len(first.swarm.get_connections()) == 2)
        first.gossip.router.send_rpc = second.gossip.router.send_rpc = lambda *_, **__: None
        await old.close()
        streams = second.gossip.pubsub.peers
        await until(lambda: streams and streams[libp2p_id(0)].muxed_conn is not old)
        del first.gossip.router.send_rpc, second.gossip.router.send_rpc
        await first.publish("news", b"moved")
        await until(lambda: received)

    async def test_subscriptions_outlive_a_lost_stream(self, peers):
        first, _, received = await gossiping_pair(peers)
        lost = first.gossip.pubsub.peers[libp2p_id(1)]
        await lost.reset()
        await first.publish("news", b"kept")
        await until(lambda: first.gossip.pubsub.peers.get(libp2p_id(1)) not in (None, lost))
        await until(lambda: received)
        assert libp2p_id(1) in first.gossip.pubsub.peer_topics["news"]
