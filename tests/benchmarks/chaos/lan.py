"""Machines on one switch, made of network namespaces that reach nothing else."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager

HUB_IP = "10.77.0.1"
_NEW_NET = 0x40000000
_NOWHERE = "02:00:00:00:00:00"
_INSIDE = "CHAOS_HAS_NAMESPACE"
_libc = ctypes.CDLL(None, use_errno=True)


def start_again_inside():
    """As root of a new user namespace, in which this process may make and enter networks."""
    if _INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1"})


def _ip(*arguments, **options):
    subprocess.run(["ip", *arguments], check=True, **options)


def _must(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _this_network():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Machine:
    def __init__(self, ip):
        self.ip = ip
        self.network = _this_network()
        self.device = "eth0"

    @contextmanager
    def inside(self):
        """This thread's sockets and children belong to the machine."""
        before = _this_network()
        try:
            _must(_libc.setns(self.network, _NEW_NET))
            yield
        finally:
            _must(_libc.setns(before, _NEW_NET))
            os.close(before)

    def lose_packets_to(self, other):
        """Silently, as a broken route does: the sender gets no error."""
        with self.inside():
            _ip("neighbour", "replace", other.ip, "lladdr", _NOWHERE, "dev", self.device)

    def reach(self, other):
        with self.inside():
            _ip("neighbour", "delete", other.ip, "dev", self.device)


def make_lan(count):
    """The first machine is the one that this thread is on, and holds the switch."""
    machines = [Machine(HUB_IP)]
    _ip("link", "add", "eth0", "type", "bridge")
    for number in range(2, count + 1):
        with machines[0].inside():
            _must(_libc.unshare(_NEW_NET))
            machines.append(Machine(f"10.77.0.{number}"))
        network, port = machines[-1].network, f"port{number}"
        cable = ["type", "veth", "peer", "name", "eth0", "netns", f"/proc/self/fd/{network}"]
        _ip("link", "add", "name", port, "master", "eth0", "up", *cable, pass_fds=[network])
    for machine in machines:
        with machine.inside():
            _ip("address", "add", f"{machine.ip}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("link", "set", device, "up")
    return machines
