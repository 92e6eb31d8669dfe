"""Prepare and price a job. Whatever can stop it is found here, before any money moves."""

import math
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import trio
from msgspec.structs import replace

from node.chain.interface import Chain, wait_for
from node.common.concurrency import in_thread
from node.data.readers.read import check_readable
from node.jobs.attempts import first_task, terms_of, unposted_wei
from node.jobs.folder import JobFolder, checkpoints_bytes
from node.jobs.plan import plan_job, plan_reward, plan_spec, with_openable_groups
from node.jobs.records import Job, JobOptions, JobQuote, JobState, ReplayInputs
from node.jobs.request import SHAPE_IS_THE_ADAPTERS, JobRequest, PrecisionChoice
from node.jobs.shares import plan_shares, require_distinct_copies
from node.jobs.store import JobStore
from node.models.resolve import LocalModel, resolve_model
from node.peer.capacity import SPARE_DISK_BYTES
from node.peer.exact_proof import ExactProof
from node.peer.lookup import find_peer, parse_address
from node.peer.messenger import Messenger
from node.results.adapter_folder import open_adapter
from node.roles.requester.continuation import earlier_origin, job_that_gave, rows_done, salt_key
from node.roles.requester.precision import (
    ask_trainers,
    why_not_trainers,
    why_not_verifiers,
    why_weaker,
)
from node.roles.requester.young_pool import why_too_young, with_drawable_seats
from node.store.home import Home
from node.store.replay_key import wrap_key
from node.wallet.reserve import spare_wei
from node.worker.messages import (
    EvalPreparation,
    Preparation,
    Prepare,
    PrepareEval,
    Prompting,
    SaveTokenizer,
    Worker,
)
from protocol import pay
from protocol.errors import UserError
from protocol.identity import Keys
from protocol.job_history import JobHistory
from protocol.job_plan import JobPlan
from protocol.market import estimate_job, objection_wei, pricing_for
from protocol.messages import ExactInquiry, PoolRequest
from protocol.model import ModelPin
from protocol.money import format_coins
from protocol.rules import TRAINERS, Tariff
from protocol.task import AuditMode, Precision, Spec
from protocol.v1.risks import VERSION_1_WARNING
from protocol.v2.messages import ExactInquiryV2
from protocol.v2.pay import PricingV2
from protocol.v2.rules import RulesV2
from protocol.v2.terms import TermsV2

POOL_TIMEOUT_S = 45
_POOL_REQUEST_EVERY_S = 5
_AS_ASKED = "it was asked for"
_AS_ALLOWED = "the model and the network allow it"


class _Pricing(Protocol):
    """Plans and prices one prepared job, in a precision and for so many verifiers."""

    async def __call__(self, precision: PrecisionChoice, verifiers: int, why: str) -> Job: ...


