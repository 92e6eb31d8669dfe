"""The trainer: bid, bond, fetch the rows, train, and commit. Each version adds the rest."""

import logging
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import trio

from contracts.binding_v2 import AnyContracts
from contracts.rpc import ChainError, RevertedError
from node.chain.interface import Chain, wait_for
from node.chain.reconcile import reconcile
from node.common.concurrency import background_tasks, in_thread
from node.common.config import TrainerLimits
from node.common.files import write_atomically
from node.common.logs import current_task
from node.models.resolve import LocalModel
from node.peer.blob_store import BlobStore
from node.peer.exact_proof import ExactProof
from node.peer.messenger import Messenger
from node.peer.model_cache import ModelCache
from node.peer.task_inputs import TaskInputs
from node.store.row_checks import why_not_train
from node.wallet.reserve import bonded_tasks, defence_wei, spare_wei
from node.worker.messages import Assignment, Incentive, StepDone, Train, Worker
from protocol import market, pay
from protocol.errors import LocalError, PeerError, PeertuneError
from protocol.exact import ARITHMETIC
from protocol.ledger import Commitment, Phase
from protocol.market import trainer_disk_bytes
from protocol.messages import Bid, ExactInquiry, ExactReply, Item, Progress, Want, Willingness
from protocol.money import PPM, format_coins
from protocol.rows import max_bundle_bytes, split_block
from protocol.rules import TRAINERS, Tariff
from protocol.task import Spec
from protocol.v2.messages import ExactInquiryV2
from protocol.versions import AnyTask, AnyTerms

MAX_WAITING_OFFERS = 32
_LOCAL_ATTEMPTS = 3
_BONDED_STAKES = 2  # With no --max-bond, it risks this much, or half of its funds if that is more.
T = TypeVar("T", bound=AnyTask)
C = TypeVar("C", bound=AnyContracts)
logger = logging.getLogger(__name__)


