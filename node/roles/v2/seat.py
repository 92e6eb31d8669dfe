"""A verifier that is drawn for a share: check it, seal the ballot, and reveal it."""

import logging
import secrets
from contextlib import suppress
from functools import partial

from node.chain.interface import wait_for_task
from node.chain.reconcile import reconcile
from node.common.files import write_atomically
from node.common.logs import current_task
from node.roles.v2.checks import ShareResult, TaskChecks, forgery
from node.roles.v2.duty import VotingDuty
from node.roles.v2.evidence import MissingEvidenceError, MissingRowsError, open_evidence
from protocol.codec import Hash, TaggedRecord
from protocol.messages import Item, Want
from protocol.opening import ForgeryError
from protocol.v2.claims import Claim, Subject
from protocol.v2.messages import ShareReport, ballot_hash
from protocol.v2.state import CourtPhase, TaskV2
from protocol.v2.votes import ClaimKind, ShareBallot, ballot_commitment

logger = logging.getLogger(__name__)


class ShareVote(TaggedRecord, frozen=True):
    """A ballot and its salt. It is stored before its commit is sent, as the reveal needs both."""

    TAG = "ShareVote"

    ballot: ShareBallot
    detail: str
    salt: Hash


class SeatDuty(VotingDuty):
    """Votes on each share that this node holds."""

    async def run(self) -> None:
        await reconcile(self._chain, self.duties, self._vote)

    def duties(self) -> list[tuple[bytes, int, int]]:
        """List the task, the share and the round of each vote that is awaited."""
        return [
            (task.id, at, task.check.round)
            for task in self._chain.state.open_tasks.values()
            if task.check
            for at, share in enumerate(task.check.shares)
            if share.is_voting and share.holder == self._address
        ]

    async def _vote(self, duty: tuple[bytes, int, int]) -> None:
        """One vote, which can be taken up again at any point."""
        task_id, share, round_ = duty
        current_task.set(task_id)
        chain, key = self._chain, f"{task_id.hex()}/{share}/{round_}"
        task, vote = chain.state.tasks[task_id], self._database.get(ShareVote, key)
        assert task.check
        if not task.check.shares[share].committed:
            if vote is None:
                result = await self._in_time(task, partial(self.check, task, share))
                if result is None or not task.check.may_object(share, result.ballot.objection):
                    await chain.send(chain.contracts.abstain_from_share(task.terms, share))
                    return
                logger.info("Task %s: %s.", task_id.hex()[:8], result.detail)
                vote = ShareVote(result.ballot, result.detail, secrets.token_bytes(32))
                self._database.put(key, vote)
            with suppress(OSError):  # The chain has the vote, with or without its report.
                self._write_report(task, share, vote)
            sealed = ballot_commitment(
                task_id, share, round_, self._address, vote.ballot, vote.salt
            )
            await chain.send(chain.contracts.commit_vote(task.terms, share, sealed))
        if vote is not None:
            await wait_for_task(
                chain, task_id, lambda x: x.check and x.check.phase == CourtPhase.REVEALING
            )
            await self.reveal(task, share, vote)

    async def check(self, task: TaskV2, share: int) -> ShareResult:
        model_folder = await self.model_folder(task)
        try:
            evidence = await open_evidence(self._tools, task)
            return await TaskChecks(evidence, model_folder).check_share(share)
        except ForgeryError as error:
            return forgery(Claim(Subject.DELIVERY), str(error))
        except (MissingEvidenceError, MissingRowsError) as error:
            self._require_peers()
            is_rows = isinstance(error, MissingRowsError)
            kind = ClaimKind.MISSING_ROWS if is_rows else ClaimKind.MISSING_EVIDENCE
            return ShareResult(ShareBallot(kind), str(error))

    async def reveal(self, task: TaskV2, share: int, vote: ShareVote) -> None:
        chain = self._chain
        await chain.send(chain.contracts.reveal_vote(task.terms, share, vote.ballot, vote.salt))

    def _write_report(self, task: TaskV2, share: int, vote: ShareVote) -> None:
        assert task.commitment
        report = ShareReport(
            task.id, share, task.commitment, ballot_hash(vote.ballot), vote.detail[:400]
        )
        path = self._tools.blob_store.path(Want(task.id, Item.REPORT, share))
        write_atomically(path, self._tools.messenger.seal(report))
