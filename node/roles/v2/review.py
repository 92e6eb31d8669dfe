"""What a requester makes sure of before it waives, and so pays."""

import random
from functools import partial
from pathlib import Path

import trio

from node.common.concurrency import in_thread
from node.jobs.events import EventKind
from node.jobs.handle import JobHandle
from node.jobs.records import AnyPosting
from node.roles.v2.checks import ShareResult, TaskChecks, details_in
from node.roles.v2.disputes import Objection
from node.roles.v2.evidence import AuditTools, MissingEvidenceError, TaskEvidence, open_evidence
from node.roles.v2.second_opinions import ask_second_opinions
from node.store.row_files import read_held_out_rows, read_training_rows
from protocol.errors import PeerError, PeertuneError
from protocol.opening import ForgeryError
from protocol.v2.access import is_payable
from protocol.v2.ballots import BallotDetails, readable_details
from protocol.v2.claims import CLEAR, Claim, Subject, parse_claim
from protocol.v2.differences import differing_items
from protocol.v2.log import witness_hash
from protocol.v2.state import TaskV2
from protocol.v2.votes import ClaimKind, SeatFault
from protocol.votes import Verdict

_TRAINERS_TURN_S = 6  # It sees the same false ballot, and two disputes at once waste one's gas.


class RequesterReview:
    """Looks for grounds to dispute the verdicts on one of this node's tasks."""

    def __init__(self, tools: AuditTools, handle: JobHandle, posting: AnyPosting) -> None:
        self._tools = tools
        self._chain = tools.chain
        self._handle = handle
        self._posting = posting
        self._emit = partial(handle.emit_for_task, posting)
        self._rechecked: dict[int, ShareResult] = {}

    async def objection(self, task: TaskV2) -> Objection | None:
        """Return what to dispute, or None to waive. It never returns while neither is right."""
        assert task.check
        if task.check.verdict != Verdict.ACCEPTED:
            return None
        # There must be time left for a dispute to be mined.
        act_at = task.check.timer.deadline - self._chain.contracts.rules.min_dispute_s // 2
        try:
            evidence = await open_evidence(
                self._tools, task, max(1, act_at - self._chain.state.head.time)
            )
        except ForgeryError as error:
            return Objection(ClaimKind.FORGERY, Claim(Subject.DELIVERY), str(error))
        details = {}
        for share in task.check.passed:
            try:
                details[share] = details_in(evidence, share)
            except PeerError as error:
                await trio.sleep(_TRAINERS_TURN_S)
                return Objection(ClaimKind.MISREPORT, Claim(Subject.BALLOT, share), str(error))
        if not is_payable(task):
            return None
        try:
            await evidence.delivery()
        except MissingEvidenceError as error:
            return await self._missing(None, error)
        if objection := await self._false_statement(evidence, details) or await self._recheck(
            evidence
        ):
            return await self._with_evidence(evidence, objection)
        await ask_second_opinions(self._tools, task, details)
        return None

    async def _missing(self, claim: Claim | None, error: MissingEvidenceError) -> Objection:
        """Claim that a file is withheld, which a node that is cut off cannot know."""
        if not self._tools.messenger.has_peers():
            await trio.sleep_forever()  # The task settles by itself, and the download goes on.
        return Objection(ClaimKind.MISSING_EVIDENCE, claim, str(error))

    async def _with_evidence(self, evidence: TaskEvidence, objection: Objection) -> Objection:
        """A claim is lost if the jurors cannot get its file, so this node must hold that first."""
        claim = objection.claim
        if claim and claim.subject in (Subject.STEP, Subject.BLOCKS):
            try:
                await evidence.committed_file(claim)
            except MissingEvidenceError as error:
                return await self._missing(claim, error)
        return objection

    async def _false_statement(
        self, evidence: TaskEvidence, details: dict[int, BallotDetails]
    ) -> Objection | None:
        """Hold each ballot to the rows' lengths, and an exact one to the hidden witnesses."""
        delivery, spec, folder = await evidence.delivery(), evidence.spec, self._handle.folder
        seed, shard = delivery.assignment.split_seed, spec.shard.index if spec.shard else 0
        rows = await in_thread(lambda: read_training_rows(folder.training_rows(shard), spec, seed))
        held_out = await in_thread(lambda: read_held_out_rows(folder.held_out_rows, spec, seed))
        hidden = delivery.summary.witness_hashes
        for share, stated in details.items():
            work = evidence.shares[share]
            for at, step in enumerate(work.steps):
                claim = Claim(Subject.STEP, share, at)
                if step < len(hidden) and witness_hash(stated.step(at).witness) != hidden[step]:
                    await trio.sleep(_TRAINERS_TURN_S)
                    return Objection(ClaimKind.MISREPORT, claim, "a seat's witness is false")
                if stated.step(at).tokens != sum(row.length for row in rows.batch(step)):
                    return Objection(ClaimKind.MISREPORT, claim, "a seat misstates its work")
            for at, (position, losses) in enumerate(zip(work.rows, stated.rows, strict=False)):
                row = held_out[position]
                if (losses.tokens, losses.labels) != (row.length, int(row.labelled.sum())):
                    return Objection(
                        ClaimKind.MISREPORT,
                        Claim(Subject.ROW, share, at),
                        "a seat misstates its work",
                    )
        return None

    async def _recheck(self, evidence: TaskEvidence) -> Objection | None:
        """Check shares here: all with --recheck, and otherwise those of seats once caught lying."""
        check, state = evidence.task.check, self._chain.state
        assert check

        def is_suspect(holder: str) -> bool:
            return any(each.fault == SeatFault.LIED for each in state.burned(holder))

        shares = [at for at in check.passed if is_suspect(str(check.shares[at].holder))]
        if self._handle.job.options.recheck:
            shares = list(range(len(check.shares)))
        checks = TaskChecks(evidence, Path(self._handle.job.options.model_folder))
        # There is only one claim of missing files, so its share must be hard to foresee.
        for share in random.sample(shares, len(shares)):
            self._emit(EventKind.RECHECK.event("Repeating the verifiers' checks here."))
            try:
                if objection := await self._recheck_share(checks, evidence, share):
                    return objection
            except MissingEvidenceError as error:
                return await self._missing(Claim(Subject.DELIVERY, share), error)
            except PeertuneError as error:
                self._emit(EventKind.NO_RECHECK.event(f"Could not repeat the checks. {error}"))
                break
        return None

    async def _recheck_share(
        self, checks: TaskChecks, evidence: TaskEvidence, share: int
    ) -> Objection | None:
        assert evidence.task.check
        if share not in self._rechecked:
            self._rechecked[share] = await checks.check_share(share)
        own = self._rechecked[share]
        if own.ballot.objection == ClaimKind.FORGERY:
            return Objection(ClaimKind.FORGERY, parse_claim(own.ballot.claim), own.detail)
        ours, theirs = map(readable_details, (own.ballot, evidence.task.check.passed.get(share)))
        if ours is None or theirs is None:
            return None
        for claim in differing_items(ours, theirs, share, evidence.spec):
            if (await checks.check_ballot(claim)).distance > CLEAR:
                return Objection(
                    ClaimKind.MISREPORT, claim, "a seat's results differ from this node's"
                )
        return None
