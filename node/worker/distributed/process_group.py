"""How a leader and its helpers communicate: a key-value store, and a Gloo group for each task."""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from node.worker.compute.engine import Engine
from node.worker.compute.row_splitting import split_evenly
from node.worker.torchrun import ProcessRank
from protocol.adapter import Vector
from protocol.codec import Record, decode, encode
from protocol.rows import Row

# A member that dies closes its connections, and is noticed at once. These are for one that hangs.
_CONNECT_TIMEOUT, _STEP_TIMEOUT = timedelta(minutes=1), timedelta(hours=1)
_IDLE_TIMEOUT = timedelta(days=20)  # Between steps it may replay a log, or try out rates.
_distributed: Any = torch.distributed


class _Batch(Record, frozen=True):
    rows: tuple[Row, ...]
    labels: int


def open_store(path: str | None) -> Any:
    """Open the store: a file that only one machine's processes hold, or else torchrun's."""
    if path:
        return _distributed.FileStore(path, -1)
    return _distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def store_for_task(store: Any, task_number: int) -> Any:
    """Give a task keys of its own, so that it finds none left by a leader that was killed."""
    return _distributed.PrefixStore(f"peertune/{task_number}", store)


def latest_task(store: Any, increment: int = 0) -> int:
    """Read the number of the newest task, after adding `increment` to it."""
    return int(store.add("peertune/tasks", increment))


def wait_until(is_done: Callable[[], bool], pause_s: float) -> None:
    """Wait by polling, since the node stops a worker that uses no processor time."""
    while not is_done():
        time.sleep(pause_s)


class ProcessGroup:
    """One process's membership of the group that shares a task's batches.

    Its calls raise `ProcessGroupError` once another member has left.
    """

    def __init__(self, task_store: Any, process: ProcessRank, engine: Engine) -> None:
        self._process = process
        self._engine = engine
        if process.local_size == process.size:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if engine.device.type == "cpu":
            engine.batcher.sharing_processes = process.local_size
        try:
            self._group = _distributed.ProcessGroupGloo(
                task_store, process.rank, process.size, _CONNECT_TIMEOUT
            )
        except RuntimeError as error:
            engine.batcher.sharing_processes = 1
            raise ProcessGroupError(str(error)[:200]) from None

    def leave(self) -> None:
        self._engine.batcher.sharing_processes = 1
        del self._group  # Closes the connections, even if a traceback still holds this object.

    def lead_step(self, weights: Vector, rows: Sequence[Row], labels: int) -> torch.Tensor:
        """Broadcast the weights and the batch, and add up every member's `local_sums`."""
        batch = _Batch(tuple(rows), labels)
        message = torch.frombuffer(bytearray(encode(batch)), dtype=torch.uint8)
        for each in (torch.tensor([len(message)]), message, torch.tensor(weights)):
            self._broadcast(each)
        return self._reduce(weights, batch)

    def follow_step(self) -> None:
        """Receive the leader's next batch, and contribute this process's part of it."""
        size = self._broadcast(torch.tensor([0]), _IDLE_TIMEOUT)
        message = self._broadcast(torch.empty(int(size), dtype=torch.uint8))
        weights = self._broadcast(torch.empty(self._engine.layout.size))
        self._reduce(weights.numpy(), decode(message.numpy().tobytes(), _Batch))

    def _reduce(self, weights: Vector, batch: _Batch) -> torch.Tensor:
        """Add this member's part of the batch to the others'. Only rank 0 gets the total."""
        positions = split_evenly(batch.rows, self._process.size)[self._process.rank]
        total = self._engine.local_sums(weights, [batch.rows[at] for at in positions], batch.labels)
        options = _distributed.ReduceOptions()
        options.timeout = _STEP_TIMEOUT
        _wait_for(self._group.reduce([total], options))
        return total

    def _broadcast(self, tensor: torch.Tensor, timeout: timedelta = _STEP_TIMEOUT) -> torch.Tensor:
        options = _distributed.BroadcastOptions()
        options.timeout = timeout
        _wait_for(self._group.broadcast([tensor], options))
        return tensor


class ProcessGroupError(Exception):
    """Another member left the group, or did not respond in time."""


def _wait_for(work: Any) -> None:
    wait_until(work.is_completed, 0.001)
    try:
        work.wait()
    except RuntimeError as error:
        raise ProcessGroupError(str(error)[:200]) from None
