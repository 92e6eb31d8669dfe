"""The verifier: when drawn, check, commit, reveal, and appeal if outvoted."""

import logging
import secrets

import trio

from node.chain.interface import ChainV1, wait_for, wait_for_task
from node.chain.reconcile import reconcile
from node.common.concurrency import background_tasks
from node.common.files import write_atomically
from node.common.logs import current_task
from node.peer.blob_store import BlobStore
from node.peer.messenger import Messenger
from node.peer.model_cache import ModelCache
from node.peer.task_inputs import TaskInputs
from node.roles.v1.appeals import appeal
from node.roles.v1.audit import AuditRun
from node.store.database import Database
from node.wallet.reserve import spare_wei
from node.worker.messages import Finding, Worker
from protocol.codec import Hash, TaggedRecord
from protocol.errors import LocalError, PeertuneError
from protocol.ledger import CheckPhase, Seat, Task
from protocol.messages import Item, Report, Want
from protocol.model import ModelPin
from protocol.money import format_coins
from protocol.rules import Tariff
from protocol.v1.pay import appeal_bond_wei
from protocol.votes import Ballot, Judgement, Reason, Verdict, vote_commitment

_ATTEMPTS = 3
_NOT_CHECKED = Finding(Ballot(Verdict.UNDECIDED, Reason.OWN_FAILURE), "this node could not check")
logger = logging.getLogger(__name__)


class Vote(TaggedRecord, frozen=True):
    """A vote and its salt. It is stored before its commit is sent, as the reveal needs both."""

    TAG = "Vote"

    finding: Finding
    salt: Hash


