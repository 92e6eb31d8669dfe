import pytest
import trio
from multiaddr import Multiaddr

from node.net import request_response, wire
from node.net.interface import MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, RefusedError, UnreachableError
from protocol.errors import LocalError, PeerError
from tests.node.net.peers import connection, hang, key, libp2p_id, noise, override_responses, until


def raising(error):
    async def handler(caller, request):
        raise error

    return handler


async def test_the_handler_learns_who_is_calling(peers):
    first, second = await peers.pair()

    async def who(caller, request):
        return caller

    first.serve("who", who)
    assert await second.request(key(0), "who", b"") == key(1)


@pytest.mark.parametrize("size", [0, 1, MAX_REQUEST_BYTES])
async def test_a_request_works_right_after_joining(peers, size):
    second = await peers.start(1, join=await peers.start(0))
    assert await second.request(key(0), "echo", noise(size)) == noise(size)


async def test_oversize_messages_are_not_sent(peers):
    first, second = await peers.pair()

    async def too_much(caller, request):
        return bytes(MAX_MESSAGE_BYTES + 1)

    first.serve("too much", too_much)
    with pytest.raises(LocalError, match="over the limit"):
        await second.request(key(0), "echo", bytes(MAX_REQUEST_BYTES + 1))
    with pytest.raises(RefusedError, match="internal error"):
        await second.request(key(0), "too much", b"")


async def test_an_oversize_request_is_not_read(peers, monkeypatch):
    _, second = await peers.pair()
    monkeypatch.setattr(request_response, "_check_size", lambda *_: None)
    with pytest.raises(UnreachableError):
        await second.request(key(0), "echo", bytes(MAX_REQUEST_BYTES + 1))


async def test_addresses_that_others_add_cannot_hide_a_peer(peers):
    first, second = await peers.pair()
    own = second.addresses()[0].partition("/p2p/")[0]
    await until(lambda: first.host.get_peerstore().get_peer_record(libp2p_id(1)))
    planted = [Multiaddr(f"/ip4/127.0.0.1/udp/{port}") for port in range(1, 16)]
    first.host.get_peerstore().add_addrs(libp2p_id(1), [*planted, Multiaddr(b"\xff\xff\x03")], 60)

    assert own in first.swarm._addresses_to_dial(libp2p_id(1))[:2]


async def test_oneself_and_strangers_are_unreachable(peers):
    first, _ = await peers.pair()
    with pytest.raises(UnreachableError, match="is this node"):
        await first.request(key(0), "echo", b"")
    with pytest.raises(UnreachableError, match="could not be found"):
        await first.request(key(9), "echo", b"")


@pytest.mark.parametrize(
    "error", [PeerError("no such task"), ExceptionGroup("", [RefusedError("no such task")])]
)
async def test_a_peer_error_is_a_refusal_with_its_reason(peers, error):
    first, second = await peers.pair()
    first.serve("no", raising(error))
    with pytest.raises(RefusedError, match=r"^no such task$"):
        await second.request(key(0), "no", b"")
    with pytest.raises(RefusedError, match="does not serve other"):
        await second.request(key(0), "other", b"")


async def test_other_errors_are_logged_and_not_leaked(peers, caplog):
    first, second = await peers.pair()
    first.serve("bug", raising(KeyError("secret")))
    with pytest.raises(RefusedError, match=r"^the peer had an internal error$"):
        await second.request(key(0), "bug", b"")
    assert "secret" in caplog.text


async def test_a_blank_refusal_still_says_something(peers):
    first, second = await peers.pair()
    first.serve("no", raising(PeerError("")))
    with pytest.raises(RefusedError, match="gave no reason"):
        await second.request(key(0), "no", b"")


async def test_a_refusal_is_cut_short_and_made_printable(peers):
    first, second = await peers.pair()

    async def refuse(channel, header):
        await channel.send_frames(wire.ResponseHeader(refusal="a\x1b[2J\n\u202eb" + "c" * 5000))

    override_responses(first, refuse)
    with pytest.raises(RefusedError) as refusal:
        await second.request(key(0), "echo", b"")
    assert str(refusal.value) == "a [2J  b".ljust(wire.MAX_REFUSAL_CHARACTERS, "c")


async def test_both_sides_give_up_on_a_slow_handler(peers, monkeypatch):
    first, second = await peers.pair()
    first.serve("hang", hang)
    with pytest.raises(UnreachableError, match=r"did not answer hang in 0\.05 s"):
        await second.request(key(0), "hang", b"", timeout_s=0.05)
    monkeypatch.setattr(wire, "HANDLER_TIMEOUT_S", 0.05)
    with pytest.raises(RefusedError, match="too long"):
        await second.request(key(0), "hang", b"")


MALFORMED = [b"\xff\xff\xff\xff", b"\0\0\0\1\xc1", b"\0\0\0\1\x80\0\x10\0\1", b"\0\0"]


@pytest.mark.parametrize("data", MALFORMED)
async def test_a_malformed_reply_is_a_peer_error(peers, data):
    first, second = await peers.pair()
    override_responses(first, lambda channel, header: channel.send(data))
    with pytest.raises(PeerError):
        await second.request(key(0), "echo", b"")


async def test_malformed_and_unfinished_requests_are_dropped(peers, monkeypatch):
    _, second = await peers.pair()
    with monkeypatch.context() as patch:
        patch.setattr(wire, "STALL_TIMEOUT_S", 0.2)
        errors = (UnreachableError, RefusedError, UnreachableError, UnreachableError)
        for data, error in zip(MALFORMED, errors, strict=True):
            stream = await second.host.new_stream(libp2p_id(0), [wire.PROTOCOL_ID])
            await stream.write(data)
            with pytest.raises(error):
                await wire.Channel(stream).receive_response_header()
    assert await second.request(key(0), "echo", b"fine") == b"fine"


async def test_many_requests_queue_and_leave_no_stream_open(peers, no_maintenance):
    first, second = await peers.pair()
    replies = []

    async def ask(number):
        replies.append(await second.request(key(0), "echo", b"%d" % number, timeout_s=60))
        with pytest.raises(RefusedError):
            await second.request(key(0), "other", b"", timeout_s=60)

    async with trio.open_nursery() as nursery:
        for number in range(150):
            nursery.start_soon(ask, number)
    assert sorted(map(int, replies)) == list(range(150))
    # Gossip keeps a stream open in each direction.
    await until(lambda: len(connection(first, 1).streams) == 2)
    await until(lambda: len(connection(second, 0).streams) == 2)
