"""Encryption for the secrets that a replay needs, so that only the job's own rows open them.

Result folders are shared. The key of the rows' salts would let anyone test guesses at the rows
against their public hash, and the steps' roots would do the same for one batch at a time. So that
key is wrapped under all of the rows together, through Argon2id, and encrypts the rest.
"""

from typing import Annotated

from msgspec import Meta
from nacl.exceptions import CryptoError
from nacl.pwhash import argon2id
from nacl.secret import SecretBox

from protocol.codec import Record
from protocol.errors import LocalError
from protocol.hashing import digest

MEMORY_MIB = 256
BOX_OVERHEAD_BYTES = SecretBox.NONCE_SIZE + SecretBox.MACBYTES
_PASSES = 3
_BOX_BYTES = BOX_OVERHEAD_BYTES + 32


class WrappedKey(Record, frozen=True):
    """The key of a job's salts, encrypted under the digest of its rows."""

    memory_mib: Annotated[int, Meta(ge=1, le=1024)]
    salt: Annotated[bytes, Meta(min_length=argon2id.SALTBYTES, max_length=argon2id.SALTBYTES)]
    box: Annotated[bytes, Meta(min_length=_BOX_BYTES, max_length=_BOX_BYTES)]


def wrap_key(salt_key: bytes, rows_digest: bytes) -> WrappedKey:
    salt = digest("wrapping salt", salt_key)[: argon2id.SALTBYTES]
    return WrappedKey(MEMORY_MIB, salt, encrypt(_stretch(rows_digest, salt, MEMORY_MIB), salt_key))


def unwrap_key(wrapped: WrappedKey, rows_digest: bytes) -> bytes | None:
    """Return the key of the salts, or None if these are other rows."""
    return decrypt(_stretch(rows_digest, wrapped.salt, wrapped.memory_mib), wrapped.box)


def encrypt(key: bytes, data: bytes) -> bytes:
    """Encrypt `data`. The nonce follows from it, so a result that is written again is the same."""
    nonce = digest("replay nonce", key, data)[: SecretBox.NONCE_SIZE]
    return bytes(SecretBox(digest("replay key", key)).encrypt(data, nonce))


def decrypt(key: bytes, box: bytes) -> bytes | None:
    """Undo `encrypt`. Return None if the key is another, or the box is damaged."""
    try:
        return SecretBox(digest("replay key", key)).decrypt(box)
    except CryptoError:
        return None


def _stretch(rows_digest: bytes, salt: bytes, memory_mib: int) -> bytes:
    try:
        return argon2id.kdf(SecretBox.KEY_SIZE, rows_digest, salt, _PASSES, memory_mib * 2**20)
    except CryptoError as error:
        raise LocalError(
            f"Deriving the rows' key needs {memory_mib} MiB of free memory."
        ) from error
