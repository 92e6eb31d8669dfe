"""Roles that are wrong on purpose: a liar, to bring on an appeal, and faults for the checks."""

import shutil

import trio

from contracts.binding import Call
from node.jobs.store import JobRow
from node.roles.requester.job_runner import Requester
from node.roles.trainer import Trainer
from node.roles.v1.verifier import Verifier, Vote
from node.worker.messages import Finding
from protocol.receipt import ADAPTER_FILE
from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict

LYING_SEATS = (0, 1)


class LyingVerifier(Verifier):
    """The first two seats reject without checking, so the trainer has to appeal."""

    async def check(self, task, group):
        if task.checks[group].seat_of(self._address) in LYING_SEATS:
            return Finding(Ballot(Verdict.FORGED, Reason.BLOCK, MAX_DISTANCE), "made up")
        return await super().check(task, group)

    def grounds_for_appeal(self, task, group, seat):
        """It is left to the trainer."""


class ForgetfulVerifier(Verifier):
    async def run(self):
        keys = [f"{task.hex()}/{group}" for task, group, _ in self._duties()]
        self._database.delete(Vote, keys)
        await super().run()


class ImpatientVerifier(Verifier):
    async def reveal(self, *arguments):
        with trio.move_on_after(0.05):
            await super().reveal(*arguments)
        await super().reveal(*arguments)


class ForgetfulTrainer(Trainer):
    async def train(self, task, spec, rows_by):
        shutil.rmtree(self.log_folder(task), ignore_errors=True)
        return await super().train(task, spec, rows_by)


class ForgetfulRequester(Requester):
    def __init__(self, *, jobs, **others):
        jobs._database.delete(JobRow, [job.id for job in jobs.all()])
        super().__init__(jobs=jobs, **others)


class CorruptingRequester(Requester):
    async def _finish(self, handle):
        await super()._finish(handle)
        (handle.folder.result / ADAPTER_FILE).write_bytes(b"smudged")


class LeakingTrainer(Trainer):
    """Gives a wei away, and then trips once."""

    has_leaked = False

    async def train(self, task, spec, rows_by):
        if not self.has_leaked:
            self.has_leaked = True
            await self._chain.send(Call("gift", task.terms.requester, b"", 1))
            raise KeyError("tripped")
        return await super().train(task, spec, rows_by)
