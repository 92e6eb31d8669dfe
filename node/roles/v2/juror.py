"""A verifier that is drawn for a dispute: check its one claim, seal the finding, and reveal it."""

import logging
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from blake3 import blake3

from node.chain.interface import wait_for_task
from node.chain.reconcile import reconcile
from node.common.concurrency import in_thread
from node.common.logs import current_task
from node.roles.v2.checks import TaskChecks, details_in
from node.roles.v2.duty import VotingDuty
from node.roles.v2.evidence import (
    MissingEvidenceError,
    MissingRowsError,
    TaskEvidence,
    UnfairTaskError,
    fetch_all,
    open_evidence,
)
from protocol.codec import Hash, TaggedRecord, Wei
from protocol.errors import PeerError
from protocol.opening import ForgeryError
from protocol.v2.claims import Claim, Subject, finding_for, parse_claim
from protocol.v2.log import WITNESS_BYTES
from protocol.v2.state import Dispute, JuryPhase, TaskV2
from protocol.v2.votes import ClaimKind, JurorFinding, finding_commitment

Found = tuple[JurorFinding, int]  # With its witness.
_TRUE, _FALSE = (JurorFinding.CLEARLY_TRUE, 0), (JurorFinding.CLEARLY_FALSE, 0)

logger = logging.getLogger(__name__)


class JurorVote(TaggedRecord, frozen=True):
    """A finding and its salt. It is stored before its commit is sent, as the reveal needs both."""

    TAG = "JurorVote"

    finding: JurorFinding
    witness: Wei
    salt: Hash


class JurorDuty(VotingDuty):
    """Judges each claim that this node is drawn for."""

    async def run(self) -> None:
        await reconcile(self._chain, self.duties, self._vote)

    def duties(self) -> list[tuple[bytes, int, int]]:
        """List the task, the dispute's number and the juror's position of each awaited vote."""
        return [
            (task.id, len(task.check.disputes), at)
            for task in self._chain.state.open_tasks.values()
            if task.check and task.check.open_dispute
            for at, juror in enumerate(task.check.open_dispute.jurors)
            if juror.holder == self._address and not juror.is_gone and juror.finding is None
        ]

    async def _vote(self, duty: tuple[bytes, int, int]) -> None:
        """One vote, which can be taken up again at any point."""
        task_id, number, position = duty
        current_task.set(task_id)
        chain, key = self._chain, f"{task_id.hex()}/{number}"
        task, vote = chain.state.tasks[task_id], self._database.get(JurorVote, key)
        assert task.check
        dispute = task.check.disputes[number - 1]
        if not dispute.jurors[position].committed:
            if vote is None:
                seed = dispute.jurors[position].seed.to_bytes(32)
                found = await self._in_time(task, partial(self.judge, task, dispute, seed))
                if found is None:
                    await chain.send(chain.contracts.abstain_from_jury(task.terms, position))
                    return
                words = found[0].name.lower().replace("_", " ")
                logger.info("Task %s: the disputed claim is %s.", task_id.hex()[:8], words)
                vote = JurorVote(*found, secrets.token_bytes(32))
                self._database.put(key, vote)
            sealed = finding_commitment(
                task_id, number, self._address, vote.finding, vote.witness, vote.salt
            )
            await chain.send(chain.contracts.commit_finding(task.terms, position, sealed))
        if vote is not None:
            await wait_for_task(
                chain,
                task_id,
                lambda x: x.check and x.check.disputes[-1].phase == JuryPhase.REVEALING,
            )
            await self.reveal(task, position, vote)

    async def reveal(self, task: TaskV2, position: int, vote: JurorVote) -> None:
        contracts = self._chain.contracts
        await self._chain.send(
            contracts.reveal_finding(task.terms, position, vote.finding, vote.witness, vote.salt)
        )

    async def judge(self, task: TaskV2, dispute: Dispute, seed: bytes) -> Found:
        kind, check = dispute.kind, task.check
        assert check
        if kind == ClaimKind.MISREPORT and dispute.shares[0] not in check.passed:
            return _FALSE  # An objection is judged by its own jury.
        try:
            wait_s = None if kind.is_download else task.terms.jury_s // 2
            evidence = await open_evidence(self._tools, task, wait_s)
            if kind.is_download:
                return await _look_for_files(evidence, dispute, seed)
            return await self._judge_claim(evidence, dispute, seed)
        except ForgeryError:  # The commitment itself is false, so no evidence can bear it out.
            return _FALSE if kind == ClaimKind.MISSING_ROWS else _TRUE
        except MissingEvidenceError as error:
            self._require_peers()
            if kind == ClaimKind.MISSING_ROWS:
                raise UnfairTaskError("the rows cannot be told without the spec") from error
        except MissingRowsError:
            self._require_peers()
        return _TRUE if kind.is_download else (JurorFinding.UNSUPPORTED, 0)

    async def _judge_claim(self, evidence: TaskEvidence, dispute: Dispute, seed: bytes) -> Found:
        claim, is_misreport = parse_claim(dispute.claim), dispute.kind == ClaimKind.MISREPORT
        shares = dispute.shares if is_misreport else range(len(evidence.shares))
        items = [Claim(Subject.DELIVERY, share) for share in shares]
        items += [item for share in shares for item in evidence.items(share)]
        if is_misreport:
            try:
                rows = details_in(evidence, shares[0]).rows
            except PeerError:
                return _TRUE
            items += [Claim(Subject.ROW, shares[0], at) for at in range(len(rows))]
        if claim is None or claim not in items:
            return _FALSE
        checks = TaskChecks(evidence, await self.model_folder(evidence.task))
        found = await (checks.check_ballot if is_misreport else checks.check)(claim, seed)
        return finding_for(found.distance), found.jury_witness


async def _look_for_files(evidence: TaskEvidence, dispute: Dispute, seed: bytes) -> Found:
    """Fetch the files that are said to be missing. This node then passes them on."""
    if dispute.kind == ClaimKind.MISSING_ROWS:
        files = [await evidence.held_out_rows()]
    else:
        # A party's claim is free, so it must not make a whole jury fetch every share.
        shares = dispute.shares[:1] if dispute.claimant else dispute.shares
        files = (await evidence.delivery()).files
        items = (item for share in shares for item in evidence.items(share))
        files += (await fetch_all(items, evidence.committed_file)).values()
    return JurorFinding.CLEARLY_FALSE, await in_thread(lambda: _witness_of(files, seed))


def _witness_of(files: Sequence[Path], seed: bytes) -> int:
    hasher = blake3(key=seed)
    for path in files:
        hasher.update_mmap(path)
    return int.from_bytes(hasher.digest(WITNESS_BYTES))
