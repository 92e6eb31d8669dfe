"""One way of training a task, and how its process is given the work. It must not load torch."""

import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

from node.worker.memory_estimate import MicroBatchPlan

REFERENCE = "reference"


@dataclass(frozen=True)
class Configuration:
    backend: str  # `REFERENCE`, or a name that PEERTUNE_EXACT_BACKEND takes.
    threads: int = 1
    plan: MicroBatchPlan | None = None
    processes: int = 1
    device: str = "cpu"
    environment: dict = field(default_factory=dict)
    is_arm: bool = False
    killed_at: int | None = None  # The step at which its process is killed.
    resumed_by: "Configuration | None" = None


def received_work():
    """Give the configuration, the assignment and the file of the task's training rows."""
    return pickle.loads(Path(sys.argv[1]).read_bytes())
