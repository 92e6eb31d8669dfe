"""Two machines on one cable, made of network namespaces that reach nothing else."""

import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

_HOLD = ["sh", "-c", "echo ready; exec cat"]  # Keeps a namespace alive until its input closes.


@dataclass(frozen=True)
class Machine:
    pid: int
    ip: str

    def command(self, *arguments):
        inside = ["nsenter", "--target", self.pid, "--user", "--net", "--preserve-credentials"]
        return list(map(str, [*inside, *arguments]))

    def run(self, *arguments):
        finished = subprocess.run(
            self.command(*arguments), capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    @contextmanager
    def started(self, *arguments, **streams):
        with subprocess.Popen(self.command(*arguments), text=True, **streams) as process:
            try:
                yield process
            finally:
                process.terminate()


@contextmanager
def two_machines():
    with ExitStack() as stack:

        def hold(command, ip):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            try:
                holder = stack.enter_context(subprocess.Popen(command, **pipes))
            except FileNotFoundError:
                pytest.skip("needs Linux, with unshare and nsenter")
            if not holder.stdout.readline():
                pytest.skip("this user may not make network namespaces")
            return Machine(holder.pid, ip)

        first = hold(["unshare", "--map-root-user", "--net", *_HOLD], "192.0.2.1")
        second = hold(first.command("unshare", "--net", *_HOLD), "192.0.2.2")
        cable = ["name", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second.pid]
        first.run("ip", "link", "add", *cable)
        for machine in (first, second):
            machine.run("ip", "address", "add", f"{machine.ip}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                machine.run("ip", "link", "set", device, "up")
        yield first, second
