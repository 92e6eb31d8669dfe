"""A node's two keys, one for peers and one for the chain, and the proof that links them."""

from eth_keys.datatypes import PrivateKey, Signature
from eth_keys.exceptions import BadSignature
from eth_utils.exceptions import ValidationError
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from protocol.codec import Address, PeerKey, Record
from protocol.hashing import digest

_PROOF_BYTES = 64 + 65


class Identity(Record, frozen=True):
    """A chain address and a peer key, with a proof that one node holds both."""

    address: Address
    peer_key: PeerKey
    proof: bytes  # An Ed25519 signature, then a secp256k1 one, both over the pair of keys.

    def is_proven(self, network_id: bytes) -> bool:
        # Anyone can register any bytes as a proof, and every node reads them.
        if len(self.proof) != _PROOF_BYTES:
            return False
        statement = _statement(network_id, self.address, self.peer_key)
        try:
            signer = Signature(self.proof[64:]).recover_public_key_from_msg_hash(statement)
        except (BadSignature, ValidationError):
            return False
        return signer.to_checksum_address() == self.address and is_signed(
            self.peer_key, statement, self.proof[:64]
        )


class Keys:
    """A node's private keys, both derived from one seed."""

    def __init__(self, seed: bytes) -> None:
        self.peer_seed = digest("peer key", seed)
        self.chain_secret = digest("chain key", seed)
        self._signing_key = SigningKey(self.peer_seed)
        self.peer_key = bytes(self._signing_key.verify_key)
        self.address: str = PrivateKey(self.chain_secret).public_key.to_checksum_address()

    def sign(self, statement: bytes) -> bytes:
        return self._signing_key.sign(statement).signature

    def identity(self, network_id: bytes) -> Identity:
        statement = _statement(network_id, self.address, self.peer_key)
        chain_signature = PrivateKey(self.chain_secret).sign_msg_hash(statement).to_bytes()
        return Identity(self.address, self.peer_key, self.sign(statement) + chain_signature)


def network_id(chain_id: int, market: str, deploy_block_hash: bytes) -> bytes:
    """Return the id that is part of everything signed on a network.

    The block hash tells apart chains that share a chain id.
    """
    return digest("network", chain_id, bytes.fromhex(market[2:]), deploy_block_hash)


def is_signed(peer_key: bytes, statement: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(peer_key).verify(statement, signature)
    except CryptoError:
        return False
    return True


def _statement(network_id: bytes, address: str, peer_key: bytes) -> bytes:
    return digest("identity", network_id, bytes.fromhex(address[2:]), peer_key)
