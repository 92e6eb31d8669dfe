"""The worker's main loop: orders arrive on standard input, and answers leave on standard output."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from node.common.files import frame, read_frame
from node.worker.messages import Failure, Packet
from protocol.codec import Record, encode
from protocol.errors import LocalError, PeerError, UserError

if TYPE_CHECKING:
    from node.worker.dispatch import WorkerDispatcher

_MAX_ORDER_BYTES = 2**24


def _stock_dispatcher(device: str, threads: int) -> "WorkerDispatcher":
    from node.worker.dispatch import WorkerDispatcher

    return WorkerDispatcher(device, threads)


def serve(make_dispatcher: Callable[[str, int], "WorkerDispatcher"] = _stock_dispatcher) -> None:
    with suppress(OSError):  # When memory runs out, Linux then kills a worker and not its node.
        Path("/proc/self/oom_score_adj").write_text("1000")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    orders: queue.SimpleQueue[Packet] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()

    def send(record: Record) -> None:
        answers.write(frame(Packet(type(record).__name__, encode(record))))
        answers.flush()

    desk = None
    while True:
        order = orders.get()
        try:
            desk = desk or make_dispatcher(sys.argv[1], int(sys.argv[2]))
            send(desk.carry_out(order, send))
        except Exception as error:
            traceback.print_exc()
            send(_failure(error))


def _listen(orders: "queue.SimpleQueue[Packet]") -> None:
    """However the node ends, its end of the pipe closes, and the worker goes with it."""
    try:
        while True:
            orders.put(read_frame(sys.stdin.buffer, Packet, _MAX_ORDER_BYTES))
    finally:
        os._exit(0)


def _failure(error: Exception) -> Failure:
    for fault in (UserError, PeerError, LocalError):
        if isinstance(error, fault):
            return Failure(fault.__name__, str(error))
    return Failure(LocalError.__name__, f"The worker failed: {type(error).__name__}: {error}"[:500])
