"""A process that only computes its part of each batch, for one task after another."""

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
    notices_of,
    open_store,
    wait_until,
)
from node.worker.messages import Assignment
from node.worker.torchrun import HelperConfig
from protocol.codec import decode
from protocol.errors import LocalError

_IDLE_PAUSE_S = 0.05


def help_for_ever(briefing: HelperConfig) -> None:
    if briefing.store_path:
        threading.Thread(target=_end_with_leader, daemon=True).start()
    place = briefing.place
    device = place.device(str(pick_device(briefing.first_device)))
    desk, store = (
        WorkerDispatcher(device, place.threads(briefing.threads)),
        open_store(briefing.store_path),
    )
    print(f"Rank {place.rank} of {place.size} is ready, on {device}.", file=sys.stderr, flush=True)
    while True:
        number = latest_task(store)
        notices = notices_of(store, number)
        # Noted in the store, so that a process that takes this one's place does not answer again.
        if notices.check(["assignment"]) and not notices.check([f"seen/{place.rank}"]):
            notices.set(f"seen/{place.rank}", b"")
            _help_with(desk, briefing, store, number)
        time.sleep(_IDLE_PAUSE_S)


def _help_with(desk: WorkerDispatcher, briefing: HelperConfig, store: Any, number: int) -> None:
    notices, place, circle = notices_of(store, number), briefing.place, None
    try:
        engine = _engine_for(desk, briefing, decode(notices.get("assignment"), Assignment))
        notices.set(f"ready/{place.rank}", b"")
        wait_until(lambda: notices.check(["go"]) or latest_task(store) != number, 0.02)
        if latest_task(store) == number:
            circle = ProcessGroup(notices, place, engine)
            with suppress(ProcessGroupError):  # The leader ends a task by leaving.
                while True:
                    circle.follow()
    except torch.distributed.DistNetworkError:
        raise
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        notices.set(f"failure/{place.rank}", str(error)[:500])
    finally:
        if circle:
            circle.leave()


def _engine_for(desk: WorkerDispatcher, briefing: HelperConfig, assignment: Assignment) -> Engine:
    if briefing.store_path:
        return desk.engine_for(assignment)
    pin = assignment.spec.model  # The leader's folder may be on another machine.
    if pin.id.hex() not in briefing.model_folders:
        raise LocalError(f"it was not started with {pin.label} as a --model")
    return desk.engine_for(replace(assignment, model_folder=briefing.model_folders[pin.id.hex()]))


def _end_with_leader() -> None:
    while os.read(0, 4096):
        pass
    os._exit(0)
