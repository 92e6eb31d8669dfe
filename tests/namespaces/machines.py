"""A public machine and two behind a NAT, made of network namespaces that reach nothing else.

public ── 192.0.2.0/24 ── router ─┬─ 10.0.1.0/24 ── first hidden
                                  └─ 10.0.2.0/24 ── second hidden
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

_HOLD = ["sh", "-c", "echo ready; exec cat"]  # Keeps a namespace alive until its input closes.
# Only what a hidden machine starts towards the outside gets through. The rest is silently dropped.
_NAT = """
add table ip nat
add chain ip nat outward { type nat hook postrouting priority srcnat; }
add rule ip nat outward oifname wan masquerade
add chain ip nat through { type filter hook forward priority filter; policy drop; }
add rule ip nat through ct state established,related accept
add rule ip nat through oifname wan accept
add chain ip nat inward { type filter hook input priority filter; policy drop; }
"""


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
def machines_around_a_nat():
    nft = shutil.which("nft", path=f"{os.environ['PATH']}:/usr/sbin")
    if nft is None:
        pytest.skip("needs nftables, which `make test-full` installs")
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

        public = hold(["unshare", "--map-root-user", "--net", *_HOLD], "192.0.2.1")
        router, *hidden = (
            hold(public.command("unshare", "--net", *_HOLD), ip)
            for ip in ("192.0.2.2", "10.0.1.2", "10.0.2.2")
        )
        # The public machine has a route to the others too, so that only the router stops it.
        _plug(public, router, "wan", router.ip)
        for number, machine in enumerate(hidden, start=1):
            _plug(machine, router, f"lan{number}", f"10.0.{number}.1")
        router.run(nft, "; ".join(_NAT.strip().splitlines()))
        router.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        yield public, router, *hidden


def _plug(machine, router, socket, gateway):
    cable = ["name", socket, "type", "veth", "peer", "name", "eth0", "netns", machine.pid]
    router.run("ip", "link", "add", *cable)
    for end, device, ip in ((router, socket, gateway), (machine, "eth0", machine.ip)):
        end.run("ip", "address", "add", f"{ip}/24", "dev", device)
        end.run("ip", "link", "set", device, "up")
    machine.run("ip", "link", "set", "lo", "up")
    machine.run("ip", "route", "add", "default", "via", gateway)
