"""One group's check of a task, from fetching the evidence to a finding.

Drawn verifiers do this, and so does a requester that wants to check its verifiers.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import trio

from node.chain.interface import ChainV1
from node.common.concurrency import background_tasks, in_thread
from node.peer.blob_store import unchecked
from node.peer.task_inputs import TaskInputs
from node.store.row_checks import is_opening_too_heavy, why_not_measure
from node.worker.messages import Assignment, CheckForm, CheckWork, Finding, Worker
from protocol.errors import PeerError
from protocol.ledger import Task
from protocol.messages import Item, Want
from protocol.open_recipe import as_trained
from protocol.pay import MAX_CHECK_FACTOR
from protocol.rules import Tariff
from protocol.sampling import sampled_steps
from protocol.task import Precision
from protocol.v1.access import forfeited_held_out_rows
from protocol.v1.pay import fault_in_terms
from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class AuditRun:
    """One audit of a task. Evidence that has not arrived by chain time `until` is withheld."""

    chain: ChainV1
    inputs: TaskInputs
    worker: Worker
    tariff: Tariff
    task: Task
    group: int
    model_folder: Path
    until: int

    async def run(self) -> Finding:
        """Fetch the evidence and check it. Raises `LocalError` if this machine fails."""
        began_late = self.chain.state.head.time > self.until
        try:
            return await self._check()
        except PeerError as error:
            if began_late:
                detail = "this node began too late to wait for the evidence"
                return Finding(Ballot(Verdict.UNDECIDED, Reason.OWN_FAILURE), detail)
            return Finding(Ballot(Verdict.WITHHELD, Reason.NOT_OPENED), str(error))

    async def _check(self) -> Finding:
        inputs, task, until = self.inputs, self.task, self.until
        commitment, check = task.commitment, task.checks[self.group]
        assert commitment and check.seed
        # Seats pass evidence on, so a party cannot single one out by refusing it.
        seats = [seat.holder for seat in check.seats]
        sources = [str(task.trainer), *seats]

        rules = self.chain.contracts.rules
        if task.terms.fee_wei < self.tariff.flat_fee_wei:
            detail = "the verifiers' fee is below the network's standard price"
            return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), detail)
        # Only the spec can show that the time to check is fair, so that time is not trusted yet.
        spec_by = min(until, self.chain.state.head.time + MAX_CHECK_FACTOR * rules.min_check_s)
        try:
            spec = await inputs.spec(task, [*sources, task.terms.requester], spec_by)
        except PeerError as error:
            if spec_by == until:
                raise
            # The trainer's time is not up, so this must not cost it the bond.
            return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), str(error))
        if fault := fault_in_terms(task.terms, spec, self.tariff, rules):
            return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), fault)
        try:
            await inputs.split_seed(task, spec)
        except PeerError as error:
            return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), str(error))
        try:
            spec = as_trained(spec, commitment)
        except PeerError as error:
            return Finding(Ballot(Verdict.MALFORMED, Reason.FORM, MAX_DISTANCE), str(error))
        assignment = await inputs.assignment(task, spec, self.model_folder, sources, until)
        adapter = Want(task.id, Item.ADAPTER)
        await inputs.adapter(adapter, spec, commitment.adapter_hash, sources, until)

        opening_want = Want(task.id, Item.OPENING, self.group)
        held_out_file: str | None = None
        held_out_settled, opening_settled = trio.Event(), trio.Event()
        no_opening: PeerError | None = None

        async def fetch_held_out() -> None:
            nonlocal held_out_file
            with suppress(PeerError):  # Then quality counts as 1.
                if self.group == 0 and not forfeited_held_out_rows(task):
                    want = Want(task.id, Item.HELD_OUT_ROWS)
                    holders = [task.terms.requester, *seats]
                    rows = await inputs.rows(want, assignment, holders, until)
                    # A vote with no loss agrees with any other, so this cannot cost the stake.
                    if why := await in_thread(lambda: why_not_measure(rows, spec)):
                        name = task.id.hex()[:8]
                        logger.info("Task %s: not using the held-out rows, as %s.", name, why)
                    else:
                        held_out_file = str(rows)
            held_out_settled.set()

        async def fetch_opening() -> None:
            nonlocal no_opening
            try:
                if task.terms.audited:
                    await inputs.opening(opening_want, spec, sources, until, unchecked)
            except PeerError as error:
                no_opening = error
            opening_settled.set()

        async def check_work(opening: Path | None) -> Finding:
            assert check.seed
            if opening and await self._is_too_heavy(opening, assignment):
                detail = "the sampled batches are far longer than those that were priced"
                return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), detail)
            await held_out_settled.wait()
            opening_file = None if opening is None else str(opening)
            request = CheckWork(
                assignment,
                commitment,
                self.group,
                check.seed,
                check.appeal_seed,
                opening_file,
                held_out_file,
            )
            finding = await self.worker.run(request, Finding)
            is_accepted = finding.ballot.verdict == Verdict.ACCEPTED
            if opening and is_accepted and spec.recipe.precision == Precision.EXACT:
                await inputs.keep_step_roots(task, spec, opening)
            return finding

        # Side by side: neither a silent party nor a busy worker may use up the other party's time.
        async with background_tasks(fetch_held_out, fetch_opening):
            try:
                form = await self.worker.run(CheckForm(assignment), Finding)
            except PeerError as error:
                return Finding(Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS), str(error))
            if form.ballot.verdict != Verdict.ACCEPTED:
                return form
            await opening_settled.wait()
            if no_opening is not None:
                raise no_opening
            if not task.terms.audited:
                return await check_work(None)
            # Only the check itself can show that a copy of the opening is not the committed one.
            return await inputs.opening(opening_want, spec, sources, until, check_work)

    async def _is_too_heavy(self, opening: Path, assignment: Assignment) -> bool:
        commitment, seed = self.task.commitment, self.task.checks[self.group].seed
        assert commitment and seed
        spec, steps_done = assignment.spec, commitment.steps_done
        steps = sampled_steps(spec, steps_done, self.group, seed)
        return await in_thread(
            lambda: is_opening_too_heavy(opening, spec, assignment.split_seed, steps_done, steps)
        )
