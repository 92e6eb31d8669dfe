"""The node's client of its worker process."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import trio

from node.common.concurrency import background_tasks
from node.common.data_errors import DataFileError
from node.common.files import LENGTH_BYTES, frame
from node.worker.environment import training_environment
from node.worker.messages import Failure, Packet, R, StepDone
from protocol.codec import Record, decode, encode
from protocol.errors import LocalError, PeerError, UserError

IDLE_S = 600
STUCK_S = 60
MAX_LOG_BYTES = 10 * 2**20
_ERROR_TYPES = {kind.__name__: kind for kind in (UserError, PeerError, LocalError)}


def worker_command(module: str, device: str, threads: int) -> list[str]:
    return [sys.executable, "-P", "-m", module, device, str(threads)]


def decode_response(packet: Packet, response_type: type[R]) -> R:
    """Decode the worker's response, or raise the error that it sent instead."""
    if packet.kind == Failure.__name__:
        failure = decode(packet.body, Failure)
        if failure.data_file is not None:
            raise DataFileError(failure.message, Path(failure.data_file))
        raise _ERROR_TYPES[failure.error_type](failure.message)
    return decode(packet.body, response_type)


def describe_exit(status: int) -> str:
    return "was killed, perhaps for lack of memory" if status == -9 else "crashed"


class WorkerProcess:
    """A `Worker` in a child process, which starts on demand and stops when idle or unusable."""

    def __init__(self, module: str, device: str, threads: int, log_file: Path) -> None:
        self._command = worker_command(module, device, threads)
        self._log_file = log_file
        self._process: trio.Process | None = None
        self._lock = trio.StrictFIFOLock()
        self._last_used = 0.0

    async def run(
        self,
        request: Record,
        response_type: type[R],
        on_step: Callable[[StepDone], None] | None = None,
    ) -> R:
        """Send one request, after any earlier ones. Cancelling kills the process."""
        async with self._lock:
            try:
                packet = await self._call(Packet(type(request).__name__, encode(request)), on_step)
            except BaseException:
                await self._stop()
                raise
            if packet.kind == Failure.__name__ and decode(packet.body, Failure).needs_restart:
                await self._stop()
            self._last_used = trio.current_time()
        return decode_response(packet, response_type)

    async def supervise(self) -> None:
        """Stop the process whenever it is idle, for the node's life. Cancelling kills it."""
        try:
            while True:
                await trio.sleep(IDLE_S / 10)
                async with self._lock:
                    if trio.current_time() - self._last_used > IDLE_S:
                        await self._stop()
        finally:
            await self._stop()

    async def _call(self, request: Packet, on_step: Callable[[StepDone], None] | None) -> Packet:
        if self._process is None or self._process.returncode is not None:
            await self._stop()
            self._process = await self._start()
        async with background_tasks(partial(self._watchdog, self._process)):
            return await self._send_and_receive(self._process, request, on_step)

    async def _watchdog(self, process: trio.Process) -> None:
        """Raise if the worker stops using processor time, as even a slow request uses some."""
        before = None
        with suppress(psutil.Error):  # Its end is reported where its response is awaited.
            while (used := psutil.Process(process.pid).cpu_times()[:2]) != before:
                before = used
                await trio.sleep(STUCK_S)
            raise LocalError(f"The worker did nothing for {STUCK_S} s, and was stopped.")

    async def _send_and_receive(
        self, process: trio.Process, request: Packet, on_step: Callable[[StepDone], None] | None
    ) -> Packet:
        assert process.stdin and process.stdout
        try:
            await process.stdin.send_all(frame(request))
            while True:
                size = int.from_bytes(await _receive(process.stdout, LENGTH_BYTES))
                packet = decode(await _receive(process.stdout, size), Packet)
                if packet.kind != StepDone.__name__:
                    return packet
                if on_step is not None:
                    on_step(decode(packet.body, StepDone))
        except (EOFError, trio.BrokenResourceError):
            cause = describe_exit(await process.wait())
            raise LocalError(f"The worker {cause}. See {self._log_file}.") from None

    async def _start(self) -> trio.Process:
        with suppress(FileNotFoundError):
            if self._log_file.stat().st_size > MAX_LOG_BYTES:
                self._log_file.replace(f"{self._log_file}.1")
        with self._log_file.open("ab") as log:
            return await trio.lowlevel.open_process(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=training_environment(),
                start_new_session=True,
            )

    async def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                for pipe in (process.stdin, process.stdout):
                    assert pipe
                    await pipe.aclose()


async def _receive(stream: trio.abc.ReceiveStream, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        chunk = await stream.receive_some(size - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return bytes(data)
