"""The stock roles, except where the network's conduct says otherwise."""

from functools import partial

from node.chain.interface import wait_for_task
from node.common.concurrency import background_tasks
from node.roles.requester.job_runner import Requester
from node.roles.requester.task_runner import TaskRunner
from node.roles.v2 import disputes
from node.runtime.services import RoleClasses
from node.wallet.seats import Seats
from protocol.ledger import Phase
from protocol.messages import Item, Want
from protocol.rules import TRAINERS
from protocol.v2.claims import Claim, Subject
from protocol.v2.state import CourtPhase
from protocol.v2.votes import ClaimKind
from tests.adversaries.conduct import conduct_of, home_of
from tests.adversaries.roles_v1 import ScriptedTrainer, ScriptedVerifier
from tests.adversaries.roles_v2 import ScriptedTrainerV2, ScriptedVerifierV2


def _conduct_of(role):
    return conduct_of(home_of(role))


class _ScriptedTaskRunner(TaskRunner):
    async def _act_on_phases(self, handle, posting):
        if price_wei := _conduct_of(self).get("assigns_at"):
            await self._assign_at(posting, price_wei)
        if _conduct_of(self).get("late_rows"):
            await self._show_rows_to_an_appeal(handle, posting)
        await super()._act_on_phases(handle, posting)

    async def _answer_verdicts(self, handle, posting):
        """With `claims`, take the adapter, and then try each kind of dispute for a refund."""
        chain, conduct = self._chain, _conduct_of(self)
        if conduct.get("shows_rows_later"):
            await wait_for_task(chain, posting.task, lambda task: task.check.were_rows_withheld)
            await super().share_files(handle, posting)
        for seen, name in enumerate(conduct.get("claims", [])):
            task = await wait_for_task(
                chain,
                posting.task,
                lambda x, seen=seen: (
                    x.check.phase == CourtPhase.DECIDED and len(x.check.disputes) == seen
                ),
            )
            await disputes.dispute(
                chain, task, disputes.Objection(ClaimKind[name], Claim(Subject.STEP), "of nothing")
            )
        await super()._answer_verdicts(handle, posting)

    async def _show_rows_to_an_appeal(self, handle, posting):
        """Wait for a verdict with no held-out rows, appeal it, and only then share them."""
        chain = self._chain
        async with background_tasks(partial(super()._act_on_phases, handle, posting)):
            await wait_for_task(chain, posting.task, lambda task: task.phase == Phase.CHECKING)
        await wait_for_task(chain, posting.task, lambda task: task.is_decided)
        await chain.send(chain.contracts.appeal(posting.terms, 0))
        await super().share_files(handle, posting)

    async def _assign_at(self, posting, price_wei):
        """Name a price of its own, and challenge the trainer as soon as its bond is locked."""
        chain = self._chain
        (trainer,) = chain.state.pool(TRAINERS)
        await chain.send(chain.contracts.assign(posting.terms, trainer, price_wei))
        task = await wait_for_task(chain, posting.task, lambda task: task.phase != Phase.ASSIGNED)
        if task.phase == Phase.TRAINING:
            await chain.send(chain.contracts.challenge(posting.terms))

    async def share_files(self, handle, posting):
        await super().share_files(handle, posting)
        for name in _conduct_of(self).get("withhold", []):
            self._blob_store.path(Want(posting.task, Item[name])).unlink()


class ScriptedRequester(Requester):
    task_runner_class = _ScriptedTaskRunner


class StubbornSeats(Seats):
    async def maintain_forever(self):
        """Takes lost seats again at once, so that the next test finds the pool whole."""
        while True:
            await self._chain.changed()
            await self.take()
            for pool in set(self._stakes.pools()) - self._own:
                await self._stakes.reclaim(pool)


SCRIPTED_ROLES = RoleClasses(
    ScriptedRequester,
    ScriptedTrainer,
    ScriptedVerifier,
    StubbornSeats,
    "tests.adversaries.worker",
    ScriptedTrainerV2,
    ScriptedVerifierV2,
)
