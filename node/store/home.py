"""A node's home folder, and what lives where in it."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from node.files import write_whole
from protocol.errors import UserError

VERSION = 1


class Home:
    def __init__(self, path: Path) -> None:
        try:
            self.path = path.expanduser().resolve()
        except RuntimeError as error:
            raise UserError(f"Cannot use {path} as a home: {error}") from error
        self.network_file = self.path / "network.toml"
        self.database_file = self.path / "state.sqlite"
        self.blobs = self.path / "blobs"
        self.uploads = self.path / "uploads"
        self.runtime_file = self.path / "running.json"
        self.api_token_file = self.path / "api.token"
        self.worker_log = self.path / "worker.log"
        self._version_file = self.path / "home.json"
        self._seed_file = self.path / "seed"

    def job_folder(self, job_id: str) -> Path:
        return self.path / "jobs" / job_id

    def seed(self) -> bytes:
        """The secret behind both of the node's keys. A new home is given one."""
        self._create()
        try:
            if not self._seed_file.exists():
                self._make_seed()
            seed = bytes.fromhex(self._seed_file.read_text("utf-8-sig"))
        except OSError as error:
            raise UserError(f"Cannot use {self._seed_file}: {error.strerror}.") from error
        except ValueError:
            seed = b""
        if len(seed) != 32:
            raise UserError(
                f"{self._seed_file} is damaged: it should hold 64 hex digits. Restore it from a "
                "backup, as it is the only key to this node's funds."
            )
        return seed

    @contextmanager
    def locked(self) -> Iterator[None]:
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

    def _make_seed(self) -> None:
        # Two commands in a new home must not each make one, and fund the one that is lost.
        with FileLock(self.path / "seed.lock"):
            if not self._seed_file.exists():
                write_whole(self._seed_file, secrets.token_hex(32).encode() + b"\n")

    def _create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # A folder in use for other things keeps its mode.
                self.path.chmod(0o700)
            if not self._version_file.exists():
                write_whole(self._version_file, json.dumps({"version": VERSION}).encode())
            version = json.loads(self._version_file.read_text())["version"]
        except OSError as error:
            raise UserError(f"Cannot use {self.path} as a home: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._version_file} is not a peertune home's file.") from None
        if version != VERSION:
            raise UserError(
                f"{self.path} is a version {version} home, and this peertune reads version "
                f"{VERSION}. Upgrade peertune."
            )
