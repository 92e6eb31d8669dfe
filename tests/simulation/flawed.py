"""Roles that are wrong on purpose: a liar, to bring on an appeal, and faults for the checks."""

import shutil

import trio

from contracts.binding import Call
from node.jobs.store import JobRow
from node.roles.requester.job_runner import Requester
from node.roles.v1.verifier import Verifier
from node.roles.v2.checks import forgery
from node.roles.v2.seat import SeatDuty, ShareVote
from node.roles.v2.trainer import TrainerV2
from node.roles.v2.verifier import VerifierV2
from node.worker.messages import Finding
from protocol.receipt import ADAPTER_FILE
from protocol.v2.claims import Claim, Subject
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


class _LyingSeat(SeatDuty):
    async def check(self, task, share):
        if share in LYING_SEATS and task.check.round == 1:
            return forgery(Claim(Subject.STEP, share), "made up")
        return await super().check(task, share)


class LyingVerifierV2(VerifierV2):
    """The first two shares' seats claim a forgery without checking, so juries are drawn."""

    seat_class = _LyingSeat


LIARS = {"verifier": LyingVerifier, "verifier_v2": LyingVerifierV2}


class _ForgetfulSeat(SeatDuty):
    async def run(self):
        keys = [f"{task.hex()}/{share}/{round_}" for task, share, round_ in self.duties()]
        self._database.delete(ShareVote, keys)
        await super().run()


class ForgetfulVerifier(VerifierV2):
    seat_class = _ForgetfulSeat


class _ImpatientSeat(SeatDuty):
    async def reveal(self, *arguments):
        with trio.move_on_after(0.05):
            await super().reveal(*arguments)
        await super().reveal(*arguments)


class ImpatientVerifier(VerifierV2):
    seat_class = _ImpatientSeat


class ForgetfulTrainer(TrainerV2):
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


class LeakingTrainer(TrainerV2):
    """Gives a wei away, and then trips once."""

    has_leaked = False

    async def train(self, task, spec, rows_by):
        if not self.has_leaked:
            self.has_leaked = True
            await self._chain.send(Call("gift", task.terms.requester, b"", 1))
            raise KeyError("tripped")
        return await super().train(task, spec, rows_by)
