import subprocess
import sys

import pytest
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.peer.id import ID

from node.net.addresses import parse_listen_address, parse_peer_address
from node.net.peer_id import peer_id, peer_key_of
from protocol.errors import UserError
from tests.node.net.peers import key, seed


@pytest.mark.parametrize("number", range(4))
def test_agrees_with_libp2p(number):
    assert peer_id(key(number)) == str(ID.from_pubkey(create_new_key_pair(seed(number)).public_key))


@pytest.mark.parametrize("peer_key", [bytes(32), b"\xff" * 32, key(0)])
def test_round_trip(peer_key):
    assert peer_key_of(peer_id(peer_key)) == peer_key
    assert peer_key_of(f"/ip4/127.0.0.1/tcp/1/p2p/{peer_id(peer_key)}") == peer_key


@pytest.mark.parametrize(
    "text", ["", "/ip4/127.0.0.1/tcp/1", "z" * 52, "0" * 52, "Qm" + "a" * 44, peer_id(key(0))[:-1]]
)
def test_other_text_is_a_user_error(text):
    with pytest.raises(UserError, match="does not name a peer"):
        peer_key_of(text)


def test_does_not_import_libp2p():
    code = "import sys, node.net.peer_id; sys.exit('libp2p' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("parse", [peer_key_of, parse_peer_address, parse_listen_address])
def test_a_refusal_quotes_only_the_start_of_a_long_text(parse):
    with pytest.raises(UserError, match=r"'x{200}'"):
        parse("x" * 5000)
