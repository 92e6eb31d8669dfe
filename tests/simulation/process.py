"""One run of a node's process, from its start to its kill. All that it does passes `effect`."""

import errno
import os
import random
from contextlib import contextmanager
from contextvars import ContextVar

import trio

# In the past, so that real files' times never make them look old.
EPOCH_S = 1_700_000_000
current_process = ContextVar("life", default=None)


class Killed(BaseException):
    """Unwinds a dead process's code. Nothing that this code then does is seen."""


class Process:
    """One simulated process of a node, whose tasks a kill cancels together."""

    def __init__(self, machine, nursery):
        self.machine = machine
        self.is_dead = False
        self.entropy = machine.world.chance("entropy", machine.name, machine.starts)
        self._nursery = nursery

    def start(self, function, *arguments):
        """Run it as a task of this process, whoever asks."""

        async def run():
            current_process.set(self)
            await function(*arguments)

        if not self.is_dead:
            self._nursery.start_soon(run)

    def end(self):
        self.is_dead = True
        self._nursery.cancel_scope.cancel()

    def require_alive(self):
        if self.is_dead:
            raise Killed

    def require_room(self):
        if self.machine.is_disk_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def effect(self, kind, what, *, on_disk=False):
        """Around anything that outlasts the process or leaves it. A fault may strike here."""
        self.require_alive()
        number = self.machine.before_effect(kind, what)
        self.require_alive()
        if on_disk:
            self.require_room()
        yield
        self.machine.after_effect(number)
        self.require_alive()


def chance_of(*names):
    return random.Random("/".join(map(str, names)))


def wall_time():
    return EPOCH_S + trio.current_time()
