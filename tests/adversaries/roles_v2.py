"""Version 2's trainer and verifier, except where the network's conduct says otherwise.

`seats` gives the conduct of each share's first seat, `seat` that of every seat, and `lying_jurors`
how many of each jury's first jurors vote against what they find. `lazy_jurors` uphold unseen. So
no test depends on the draw.
"""

import trio
from msgspec.structs import replace

from node.roles.v2.checks import ShareResult, TaskChecks, forgery
from node.roles.v2.disputes import Objection
from node.roles.v2.evidence import open_evidence
from node.roles.v2.juror import JurorDuty
from node.roles.v2.seat import SeatDuty
from node.roles.v2.second_opinions import SecondOpinionDuty
from node.roles.v2.trainer import TrainerV2
from node.roles.v2.verifier import VerifierV2
from node.store.windowed_log import existing_log
from node.worker.messages import Checked
from protocol.codec import decode
from protocol.messages import Item, Want
from protocol.money import PPM
from protocol.v2 import pay
from protocol.v2.ballots import BallotDetails, RowLosses, StatedStep, details_of, passing_ballot
from protocol.v2.claims import Claim, Subject
from protocol.v2.messages import Opinion
from protocol.v2.votes import ClaimKind, JurorFinding, ShareBallot
from tests.adversaries.conduct import conduct_of
from tests.adversaries.trainer import ScriptedTraining

_GUESS = int.from_bytes(bytes([0, 128] * 6), "little")  # The likeliest float witness.
_OBJECTIONS = {"withheld": ClaimKind.MISSING_EVIDENCE, "no rows": ClaimKind.MISSING_ROWS}


def _home_of(duty):
    return duty._tools.blob_store._root.parent


def _with_rows(details, change):
    return replace(details, rows=tuple(map(change, details.rows)))


# What a seat does to the details of a share that it has really checked.
_LIES = {
    "wrong witness": lambda x: replace(x, witnesses=bytes(len(x.witnesses))),
    "inflates": lambda x: replace(
        x, rows=(replace(x.rows[0], before=1000 * x.rows[0].before), *x.rows[1:])
    ),
    "deflates": lambda x: _with_rows(x, lambda row: replace(row, after=9 * row.before)),
    "makes up losses": lambda x: _with_rows(x, lambda row: replace(row, before=1, after=1)),
    "unmeasured": lambda x: replace(x, rows=()),
    "overclaims": lambda x: replace(x, tokens=tuple(9 * each for each in x.tokens)),
}


class _LeakedChecks(TaskChecks):
    """Passes every item, with the witnesses that the trainer has in its log."""

    async def check(self, claim, *_):
        if claim.subject != Subject.STEP:
            return Checked()
        task, own = self._evidence.task, self._evidence.tools.blob_store._root
        logs = own.parent.parent.glob(f"*/blobs/{task.id.hex()}/log-{len(task.attempts)}")
        step = self._evidence.shares[claim.share].steps[claim.position]
        return Checked(witness=existing_log(next(logs)).witness(step) or 0)


class ScriptedSeat(SeatDuty):
    def _conduct(self, task, share):
        conduct = conduct_of(_home_of(self))
        is_first = all(seat.share != share for seat in task.check.former_seats)
        by_share = conduct.get("seats", [])[share : share + 1] if is_first else []
        return next(iter(by_share), conduct.get("seat", "honest"))

    async def _in_time(self, task, work):
        conduct = self._conduct(task, work.args[1])
        if conduct == "absent":
            await trio.sleep_forever()
        return None if conduct == "abstains" else await super()._in_time(task, work)

    async def check(self, task, share):
        conduct = self._conduct(task, share)
        if conduct == "reject":
            return forgery(Claim(Subject.STEP, share), "made up")
        if conduct in _OBJECTIONS and task.check.may_object(share, _OBJECTIONS[conduct]):
            return ShareResult(ShareBallot(_OBJECTIONS[conduct]), "made up")
        if conduct == "no details":
            return ShareResult(ShareBallot(loss_before=2, loss_after=1, work_ppm=PPM), "made up")
        if conduct == "accept":
            return await self._guess(task, share)
        if conduct == "colludes":
            evidence = await open_evidence(self._tools, task)
            return await _LeakedChecks(evidence, await self.model_folder(task)).check_share(share)
        result = await super().check(task, share)
        if conduct not in _LIES:
            return result
        details = _LIES[conduct](decode(result.ballot.details, BallotDetails))
        spec = await self._tools.inputs.spec(task, [], 0)
        return ShareResult(passing_ballot(details, pay.share_tokens(spec)), result.detail)

    async def _guess(self, task, share):
        """A ballot of the right shape, from a seat that fetches and computes nothing."""
        evidence = await open_evidence(self._tools, task)
        work, spec = evidence.shares[share], evidence.spec
        steps = [StatedStep(_GUESS, spec.recipe.batch_size * 10)] * len(work.steps)
        rows = [RowLosses(60 * PPM, 30 * PPM, 20, 10)] * len(work.rows)
        return ShareResult(
            passing_ballot(details_of(steps, rows), pay.share_tokens(spec)), "made up"
        )

    async def reveal(self, task, share, vote):
        if self._conduct(task, share) != "never reveals":
            await super().reveal(task, share, vote)


class ScriptedJuror(JurorDuty):
    async def judge(self, task, dispute, seed):
        conduct = conduct_of(_home_of(self))
        position = [juror.holder for juror in dispute.jurors].index(self._address)
        if position < conduct.get("lazy_jurors", 0):
            return JurorFinding.CLEARLY_TRUE, _GUESS
        finding, witness = await super().judge(task, dispute, seed)
        if position < conduct.get("lying_jurors", 0):
            is_true = finding <= JurorFinding.NARROWLY_TRUE
            finding = JurorFinding.CLEARLY_FALSE if is_true else JurorFinding.CLEARLY_TRUE
        return finding, witness


class ScriptedSecondOpinion(SecondOpinionDuty):
    async def opinion_on(self, task, claim):
        """A seat that is not honest on its own share gives no honest opinion either."""
        conduct = conduct_of(_home_of(self))
        own = [at for at, x in enumerate(task.check.shares) if x.holder == self._address]
        if any(ScriptedSeat._conduct(self, task, at) != "honest" for at in own) or conduct.get(
            "agrees"
        ):
            return Opinion.AGREES
        return await super().opinion_on(task, claim)


class ScriptedVerifierV2(VerifierV2):
    seat_class = ScriptedSeat
    juror_class = ScriptedJuror
    second_opinion_class = ScriptedSecondOpinion


class ScriptedTrainerV2(ScriptedTraining, TrainerV2):
    async def open_window(self, duty):
        task, conduct = self._chain.state.tasks[duty[0]], conduct_of(_home_of(self))
        if not (conduct.get("silent_trainer") and task.commitment):
            await super().open_window(duty)

    async def _before_commit(self, task, spec):
        await super()._before_commit(task, spec)
        for name in conduct_of(_home_of(self)).get("keeps", []):
            self._blob_store.path(Want(task.id, Item[name])).unlink()

    async def objection(self, task):
        conduct = conduct_of(_home_of(self))
        if conduct.get("accuses") and not task.check.disputes:
            return Objection(ClaimKind.MISREPORT, Claim(Subject.STEP), "of nothing")
        is_cheat = conduct.keys() & {"training", "silent_trainer", "keeps_adapter", "accomplice"}
        return None if is_cheat else await super().objection(task)
