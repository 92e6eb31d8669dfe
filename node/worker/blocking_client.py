"""A worker process for a command that needs no node. Its calls block, so Ctrl-C just unwinds."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from node.common.config import available_cores
from node.common.files import frame, read_frame
from node.worker.client import answer_in, cause_of_death, worker_command
from node.worker.environment import worker_environment
from node.worker.messages import Packet, R
from protocol.codec import Record, encode
from protocol.errors import LocalError, PeerError, UserError

_MAX_ANSWER_BYTES = 2**26
_LAST_WORDS_BYTES = 1000


class BlockingWorker:
    def __init__(self, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        self._process = process
        self._log = log

    def run(self, order: Record, answer: type[R]) -> R:
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(frame(Packet(type(order).__name__, encode(order))))
            process.stdin.flush()
            packet = read_frame(process.stdout, Packet, _MAX_ANSWER_BYTES)
        except UnicodeEncodeError as error:
            raise UserError(f"The name {error.object!a} is not UTF-8. Rename it.") from None
        except (BrokenPipeError, PeerError):
            _close_input(process)
            cause = cause_of_death(process.wait())
            self._log.seek(0)
            last_words = self._log.read()[-_LAST_WORDS_BYTES:].decode(errors="replace")
            raise LocalError(f"The worker {cause}.\n{last_words}".strip()) from None
        return answer_in(packet, answer)


@contextmanager
def blocking_worker(device: str, module: str = "node.worker") -> Iterator[BlockingWorker]:
    """The process is gone once this returns, so it can write nothing more."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            worker_command(module, device, available_cores()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=worker_environment(),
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
