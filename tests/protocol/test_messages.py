import pytest
from msgspec.structs import replace

from protocol.codec import Hash, TaggedRecord, Wei, decode, encode
from protocol.errors import PeerError
from protocol.ledger import Commitment
from protocol.messages import (
    Announcement,
    Bid,
    Envelope,
    Item,
    LaterVersionError,
    Report,
    Want,
    seal,
    unseal,
)
from protocol.votes import Ballot, Verdict
from tests.protocol.samples import NETWORK, SPEC, flipped, keys_of, later_versions, mutations

ALICE = keys_of("alice")
BID = Bid(b"t" * 32, 5 * 10**20)
SEALED = seal(BID, ALICE, NETWORK)


class Offer(TaggedRecord, frozen=True):
    """Has a bid's very encoding."""

    TAG = "Offer"

    task: Hash
    price_wei: Wei


def edited(**changes):
    return encode(replace(decode(SEALED, Envelope), **changes))


@pytest.mark.parametrize("message", [BID, Announcement(b"t" * 32, SPEC)], ids=type)
def test_a_message_arrives_with_its_signer(message):
    sealed = seal(message, ALICE, NETWORK)
    assert unseal(sealed, type(message), NETWORK) == (ALICE.peer_key, message)


def test_a_message_for_another_network_is_refused():
    with pytest.raises(PeerError, match="another network"):
        unseal(SEALED, Bid, bytes(32))


def test_a_message_cannot_be_readdressed_to_another_network():
    with pytest.raises(PeerError, match="signature"):
        unseal(edited(network=bytes(32)), Bid, bytes(32))


def test_a_message_of_another_kind_is_refused():
    with pytest.raises(PeerError, match="expected Offer, got 'Bid'"):
        unseal(SEALED, Offer, NETWORK)


def test_a_message_cannot_be_relabelled_as_another_kind():
    with pytest.raises(PeerError, match="signature"):
        unseal(edited(kind="Offer"), Offer, NETWORK)


def test_a_version_that_never_was_is_a_fault():
    with pytest.raises(PeerError, match="version 0") as caught:
        unseal(edited(version=0), Bid, NETWORK)
    assert not isinstance(caught.value, LaterVersionError)


@pytest.mark.parametrize("data", later_versions(SEALED))
def test_a_later_version_is_told_apart_whatever_its_fields(data):
    with pytest.raises(LaterVersionError, match="version 2 is later"):
        unseal(data, Bid, NETWORK)


def test_nesting_in_an_unknown_field_is_only_malformed():
    data = b"\x82\xa1x" + b"\x91" * 100_000 + b"\x00\xa7version\x01"
    with pytest.raises(PeerError, match="malformed Envelope"):
        unseal(data, Bid, NETWORK)


def test_a_message_cannot_be_put_in_another_senders_name():
    with pytest.raises(PeerError, match="signature"):
        unseal(edited(sender=keys_of("bob").peer_key), Bid, NETWORK)


def test_a_body_cannot_be_swapped():
    with pytest.raises(PeerError, match="signature"):
        unseal(edited(body=encode(replace(BID, price_wei=1))), Bid, NETWORK)


def test_a_signed_body_is_still_validated():
    with pytest.raises(PeerError, match="malformed Bid"):
        unseal(seal(Bid(b"short", 1), ALICE, NETWORK), Bid, NETWORK)


def test_any_damage_is_refused():
    flips = [flipped(SEALED, position) for position in range(len(SEALED))]
    for data in [*flips, *mutations(SEALED, 500)]:
        with pytest.raises(PeerError):
            unseal(data, Bid, NETWORK)


def test_a_wanted_group_stops_at_255():
    assert decode(encode(Want(bytes(32), Item.OPENING, 255)), Want).group == 255
    with pytest.raises(PeerError, match="group"):
        decode(encode(Want(bytes(32), Item.OPENING, 256)), Want)


def test_a_reports_detail_stops_at_400_characters():
    report = Report(
        bytes(32), 0, Commitment(bytes(32), bytes(32), 1), Ballot(Verdict.ACCEPTED, 0), "é" * 400
    )
    assert decode(encode(report), Report) == report
    with pytest.raises(PeerError, match="detail"):
        decode(encode(replace(report, detail="é" * 401)), Report)
