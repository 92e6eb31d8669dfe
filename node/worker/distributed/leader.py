"""The node's own worker as the leader: it calls the helpers to a task, and shares out its steps."""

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
    notices_of,
    open_store,
    wait_until,
)
from node.worker.messages import Assignment
from node.worker.torchrun import HelperConfig, ProcessRank, helper_command, torchrun_rank
from protocol.codec import encode
from protocol.errors import LocalError

_LOADING_S = 600


class Team:
    def __init__(self, size: int, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._helpers: dict[int, subprocess.Popen[bytes]] = {}
        launched = torchrun_rank()
        self._place = launched or ProcessRank(0, size, 0, size)
        self._store_file, self._store_path = None, None
        if not launched:
            # It has no name, so no other user can open it and no kill leaves it behind.
            self._store_file = tempfile.TemporaryFile()  # noqa: SIM115
            self._store_path = f"/proc/self/fd/{self._store_file.fileno()}"
        self._store = open_store(self._store_path)

    @contextmanager
    def sharing(self, engine: Engine, assignment: Assignment) -> Iterator[None]:
        """Meanwhile, each of the engine's steps is the whole team's."""
        notices, circle = self._call_helpers(assignment), None
        try:
            circle = ProcessGroup(notices, self._place, engine)
            engine.sum_elsewhere = circle.lead
            torch.set_num_threads(self._place.threads(self._threads))
            yield
        except ProcessGroupError as error:
            self._require_no_failure(notices)
            raise LocalError(
                f"A process that shared this task's batches is gone: {error}"
            ) from None
        finally:
            torch.set_num_threads(self._threads)
            engine.sum_elsewhere = None
            if circle:
                circle.leave()

    def dismiss(self) -> None:
        for helper in self._helpers.values():
            with helper:
                helper.kill()

    def _call_helpers(self, assignment: Assignment) -> Any:
        ranks = range(1, self._place.size)
        for rank in ranks if self._store_file else ():
            if rank not in self._helpers or self._helpers[rank].poll() is not None:
                self._helpers[rank] = self._start_helper(rank)
        notices = notices_of(self._store, latest_task(self._store, 1))
        notices.set("assignment", encode(assignment))
        deadline = time.monotonic() + _LOADING_S

        def are_ready() -> bool:
            self._require_no_failure(notices)
            missing = [rank for rank in ranks if not notices.check([f"ready/{rank}"])]
            if missing and time.monotonic() > deadline:
                raise LocalError(f"The process of rank {missing[0]} did not come to train.")
            return not missing

        wait_until(are_ready, 0.02)
        notices.set("go", b"")
        return notices

    def _require_no_failure(self, notices: Any) -> None:
        for rank in range(1, self._place.size):
            if notices.check([f"failure/{rank}"]):
                why = notices.get(f"failure/{rank}").decode(errors="replace")
                raise LocalError(f"The process of rank {rank} failed: {why}")
            if rank in self._helpers and self._helpers[rank].poll() is not None:
                raise LocalError(f"The process of rank {rank} is gone.")

    def _start_helper(self, rank: int) -> "subprocess.Popen[bytes]":
        assert self._store_file
        place = ProcessRank(rank, self._place.size, rank, self._place.size)
        return subprocess.Popen(
            helper_command(HelperConfig(place, str(self._device), self._threads, self._store_path)),
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[self._store_file.fileno()],
        )
