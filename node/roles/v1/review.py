"""What a requester makes sure of before it waives its appeal, and so pays."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from node.chain.interface import ChainV1, wait_for, wait_for_task
from node.jobs.events import EventKind
from node.jobs.handle import JobHandle
from node.jobs.records import AnyPosting
from node.peer.blob_store import BlobStore
from node.peer.messenger import Messenger
from node.peer.task_inputs import TaskInputs
from node.roles.v1.audit import AuditRun
from node.worker.messages import Finding, Worker
from protocol.errors import PeerError, PeertuneError
from protocol.ledger import CheckPhase, Task
from protocol.messages import Item, Want
from protocol.rules import Rules, Tariff
from protocol.v1.access import is_payable
from protocol.v1.objections import objection, overpaid_wei
from protocol.v1.pay import appeal_bond_wei
from protocol.votes import Verdict
from protocol.witness import disputes

_ARRIVING_BYTES = 2**20  # With this much in hand, a download is slow and not refused.


class VerdictReview:
    """Looks for grounds to appeal the verdicts on one of this node's tasks."""

    def __init__(
        self,
        *,
        chain: ChainV1,
        messenger: Messenger,
        blob_store: BlobStore,
        worker: Worker,
        tariff: Tariff,
        handle: JobHandle,
        posting: AnyPosting,
    ) -> None:
        self._chain = chain
        self._rules = chain.contracts.rules
        self._messenger = messenger
        self._blob_store = blob_store
        self._inputs = TaskInputs(chain, messenger, blob_store)
        self._worker = worker
        self._tariff = tariff
        self._handle = handle
        self._posting = posting

    async def grounds_for_appeal(self, task: Task, group: int) -> str | None:
        """Go by this node's own audit with --recheck, and otherwise by the votes and a download."""
        if self._handle.job.options.recheck:
            task = await wait_for_task(self._chain, task.id, lambda task: task.is_decided)
            if is_payable(task) and (finding := await self._recheck(task, group)):
                return _difference(finding, task, group, self._rules)
        return await self._objection(task, group) or await self._missing_adapter(task.id, group)

    async def _recheck(self, task: Task, group: int) -> Finding | None:
        emit = partial(self._handle.emit_for_task, self._posting)
        emit(EventKind.RECHECK.event("Repeating the verifiers' checks here."))
        audit = AuditRun(
            chain=self._chain,
            inputs=self._inputs,
            worker=self._worker,
            tariff=self._tariff,
            task=task,
            group=group,
            model_folder=Path(self._handle.job.options.model_folder),
            until=task.checks[group].deadline - task.terms.appeal_s // 2,
        )
        try:
            return await audit.run()
        except PeertuneError as error:
            emit(EventKind.NO_RECHECK.event(f"Could not repeat the checks. {error}"))
            return None

    async def _objection(self, task: Task, group: int) -> str | None:
        """Take up a doubt that the votes raise, once the seat has had time to do so itself."""
        if objection(task, group, self._rules) is None:
            return None
        state, act_at = self._chain.state, self._last_moment(task, group)

        def is_open() -> bool:
            return state.tasks[task.id].checks[group].phase == CheckPhase.DECIDED

        await wait_for(self._chain, lambda: state.head.time >= act_at or not is_open())
        return objection(state.tasks[task.id], group, self._rules) if is_open() else None

    async def _missing_adapter(self, task_id: bytes, group: int) -> str | None:
        """Download the adapter while an appeal is still possible, and object if it is refused."""
        task = await wait_for_task(self._chain, task_id, lambda task: task.is_decided)
        # One appeal is enough, and the group that decided last leaves the most time for it.
        open_groups = [at for at, x in enumerate(task.checks) if x.phase == CheckPhase.DECIDED]
        last = max(open_groups, key=lambda at: task.checks[at].deadline, default=None)
        if group != last or not is_payable(task):
            return None
        assert task.commitment and task.trainer
        want, adapter_hash = Want(task.id, Item.ADAPTER), task.commitment.adapter_hash
        sources = list(dict.fromkeys([task.trainer, *task.verifiers]))
        until = self._last_moment(task, group)
        # `obtain` gives a large file a long start, whatever the time.
        timeout_s = max(until - self._chain.state.head.time, self._margin_s / 2)
        with trio.move_on_after(timeout_s), suppress(PeerError):
            await self._inputs.adapter(want, self._posting.spec, adapter_hash, sources, until)
            return None
        is_arriving = self._blob_store.bytes_under_way(want) >= _ARRIVING_BYTES
        # During another's appeal, or with no peers, a refusal says nothing of the trainer.
        is_owed = is_payable(self._chain.state.tasks[task_id]) and self._messenger.has_peers()
        return "nobody hands over the accepted adapter" if is_owed and not is_arriving else None

    @property
    def _margin_s(self) -> int:
        """The time that is left for an appeal to be mined."""
        return self._rules.min_appeal_s // 2

    def _last_moment(self, task: Task, group: int) -> int:
        return task.checks[group].deadline - self._margin_s


def _difference(finding: Finding, task: Task, group: int, rules: Rules) -> str | None:
    if finding.ballot.verdict != Verdict.ACCEPTED:
        return finding.detail
    if disputes(finding.ballot, task.checks[group].ballots, task.terms.half_precision):
        return "most verifiers' evidence differs from this node's own"
    if group == 0 and overpaid_wei(task, finding.ballot) > appeal_bond_wei(task.terms, rules):
        return "most verifiers report no held-out loss, though this node offered the rows"
    return None
