"""A node's home folder, and what lives where in it."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from node.common.files import write_atomically
from node.store.seed import SEED_BYTES, DamagedSeedError, SeedFile, read_seed_file, seed_text
from protocol.errors import UserError

VERSION = 1


class Home:
    """The folder in which a node keeps its key, its jobs and its database."""

    def __init__(self, path: Path) -> None:
        try:
            self.path = path.expanduser().resolve()
        except RuntimeError as error:
            raise UserError(f"Cannot use {path} as a home: {error}") from error
        self.seed_file = self.path / "seed"
        self.network_file = self.path / "network.toml"
        self.database_file = self.path / "state.sqlite"
        self.blobs = self.path / "blobs"
        self.jobs = self.path / "jobs"
        self.uploads = self.path / "uploads"
        self.runtime_file = self.path / "running.json"
        self.api_token_file = self.path / "api.token"
        self.worker_log = self.path / "worker.log"
        self._version_file = self.path / "home.json"

    def job_folder(self, job_id: str) -> Path:
        return self.jobs / job_id

    def seed(self) -> bytes:
        """Return the secret behind the node's keys, asking for its passphrase if it has one."""
        return self.key().seed()

    def key(self) -> SeedFile:
        """Return the key file. A new home is given one, but a home that lost its own never is."""
        self._create()
        if self._address() is None:
            with self._key_lock():
                if not os.path.lexists(self.seed_file):
                    write_atomically(self.seed_file, seed_text(secrets.token_bytes(SEED_BYTES)))
                self._write_address(read_seed_file(self.seed_file).address)
        return self.existing_key()

    def existing_key(self) -> SeedFile:
        """Return the key file, and never make one."""
        address = self._address()
        if os.path.lexists(self.seed_file):
            return read_seed_file(self.seed_file)
        if address is None:
            raise UserError(f"{self.path} has no key yet. `peertune wallet address` makes one.")
        raise UserError(
            f"{self.seed_file}, the key of {address}, is missing. Bring it back with "
            "`peertune key restore FILE`, or start afresh in another --home."
        )

    def restore_key(self, backup: SeedFile) -> None:
        """Put a backup in place of a missing or damaged key. Refuses the key of another address."""
        backup.seed()  # A backup that cannot be opened must not replace anything.
        self._create()
        with self._key_lock():
            owner, is_damaged = self._address(), False
            if os.path.lexists(self.seed_file):
                try:
                    owner = read_seed_file(self.seed_file).address
                except DamagedSeedError:
                    is_damaged = True
            if owner not in (None, backup.address):
                raise UserError(
                    f"{self.path} belongs to the key of {owner}, which would be lost. Restore "
                    "into a new --home."
                )
            if is_damaged:
                self.seed_file.rename(self.path / f"seed.damaged-{secrets.token_hex(4)}")
            write_atomically(self.seed_file.resolve(), backup.to_bytes())
            self._write_address(backup.address)

    def set_passphrase(self, seed: bytes, passphrase: str | None) -> None:
        with self._key_lock():  # Through a link, or its target would stay unlocked.
            write_atomically(self.seed_file.resolve(), seed_text(seed, passphrase))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that lets only one node run in this home."""
        self._create()
        try:
            lock = FileLock(self.path / "lock").acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another node is running in {self.path}. Stop it, or pass another --home."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot lock {self.path}: {error.strerror}.") from error
        with lock:
            yield

    @contextmanager
    def _key_lock(self) -> Iterator[None]:
        """Hold the lock on the key file.

        Two commands in a new home must not each make a key, and fund the one that is lost.
        """
        try:
            with FileLock(self.path / "seed.lock"):
                yield
        except OSError as error:
            raise UserError(f"Cannot use {self.seed_file}: {error.strerror}.") from error

    def _create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # A folder in use for other things keeps its mode.
                self.path.chmod(0o700)
            if not self._version_file.exists():
                with self._key_lock():
                    if not self._version_file.exists():
                        self._write_address(None)
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a home: {error.strerror}.") from error
        self._address()

    def _write_address(self, address: str | None) -> None:
        facts = {"version": VERSION, "address": address}
        write_atomically(self._version_file, json.dumps(facts).encode())

    def _address(self) -> str | None:
        """Return the home's address, if it ever had a key. Refuses a home of another version."""
        try:
            facts = json.loads(self._version_file.read_text())
            version = facts["version"]
        except FileNotFoundError:
            return None
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a home: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._version_file} is not a peertune home's file.") from None
        if version != VERSION:
            raise UserError(
                f"{self.path} is a version {version} home, and this peertune reads version "
                f"{VERSION}. Upgrade peertune."
            )
        address: str | None = facts.get("address")
        return address
