"""The peertune command, with a trainer that is as unreliable as its conduct says."""

import os
import signal

import trio

from node.cli.main import main
from node.roles.v1.trainer import TrainerV1
from node.runtime.services import RoleClasses
from tests.adversaries.conduct import home_of
from tests.benchmarks.market.faults import fault_in


class UnreliableTrainer(TrainerV1):
    async def train(self, task, spec, rows_by):
        fault, crashed = fault_in(home_of(self), task.id), home_of(self) / "crashed"
        if fault == "crash" and not crashed.exists():
            crashed.write_text(task.id.hex())
            os.kill(os.getpid(), signal.SIGKILL)
        if fault in ("crash", "stall"):
            await trio.sleep_forever()
        return await super().train(task, spec, rows_by)

    async def answer_challenge(self, challenge):
        if fault_in(home_of(self), challenge[0]) not in ("crash", "stall"):
            await super().answer_challenge(challenge)

    async def grounds_for_appeal(self, task, group):
        if fault_in(home_of(self), task.id) is None:
            return await super().grounds_for_appeal(task, group)
        return None


if __name__ == "__main__":
    main(RoleClasses(trainer=UnreliableTrainer, worker_module="tests.benchmarks.market.worker"))
