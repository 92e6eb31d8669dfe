"""A chain whose blocks a test makes by hand."""

import trio
import trio.testing

from node.chain.state import ChainState
from protocol.ledger import Head


class HandChain:
    def __init__(self):
        self.state = ChainState(bytes(32))
        self._changed = trio.Event()

    async def changed(self):
        await self._changed.wait()

    async def mine(self, seconds=1):
        head = self.state.head
        self.state.head = Head(head.block + 1, head.time + seconds)
        self._changed.set()
        self._changed = trio.Event()
        await trio.testing.wait_all_tasks_blocked()
