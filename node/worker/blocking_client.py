"""A client of a worker process, for a command that needs no node."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from node.common.config import available_cores
from node.common.files import frame, read_frame
from node.worker.client import decode_response, describe_exit, worker_command
from node.worker.environment import training_environment, worker_environment
from node.worker.messages import Packet, R, StepDone
from protocol.codec import Record, decode, encode
from protocol.errors import LocalError, PeerError, UserError

_MAX_RESPONSE_BYTES = 2**26
_LOG_TAIL_BYTES = 1000


class BlockingWorker:
    """A running worker process whose calls block, so that Ctrl-C just unwinds."""

    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        self._process = process
        self._log = log

    def run(
        self,
        request: Record,
        response_type: type[R],
        on_step: Callable[[StepDone], None] | None = None,
    ) -> R:
        """Send one request and wait for its response. The worker's errors are raised here."""
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(frame(Packet(type(request).__name__, encode(request))))
            process.stdin.flush()
            packet = read_frame(process.stdout, Packet, _MAX_RESPONSE_BYTES)
            while packet.kind == StepDone.__name__:
                if on_step is not None:
                    on_step(decode(packet.body, StepDone))
                packet = read_frame(process.stdout, Packet, _MAX_RESPONSE_BYTES)
        except UnicodeEncodeError as error:
            raise UserError(f"The name {error.object!a} is not UTF-8. Rename it.") from None
        except (BrokenPipeError, PeerError):
            _close_input(process)
            cause = describe_exit(process.wait())
            self._log.seek(0)
            log_tail = self._log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace")
            raise LocalError(f"The worker {cause}.\n{log_tail}".strip()) from None
        return decode_response(packet, response_type)


@contextmanager
def blocking_worker(
    device: str, module: str = "node.worker", *, for_training: bool = False
) -> Iterator[BlockingWorker]:
    """Start a worker process, and kill it on leaving, so that it can write nothing more."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            worker_command(module, device, available_cores()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=training_environment() if for_training else worker_environment(),
            start_new_session=True,
        ) as process,
    ):
        try:
            yield BlockingWorker(process, log)
        finally:
            process.kill()
            process.wait()
            _close_input(process)


def _close_input(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
