"""A seed file: 64 hex digits, or the same secret locked with a passphrase."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from unicodedata import normalize

import msgspec
from msgspec import Meta
from nacl.exceptions import CryptoError
from nacl.pwhash import argon2id
from nacl.secret import SecretBox

from node.store.passphrase import passphrase_for
from protocol.codec import Address, Record
from protocol.errors import LocalError, UserError
from protocol.identity import Keys

SEED_BYTES = 32
VERSION = 1
_MAX_FILE_BYTES = 4096
# Fixed by the version, so that a file cannot ask for more memory than a machine has.
_PASSES, _MEMORY_BYTES = 3, 256 * 2**20


class _Versioned(msgspec.Struct):
    version: int


class _Locked(Record, frozen=True):
    version: int
    address: Address  # In the clear, so that funding a node needs no passphrase.
    salt: Annotated[bytes, Meta(min_length=argon2id.SALTBYTES, max_length=argon2id.SALTBYTES)]
    box: bytes


@dataclass(frozen=True, repr=False)
class SeedFile:
    """A key file that has been read, and may still be locked with a passphrase."""

    path: Path
    content: bytes | _Locked

    @property
    def is_locked(self) -> bool:
        return isinstance(self.content, _Locked)

    @property
    def address(self) -> str:
        content = self.content
        return content.address if isinstance(content, _Locked) else Keys(content).address

    def to_bytes(self) -> bytes:
        if isinstance(self.content, _Locked):
            return msgspec.json.encode(self.content) + b"\n"
        return seed_text(self.content)

    def seed(self) -> bytes:
        """Return the secret, asking for the passphrase if there is one."""
        if not isinstance(self.content, _Locked):
            return self.content
        try:
            seed = _box(passphrase_for(self.path), self.content.salt).decrypt(self.content.box)
        except CryptoError:
            raise UserError(f"That is not the passphrase of {self.path}.") from None
        if len(seed) != SEED_BYTES or Keys(seed).address != self.address:
            raise UserError(f"{self.path} was changed: it names another address than its key's.")
        return seed


def seed_text(seed: bytes, passphrase: str | None = None) -> bytes:
    """Return the content of a key file, locked if a passphrase is given."""
    if passphrase is None:
        return seed.hex().encode() + b"\n"
    salt = secrets.token_bytes(argon2id.SALTBYTES)
    locked = _Locked(VERSION, Keys(seed).address, salt, bytes(_box(passphrase, salt).encrypt(seed)))
    return msgspec.json.encode(locked) + b"\n"


class DamagedSeedError(UserError):
    """A key file that holds neither a seed nor a locked one."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged: it should hold 64 hex digits, or a locked key. It is the only key "
            "to a node's funds, so bring back a good copy with `peertune key restore FILE`."
        )


def read_seed_file(path: Path) -> SeedFile:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise UserError(f"Cannot use {path}: {error.strerror}.") from error
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if not text.lstrip().startswith("{"):
            if len(seed := bytes.fromhex(text)) != SEED_BYTES:
                raise ValueError
            return SeedFile(path, seed)
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise UserError(f"{path} is a version {version} key file. Upgrade peertune.")
        return SeedFile(path, msgspec.json.decode(text, type=_Locked))
    except (ValueError, RecursionError):
        raise DamagedSeedError(path) from None


def _box(passphrase: str, salt: bytes) -> SecretBox:
    # Keyboards differ in how they compose an accent.
    password = normalize("NFKC", passphrase).encode(errors="surrogateescape")
    try:
        return SecretBox(argon2id.kdf(SecretBox.KEY_SIZE, password, salt, _PASSES, _MEMORY_BYTES))
    except CryptoError as error:  # It must not be taken for a wrong passphrase.
        raise LocalError("A passphrase needs 256 MiB of free memory. Free some.") from error