class Quoter:
    """Turns a user's request into a priced job that a trainer would take."""

    def __init__(
        self,
        keys: Keys,
        chain: Chain,
        messenger: Messenger,
        home: Home,
        jobs: JobStore,
        worker: Worker,
        tariff: Tariff,
    ) -> None:
        self._keys = keys
        self._chain = chain
        self._rules = chain.contracts.rules
        self._messenger = messenger
        self._home = home
        self._jobs = jobs
        self._worker = worker
        self._exact_proof = ExactProof(worker)
        self._tariff = tariff

    async def quote(self, request: JobRequest) -> Job:
        request = self._with_addresses(request)
        await in_thread(lambda: _check_files(request))
        model, tokenizer = await in_thread(lambda: _model_and_tokenizer(request))
        before = await job_that_gave(self._chain.state, self._jobs, request.start_adapter)
        if request.seed is None:
            seed = before.plan.whole.recipe.seed if before else secrets.randbits(32)
            request = replace(request, seed=seed)
        job_id = secrets.token_hex(4)
        try:
            return await self._prepare_and_price(request, model, tokenizer, before, job_id)
        except BaseException:
            shutil.rmtree(self._home.job_folder(job_id), ignore_errors=True)
            raise

    def _with_addresses(self, request: JobRequest) -> JobRequest:
        state = self._chain.state
        allowed = {find_peer(state, name) for name in request.allowed_trainers}
        # An address can be denied before it has joined.
        denied = {
            parse_address(name) if len(name) == len(self._keys.address) else find_peer(state, name)
            for name in request.denied_trainers
        }
        if both := allowed & denied:
            raise UserError(f"{min(both)} is named by both --allow-trainer and --deny-trainer.")
        if allowed and not allowed & self._others_in(TRAINERS):
            raise UserError(
                "No trainer that --allow-trainer names is running with a stake. Nothing was spent."
            )
        request = replace(
            request, allowed_trainers=tuple(sorted(allowed)), denied_trainers=tuple(sorted(denied))
        )
        if request.trainers > max(1, count := len(self._trainers_for(request))):
            raise UserError(
                f"--trainers {request.trainers} needs as many staked trainers that the job may "
                f"hire, and there are {count}. Nothing was spent."
            )
        return request

    def _trainers_for(self, request: JobRequest) -> set[str]:
        """List the staked trainers that the job may hire."""
        staked = self._others_in(TRAINERS).difference(request.denied_trainers)
        return staked.intersection(request.allowed_trainers or staked)

    def _others_in(self, pool: bytes) -> set[str]:
        return self._chain.state.pool(pool) - {self._keys.address}

    async def _prepare_and_price(
        self,
        request: JobRequest,
        model: LocalModel,
        tokenizer: str | None,
        before: JobHistory | None,
        job_id: str,
    ) -> Job:
        folder = JobFolder(self._home, job_id)
        prepare = Prepare(
            model_folder=str(model.folder),
            data_file=request.data_file,
            rows_file=str(folder.rows),
            max_length=request.max_length,
            train_on_prompt=request.train_on_prompt,
            skip_bad_rows=request.skip_bad_rows,
            rank=request.rank,
            target_modules=request.target_modules,
            columns=request.columns,
            salt_key=salt_key(self._keys, request),
            tokenizer_folder=tokenizer,
            start_folder=request.start_adapter,
            start_file=request.start_adapter and str(folder.start),
        )
        own_rows = EvalPreparation(0, ())  # First, since they are few and their faults soon found.
        if request.eval_file is not None:
            prepare_eval = PrepareEval(prepare, request.eval_file, str(folder.eval_rows))
            own_rows = await self._worker.run(prepare_eval, EvalPreparation)
        prepared = await self._worker.run(prepare, Preparation)
        # Saved now, so that the result gets the very tokenizer that made the rows.
        saving = SaveTokenizer(
            tokenizer or prepare.model_folder, prepared.shape, str(folder.tokenizer)
        )
        prompting = await self._worker.run(saving, Prompting)

        async def priced(precision: PrecisionChoice, verifiers: int, why: str) -> Job:
            plan = self._plan(replace(request, precision=precision), model, prepared, verifiers)
            origin = earlier_origin(self._chain.state, self._jobs, plan.whole)
            spec = replace(plan.whole, job=int(job_id, 16), origin=origin)
            spec = replace(spec, skipped_rows=rows_done(before, spec, request.trainers))
            plan, reward = replace(plan, whole=spec), plan_reward(request, spec)
            group = spec.audit.shares or spec.audit.groups * self._rules.min_seats
            turns = min(pay.MAX_CHECK_FACTOR, math.ceil(plan.trainers * group / verifiers))
            base_fee_wei = self._chain.state.head.base_fee_wei if spec.version == 2 else 0
            estimate = estimate_job(
                plan, pricing_for(self._rules, self._tariff, base_fee_wei), reward, turns
            )
            options = JobOptions(
                data_file=request.data_file,
                model_folder=str(model.folder),
                recheck=request.recheck,
                attempts=request.attempts,
                allowed_trainers=request.allowed_trainers,
                denied_trainers=request.denied_trainers,
            )
            quote = JobQuote(
                plan=plan,
                reward=reward,
                budget_wei=await self._budget_wei(request, plan, estimate),
                shape=prepared.shape,
                notes=(*prepared.notes, *own_rows.notes, *self._cautions(plan)),
                transposed=prepared.transposed,
                check_turns=turns,
                prompting=prompting,
                eval_rows=own_rows.rows,
                why_precision=why,
                base_fee_wei=base_fee_wei,
            )
            job = Job(job_id, self._chain.state.head.time, options, quote)
            self._require_fair(job)
            self._require_disk(plan)
            return job

        job = await self._price_in_best_precision(request, model, priced)
        require_distinct_copies(job.spec, len(self._others_in(job.spec.pool)))
        job = await with_drawable_seats(self._chain, job, self._keys.address)
        return await in_thread(lambda: _with_replay_inputs(job, prepared))

    def _plan(
        self, request: JobRequest, model: LocalModel, prepared: Preparation, verifiers: int
    ) -> JobPlan:
        rules, tariff = self._rules, self._tariff
        if isinstance(rules, RulesV2):
            pricing = PricingV2(rules, tariff, self._chain.state.head.base_fee_wei)
            return plan_shares(
                request, plan_spec(request, model.pin, prepared, 1), pricing, verifiers
            )
        if request.audit_copies not in (None, rules.group_size):
            raise UserError(
                f"On a version 1 network every step goes to {rules.group_size} verifier(s). Leave "
                "--audit-copies out."
            )
        spec = plan_spec(request, model.pin, prepared, verifiers // rules.group_size)
        return plan_job(request, with_openable_groups(request, spec, tariff, rules))

    async def _price_in_best_precision(
        self, request: JobRequest, model: LocalModel, priced: _Pricing
    ) -> Job:
        """Price the job in the precision asked for. For "auto", try exact and then float32."""
        precision, why = request.precision, _AS_ASKED
        if precision in (PrecisionChoice.AUTO, PrecisionChoice.EXACT):
            exact = await self._price_in_exact(request, model, priced)
            if isinstance(exact, Job):
                return exact
            if precision == PrecisionChoice.EXACT:
                raise UserError(
                    f"The job cannot have --precision exact, because {exact}. Leave --precision "
                    "out, and it falls back to float32. Nothing was spent."
                )
            precision, why = PrecisionChoice.FLOAT32, exact
        # Priced once before the pool is raised, so that nobody stakes for a job that cannot pay.
        await priced(precision, self._rules.min_seats, why)
        await self._ask_for_verifiers(model.pin, [model.pin.id])
        if not self._can_check([model.pin.id]):
            raise self._too_few_verifiers(model.pin)
        return await priced(precision, len(self._others_in(model.pin.id)), why)

    async def _price_in_exact(
        self, request: JobRequest, model: LocalModel, priced: _Pricing
    ) -> Job | str:
        """Price the job in exact arithmetic, or say in a clause why it cannot have that."""
        pin, by_default = model.pin, request.precision == PrecisionChoice.AUTO
        because = _AS_ALLOWED if by_default else _AS_ASKED
        try:
            job = await priced(PrecisionChoice.EXACT, self._rules.min_seats, because)
        except UserError:
            if not by_default:
                raise
            # Most such faults stop float32 too, and are reported then.
            return "the job's settings do not fit the tasks of an exact job"
        if why := await in_thread(lambda: model.exact_coverage.why_not(job.spec)):
            return why
        # A verifier that joins on demand takes its exact seat first. So by default the pools are
        # judged as soon as either can check a task, and nobody waits for seats that will not come.
        pools = (job.spec.pool, pin.id) if by_default else (job.spec.pool,)
        if self._can_check(pools) and (why := self._why_not_pool(job.spec, by_default)):
            return why
        if request.recheck and await self._exact_proof.backend() is None:
            return "--recheck repeats the audit on a machine that has not proved exact arithmetic"
        if why := await self._why_not_trainers(request, job, by_default):
            return why
        await self._ask_for_verifiers(pin, pools)
        if by_default and not self._can_check(pools):
            raise self._too_few_verifiers(pin)
        if why := self._why_not_pool(job.spec, by_default):
            return why
        if by_default and (why := await why_too_young(self._chain, job.spec, self._keys.address)):
            return why
        return await priced(PrecisionChoice.EXACT, len(self._others_in(job.spec.pool)), because)

    async def _why_not_trainers(
        self, request: JobRequest, job: Job, by_default: bool
    ) -> str | None:
        spec, terms = first_task(job, self._tariff, self._rules, self._keys.address)
        inquiry = (
            ExactInquiryV2(spec, terms) if isinstance(terms, TermsV2) else ExactInquiry(spec, terms)
        )
        trainers, needed = self._trainers_for(request), request.trainers
        answers = await ask_trainers(self._messenger, trainers, inquiry, needed)
        return why_not_trainers(answers, needed, by_default=by_default)

    def _why_not_pool(self, spec: Spec, by_default: bool) -> str | None:
        exact, ordinary = self._others_in(spec.pool), self._others_in(spec.model.id)
        if why := why_not_verifiers(exact, self._rules):
            return why
        return why_weaker(exact, ordinary, self._rules) if by_default else None

    def _cautions(self, plan: JobPlan) -> Iterator[str]:
        whole, state = plan.whole, self._chain.state
        if whole.version == 1:
            yield VERSION_1_WARNING
        if whole.skipped_rows:
            yield (
                "These are that adapter's rows, so training goes on from the row where it stopped."
            )
        elif whole.start_adapter and not whole.origin:
            yield "If that adapter was trained on these rows, the held-out loss will flatter it."
        verifiers, ordinary = self._others_in(whole.pool), self._others_in(whole.model.id)
        if why := why_weaker(verifiers, ordinary, self._rules):
            yield f"The audit is easier to outvote than one in float32, as {why}."
        do_both = state.pool(TRAINERS) & verifiers
        if plan.trainers > 1 and whole.audit.mode != AuditMode.NONE and do_both:
            yield (
                f"{len(do_both)} trainer(s) also verify this model. One that is drawn to check "
                "another shard sees the rows of the steps that it redoes."
            )

    async def _budget_wei(self, request: JobRequest, plan: JobPlan, estimate: pay.Estimate) -> int:
        tariff = self._tariff
        budget_wei = estimate.budget_wei if request.budget_wei is None else request.budget_wei
        if budget_wei < estimate.least_budget_wei:
            most_fees_wei = estimate.fees_wei + estimate.reserve_wei
            amounts = (
                estimate.base_wei,
                estimate.bonus_wei,
                most_fees_wei,
                estimate.least_budget_wei,
            )
            base, bonus, fees, total = (format_coins(amount, 6) for amount in amounts)
            raise UserError(
                f"A budget of {format_coins(budget_wei)} is too small. This job needs at least "
                f"{total}: {base} for training, up to {bonus} of bonus and {fees} for verifiers. "
                "Raise --budget, or leave it out."
            )
        balance_wei = max(0, await spare_wei(self._chain, self._keys.address))
        promised_wei = sum(self._still_needs_wei(job) for job in self._jobs.all())
        deposit_wei = self._deposit_wei(plan)
        if balance_wei < promised_wei + budget_wei + deposit_wei + plan.tasks * tariff.flat_fee_wei:
            beside = ""
            if promised_wei:
                promised = format_coins(promised_wei, 6)
                beside = f", beside the {promised} that its running jobs still need"
            if deposit_wei:
                beside += f", with {format_coins(deposit_wei, 6)} kept back in case of a dispute"
            raise UserError(
                f"This node has {format_coins(balance_wei, 6)}, too little for a budget of "
                f"{format_coins(budget_wei, 6)} and gas{beside}. "
                f"Send funds to {self._keys.address}."
            )
        return budget_wei

    def _deposit_wei(self, plan: JobPlan) -> int:
        """Without it, this node could not dispute work that it finds forged."""
        if plan.whole.version == 1:
            return 0
        pricing = pricing_for(self._rules, self._tariff, self._chain.state.head.base_fee_wei)
        terms = pricing.terms(plan.whole, "", 0, recheck=False, reward=pay.Reward())
        return objection_wei(terms, self._rules)

    def _still_needs_wei(self, job: Job) -> int:
        if job.state != JobState.RUNNING:
            return 0
        waiting = (each for each in job.postings if each.task not in self._chain.state.tasks)
        later_wei = unposted_wei(job, self._tariff, self._rules)
        return later_wei + sum(each.terms.budget_wei for each in waiting)

    def _require_fair(self, job: Job) -> None:
        tariff, rules = self._tariff, self._rules
        largest = max(job.plan.round_specs(), key=lambda spec: (spec.steps, spec.audit.steps))
        terms = terms_of(job, largest, tariff, rules, self._keys.address, job.quote.budget_wei)
        pricing = pricing_for(rules, tariff, job.quote.base_fee_wei)
        if fault := pricing.fault_in_terms(terms, largest) or pricing.risk_to_trainer(
            terms, largest
        ):
            raise UserError(
                f"No trainer would take this job: {fault}. Use fewer steps, or more --rounds."
            )

    def _require_disk(self, plan: JobPlan) -> None:
        needed = checkpoints_bytes(plan) + SPARE_DISK_BYTES
        if needed > (free := shutil.disk_usage(self._home.path).free):
            raise UserError(
                f"The job's adapters need {needed / 1e9:,.1f} GB in {self._home.path}, which has "
                f"{free / 1e9:,.1f} free. Make room, or use fewer --rounds or a lower --rank."
            )

    def _can_check(self, pools: Sequence[bytes]) -> bool:
        return any(len(self._others_in(pool)) >= self._rules.min_seats for pool in pools)

    async def _ask_for_verifiers(self, pin: ModelPin, pools: Sequence[bytes]) -> None:
        """Ask others to join, until one of the model's `pools` can check a task or time is up."""
        # Peers can fetch only a Hub model, so for a folder there is nothing to wait for.
        with trio.move_on_after(POOL_TIMEOUT_S if pin.hub_name else 0):
            while not self._can_check(pools):
                await self._messenger.publish(PoolRequest(pin))
                with trio.move_on_after(_POOL_REQUEST_EVERY_S):
                    await wait_for(self._chain, lambda: self._can_check(pools))

    def _too_few_verifiers(self, pin: ModelPin) -> UserError:
        seats, needed = len(self._others_in(pin.id)), self._rules.min_seats
        asked = "Others were asked to join, and may still be downloading it. Try again, or start"
        return UserError(
            f"Too few verifiers serve {pin.label}: {seats}, and a task needs {needed}. "
            f"{asked if pin.hub_name else 'Start'} more with "
            f"`peertune node --verifier --model {pin.hub_name or 'FOLDER'}`. Nothing was spent."
        )


def _with_replay_inputs(job: Job, prepared: Preparation) -> Job:
    if job.spec.recipe.precision != Precision.EXACT or prepared.source is None:
        return job
    source = prepared.source
    wrapped = wrap_key(source.salt_key, source.rows_digest)
    inputs = ReplayInputs(source.settings, source.salt_key, wrapped)
    return replace(job, quote=replace(job.quote, replay=inputs))


def _check_files(request: JobRequest) -> None:
    for name in (request.data_file, request.eval_file):
        if name is not None:
            check_readable(Path(name), skip_bad_rows=request.skip_bad_rows, columns=request.columns)


def _model_and_tokenizer(request: JobRequest) -> tuple[LocalModel, str | None]:
    """The base model, and the start adapter's tokenizer, whose chat template it has learned."""
    if request.start_adapter is None:
        return resolve_model(request.model), None
    usual = JobRequest("", "")
    if any(getattr(request, x) != getattr(usual, x) for x in ("rank", "alpha", "target_modules")):
        raise UserError(SHAPE_IS_THE_ADAPTERS)
    source, pin = open_adapter(Path(request.start_adapter), request.model or None)
    return LocalModel(pin, Path(source.model_folder)), source.tokenizer_folder
