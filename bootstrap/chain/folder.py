"""A chain's folder: locking it, and starting a new chain in it when it is empty."""

import os
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from eth_keys.datatypes import PrivateKey
from eth_typing import Address
from eth_utils.exceptions import ValidationError
from filelock import FileLock, Timeout

from bootstrap.chain.evm import genesis_block
from bootstrap.chain.store import ChainStore
from protocol.errors import LocalError, UserError

SUPPLY_WEI = 10**12 * 10**18
# Above the ids of public chains, and small enough for wallets written in JavaScript.
CHAIN_IDS = range(2**32, 2**48)
_KEY_FILE = "faucet.key"


@contextmanager
def open_store(folder: Path) -> Iterator[ChainStore]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "chain.lock", blocking=False))
            store = stack.enter_context(closing(ChainStore(folder / "chain.sqlite")))
            if store.is_empty:
                _create_chain(folder, store)
        except Timeout as error:
            raise UserError(
                f"{folder} is in use by another chain process. Stop it, or choose another folder."
            ) from error
        except (OSError, sqlite3.Error) as error:
            raise LocalError(f"Cannot open the chain in {folder}: {error}") from error
        yield store


def read_faucet_key(folder: Path) -> PrivateKey:
    path = folder / _KEY_FILE
    try:
        return PrivateKey(bytes.fromhex(path.read_text()))
    except (OSError, ValueError, ValidationError) as error:
        raise LocalError(
            f"{path} is missing or damaged. Restore it, or run without --faucet."
        ) from error


def _create_chain(folder: Path, store: ChainStore) -> None:
    """Create a chain. The genesis block goes last, so an interrupted creation is done again."""
    key = PrivateKey(secrets.token_bytes(32))
    path = folder / _KEY_FILE
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(key.to_bytes().hex() + "\n")
        file.flush()
        os.fsync(file.fileno())
    store.save_setting("chain_id", secrets.choice(CHAIN_IDS))
    holder = Address(key.public_key.to_canonical_address())
    store.append(genesis_block(store, int(time.time()), holder, SUPPLY_WEI))
