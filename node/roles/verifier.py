"""The verifier: hold seats, and when drawn, check, commit, reveal, and appeal if outvoted."""

import logging
import secrets
from contextlib import suppress
from functools import partial

import trio

from node.appeals import appeal
from node.chain.interface import task_when
from node.concurrency import alongside
from node.duties import attend
from node.files import write_whole
from node.inspection import Inspection
from node.peer import Peer
from node.shelf import Shelf
from node.worker.orders import Finding, Worker
from protocol.codec import Hash, Record
from protocol.errors import LocalError, PeertuneError
from protocol.ledger import CheckPhase, Task
from protocol.messages import Item, PoolRequest, Report, Want
from protocol.model import ModelPin
from protocol.money import format_coins
from protocol.votes import Ballot, Judgement, Reason, Verdict, vote_commitment

_ATTEMPTS = 2
logger = logging.getLogger(__name__)


class Vote(Record, frozen=True):
    """Stored before the commit is sent: without the salt there can be no reveal."""

    finding: Finding
    salt: Hash


class Verifier:
    def __init__(self, peer: Peer, worker: Worker, shelf: Shelf) -> None:
        self.peer = peer
        self._worker = worker
        self._shelf = shelf
        self._request_in, self._requests = trio.open_memory_channel[ModelPin](4)

    async def take_seats(self) -> None:
        """In the operator's pools, and in those joined on demand before."""
        for model in self._shelf.own:
            await self._join(model.pin)
        for pin in self.peer.database.all(ModelPin):
            await self._join_on_demand(pin)

    async def leave_seats(self) -> None:
        """A node that is not running must not be drawn. Its stake stays, for when it returns."""
        chain = self.peer.chain
        for pin in self.peer.database.all(ModelPin):
            if self.peer.address in chain.state.pool(pin.id):
                await chain.send_unseen(chain.contracts.leave(pin.id))

    async def run(self) -> None:
        async with alongside(partial(attend, self.peer.chain, self._duties, self._serve)):
            async for pin in self._requests:
                await self._join_on_demand(pin)

    def hear(self, request: PoolRequest) -> None:
        # A seat that was lost to a penalty is taken again only when the operator restarts the node.
        if self.peer.database.get(ModelPin, request.model.id.hex()) is None:
            with suppress(trio.WouldBlock):
                self._request_in.send_nowait(request.model)

    async def _join_on_demand(self, pin: ModelPin) -> None:
        try:
            await self._join((await self._shelf.obtain(pin)).pin)
        except PeertuneError as error:
            logger.info("Not joining a pool: %s", error)

    async def _join(self, pin: ModelPin) -> None:
        peer, chain = self.peer, self.peer.chain
        if peer.address not in chain.state.pool(pin.id):
            top_up_wei = peer.rules.stake_wei - await chain.stake_wei(pin.id)
            await chain.send(chain.contracts.join(pin.id, top_up_wei))
            stake = format_coins(peer.rules.stake_wei)
            logger.info("Took a seat in the pool for %s, with a stake of %s.", pin.label, stake)
        peer.database.put(pin.id.hex(), pin)

    def _duties(self) -> list[tuple[bytes, int, int]]:
        return [
            (task.id, group, seat)
            for task in self.peer.chain.state.open_tasks.values()
            for group, check in enumerate(task.checks)
            if (seat := check.seat_of(self.peer.address)) is not None
        ]

    async def _serve(self, duty: tuple[bytes, int, int]) -> None:
        task_id, group, seat = duty
        peer, chain, key = self.peer, self.peer.chain, f"{task_id.hex()}/{group}"
        task = chain.state.tasks[task_id]

        if self._may_commit(task, group, seat):
            if peer.database.get(Vote, key) is None:
                finding = await self.check(task, group)
                logger.info("Task %s: %s.", task_id.hex()[:8], finding.detail)
                peer.database.put(key, Vote(finding, secrets.token_bytes(32)))
            task = chain.state.tasks[task_id]
        vote = peer.database.get(Vote, key)
        if vote is None:
            return
        self._write_report(task, group, vote.finding)
        ballot, on_appeal = vote.finding.ballot, task.checks[group].seats[seat].on_appeal

        if self._may_commit(task, group, seat):
            sealed = vote_commitment(task_id, group, on_appeal, peer.address, ballot, vote.salt)
            await chain.send(chain.contracts.commit_vote(task.terms, group, seat, sealed))

        task = await task_when(
            chain, task_id, lambda t: t.checks[group].phase >= CheckPhase.REVEALING
        )
        check, mine = task.checks[group], task.checks[group].seats[seat]
        sealed_in_this_round = mine.committed and mine.ballot is None and mine.judgement is None
        if check.phase == CheckPhase.REVEALING and sealed_in_this_round:
            await self.reveal(task, group, seat, vote)

        task = await task_when(chain, task_id, lambda task: task.checks[group].is_decided)
        grounds = self.grounds_for_appeal(task, group, seat)
        if grounds is not None:
            await appeal(peer, task_id, group, grounds)

    @staticmethod
    def _may_commit(task: Task, group: int, seat: int) -> bool:
        check = task.checks[group]
        open_to_it = check.phase == CheckPhase.COMMITTING and seat >= check.draw_from
        return open_to_it and not check.seats[seat].committed

    async def check(self, task: Task, group: int) -> Finding:
        model = self._shelf.get(task.terms.pool)
        # Half of the time is for the evidence to arrive, and half for checking it.
        until = task.checks[group].deadline - task.terms.check_s // 2
        problem = "this node no longer serves the model"
        for _ in range(_ATTEMPTS if model else 0):
            assert model
            try:
                inspection = Inspection(self.peer, self._worker, task, group, model.folder, until)
                return await inspection.run()
            except LocalError as error:
                logger.warning("Task %s: %s", task.id.hex()[:8], error)
                problem = "this node's worker failed"
        return Finding(Ballot(Verdict.UNDECIDED, Reason.OWN_FAILURE), problem)

    async def reveal(self, task: Task, group: int, seat: int, vote: Vote) -> None:
        chain, ballot = self.peer.chain, vote.finding.ballot
        await chain.send(chain.contracts.reveal_vote(task.terms, group, seat, ballot, vote.salt))

    def grounds_for_appeal(self, task: Task, group: int, seat: int) -> str | None:
        """Only a check that was really made, against votes that claim otherwise, can win."""
        check = task.checks[group]
        mine = check.seats[seat]
        if mine.ballot is None or not mine.ballot.is_measured or mine.judgement == Judgement.PAID:
            return None
        if check.verdict in (Verdict.WITHHELD, Verdict.UNDECIDED):
            return None
        agreed = mine.ballot.verdict == Verdict.ACCEPTED == check.verdict
        if agreed and mine.ballot.loss_before == 0 and any(b.loss_before for b in check.ballots):
            return None
        return "this node's check was outvoted"

    def _write_report(self, task: Task, group: int, finding: Finding) -> None:
        assert task.commitment
        log_root, adapter_hash = task.commitment.log_root, task.commitment.adapter_hash
        report = Report(
            task.id, group, log_root, adapter_hash, finding.ballot, finding.detail[:400]
        )
        path = self.peer.custody.path(Want(task.id, Item.REPORT, group))
        if not path.exists():
            write_whole(path, self.peer.seal(report))
