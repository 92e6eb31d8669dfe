import pytest
from msgspec.structs import replace

from protocol.identity import Keys, is_signed, network_id
from tests.protocol.samples import NETWORK, flipped, keys_of

ALICE, BOB = keys_of("alice"), keys_of("bob")
IDENTITY = ALICE.identity(NETWORK)


def test_one_seed_always_gives_the_same_two_secrets():
    again = Keys(b"alice")
    assert (again.address, again.peer_key) == (ALICE.address, ALICE.peer_key)
    assert ALICE.peer_seed != ALICE.chain_secret


def test_an_identity_holds_on_its_own_network_only():
    assert IDENTITY.is_proven(NETWORK)
    assert not IDENTITY.is_proven(bytes(32))


def test_an_address_cannot_claim_another_nodes_peer_key():
    thief = Keys(b"bob")
    thief.peer_key = ALICE.peer_key
    assert not thief.identity(NETWORK).is_proven(NETWORK)


def test_a_peer_key_cannot_claim_another_nodes_address():
    thief = Keys(b"bob")
    thief.address = ALICE.address
    assert not thief.identity(NETWORK).is_proven(NETWORK)


def test_an_address_has_one_spelling():
    assert not replace(IDENTITY, address=ALICE.address.lower()).is_proven(NETWORK)


def test_a_proof_with_any_byte_changed_fails():
    for position in range(len(IDENTITY.proof)):
        proof = flipped(IDENTITY.proof, position, 0x81)
        assert not replace(IDENTITY, proof=proof).is_proven(NETWORK)


@pytest.mark.parametrize("size", [0, 63, 64, 128, 130])
def test_a_proof_of_the_wrong_length_fails(size):
    assert not replace(IDENTITY, proof=(IDENTITY.proof + b"\0")[:size]).is_proven(NETWORK)


@pytest.mark.parametrize("fill", [b"\x00", b"\x01", b"\xff"])
@pytest.mark.parametrize("parity", [b"\x00", b"\x01", b"\x1b"])
def test_a_chain_signature_outside_the_curve_fails(fill, parity):
    proof = IDENTITY.proof[:64] + fill * 64 + parity
    assert not replace(IDENTITY, proof=proof).is_proven(NETWORK)


def test_the_neutral_point_cannot_sign_for_everything():
    neutral = b"\1" + bytes(31)
    assert not is_signed(neutral, b"anything", neutral + bytes(32))


def test_a_network_is_its_chain_its_market_and_its_block():
    ids = {
        network_id(1, ALICE.address, bytes(32)),
        network_id(2, ALICE.address, bytes(32)),
        network_id(1, BOB.address, bytes(32)),
        network_id(1, ALICE.address, b"\1" * 32),
    }
    assert len(ids) == 4
