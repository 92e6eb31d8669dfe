import pytest

from node.net.peer_id import peer_id
from node.peer.lookup import find_peer, parse_address
from protocol.errors import UserError
from protocol.money import short_address
from tests.node.markets import address, state_with
from tests.protocol.samples import keys_of

ADDRESS = address("one")
PEER_ID = peer_id(keys_of("one").peer_key)


@pytest.mark.parametrize(
    "name",
    [
        ADDRESS,
        ADDRESS.lower(),
        ADDRESS[:8],
        short_address(ADDRESS),
        PEER_ID,
        f"/ip4/127.0.0.1/p2p/{PEER_ID}",
    ],
)
def test_a_peer_is_found_by_any_name_that_commands_print(name):
    assert find_peer(state_with("one", "two"), name) == ADDRESS


@pytest.mark.parametrize("name", ["", "0x", "alice", address("two"), "0x12345678", "0x" + "g" * 40])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(UserError):
        find_peer(state_with("one"), name)


def test_a_mistyped_address_is_caught_by_its_checksum():
    typo = ADDRESS[:-1] + ("0" if ADDRESS[-1] != "0" else "1")
    with pytest.raises(UserError, match="mistyped"):
        parse_address(typo)


def test_a_refusal_quotes_only_the_start_of_a_long_name():
    with pytest.raises(UserError, match=r"^'x{200}' is not an address"):
        parse_address("x" * 5000)
