"""The worker's main loop: it reads requests on standard input, and responds on standard output."""

import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from node.common.data_errors import DataFileError
from node.common.files import frame, read_frame
from node.common.imports import importing_libraries
from node.worker.messages import Failure, Packet
from protocol.codec import Record, encode
from protocol.errors import LocalError, PeerError, UserError

if TYPE_CHECKING:
    from node.worker.dispatch import WorkerDispatcher

_MAX_REQUEST_BYTES = 2**24


def _default_dispatcher(device: str, threads: int) -> "WorkerDispatcher":
    import torch

    if device == "cpu" or not torch.cuda.is_available():
        # transformers would load Triton, which takes 75 MB and is of use only with a GPU.
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    from node.worker.dispatch import WorkerDispatcher

    return WorkerDispatcher(device, threads)


def serve(make_dispatcher: Callable[[str, int], "WorkerDispatcher"] = _default_dispatcher) -> None:
    """Handle requests one at a time, until standard input closes.

    The dispatcher, which imports torch, is made at the first request, so that a failure to make it
    is sent as a response.
    """
    with suppress(OSError):  # When memory runs out, Linux then kills a worker and not its node.
        Path("/proc/self/oom_score_adj").write_text("1000")
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print.
    requests: queue.SimpleQueue[Packet] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()

    def send(record: Record) -> None:
        responses.write(frame(Packet(type(record).__name__, encode(record))))
        responses.flush()

    dispatcher = None
    while True:
        request = requests.get()
        try:
            if dispatcher is None:
                with importing_libraries():
                    dispatcher = make_dispatcher(sys.argv[1], int(sys.argv[2]))
            send(dispatcher.handle(request, send))
        except Exception as error:
            traceback.print_exc()
            send(to_failure(error))


def _read_requests(requests: "queue.SimpleQueue[Packet]") -> None:
    """Queue each request, and exit when the pipe closes, as it does however the node ends."""
    try:
        while True:
            requests.put(read_frame(sys.stdin.buffer, Packet, _MAX_REQUEST_BYTES))
    finally:
        os._exit(0)


def to_failure(error: Exception) -> Failure:
    """Describe an error for the node. One of an unexpected type counts as this machine's."""
    if isinstance(error, DataFileError):
        return Failure(UserError.__name__, str(error), str(error.path))
    for error_type in (UserError, PeerError, LocalError):
        if isinstance(error, error_type):
            return Failure(error_type.__name__, str(error))
    message = f"The worker failed: {type(error).__name__}: {error}"[:500]
    # Once a kernel has faulted, CUDA refuses all further work from that process.
    return Failure(LocalError.__name__, message, needs_restart="CUDA" in str(error))
