"""Second opinions on held-out rows: a party asks, and the seat of another share answers."""

import logging
import random
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from node.common.logs import current_task
from node.roles.v2.checks import TaskChecks, details_in
from node.roles.v2.disputes import Objection, dispute
from node.roles.v2.duty import VotingDuty
from node.roles.v2.evidence import AuditTools, open_evidence
from node.wallet.reserve import spare_wei
from protocol.errors import PeerError, PeertuneError
from protocol.v2.ballots import BallotDetails
from protocol.v2.claims import CLEAR, Claim, Subject
from protocol.v2.messages import Opinion, RowInquiry, RowReply
from protocol.v2.pay import deposit_wei
from protocol.v2.second_opinions import opinions_allowed, rows_in_doubt
from protocol.v2.state import CourtPhase, TaskV2
from protocol.v2.votes import ClaimKind
from protocol.votes import Verdict

_REPLY_S = 5  # Then a seat says that it is still at work.
_ASK_AGAIN_S = 0.5
_SEATS_ASKED = 3

logger = logging.getLogger(__name__)


async def ask_second_opinions(
    tools: AuditTools, task: TaskV2, details: Mapping[int, BallotDetails]
) -> None:
    """Have the rows that count most against this party measured again.

    A seat that finds other losses disputes them itself, since it has the rows to show the jury.
    """
    count = opinions_allowed(task, tools.chain.contracts.rules)
    claims = rows_in_doubt(task, details, tools.messenger.address, count, secrets.token_bytes(32))
    async with trio.open_nursery() as nursery:
        for claim in claims:
            nursery.start_soon(_ask_about, tools, task, claim)


async def _ask_about(tools: AuditTools, task: TaskV2, claim: Claim) -> None:
    assert task.check
    holders = [share.holder for share in task.check.shares]
    others = sorted({str(holders[at]) for at in task.check.passed} - {holders[claim.share]})
    inquiry = RowInquiry(task.id, claim.share, claim.position)
    for seat in random.sample(others, min(len(others), _SEATS_ASKED)):
        with trio.move_on_after(task.terms.dispute_s / 2), suppress(PeerError):
            while (
                reply := await tools.messenger.ask(seat, inquiry, RowReply)
            ).opinion != Opinion.AGREES:
                # One that differs has sent its dispute, which ends this review once it is seen.
                await trio.sleep(_ASK_AGAIN_S if reply.opinion == Opinion.PENDING else _REPLY_S)
            return


@dataclass
class _Inquiry:
    done: trio.Event = field(default_factory=trio.Event)
    opinion: Opinion | None = None  # None if the row could not be measured.


class SecondOpinionDuty(VotingDuty):
    """Measures the rows that a task's parties ask about, if this node passed one of its shares."""

    async def run(self) -> None:
        # By the task, its disputes so far and the party.
        self._asked: dict[tuple[bytes, int, str], dict[Claim, _Inquiry]] = {}
        async with trio.open_nursery() as self._nursery:
            self._tools.messenger.on_question(RowInquiry, self._on_inquiry)
            await trio.sleep_forever()

    async def _on_inquiry(self, party: str, inquiry: RowInquiry) -> RowReply:
        tasks = self._chain.state.open_tasks
        task = tasks.get(inquiry.task)
        if task is None or task.check is None or party not in (task.terms.requester, task.trainer):
            raise PeerError("you are no party to a task that is being checked")
        check, claim = task.check, Claim(Subject.ROW, inquiry.share, inquiry.position)
        if check.phase != CourtPhase.DECIDED:  # This node's view of the chain may be behind.
            return RowReply(Opinion.PENDING)
        own = {at for at in check.passed if check.shares[at].holder == self._address}
        if (
            check.verdict != Verdict.ACCEPTED
            or not own
            or claim.share not in check.passed.keys() - own
        ):
            raise PeerError("this node has no opinion to give on that share")
        self._asked = {key: each for key, each in self._asked.items() if key[0] in tasks}
        asked = self._asked.setdefault((task.id, len(check.disputes), party), {})
        if claim not in asked:
            if len(asked) >= opinions_allowed(task, self._chain.contracts.rules):
                raise PeerError("you have had all the second opinions that a task allows")
            asked[claim] = _Inquiry()
            self._nursery.start_soon(self._answer, task, claim, asked[claim])
        with trio.move_on_after(_REPLY_S):
            await asked[claim].done.wait()
            if (opinion := asked[claim].opinion) is None:
                raise PeerError("this node could not measure the row")
            return RowReply(opinion)
        return RowReply(Opinion.PENDING)

    async def _answer(self, task: TaskV2, claim: Claim, inquiry: _Inquiry) -> None:
        current_task.set(task.id)
        try:
            inquiry.opinion = await self.opinion_on(task, claim)
        except (PeertuneError, OSError) as error:
            logger.info("Task %s: no second opinion: %s", task.id.hex()[:8], error)
        except Exception:  # It must not end this node's votes, which run beside it.
            logger.exception("Task %s: the second opinion failed.", task.id.hex()[:8])
        inquiry.done.set()

    async def opinion_on(self, task: TaskV2, claim: Claim) -> Opinion:
        chain, evidence = (
            self._chain,
            await open_evidence(self._tools, task, task.terms.dispute_s // 2),
        )
        if claim.position >= len(details_in(evidence, claim.share).rows):
            raise PeerError("the share has no such row")
        found = await TaskChecks(evidence, await self.model_folder(task)).check_ballot(claim)
        if found.distance <= CLEAR:
            return Opinion.AGREES
        if await spare_wei(chain, self._address) < deposit_wei(task.terms, chain.contracts.rules):
            raise PeerError("the losses differ, but this node cannot spare the deposit")
        why = "another seat's held-out losses are false"
        await dispute(chain, task, Objection(ClaimKind.MISREPORT, claim, why))
        return Opinion.DIFFERS
