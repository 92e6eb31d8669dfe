import pytest
import trio

from node.net.addresses import dialable_addresses
from node.net.host import open_network
from node.net.interface import UnreachableError
from node.net.peer_id import peer_key_of
from protocol.errors import UserError
from tests.node.net.peers import LOOPBACK, key, listen_address, port_of, seed, until


async def test_the_address_names_the_key_of_the_seed(peers):
    (address,) = (await peers.start(7)).addresses()
    assert peer_key_of(address) == key(7)
    assert address.startswith("/ip4/127.0.0.1/tcp/")


def test_a_wildcard_is_not_given_out_as_an_address():
    addresses = [str(address) for address in dialable_addresses("0.0.0.0", 4001)]
    assert "/ip4/127.0.0.1/tcp/4001" in addresses
    assert "/ip4/0.0.0.0/tcp/4001" not in addresses


@pytest.mark.parametrize(
    "address",
    ["", "4001", "/ip4/127.0.0.1", "/ip4/127.0.0.1/udp/1", "/ip4/127.0.0.1/tcp/70000", "/ip4/x"],
)
async def test_a_bad_listen_address_is_a_user_error(address):
    with pytest.raises(UserError, match="Cannot listen on"):
        async with open_network(seed(0), [address]):
            pass


async def test_a_taken_port_is_a_user_error(peers):
    taken = listen_address(await peers.start(0))
    with pytest.raises(UserError, match="in use"):
        async with open_network(seed(1), [taken]):
            pass


async def test_an_error_in_the_block_comes_out_ungrouped():
    with pytest.raises(UserError, match="mine"):
        async with open_network(seed(0), [LOOPBACK]):
            raise UserError("mine")


async def test_a_node_that_does_not_listen_can_still_be_asked(peers):
    first = await peers.start(0)
    second = await peers.start(1, join=first, listen=None)
    assert second.addresses() == []
    assert await first.request(key(1), "echo", b"hello") == b"hello"


async def test_cancelling_stops_handlers_and_frees_the_port(peers):
    first, second = await peers.pair()
    handler_states = []

    async def hang(caller, request):
        handler_states.append("started")
        try:
            await trio.sleep_forever()
        finally:
            handler_states.append("stopped")

    async def ask():
        with pytest.raises(UnreachableError, match="hung up"):
            await second.request(key(0), "hang", b"")

    first.serve("hang", hang)
    async with trio.open_nursery() as asking:
        asking.start_soon(ask)
        await until(lambda: handler_states)
        await peers.stop(0)
    assert handler_states == ["started", "stopped"]
    await peers.start(2, listen=listen_address(first))


@pytest.mark.parametrize(
    ("security", "accepted"),
    [("/noise", True), ("/plaintext/2.0.0", False), ("/secio/1.0.0", False), ("/tls/1.0.0", False)],
)
async def test_only_noise_is_negotiated(peers, security, accepted):
    def line(text):
        return bytes([len(text) + 1]) + text.encode() + b"\n"

    greeting = line("/multistream/1.0.0")
    async with await trio.open_tcp_stream("127.0.0.1", port_of(await peers.start(0))) as socket:
        await socket.send_all(greeting + line(security))
        received_bytes = b""
        while received_bytes.count(b"\n") < 2:
            received_bytes += await socket.receive_some()
    assert received_bytes == greeting + line(security if accepted else "na")
