"""Whether an unreliable trainer fails a task, and how. Its node and its worker must agree."""

from protocol.hashing import HashStream
from tests.adversaries.conduct import conduct_of

FAULTS = ("crash", "stall", "junk")


def fault_in(home, task_id):
    stream = HashStream("market fault", home.name.encode(), task_id)
    fails = stream.below(100) < conduct_of(home).get("fails_percent", 0)
    return FAULTS[stream.below(len(FAULTS))] if fails else None
