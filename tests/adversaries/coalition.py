"""One person who is requester, trainer and several seats at once, and tries any contract call."""

from msgspec.structs import replace

from protocol.ledger import Phase
from protocol.v2.deadlines import KeeperCall
from protocol.v2.state import CourtPhase, JuryPhase
from protocol.v2.votes import ClaimKind, JurorFinding
from tests.contracts.network import POOL
from tests.contracts.v2.honest import MEASURED, UNMEASURED
from tests.contracts.v2.job import (
    FALSE,
    FORGED_STEP,
    FORGERY,
    NO_EVIDENCE,
    NO_ROWS,
    PRICE,
    TRUE,
    WITNESS,
)

BALLOTS = [
    *(MEASURED, MEASURED, UNMEASURED, FORGERY, NO_EVIDENCE, NO_ROWS),
    replace(FORGERY, claim=bytes(32)),
    replace(MEASURED, loss_after=0),
    replace(MEASURED, loss_after=2**64 - 1),
    replace(MEASURED, loss_before=2**64 - 1),
    replace(MEASURED, work_ppm=10**6),
]
FINDINGS = [TRUE, FALSE, TRUE, FALSE, JurorFinding.UNSUPPORTED, JurorFinding.NARROWLY_TRUE]


class Coalition:
    """Picks among the moves that could be accepted now. The contracts may still refuse one."""

    def __init__(self, net, chance, requester, trainer, seats):
        self._net, self._chance, self._seats = net, chance, seats
        self.accounts = [requester, trainer, *seats]
        self._sealed = {}

    def move(self, facts):
        moves = [*self._in_the_task(facts)] * 3 + [*self._at_any_time(facts)]
        self._chance.choice(moves)()

    def _at_any_time(self, facts):
        net, job, pick = self._net, facts.job, self._chance.choice
        seat, account = pick(self._seats), pick(self.accounts)
        yield lambda: job.send(account, "keep", pick(list(KeeperCall)))
        yield pick(
            [
                lambda: net.send(seat, net.calls.leave(POOL)),
                lambda: net.send(seat, net.calls.unstake(POOL)),
                lambda: net.send(account, net.calls.withdraw()),
                *[lambda: net.rejoin(seat)] * 3,
            ]
        )
        if job.trainer in self.accounts:
            yield lambda: setattr(facts, "shows_evidence", self._chance.random() < 0.6)
        if job.requester in self.accounts:
            yield lambda: setattr(facts, "shows_rows", self._chance.random() < 0.6)

    def _in_the_task(self, facts):
        job = facts.job
        if job.task.phase < Phase.CHECKING:
            return self._before_the_check(job)
        if job.check is None or job.task.outcome:
            return ()
        if job.check.phase == CourtPhase.DISPUTED:
            return self._as_jurors(job)
        if job.check.phase == CourtPhase.DECIDED:
            return self._on_a_verdict(job)
        return self._as_seats(job)

    def _before_the_check(self, job):
        phase, pick = job.task.phase, self._chance.choice
        if job.requester in self.accounts:
            if phase == Phase.OPEN:
                yield lambda: job.assign(pick([PRICE] * 6 + [1, PRICE + PRICE // 4]))
            elif phase == Phase.TRAINING:
                yield lambda: job.send(job.requester, "challenge")
        if job.task.trainer in self.accounts:
            if phase == Phase.ASSIGNED:
                yield job.accept
            else:
                yield from (job.commit, job.commit, job.commit_window)
                yield lambda: job.send(job.trainer, pick(["answer", "answer", "back_out"]))

    def _as_seats(self, job):
        for at, share in enumerate(job.check.shares):
            if share.holder not in self.accounts or not share.is_voting:
                continue
            if share.committed:
                yield lambda at=at: job.reveal_vote(at, self._sealed[job.id, "share", at])
            elif self._chance.random() < 0.15:
                yield lambda at=at: job.send(job.holders[at], "abstain_from_share", at)
            else:
                ballot = self._sealed[job.id, "share", at] = self._chance.choice(BALLOTS)
                yield lambda at=at, ballot=ballot: job.commit_vote(at, ballot)

    def _as_jurors(self, job):
        for at, juror in enumerate(job.case.jurors):
            if juror.holder not in self.accounts or juror.is_gone or juror.finding:
                continue
            if job.case.phase == JuryPhase.REVEALING:
                yield lambda at=at: job.reveal_finding(at, *self._sealed[job.id, "juror", at])
            elif self._chance.random() < 0.15:
                yield lambda at=at, juror=juror: job.send(juror.holder, "abstain_from_jury", at)
            elif not juror.committed:
                vote = self._chance.choice(FINDINGS), self._chance.choice([WITNESS, 0])
                self._sealed[job.id, "juror", at] = vote
                yield lambda at=at, vote=vote: job.commit_finding(at, *vote)

    def _on_a_verdict(self, job):
        pick = self._chance.choice
        for account in self.accounts:
            if account in (job.requester, job.trainer, *job.holders):
                claim = pick(list(ClaimKind)[1:]), [pick(range(job.terms.seats))]
                claim += (pick([FORGED_STEP, bytes(32)]),)
                yield lambda account=account, claim=claim: job.dispute(account, *claim)
            if account in (job.requester, job.trainer):
                yield lambda account=account: job.waive(account)
