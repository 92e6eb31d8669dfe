"""A task's files: where they lie, whom they are served to, how they are fetched, when they go."""

import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import trio

from node.chain.interface import Chain, wait_for
from node.concurrency import alongside, in_thread
from node.net.interface import Network, RefusedError
from protocol.access import is_entitled
from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.messages import Item, Want

KEEP_S = 7 * 86400
RETRY_S = 0.5
MAX_RETRY_S = 5.0
_SWEEP_S = 30
_KEPT_AFTER_CLOSE = ("adapter", "report", "announcement")
T = TypeVar("T")
logger = logging.getLogger(__name__)


class Custody:
    def __init__(self, root: Path, chain: Chain, network: Network, address: str) -> None:
        self._root = root
        self._chain = chain
        self._network = network
        self._address = address
        network.serve_blobs(self._provide)

    def folder(self, task_id: bytes) -> Path:
        return self._root / task_id.hex()

    def path(self, want: Want) -> Path:
        name = want.item.name.lower()
        by_group = want.item in (Item.OPENING, Item.REPORT)
        return self.folder(want.task) / (f"{name}-{want.group}" if by_group else name)

    async def _provide(self, caller: bytes, name: bytes) -> Path:
        want, state = decode(name, Want), self._chain.state
        task, address = state.tasks.get(want.task), state.addresses.get(caller)
        if task is None or address is None or not is_entitled(task, address, want):
            raise RefusedError(f"you are not entitled to the {want.item}")
        if not self.path(want).exists():
            raise RefusedError(f"this peer does not have the {want.item}")
        return self.path(want)

    async def obtain(
        self,
        want: Want,
        sources: Sequence[str],
        use: Callable[[Path], Awaitable[T]],
        *,
        max_bytes: int,
        until: int,
        expected_hash: bytes | None = None,
        path: Path | None = None,
    ) -> T:
        """Fetch from the first source that has it, and return what `use` makes of the file.

        If `use` raises `PeerError`, the file is dropped and its source is not asked again.
        Raises `PeerError` once chain time passes `until` with nothing usable in hand.
        """
        path = path or self.path(want)
        path.parent.mkdir(parents=True, exist_ok=True)
        remaining = [source for source in sources if source != self._address]
        problems: dict[str, PeerError] = {}
        source = None

        async def fetch(peer_key: bytes) -> None:
            await self._network.fetch(
                peer_key, encode(want), path, max_bytes=max_bytes, expected_hash=expected_hash
            )

        while True:
            if not path.exists():
                source = await self._ask_round(remaining, fetch, until, problems)
                if source is None:
                    cause = next(iter(problems.values()), "nobody answered")
                    raise PeerError(f"the {want.item} did not arrive: {cause}")
            try:
                return await use(path)
            except PeerError as error:
                logger.warning("The %s from %s: %s", want.item, source or "disk", error)
                path.unlink(missing_ok=True)
                if source is not None:
                    problems[source] = error
                    remaining.remove(source)

    async def _ask_round(
        self,
        sources: Sequence[str],
        fetch: Callable[[bytes], Awaitable[None]],
        until: int,
        problems: dict[str, PeerError],
    ) -> str | None:
        """The source that delivered, after asking each in turn, again and again."""
        state = self._chain.state
        in_time = trio.CancelScope()

        async def give_up_in_time() -> None:
            await wait_for(self._chain, lambda: state.head.time > until)
            in_time.cancel()

        delay_s = RETRY_S
        async with alongside(give_up_in_time):
            with in_time:
                while known := [source for source in sources if source in state.identities]:
                    for source in known:
                        try:
                            await fetch(state.identities[source].peer_key)
                            return source
                        except PeerError as error:
                            problems[source] = error
                    await trio.sleep(delay_s)
                    delay_s = min(1.2 * delay_s, MAX_RETRY_S)
        return None

    async def keep_swept(self) -> None:
        while True:
            await trio.sleep(_SWEEP_S)
            await self.sweep()

    async def sweep(self) -> None:
        """Rows, logs and openings go once a task is out of our hands; the rest in a week."""
        for folder in self._root.glob("[0-9a-f]" * 64):
            task = self._chain.state.tasks.get(bytes.fromhex(folder.name))
            if task and (task.outcome is not None or not task.involves(self._address)):
                await in_thread(partial(_clear, folder))


def _clear(folder: Path) -> None:
    if time.time() - folder.stat().st_mtime > KEEP_S:
        shutil.rmtree(folder, ignore_errors=True)
        return
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif not path.name.lstrip(".").startswith(_KEPT_AFTER_CLOSE):
            path.unlink(missing_ok=True)
