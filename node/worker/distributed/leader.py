"""The leader's side of data-parallel training."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from node.worker.compute.engine import Engine
from node.worker.distributed.process_group import (
    ProcessGroup,
    ProcessGroupError,
    latest_task,
    open_store,
    store_for_task,
    wait_until,
)
from node.worker.messages import Assignment
from node.worker.torchrun import HelperConfig, ProcessRank, helper_command, torchrun_rank
from protocol.codec import encode
from protocol.errors import LocalError

_LOAD_TIMEOUT_S = 600


class Leader:
    """The process of rank 0, which starts the helpers unless torchrun has, and gives them tasks."""

    def __init__(self, size: int, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._helpers: dict[int, subprocess.Popen[bytes]] = {}
        under_torchrun = torchrun_rank()
        self._process = under_torchrun or ProcessRank(0, size, 0, size)
        self.own_threads = self._process.threads(threads)  # Its share of the machine's.
        self._store_file, self._store_path = None, None
        if not under_torchrun:
            # It has no name, so no other user can open it and no kill leaves it behind.
            self._store_file = tempfile.TemporaryFile()  # noqa: SIM115
            self._store_path = f"/proc/self/fd/{self._store_file.fileno()}"
        self._store = open_store(self._store_path)

    @contextmanager
    def sharing_batches(self, engine: Engine, assignment: Assignment) -> Iterator[None]:
        """Split each of the engine's steps among all the processes, inside the block."""
        task_store, group = self._announce_task(assignment), None
        try:
            group = ProcessGroup(task_store, self._process, engine)
            engine.distributed_sums = group.lead_step
            torch.set_num_threads(self.own_threads)
            yield
        except ProcessGroupError as error:
            self._require_no_failure(task_store)
            raise LocalError(
                f"A process that shared this task's batches is gone: {error}"
            ) from None
        finally:
            torch.set_num_threads(self._threads)
            engine.distributed_sums = None
            if group:
                group.leave()

    def stop_helpers(self) -> None:
        for helper in self._helpers.values():
            with helper:
                helper.kill()

    def _announce_task(self, assignment: Assignment) -> Any:
        ranks = range(1, self._process.size)
        for rank in ranks if self._store_file else ():
            if rank not in self._helpers or self._helpers[rank].poll() is not None:
                self._helpers[rank] = self._start_helper(rank)
        task_store = store_for_task(self._store, latest_task(self._store, 1))
        task_store.set("assignment", encode(assignment))
        deadline = time.monotonic() + _LOAD_TIMEOUT_S

        def are_ready() -> bool:
            self._require_no_failure(task_store)
            missing = [rank for rank in ranks if not task_store.check([f"ready/{rank}"])]
            if missing and time.monotonic() > deadline:
                raise LocalError(f"The process of rank {missing[0]} did not come to train.")
            return not missing

        wait_until(are_ready, 0.02)
        task_store.set("go", b"")
        return task_store

    def _require_no_failure(self, task_store: Any) -> None:
        for rank in range(1, self._process.size):
            if task_store.check([f"failure/{rank}"]):
                why = task_store.get(f"failure/{rank}").decode(errors="replace")
                raise LocalError(f"The process of rank {rank} failed: {why}")
            if rank in self._helpers and self._helpers[rank].poll() is not None:
                raise LocalError(f"The process of rank {rank} is gone.")

    def _start_helper(self, rank: int) -> "subprocess.Popen[bytes]":
        assert self._store_file
        process = ProcessRank(rank, self._process.size, rank, self._process.size)
        config = HelperConfig(process, str(self._device), self._threads, self._store_path)
        return subprocess.Popen(
            helper_command(config),
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[self._store_file.fileno()],
        )
