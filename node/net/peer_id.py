"""Conversion between a peer's key and its peer ID, without the cost of importing libp2p."""

from protocol.errors import UserError, excerpt

# An identity multihash of the protobuf `PublicKey{type: Ed25519, data: the next 32 bytes}`.
ED25519_PREFIX = bytes.fromhex("002408011220")
_KEY_BYTES = 32
_ID_CHARACTERS = 52
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"


def peer_id(peer_key: bytes) -> str:
    """Return the 12D3Koo… text that names an Ed25519 public key."""
    if len(peer_key) != _KEY_BYTES:
        raise ValueError(f"a peer key has {_KEY_BYTES} bytes, not {len(peer_key)}")
    number = int.from_bytes(ED25519_PREFIX + peer_key)
    return "".join(_BASE58[number // 58**place % 58] for place in reversed(range(_ID_CHARACTERS)))


def peer_key_of(multiaddr_or_id: str) -> bytes:
    """Return the key of a peer ID, or of a multiaddr that ends in one. Raises `UserError`."""
    text = multiaddr_or_id.rpartition("/p2p/")[2]
    if len(text) == _ID_CHARACTERS and all(character in _BASE58 for character in text):
        number = sum(_BASE58.index(digit) * 58**place for place, digit in enumerate(reversed(text)))
        key: bytes = (number % 256**_KEY_BYTES).to_bytes(_KEY_BYTES)
        if peer_id(key) == text:
            return key
    raise UserError(
        f"{excerpt(multiaddr_or_id)!r} does not name a peer. "
        "Give an ID such as 12D3Koo…, or an address that ends in /p2p/12D3Koo…."
    )
