"""The stock roles, except where the network's conduct says otherwise.

A verifier's conduct goes by the seat that it was drawn to, so no test depends on the draw.
"""

from functools import partial

import trio
from msgspec.structs import replace

from node.chain.interface import wait_for_task
from node.common.concurrency import background_tasks
from node.roles.requester.job_runner import Requester
from node.roles.requester.task_runner import TaskRunner
from node.roles.trainer import Trainer
from node.roles.v1.verifier import Verifier
from node.runtime.services import RoleClasses
from node.wallet.seats import Seats
from node.worker.messages import Finding
from protocol.ledger import Phase
from protocol.messages import Item, Want
from protocol.rules import TRAINERS
from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict
from tests.adversaries.conduct import conduct_of, home_of
from tests.adversaries.edited_log import EditedLog

_MADE_UP = Ballot(Verdict.ACCEPTED, Reason.PASSED, 10, 6_000_000, 3_000_000, witness=2**95 + 1)
_UNCHECKED_VOTES = {
    "accept": _MADE_UP,
    "reject": Ballot(Verdict.FORGED, Reason.BLOCK, MAX_DISTANCE),
    "withheld": Ballot(Verdict.WITHHELD, Reason.NOT_OPENED),
}


def _conduct_of(role):
    return conduct_of(home_of(role))


class _ScriptedTaskRunner(TaskRunner):
    async def _act_on_phases(self, handle, posting):
        if price_wei := _conduct_of(self).get("assigns_at"):
            await self._assign_at(posting, price_wei)
        if _conduct_of(self).get("late_rows"):
            await self._show_rows_to_an_appeal(handle, posting)
        await super()._act_on_phases(handle, posting)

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


class ScriptedTrainer(Trainer):
    def on_announcement(self, task, spec, announcement):
        if not _conduct_of(self).get("no_bids"):
            super().on_announcement(task, spec, announcement)

    async def train(self, task, spec, rows_by):
        conduct = _conduct_of(self)
        while self._stalls(spec):
            await self._chain.changed()
        commitment = await super().train(task, spec, rows_by)
        if conduct.get("keeps_adapter"):
            self._blob_store.path(Want(task.id, Item.ADAPTER)).unlink()
        return replace(commitment, **conduct.get("declares", {}))

    def _stalls(self, spec):
        conduct = _conduct_of(self)
        return conduct.get("stalls") or conduct.get("stalls_from_step") == spec.first_step

    async def answer_challenge(self, challenge):
        if not _conduct_of(self).get("no_answer"):
            await super().answer_challenge(challenge)

    async def share_step_roots(self, task, spec):
        match _conduct_of(self).get("step_roots"):
            case None:
                await super().share_step_roots(task, spec)
            case "false":
                path = self._blob_store.path(Want(task.id, Item.STEP_ROOTS))
                path.write_bytes(bytes(32 * spec.steps))

    async def _open_to_groups(self, task, spec):
        if "declares" not in _conduct_of(self):
            await super()._open_to_groups(task, spec)

    def log_of(self, task, spec):
        return EditedLog(self.log_folder(task), spec)

    async def open(self, task, spec, group):
        if not _conduct_of(self).get("silent_trainer"):
            await super().open(task, spec, group)

    async def grounds_for_appeal(self, task, group):
        conduct = _conduct_of(self)
        if "training" in conduct and not conduct.get("cheat_appeals"):
            return None
        return await super().grounds_for_appeal(task, group)


class StubbornSeats(Seats):
    async def maintain_forever(self):
        """Takes lost seats again at once, so that the next test finds the pool whole."""
        while True:
            await self._chain.changed()
            await self.take()
            for pool in set(self._stakes.pools()) - self._own:
                await self._stakes.reclaim(pool)


class ScriptedVerifier(Verifier):
    def _conduct(self, task, group):
        seat = task.checks[group].seat_of(self._address)
        seats = _conduct_of(self).get("seats", [])
        return seats[seat] if seat < len(seats) else "honest"

    async def check(self, task, group):
        conduct = self._conduct(task, group)
        if conduct == "absent":
            await trio.sleep_forever()
        if conduct in _UNCHECKED_VOTES:
            return Finding(_UNCHECKED_VOTES[conduct], "made up")
        finding = await super().check(task, group)
        if conduct == "wrong witness":
            return replace(finding, ballot=replace(finding.ballot, witness=_MADE_UP.witness))
        return finding

    async def reveal(self, task, group, seat, vote):
        if self._conduct(task, group) != "never reveals":
            await super().reveal(task, group, seat, vote)

    def grounds_for_appeal(self, task, group, seat):
        honest = self._conduct(task, group) == "honest"
        return super().grounds_for_appeal(task, group, seat) if honest else None


SCRIPTED_ROLES = RoleClasses(
    ScriptedRequester, ScriptedTrainer, ScriptedVerifier, StubbornSeats, "tests.adversaries.worker"
)
