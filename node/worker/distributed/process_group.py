"""What a leader and its helpers say to each other, during one task."""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from node.worker.compute.batch import BatchGradient
from node.worker.compute.engine import Engine
from node.worker.compute.micro_batching import even_shares
from node.worker.torchrun import ProcessRank
from protocol.adapter import Vector
from protocol.codec import Record, decode, encode
from protocol.rows import Row

# A member that dies closes its connections, and is missed at once. These are for one that hangs.
_TO_CONNECT, _FOR_A_STEP = timedelta(minutes=1), timedelta(hours=1)
_FOR_THE_LEADER = timedelta(days=20)  # Between steps it may refold a log, or try out rates.
_distributed: Any = torch.distributed


class _Batch(Record, frozen=True):
    rows: tuple[Row, ...]
    labels: int


def open_store(path: str | None) -> Any:
    """A file that only one machine's processes hold, or else torchrun's store."""
    if path:
        return _distributed.FileStore(path, -1)
    return _distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def notices_of(store: Any, task_number: int) -> Any:
    """Each task has keys of its own, so nothing is left over from a leader that was killed."""
    return _distributed.PrefixStore(f"peertune/{task_number}", store)


def latest_task(store: Any, more: int = 0) -> int:
    return int(store.add("peertune/tasks", more))


def wait_until(is_done: Callable[[], bool], pause_s: float) -> None:
    """By polling, since the node takes a worker that uses no processor time for a stuck one."""
    while not is_done():
        time.sleep(pause_s)


class ProcessGroup:
    """Its calls raise `ProcessGroupError` once another member has left."""

    def __init__(self, notices: Any, place: ProcessRank, engine: Engine) -> None:
        self._place = place
        self._engine = engine
        if place.local_size == place.size:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if engine.device.type == "cpu":
            engine.pacing.sharers = place.local_size
        try:
            self._group = _distributed.ProcessGroupGloo(
                notices, place.rank, place.size, _TO_CONNECT
            )
        except RuntimeError as error:
            engine.pacing.sharers = 1
            raise ProcessGroupError(str(error)[:200]) from None

    def leave(self) -> None:
        self._engine.pacing.sharers = 1
        del self._group  # Closes the connections, even if a traceback still holds this object.

    def lead(self, weights: Vector, rows: Sequence[Row], labels: int) -> BatchGradient:
        batch = _Batch(tuple(rows), labels)
        message = torch.frombuffer(bytearray(encode(batch)), dtype=torch.uint8)
        for each in (torch.tensor([len(message)]), message, torch.tensor(weights)):
            self._broadcast(each)
        total = self._add_up(weights, batch)
        return BatchGradient(total[-1].item(), total[:-1], {})

    def follow(self) -> None:
        size = self._broadcast(torch.tensor([0]), _FOR_THE_LEADER)
        message = self._broadcast(torch.empty(int(size), dtype=torch.uint8))
        weights = self._broadcast(torch.empty(self._engine.layout.size))
        self._add_up(weights.numpy(), decode(message.numpy().tobytes(), _Batch))

    def _add_up(self, weights: Vector, batch: _Batch) -> torch.Tensor:
        """The gradient and then the loss. They are whole at the leader only."""
        share = even_shares(batch.rows, self._place.size)[self._place.rank]
        sums = self._engine.sum_here(weights, [batch.rows[at] for at in share], batch.labels)
        total = torch.cat([sums.gradient.float().cpu(), torch.tensor([sums.loss])])
        options = _distributed.ReduceOptions()
        options.timeout = _FOR_A_STEP
        _finish(self._group.reduce([total], options))
        return total

    def _broadcast(self, tensor: torch.Tensor, patience: timedelta = _FOR_A_STEP) -> torch.Tensor:
        options = _distributed.BroadcastOptions()
        options.timeout = patience
        _finish(self._group.broadcast([tensor], options))
        return tensor


class ProcessGroupError(Exception):
    pass


def _finish(work: Any) -> None:
    wait_until(work.is_completed, 0.001)
    try:
        work.wait()
    except RuntimeError as error:
        raise ProcessGroupError(str(error)[:200]) from None
