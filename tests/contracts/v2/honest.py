"""What honest parties do on version 2, given what really happened in a task."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from protocol.ledger import Phase
from protocol.v2.deadlines import due_call
from protocol.v2.state import CourtPhase, JuryPhase
from protocol.v2.votes import ClaimKind
from protocol.votes import Verdict
from tests.contracts.v2.job import (
    FALSE,
    FORGED_STEP,
    FORGERY,
    NO_EVIDENCE,
    NO_ROWS,
    PASS,
    PRICE,
    TRUE,
    Job,
)

ROWS = "rows"
MEASURED = replace(PASS, loss_after=1_890_000, work_ppm=500_000)  # Half of the bonus.
UNMEASURED = replace(MEASURED, loss_before=0, loss_after=0)


@dataclass
class Facts:
    """What the chain cannot see of one task."""

    job: Job
    forged_share: int | None = None
    shows_evidence: bool = True
    shows_rows: bool = True
    # The shares' evidence, and ROWS, that an honest node has and so passes on.
    relayed: set = field(default_factory=set)
    sealed: dict = field(default_factory=dict)

    def fetch(self, item):
        if self.shows_rows if item == ROWS else self.shows_evidence:
            self.relayed.add(item)
        return item in self.relayed

    def has_adapter(self):
        return any(map(self.fetch, range(self.job.terms.seats)))

    def is_truthful(self, share):
        ballot = self.job.check.shares[share].ballot
        if ballot.objection.is_download:
            return True
        if share == self.forged_share:
            return ballot == FORGERY
        return ballot == MEASURED or (ballot == UNMEASURED and self.job.check.were_rows_withheld)


class HonestParties:
    """Lists the moves that are due from every account outside the coalition."""

    def __init__(self, coalition):
        self._coalition = coalition

    def moves(self, facts):
        job = facts.job
        task = job.task
        if task.phase == Phase.CLOSED:
            return []
        if task.check is None:
            moves = self._before_the_check(job)
        elif task.check.phase == CourtPhase.DISPUTED:
            moves = self._of_jurors(facts)
        elif task.check.phase == CourtPhase.DECIDED:
            moves = self._on_a_verdict(facts)
        else:
            moves = self._of_seats(facts)
        # A node does its own duty before it gives notice of anyone's.
        return list(moves) or ([job.keep] if due_call(task, job.net.chain.head) else [])

    def _is_honest(self, account):
        return account is not None and account not in self._coalition

    def _before_the_check(self, job):
        task = job.task
        if task.phase == Phase.OPEN and self._is_honest(job.requester):
            is_in_time = job.net.chain.head.time < task.timer.deadline
            if is_in_time and not task.attempts:
                yield job.assign
            else:
                yield lambda: job.send(job.requester, "cancel")
        if not self._is_honest(task.trainer):
            return
        if task.phase == Phase.ASSIGNED:
            is_in_time = job.net.chain.head.time < task.timer.deadline
            if is_in_time and task.price_wei == PRICE:
                yield job.accept
            else:
                yield lambda: job.send(job.trainer, "decline")
        elif task.challenge:
            yield lambda: job.send(job.trainer, "answer")
        else:
            yield job.commit_window if len(task.windows) + 1 < job.terms.windows else job.commit

    def _of_seats(self, facts):
        job = facts.job
        for at, share in enumerate(job.check.shares):
            if not share.is_voting or not self._is_honest(share.holder):
                continue
            if not share.committed:
                yield lambda at=at: self._vote(facts, at)
            elif job.check.phase == CourtPhase.REVEALING:
                yield lambda at=at: job.reveal_vote(at, facts.sealed["share", at])

    def _vote(self, facts, at):
        job = facts.job
        if not facts.fetch(at):
            ballot = NO_EVIDENCE
        elif at == facts.forged_share:
            ballot = FORGERY
        elif job.check.were_rows_withheld:
            ballot = UNMEASURED
        else:
            ballot = MEASURED if facts.fetch(ROWS) else NO_ROWS
        if not job.check.may_object(at, ballot.objection):
            job.send(job.holders[at], "abstain_from_share", at)
        else:
            facts.sealed["share", at] = ballot
            job.commit_vote(at, ballot)

    def _of_jurors(self, facts):
        job = facts.job
        for at, juror in enumerate(job.case.jurors):
            if juror.is_gone or juror.finding or not self._is_honest(juror.holder):
                continue
            if not juror.committed:
                yield lambda at=at: self._find(facts, at)
            elif job.case.phase == JuryPhase.REVEALING:
                yield lambda at=at: job.reveal_finding(at, facts.sealed["juror", at])

    def _find(self, facts, at):
        case = facts.job.case
        match case.kind:
            case ClaimKind.FORGERY:
                holds = facts.forged_share is not None and case.claim == FORGED_STEP
            case ClaimKind.MISREPORT:
                holds = not facts.is_truthful(case.shares[0])
            case ClaimKind.MISSING_EVIDENCE if case.claimant:
                holds = not facts.has_adapter()
            case ClaimKind.MISSING_EVIDENCE:
                holds = not all([*map(facts.fetch, case.shares)])
            case ClaimKind.MISSING_ROWS:
                holds = not facts.fetch(ROWS)
        facts.sealed["juror", at] = TRUE if holds else FALSE
        facts.job.commit_finding(at, facts.sealed["juror", at])

    def _on_a_verdict(self, facts):
        job, check = facts.job, facts.job.check
        if check.verdict == Verdict.ACCEPTED and (claim := next(self._claims(facts), None)):
            yield lambda: job.dispute(*claim)
            return
        for party in (job.requester, job.trainer):
            if self._is_honest(party) and party not in check.waived:
                yield lambda party=party: job.waive(party)

    def _claims(self, facts):
        """The trainer can check every ballot, and a seat the losses of the share before its own."""
        job, check = facts.job, facts.job.check
        false = [at for at, x in enumerate(check.shares) if x.ballot and not facts.is_truthful(at)]
        if self._is_honest(job.trainer) and job.trainer not in check.waived:
            if not check.were_rows_withheld and not facts.fetch(ROWS):
                yield job.trainer, ClaimKind.MISSING_ROWS
            yield from ((job.trainer, ClaimKind.MISREPORT, [at]) for at in false)
        if self._is_honest(job.requester) and job.requester not in check.waived:
            if not facts.has_adapter():
                yield job.requester, ClaimKind.MISSING_EVIDENCE
            for at in false:
                second = job.holders[(at + 1) % job.terms.seats]
                if self._is_honest(second) and check.shares[at].ballot != MEASURED:
                    yield second, ClaimKind.MISREPORT, [at]
