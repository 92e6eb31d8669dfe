"""A small version 2 task, and a log of made-up gradients for it."""

from msgspec.structs import replace

from protocol.hashing import digest
from protocol.task import Audit, AuditMode
from tests.protocol.samples import EXACT, with_recipe


def spec_of(steps=20, mode=AuditMode.SAMPLE, checked=6, shares=3, copies=1, window_steps=8):
    audit = Audit(mode, checked, 1, shares, copies, window_steps)
    return replace(with_recipe(EXACT, total_steps=steps), version=2, steps=steps, audit=audit)


SPEC = spec_of()


def seeds_of(count, name=0):
    return [digest("a window", name, at) for at in range(count)]
