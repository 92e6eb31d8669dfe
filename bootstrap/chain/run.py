"""Running the embedded chain: open its folder, listen, and mine until the process ends."""

import json
import sqlite3
import threading
import time
from pathlib import Path
from typing import NoReturn

from bootstrap.chain.chain import EmbeddedChain
from bootstrap.chain.faucet import Faucet
from bootstrap.chain.folder import open_store, read_faucet_key
from bootstrap.chain.jsonrpc import RpcDispatcher
from bootstrap.chain.methods import method_table
from bootstrap.chain.server import RpcServer
from protocol.errors import LocalError

# py-evm recurses for each of up to 1,024 nested calls; some platforms give threads far less.
_THREAD_STACK_BYTES = 16 * 2**20


def run_chain(
    folder: Path, host: str, port: int, block_time_s: int, *, faucet: bool, time_travel: bool
) -> NoReturn:
    threading.stack_size(_THREAD_STACK_BYTES)
    with open_store(folder) as store:
        chain = EmbeddedChain(store, block_time_s)
        unlocked = Faucet(chain, read_faucet_key(folder)) if faucet else None
        dispatcher = RpcDispatcher(method_table(chain, unlocked, time_travel=time_travel))
        server = RpcServer(host, port, dispatcher.answer)
        try:
            # After a pause the head is old, and nobody should judge a deadline by it.
            chain.mine_if_due()
            threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
            print(json.dumps({"url": server.url, "chain_id": chain.chain_id}), flush=True)
            while True:
                time.sleep(chain.mine_if_due())
        except sqlite3.Error as error:
            raise LocalError(f"Cannot write the chain in {folder}: {error}") from error
