"""A helper process's main loop: it computes its part of each batch, for one task after another."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch
from msgspec.structs import replace

from node.worker.compute.devices import pick_device
from node.worker.compute.engine import Engine
from node.worker.dispatch import WorkerDispatcher
from node.worker.distributed.process_group import (
    ProcessGroup,
    ProcessGroupError,
    latest_task,
    open_store,
    store_for_task,
    wait_until,
)
from node.worker.messages import Assignment
from node.worker.torchrun import HelperConfig
from protocol.codec import decode
from protocol.errors import LocalError

_POLL_S = 0.05


def run_helper(config: HelperConfig) -> None:
    """Join each task that the leader announces in the store. Never returns."""
    if config.store_path:
        threading.Thread(target=_exit_with_leader, daemon=True).start()
    process = config.process
    device = process.device(str(pick_device(config.first_device)))
    dispatcher = WorkerDispatcher(device, process.threads(config.threads))
    store = open_store(config.store_path)
    print(
        f"Rank {process.rank} of {process.size} is ready, on {device}.", file=sys.stderr, flush=True
    )
    while True:
        number = latest_task(store)
        task_store = store_for_task(store, number)
        # Noted in the store, so that a process that takes this one's place does not answer again.
        if task_store.check(["assignment"]) and not task_store.check([f"seen/{process.rank}"]):
            task_store.set(f"seen/{process.rank}", b"")
            _join_task(dispatcher, config, store, number)
        time.sleep(_POLL_S)


def _join_task(dispatcher: WorkerDispatcher, config: HelperConfig, store: Any, number: int) -> None:
    task_store, process, group = store_for_task(store, number), config.process, None
    try:
        engine = _engine_for(dispatcher, config, decode(task_store.get("assignment"), Assignment))
        task_store.set(f"ready/{process.rank}", b"")
        wait_until(lambda: task_store.check(["go"]) or latest_task(store) != number, 0.02)
        if latest_task(store) == number:
            group = ProcessGroup(task_store, process, engine)
            with suppress(ProcessGroupError):  # The leader ends a task by leaving.
                while True:
                    group.follow_step()
    except torch.distributed.DistNetworkError:
        raise
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        task_store.set(f"failure/{process.rank}", str(error)[:500])
    finally:
        if group:
            group.leave()


def _engine_for(
    dispatcher: WorkerDispatcher, config: HelperConfig, assignment: Assignment
) -> Engine:
    if config.store_path:
        return dispatcher.engine_for(assignment)
    pin = assignment.spec.model  # The leader's folder may be on another machine.
    if pin.id.hex() not in config.model_folders:
        raise LocalError(f"it was not started with {pin.label} as a --model")
    folder = config.model_folders[pin.id.hex()]
    return dispatcher.engine_for(replace(assignment, model_folder=folder))


def _exit_with_leader() -> None:
    while os.read(0, 4096):
        pass
    os._exit(0)
