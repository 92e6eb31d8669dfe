"""A task's files: where they lie, whom they are served to, how they are fetched, when they go."""

import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import trio
from blake3 import blake3

from node.chain.interface import Chain, wait_for
from node.common.backoff import Backoff
from node.common.concurrency import background_tasks, in_thread
from node.net.interface import Network, RefusedError
from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.market import is_entitled
from protocol.messages import Item, Want

KEEP_S = 7 * 86400
RETRY_S = 0.5
MAX_RETRY_S = 5.0
_HEAD_START_S = 10.0
_FAIR_BYTES_PER_S = 20e6
_SWEEP_S = 30
_KEPT_AFTER_CLOSE = ("adapter", "report", "announcement", "step_roots", "log_summary", "moments")
T = TypeVar("T")
logger = logging.getLogger(__name__)


class BlobStore:
    """The files of this node's tasks. It serves each only to the peers entitled to it."""

    def __init__(self, root: Path, chain: Chain, network: Network, address: str) -> None:
        self._root = root
        self._chain = chain
        self._network = network
        self._address = address
        self._downloads = WeakValueDictionary[Path, trio.Lock]()
        network.serve_blobs(self._serve)

    def folder(self, task_id: bytes) -> Path:
        return self._root / task_id.hex()

    def path(self, want: Want) -> Path:
        name = want.item.name.lower()
        if want.item in (Item.STEP, Item.BLOCKS):
            return self.folder(want.task) / "sample" / f"{name}-{want.group}-{want.position}"
        by_group = want.item in (Item.OPENING, Item.REPORT)
        return self.folder(want.task) / (f"{name}-{want.group}" if by_group else name)

    def bytes_under_way(self, want: Want) -> int:
        """The size of the longest of the file's unfinished downloads."""
        partial_files = self.folder(want.task).glob(f"{self.path(want).name}.from-*")
        return max((partial_file.stat().st_size for partial_file in partial_files), default=0)

    async def _serve(self, caller: bytes, name: bytes) -> Path:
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
        validate: Callable[[Path], Awaitable[T]],
        *,
        max_bytes: int,
        until: int,
        expected_hash: bytes | None = None,
        path: Path | None = None,
    ) -> T:
        """Fetch from the first source that has it, and return what `validate` makes of the file.

        If `validate` raises `PeerError`, the file is dropped and its source is not asked again.
        Raises `PeerError` once chain time passes `until` with nothing usable in hand, though never
        before the sources have had a fair chance.
        """
        path = path or self.path(want)
        path.parent.mkdir(parents=True, exist_ok=True)
        known = self._chain.state.identities
        remaining = [source for source in sources if source != self._address and source in known]
        problems = {source: PeerError("no answer in time") for source in remaining}
        head_start_s = _HEAD_START_S + max_bytes / _FAIR_BYTES_PER_S
        source = None

        async def fetch(source: str) -> None:
            # A file for each source, so that one cannot spoil another's download.
            partial_file = path.with_name(f"{path.name}.from-{source}")
            peer_key = self._chain.state.identities[source].peer_key
            # Two of this node's duties can want the same file at once.
            async with self._downloads.setdefault(partial_file, trio.Lock()):
                if not path.exists():
                    await self._network.fetch(
                        peer_key,
                        encode(want),
                        partial_file,
                        max_bytes=max_bytes,
                        expected_hash=expected_hash,
                    )
                    partial_file.replace(path)

        while True:
            if not path.exists():
                source = await self._fetch_from_any(remaining, fetch, head_start_s, until, problems)
                if source is None:
                    cause = next(iter(problems.values()), "nobody can be asked for it")
                    raise PeerError(f"the {want.item} did not arrive: {cause}")
            try:
                # A file on disk can be from this node's own earlier attempt at the task.
                if source is None and expected_hash and await _hash_of(path) != expected_hash:
                    raise PeerError("it is not the committed one")
                return await validate(path)
            except PeerError as error:
                logger.warning("The %s from %s: %s", want.item, source or "disk", error)
                path.unlink(missing_ok=True)
                if source is not None:
                    problems[source] = error
                    remaining.remove(source)

    async def _fetch_from_any(
        self,
        sources: Sequence[str],
        fetch: Callable[[str], Awaitable[None]],
        head_start_s: float,
        until: int,
        problems: dict[str, PeerError],
    ) -> str | None:
        """Return the source that delivered first, or None if none did in time.

        Each is asked again and again, and the next joins in once it has failed or used up its head
        start. So a source that stalls cannot keep another from being heard.
        """
        winner = None

        async def ask(source: str, failed: trio.Event) -> None:
            nonlocal winner
            backoff = Backoff(RETRY_S, MAX_RETRY_S, factor=1.2)
            while winner is None:
                try:
                    await fetch(source)
                    winner = source
                except PeerError as error:
                    problems[source] = error
                    failed.set()
                    await backoff.sleep()
            nursery.cancel_scope.cancel()

        async def give_up_in_time() -> None:
            await trio.sleep(head_start_s)
            await wait_for(self._chain, lambda: self._chain.state.head.time > until)
            nursery.cancel_scope.cancel()

        if sources:
            async with background_tasks(give_up_in_time) as nursery:
                for source in sources:
                    failed = trio.Event()
                    nursery.start_soon(ask, source, failed)
                    with trio.move_on_after(head_start_s):
                        await failed.wait()
                await trio.sleep_forever()
        return winner

    async def sweep_forever(self) -> None:
        while True:
            await trio.sleep(_SWEEP_S)
            await self.sweep()

    async def sweep(self) -> None:
        """Delete rows, logs and openings once a task is out of our hands; the rest in a week."""
        for folder in self._root.glob("[0-9a-f]" * 64):
            task = self._chain.state.tasks.get(bytes.fromhex(folder.name))
            # A reorg can undo a task, but a node that is catching up has not seen it yet either.
            is_lost = task is None and time.time() - folder.stat().st_mtime > KEEP_S
            if is_lost or (task and (task.outcome is not None or not task.involves(self._address))):
                await in_thread(partial(_clear, folder))


async def unchecked(path: Path) -> Path:
    """For `obtain`, where the file needs no check beyond its hash, or is checked later."""
    return path


async def _hash_of(path: Path) -> bytes:
    return await in_thread(lambda: blake3().update_mmap(path).digest())


def _clear(folder: Path) -> None:
    if time.time() - folder.stat().st_mtime > KEEP_S:
        shutil.rmtree(folder, ignore_errors=True)
        return
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif not path.name.lstrip(".").startswith(_KEPT_AFTER_CLOSE):
            path.unlink(missing_ok=True)