class Verifier:
    """The role that checks other peers' training, and votes on it."""

    def __init__(
        self,
        *,
        chain: ChainV1,
        messenger: Messenger,
        blob_store: BlobStore,
        database: Database,
        worker: Worker,
        model_cache: ModelCache,
        tariff: Tariff,
    ) -> None:
        self._address = messenger.address
        self._chain = chain
        self._messenger = messenger
        self._blob_store = blob_store
        self._inputs = TaskInputs(chain, messenger, blob_store)
        self._database = database
        self._tariff = tariff
        self._worker = worker
        self._model_cache = model_cache

    async def run(self) -> None:
        await reconcile(self._chain, self._duties, self._vote)

    def shutdown_warnings(self) -> list[str]:
        tasks = self._chain.state.tasks
        return [
            f"Task {task_id.hex()[:8]} is waiting for this node's vote. Start it again soon, or it "
            "loses a tenth of its stake."
            for task_id, group, seat in self._duties()
            if tasks[task_id].checks[group].seats[seat].ballot is None
            and tasks[task_id].checks[group].seats[seat].judgement is None
        ]

    def _duties(self) -> list[tuple[bytes, int, int]]:
        return [
            (task.id, group, seat)
            for task in self._chain.state.open_tasks.values()
            for group, check in enumerate(task.checks)
            if (seat := check.seat_of(self._address)) is not None
        ]

    async def _vote(self, duty: tuple[bytes, int, int]) -> None:
        """One seat's work, from the draw to any appeal. It can be taken up again at any point."""
        task_id, group, seat = duty
        current_task.set(task_id)
        chain, key = self._chain, f"{task_id.hex()}/{group}"
        task = chain.state.tasks[task_id]

        if self._may_commit(task, group, seat):
            if self._database.get(Vote, key) is None:
                finding = await self.check(task, group)
                logger.info("Task %s: %s.", task_id.hex()[:8], finding.detail)
                self._database.put(key, Vote(finding, secrets.token_bytes(32)))
            task = chain.state.tasks[task_id]
        vote = self._database.get(Vote, key)
        if vote is None:
            return
        self._write_report(task, group, vote.finding)
        ballot, on_appeal = vote.finding.ballot, task.checks[group].seats[seat].on_appeal

        if self._may_commit(task, group, seat):
            sealed = vote_commitment(task_id, group, on_appeal, self._address, ballot, vote.salt)
            await chain.send(chain.contracts.commit_vote(task.terms, group, seat, sealed))

        task = await wait_for_task(
            chain, task_id, lambda t: t.checks[group].phase >= CheckPhase.REVEALING
        )
        check, mine = task.checks[group], task.checks[group].seats[seat]
        sealed_in_this_round = mine.committed and mine.ballot is None and mine.judgement is None
        if check.phase == CheckPhase.REVEALING and sealed_in_this_round:
            await self.reveal(task, group, seat, vote)

        task = await wait_for_task(chain, task_id, lambda task: task.checks[group].is_decided)
        check, grounds = task.checks[group], self.grounds_for_appeal(task, group, seat)
        if grounds is None or check.phase != CheckPhase.DECIDED:
            return
        if await self._can_risk_appeal(task, check.seats[seat]):
            await appeal(chain, task_id, group, grounds)

    @staticmethod
    def _may_commit(task: Task, group: int, seat: int) -> bool:
        check = task.checks[group]
        open_to_it = check.phase == CheckPhase.COMMITTING and seat >= check.draw_from
        return open_to_it and not check.seats[seat].committed

    async def check(self, task: Task, group: int) -> Finding:
        # Half of the time is for the evidence to arrive, and half for checking it.
        until = task.checks[group].deadline - task.terms.check_s // 2
        # Being absent costs a tenth of the stake, and admitting defeat only the fee.
        vote_by = task.checks[group].deadline - self._chain.contracts.rules.min_check_s // 5
        chain = self._chain

        async def give_up_in_time() -> None:
            await wait_for(chain, lambda: chain.state.head.time > vote_by)
            logger.warning("Task %s: there is no time left to check it.", task.id.hex()[:8])
            nursery.cancel_scope.cancel()

        async with background_tasks(give_up_in_time) as nursery:
            return await self._audit_with_retries(task, group, until)
        return _NOT_CHECKED

    async def _audit_with_retries(self, task: Task, group: int, until: int) -> Finding:
        pin = self._database.get(ModelPin, task.terms.pool.hex())
        for attempt in range(_ATTEMPTS):
            # A disk or a memory that is full now may not be for long.
            await trio.sleep(attempt * self._chain.contracts.rules.min_check_s / 30)
            try:
                if pin is None:
                    raise LocalError("this home does not know the pool's model")
                folder = (await self._model_cache.obtain(pin)).folder
                audit = AuditRun(
                    chain=self._chain,
                    inputs=self._inputs,
                    worker=self._worker,
                    tariff=self._tariff,
                    task=task,
                    group=group,
                    model_folder=folder,
                    until=until,
                )
                return await audit.run()
            except PeertuneError as error:
                logger.warning("Task %s: %s", task.id.hex()[:8], error)
        return _NOT_CHECKED

    async def reveal(self, task: Task, group: int, seat: int, vote: Vote) -> None:
        chain, ballot = self._chain, vote.finding.ballot
        await chain.send(chain.contracts.reveal_vote(task.terms, group, seat, ballot, vote.salt))

    def grounds_for_appeal(self, task: Task, group: int, seat: int) -> str | None:
        """Why to appeal, if so. Only a real check, against votes that claim otherwise, can win."""
        check = task.checks[group]
        mine = check.seats[seat]
        if mine.ballot is None or mine.judgement == Judgement.PAID:
            return None
        if mine.ballot.verdict == Verdict.WITHHELD and check.verdict == Verdict.ACCEPTED:
            # Honest seats pass evidence on, so either they are not, or this node is cut off.
            is_connected = self._messenger.has_peers()
            return "work was accepted that nobody would show this node" if is_connected else None
        if not mine.ballot.is_measured or check.verdict in (Verdict.WITHHELD, Verdict.UNDECIDED):
            return None
        agreed = mine.ballot.verdict == Verdict.ACCEPTED == check.verdict
        if agreed and mine.ballot.loss_before == 0 and any(b.loss_before for b in check.ballots):
            return None
        return "this node's check was outvoted"

    async def _can_risk_appeal(self, task: Task, mine: Seat) -> bool:
        """Whether to put up the appeal's bond, which the requester sets and its seats can win."""
        if mine.judgement == Judgement.LIED:
            return True  # The Court takes a stake only if the appeal costs no more than that.
        rules = self._chain.contracts.rules
        is_measured = mine.ballot is not None and mine.ballot.is_measured
        # Withholding takes no work, so it must not put more at risk than an absence does.
        limit_wei = rules.stake_wei if is_measured else rules.stake_wei // 10
        limit_wei = min(limit_wei, max(0, await spare_wei(self._chain, self._address)))
        bond_wei = appeal_bond_wei(task.terms, rules)
        if bond_wei > limit_wei:
            logger.warning(
                "Task %s: not appealing, as that takes %s, and this node risks at most %s.",
                task.id.hex()[:8],
                format_coins(bond_wei, 6),
                format_coins(limit_wei, 6),
            )
        return bond_wei <= limit_wei

    def _write_report(self, task: Task, group: int, finding: Finding) -> None:
        assert task.commitment
        report = Report(task.id, group, task.commitment, finding.ballot, finding.detail[:400])
        path = self._blob_store.path(Want(task.id, Item.REPORT, group))
        if not path.exists():
            write_atomically(path, self._messenger.seal(report))
