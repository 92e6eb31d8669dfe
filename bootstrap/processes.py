"""Child processes that cannot outlive their parent, however it ends."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from protocol.errors import LocalError

_STOP_TIMEOUT_S = 15


@dataclass(frozen=True)
class ChildProcess:
    """A running Python module, with its log file and the command that starts it."""

    name: str
    process: "subprocess.Popen[bytes]"
    log: Path
    command: tuple[str, ...]

    @property
    def was_killed(self) -> bool:
        """Say whether SIGKILL ended it, as when memory runs out. Other signals ask it to stop."""
        return self.process.poll() == -signal.SIGKILL

    def require_running(self) -> None:
        status = self.process.poll()
        if status is not None and status <= 0:
            how = f"was killed by signal {-status}" if status else "has stopped"
            raise LocalError(f"{self.name} {how}. Its log is {self.log}.")
        if status is not None:
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise LocalError(f"{self.name} has failed: {last_line} (from {self.log})")


def _child_environment() -> dict[str, str]:
    """Leave out the operator's PEERTUNE_ variables, which are meant for their own node."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("PEERTUNE_") or name == "PEERTUNE_PASSPHRASE_FILE"
    }


class ChildProcesses:
    """A group of child processes, which are stopped together when its `with` block ends.

    Each is run `--supervised`: it exits when its standard input closes.
    """

    def __init__(self) -> None:
        self.all: list[ChildProcess] = []

    def start(self, name: str, module: str, arguments: Sequence[str], log: Path) -> ChildProcess:
        command = (sys.executable, "-P", "-m", module, *arguments, "--supervised")
        return self._spawn(name, command, log)

    def restart(self, child: ChildProcess) -> ChildProcess:
        restarted = self._spawn(child.name, child.command, child.log)
        self.all.remove(child)
        for pipe in (child.process.stdin, child.process.stdout):
            assert pipe
            pipe.close()
        return restarted

    def _spawn(self, name: str, command: tuple[str, ...], log: Path) -> ChildProcess:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            # In a session of its own, Ctrl-C reaches only the parent, which stops them in order.
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=_child_environment(),
                start_new_session=True,
            )
        self.all.append(ChildProcess(name, process, log, command))
        return self.all[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = [child.process for child in self.all]
        try:
            for process in processes:
                process.terminate()
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            while time.monotonic() < deadline and any(each.poll() is None for each in processes):
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.communicate()