class Trainer(ABC, Generic[T, C]):
    """The role that trains other peers' adapters for pay, one task at a time."""

    inquiry_kind: ClassVar[type[ExactInquiry | ExactInquiryV2]]

    def __init__(
        self,
        *,
        chain: Chain[T, C],
        messenger: Messenger,
        blob_store: BlobStore,
        worker: Worker,
        model_cache: ModelCache,
        tariff: Tariff,
        limits: TrainerLimits,
        devices: int = 1,
        exact_proof: ExactProof | None = None,
    ) -> None:
        """With no `exact_proof`, it takes no task in exact arithmetic."""
        self._address = messenger.address
        self._chain = chain
        self._rules = chain.contracts.rules
        self._messenger = messenger
        self._blob_store = blob_store
        self._inputs = TaskInputs(chain, messenger, blob_store)
        self._worker = worker
        self._model_cache = model_cache
        self._tariff = tariff
        self._limits = limits
        self._devices = devices
        self._exact_proof = exact_proof
        self._price_wei = tariff.price_wei if limits.price_wei is None else limits.price_wei
        self._training = trio.StrictFIFOLock()
        self._bidding: set[bytes] = set()
        self._failing: set[bytes] = set()  # Tasks whose training has failed since their last step.
        self._bid_for: deque[bytes] = deque(maxlen=4 * MAX_WAITING_OFFERS)
        self._offer_in, self._offers = trio.open_memory_channel[tuple[Any, Spec, bytes]](8)

    @property
    def _pricing(self) -> market.Pricing[Any]:
        return market.pricing_for(self._rules, self._tariff, self._chain.state.head.base_fee_wei)

    async def run(self) -> None:
        self._messenger.on_question(self.inquiry_kind, self._on_inquiry)
        async with background_tasks(
            partial(reconcile, self._chain, self._duties, self._run_task),
            partial(reconcile, self._chain, self._challenges, self.answer_challenge),
        ) as nursery:
            async for task, spec, announcement in self._offers:
                if task.id not in self._bidding and len(self._bidding) < MAX_WAITING_OFFERS:
                    self._bidding.add(task.id)
                    nursery.start_soon(self._bid, task, spec, announcement)

    async def _on_inquiry(self, _requester: str, inquiry: Any) -> ExactReply:
        """Say whether this node would bid on an exact task, without fetching its model."""
        spec, terms = inquiry.spec, inquiry.terms
        try:
            await self._price(terms, spec, terms.budget_wei)
            model = self._model_cache.find(spec.model)
        except (PeerError, ChainError):  # With its chain down, it would bid in no precision.
            return ExactReply(Willingness.UNWILLING)
        try:
            backend = await self._backend_for(spec)
            if model is not None:
                self._require_able(terms, spec, model, backend)
        except PeerError:
            return ExactReply(Willingness.NOT_IN_EXACT)
        return ExactReply(Willingness.WILLING)

    def on_announcement(self, task: T, spec: Spec, announcement: bytes) -> None:
        """Queue an open task for a bid. Tasks are announced again, so one can be dropped."""
        if task.phase == Phase.OPEN and task.terms.requester != self._address:
            with suppress(trio.WouldBlock):
                self._offer_in.send_nowait((task, spec, announcement))

    async def _bid(self, task: T, spec: Spec, announcement: bytes) -> None:
        current_task.set(task.id)
        try:
            await wait_for(self._chain, lambda: not self._training.locked())
            if (task := self._chain.state.tasks[task.id]).phase != Phase.OPEN:
                return
            price_wei = await self._quote(task, spec)
            write_atomically(self._blob_store.path(Want(task.id, Item.ANNOUNCEMENT)), announcement)
            if task.id not in self._bid_for:
                self._bid_for.append(task.id)
            await self._messenger.send(task.terms.requester, Bid(task.id, price_wei))
        except (PeertuneError, OSError) as error:
            logger.info("Task %s: no bid: %s", _name(task), error)
            await trio.sleep(30)  # The same reason is likely to hold for a while.
        finally:
            self._bidding.discard(task.id)

    async def _quote(self, task: T, spec: Spec) -> int:
        """This node's price for the task. Raises `PeerError` if it cannot or should not take it."""
        backend = await self._backend_for(spec)
        price_wei = await self._price(task.terms, spec, task.escrow_wei)
        split_block(task, spec, self._chain.state.tasks)
        if not self._can_be_checked(task):
            raise PeerError("too few other verifiers are left to check this node")
        self._require_able(task.terms, spec, await self._model_cache.obtain(spec.model), backend)
        return price_wei

    async def _backend_for(self, spec: Spec) -> str | None:
        """Name the proved back end for an exact task. Raises `PeerError` if there is none."""
        arithmetic = spec.recipe.arithmetic
        if arithmetic is None:
            return None
        if self._exact_proof is None:
            raise PeerError("the task is exact, and this node runs with --no-exact")
        if arithmetic != ARITHMETIC:
            raise PeerError(f"the task's arithmetic is {arithmetic}, and this node's {ARITHMETIC}")
        if (backend := await self._exact_proof.backend()) is None:
            raise PeerError("the task is exact, and this machine has not proved that arithmetic")
        return backend

    async def _price(self, terms: AnyTerms, spec: Spec, escrow_wei: int) -> int:
        """Price the task. Raises `PeerError` if its terms or its size do not suit this node."""
        chain, pricing = self._chain, self._pricing
        price_wei = max(pricing.bid_wei(spec, self._price_wei), self._limits.min_bid_wei)
        if not chain.state.is_seated(TRAINERS, self._address):
            raise PeerError("this node has no trainer's stake; `peertune wallet stake --trainer`")
        if fault := pricing.fault_in_terms(terms, spec):
            raise PeerError(fault)
        if risk := pricing.risk_to_trainer(terms, spec):
            raise PeerError(risk)
        if pricing.most_wei(terms, price_wei) > escrow_wei:
            raise PeerError("the budget is below this node's price")
        self._require_within_limits(spec)
        await self._require_affordable(terms, price_wei)
        return price_wei

    def _require_able(
        self, terms: AnyTerms, spec: Spec, model: LocalModel, exact_backend: str | None
    ) -> None:
        if exact_backend and (why := model.exact_coverage.why_not(spec)):
            raise PeerError(why)
        disk_bytes = trainer_disk_bytes(spec) + max_bundle_bytes(spec.data)
        if why := self._model_cache.capacity.why_not_train(
            spec, model.dimensions, disk_bytes, terms.train_s, exact_backend
        ):
            raise PeerError(why)

    def _can_be_checked(self, task: T) -> bool:
        others = self._chain.state.pool(task.terms.pool) - {self._address, task.terms.requester}
        return len(others) >= self._rules.min_seats and self._messenger.has_peers()

    async def _require_affordable(self, terms: AnyTerms, price_wei: int) -> None:
        """Refuse a bond that is over the operator's limit, or that this node could not defend.

        The requester sets the bond, by the fee and by the size that it claims, and can win it.
        """
        chain, rules = self._chain, self._rules
        bond_wei = self._pricing.bond_wei(terms, price_wei)
        free_wei = await spare_wei(chain, self._address)
        if free_wei < bond_wei + defence_wei(terms, rules, await chain.gas_price_wei()):
            raise PeerError("this node cannot afford the bond, its gas, and an appeal or a dispute")
        held = bonded_tasks(chain.state, self._address)
        held_wei = sum(self._pricing.bond_wei(task.terms, task.price_wei) for task in held)
        limit_wei = self._limits.max_bond_wei
        if limit_wei is None:
            limit_wei = max((free_wei + held_wei) // 2, _BONDED_STAKES * rules.stake_wei)
        if held_wei + bond_wei > limit_wei:
            raise PeerError(
                f"a bond of {format_coins(bond_wei, 6)} would take this node's bonds over "
                f"--max-bond, which is {format_coins(limit_wei, 6)}"
            )

    def _require_within_limits(self, spec: Spec) -> None:
        for flag, needed, limit in (
            ("--max-tokens", pay.training_tokens(spec), self._limits.max_tokens),
            ("--max-row-tokens", spec.data.longest_row, self._limits.max_row_tokens),
            ("--max-log-gb", trainer_disk_bytes(spec), self._limits.max_log_bytes),
        ):
            if limit is not None and needed > limit:
                raise PeerError(f"the task is over {flag}")

    def _duties(self) -> list[tuple[bytes, int]]:
        """The task and attempt of each assignment that this node holds."""
        tasks = self._chain.state.open_tasks.values()
        return [(task.id, len(task.attempts)) for task in tasks if task.trainer == self._address]

    async def _run_task(self, duty: tuple[bytes, int]) -> None:
        """One assignment, from the bond to the verdict. It can be taken up again at any point."""
        tasks, task_id = self._chain.state.tasks, duty[0]
        current_task.set(task_id)
        task = tasks[task_id]
        spec = await self._inputs.spec(task, [task.terms.requester], task.deadline)
        if task.phase != Phase.CHECKING:
            # Bids on several tasks can win at once, and the others must not be kept waiting.
            timeout_s = self._rules.accept_s / 6 if task.phase == Phase.ASSIGNED else math.inf
            with trio.move_on_after(timeout_s) as waiting:
                await self._training.acquire()
            if waiting.cancelled_caught:
                await self._decline(task, "this node is busy")
                return
            try:
                if tasks[task_id].phase == Phase.ASSIGNED and not await self._accept(task, spec):
                    return
                task = tasks[task_id]
                if (commitment := await self._train_or_withdraw(task, spec)) is None:
                    return
                await self._before_commit(task, spec)
                await self._commit(task, commitment)
            finally:
                self._training.release()
        await self._after_commit(tasks[task_id], spec)

    @abstractmethod
    def log_folder(self, task: T) -> Path: ...

    @abstractmethod
    async def _before_commit(self, task: T, spec: Spec) -> None: ...

    @abstractmethod
    async def _after_commit(self, task: T, spec: Spec) -> None:
        """Show the work to the verifiers, and answer their verdict."""

    async def _wait_until_checkable(self, task: T) -> None:
        """Raise `PeerError` if the contracts would not let this node accept the task."""

    async def _accept(self, task: T, spec: Spec) -> bool:
        """Lock the bond, or decline the task."""
        chain = self._chain
        with trio.move_on_after(self._rules.accept_s / 3):  # Just after a restart.
            await wait_for(chain, lambda: chain.state.is_seated(TRAINERS, self._address))
        try:
            # A requester can assign anyone at any price, and a higher price is a higher bond. The
            # bid is worked out again and not remembered, so it outlasts a restart.
            if task.price_wei != await self._quote(task, spec):
                raise PeerError("the price is not this node's bid")
            await self._wait_until_checkable(task)
        except PeerError as error:
            await self._decline(task, str(error))
            return False
        bond_wei = self._pricing.bond_wei(task.terms, task.price_wei)
        await chain.send(chain.contracts.accept(task.terms, task.price_wei, bond_wei))
        logger.info("Task %s: accepted for %s.", _name(task), format_coins(task.price_wei, 6))
        return True

    async def _decline(self, task: T, why: str) -> None:
        logger.info("Task %s: declining: %s", _name(task), why)
        # Anyone can assign anything, so gas is spent only on a task that this node bid for.
        if task.id in self._bid_for:
            self._bid_for.remove(task.id)
            with suppress(RevertedError):
                await self._chain.send(self._chain.contracts.decline(task.terms))

    async def _train_or_withdraw(self, task: T, spec: Spec) -> Commitment | None:
        """Train. If that fails while the bond can still be had back, withdraw and return None."""
        chain, terms = self._chain, task.terms
        window_s = min(self._rules.withdraw_s, terms.train_s)
        withdraw_by = task.accepted_at + window_s
        rows_by = withdraw_by - window_s // 2
        try:
            for _ in range(_LOCAL_ATTEMPTS - 1):
                with suppress(LocalError):  # Training resumes from its log.
                    return await self.train(task, spec, rows_by)
                # A disk or a memory that is full now may not be for long.
                await trio.sleep(min(self._rules.accept_s / 4, window_s / 8))
            return await self.train(task, spec, rows_by)
        except PeertuneError as error:
            if chain.state.head.time >= withdraw_by:
                self._failing.add(task.id)
                raise
            logger.warning("Task %s: withdrawing: %s", _name(task), error)
            with suppress(RevertedError):
                await chain.send(chain.contracts.back_out(terms))
                return None
            raise

    async def train(self, task: T, spec: Spec, rows_by: int) -> Commitment:
        """Fetch the rows and train on them, sending each step's loss to the requester."""
        requester = task.terms.requester
        model = await self._model_cache.obtain(spec.model)
        assignment, rows = await self._fair_inputs(task, spec, model, rows_by)
        step_in, steps = trio.open_memory_channel[StepDone](64)
        all_sent = trio.Event()

        def on_step(step: StepDone) -> None:
            self._failing.discard(task.id)
            with suppress(trio.WouldBlock):  # A slow requester must not hold up training.
                step_in.send_nowait(step)

        async def send_progress() -> None:
            async for step in steps:
                progress = Progress(task.id, step.steps_done, step.loss, step.tokens)
                with suppress(PeerError):
                    await self._messenger.send(requester, progress)
            all_sent.set()

        folder, incentive = str(self.log_folder(task)), self._incentive(task, spec)
        request = Train(assignment, str(rows), folder, incentive, self._devices)
        async with background_tasks(send_progress):
            commitment = await self._run_training(task, request, on_step)
            step_in.close()
            with trio.move_on_after(2):
                await all_sent.wait()
            return commitment

    async def _run_training(
        self, task: T, request: Train, on_step: Callable[[StepDone], None]
    ) -> Commitment:
        return await self._worker.run(request, Commitment, on_step)

    async def _fair_inputs(
        self, task: T, spec: Spec, model: LocalModel, rows_by: int
    ) -> tuple[Assignment, Path]:
        """Fetch the start adapter and the rows, and judge them while withdrawing is still cheap."""
        terms, state, want = task.terms, self._chain.state, Want(task.id, Item.TRAINING_ROWS)
        give_up_at = rows_by + min(self._rules.withdraw_s, terms.train_s) // 4
        left_s = give_up_at - state.head.time
        # A download is given longer for a larger file, and the requester says how large it is.
        is_awaited = left_s > 0 and not self._blob_store.path(want).exists()
        with trio.move_on_after(left_s if is_awaited else math.inf) as waiting:
            sources = [terms.requester]
            assignment = await self._inputs.assignment(task, spec, model.folder, sources, rows_by)
            rows = await self._inputs.rows(want, assignment, sources, rows_by)
        if waiting.cancelled_caught:
            raise PeerError("the training rows did not arrive in time")
        is_new = state.head.time <= give_up_at and not self.log_folder(task).exists()
        if is_new and (why := await in_thread(lambda: self._why_not_train(rows, task, spec))):
            raise PeerError(why)
        return assignment, rows

    def _why_not_train(self, rows: Path, task: T, spec: Spec) -> str | None:
        needs_gain = not task.terms.audited and task.terms.min_gain_ppm > 0
        return why_not_train(rows, spec, pay_needs_gain=needs_gain)

    def _incentive(self, task: T, spec: Spec) -> Incentive:
        terms, step_wei = task.terms, pay.step_wei(spec, self._price_wei)
        bonus_wei = task.price_wei * terms.bonus_ppm // PPM
        return Incentive(step_wei, bonus_wei, terms.min_gain_ppm, terms.target_gain_ppm)

    def _challenges(self) -> list[tuple[bytes, int]]:
        tasks = (self._chain.state.tasks[task_id] for task_id, _ in self._duties())
        challenged = [task for task in tasks if task.phase == Phase.TRAINING and task.is_challenged]
        # Holding on to a task that this node cannot finish would only waste the requester's time.
        return [(task.id, task.challenges) for task in challenged if task.id not in self._failing]

    async def answer_challenge(self, challenge: tuple[bytes, int]) -> None:
        chain = self._chain
        with suppress(RevertedError):  # The commit came first, or the time has passed.
            await chain.send(chain.contracts.answer(chain.state.tasks[challenge[0]].terms))

    async def _commit(self, task: T, commitment: Commitment) -> None:
        """Put the hashes of the log and the adapter on chain."""
        chain, last_moment = self._chain, task.train_by - self._rules.reveal_s
        # The commit starts the draw and the clock for the evidence, so pick its moment.
        await wait_for(
            chain, lambda: self._can_be_checked(task) or chain.state.head.time > last_moment
        )
        await chain.send(chain.contracts.commit(task.terms, commitment))
        logger.info("Task %s: committed %d steps.", _name(task), commitment.steps_done)

    def shutdown_warnings(self) -> list[str]:
        tasks = (self._chain.state.tasks[task_id] for task_id, _ in self._duties())
        return [
            f"Task {_name(task)} holds this node's bond. Start it again at once, or it may lose it."
            for task in tasks
            if task.phase >= Phase.TRAINING
        ]


def _name(task: AnyTask) -> str:
    return task.id.hex()[:8]
