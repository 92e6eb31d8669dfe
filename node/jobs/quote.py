"""Prepare and price a job. Whatever can stop it is found here, before any money moves."""

import secrets
import shutil
from pathlib import Path

import trio
from msgspec.structs import replace

from node.chain.interface import wait_for
from node.concurrency import in_thread
from node.data.read import check_readable
from node.jobs.book import Job, JobState
from node.jobs.plan import plan_reward, plan_spec
from node.jobs.request import JobRequest
from node.models import LocalModel, resolve_model
from node.names import find_peer, parse_address
from node.peer import Peer
from node.worker.orders import (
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
from protocol.messages import PoolRequest
from protocol.model import ModelPin
from protocol.money import format_coins
from protocol.rules import TRAINERS
from protocol.task import Spec, Terms, task_id

ROWS_FILE = "rows"
EVAL_FOLDER = "eval_rows"
TOKENIZER_FOLDER = "tokenizer"
POOL_PATIENCE_S = 45
_POOL_REQUEST_EVERY_S = 5


async def quote_job(peer: Peer, worker: Worker, request: JobRequest) -> Job:
    request = _with_addresses(peer, request)
    await in_thread(lambda: _check_files(request))
    model = await in_thread(lambda: resolve_model(request.model))
    job_id = secrets.token_hex(4)
    try:
        return await _quote(peer, worker, request, model, job_id)
    except BaseException:
        shutil.rmtree(peer.home.job_folder(job_id), ignore_errors=True)
        raise


def _check_files(request: JobRequest) -> None:
    for name in (request.data_file, request.eval_file):
        if name is not None:
            check_readable(Path(name), skip_bad_rows=request.skip_bad_rows, columns=request.columns)


def _with_addresses(peer: Peer, request: JobRequest) -> JobRequest:
    state = peer.chain.state
    allowed = {find_peer(state, name) for name in request.allowed_trainers}
    # An address can be denied before it has joined.
    denied = {
        parse_address(name) if len(name) == len(peer.address) else find_peer(state, name)
        for name in request.denied_trainers
    }
    if both := allowed & denied:
        raise UserError(f"{min(both)} is named by both --allow-trainer and --deny-trainer.")
    if allowed and not allowed & (state.pool(TRAINERS) - {peer.address}):
        raise UserError(
            "No trainer that --allow-trainer names is running with a stake. Nothing was spent."
        )
    return replace(
        request, allowed_trainers=tuple(sorted(allowed)), denied_trainers=tuple(sorted(denied))
    )


async def _quote(
    peer: Peer, worker: Worker, request: JobRequest, model: LocalModel, job_id: str
) -> Job:
    folder = peer.home.job_folder(job_id)
    order = Prepare(
        model_folder=str(model.folder),
        data_file=request.data_file,
        rows_file=str(folder / ROWS_FILE),
        max_length=request.max_length,
        train_on_prompt=request.train_on_prompt,
        skip_bad_rows=request.skip_bad_rows,
        rank=request.rank,
        target_modules=request.target_modules,
        columns=request.columns,
    )
    own_rows = EvalPreparation(0, ())  # First, since they are few and their faults soon found.
    if request.eval_file is not None:
        eval_order = PrepareEval(order, request.eval_file, str(folder / EVAL_FOLDER))
        own_rows = await worker.run(eval_order, EvalPreparation)
    prepared = await worker.run(order, Preparation)
    # Saved now, so that the result gets the very tokenizer that made the rows.
    saving = SaveTokenizer(order.model_folder, prepared.shape, str(folder / TOKENIZER_FOLDER))
    prompting = await worker.run(saving, Prompting)
    # Priced once before the pool is raised, so that nobody stakes for a job that cannot pay.
    await _terms(peer, request, plan_spec(request, model.pin, prepared, max_groups=1))
    verifiers = await _require_pool(peer, model.pin)
    spec = plan_spec(request, model.pin, prepared, verifiers // peer.rules.group_size)
    terms = await _terms(peer, request, spec)
    return Job(
        id=job_id,
        state=JobState.QUOTED,
        data_file=request.data_file,
        model_folder=str(model.folder),
        shape=prepared.shape,
        notes=(*prepared.notes, *own_rows.notes),
        transposed=prepared.transposed,
        recheck=request.recheck,
        spec=spec,
        terms=terms,
        task=task_id(peer.network_file.chain_id, peer.network_file.market, terms),
        created_at=peer.chain.state.head.time,
        attempts=request.attempts,
        allowed_trainers=request.allowed_trainers,
        denied_trainers=request.denied_trainers,
        prompting=prompting,
        eval_rows=own_rows.rows,
    )


async def _terms(peer: Peer, request: JobRequest, spec: Spec) -> Terms:
    tariff, rules = peer.network_file.tariff, peer.rules
    reward = plan_reward(request, spec)
    estimate = pay.estimate(spec, tariff, rules, reward)
    budget_wei = estimate.budget_wei if request.budget_wei is None else request.budget_wei
    if budget_wei < estimate.total_wei:
        base, bonus, fees, total = (
            format_coins(amount, 6) for amount in (*vars(estimate).values(), estimate.total_wei)
        )
        raise UserError(
            f"A budget of {format_coins(budget_wei)} is too small. This job needs at least "
            f"{total}: {base} for training, up to {bonus} of bonus and {fees} for verifiers. "
            "Raise --budget, or leave it out."
        )
    balance_wei = await peer.chain.balance_wei()
    if balance_wei < budget_wei + tariff.flat_fee_wei:
        raise UserError(
            f"This node has {format_coins(balance_wei, 6)}, too little for a budget of "
            f"{format_coins(budget_wei, 6)} and gas. Send funds to {peer.address}."
        )
    terms = pay.fair_terms(
        spec, tariff, rules, peer.address, budget_wei, recheck=request.recheck, reward=reward
    )
    if fault := pay.fault_in_terms(terms, spec, tariff, rules):
        raise UserError(f"No trainer would take this job: {fault}. Use fewer steps.")
    return terms


async def _require_pool(peer: Peer, pin: ModelPin) -> int:
    """How many verifiers could check the job. If too few, others are asked to join."""

    def seats() -> int:
        return len(peer.chain.state.pool(pin.id) - {peer.address})

    needed = peer.rules.group_size
    # Peers can fetch only a Hub model, so for a folder there is nothing to wait for.
    with trio.move_on_after(POOL_PATIENCE_S if pin.hub_name else 0):
        while seats() < needed:
            await peer.gossip(PoolRequest(pin))
            with trio.move_on_after(_POOL_REQUEST_EVERY_S):
                await wait_for(peer.chain, lambda: seats() >= needed)
    if seats() < needed:
        asked = "Others were asked to join, and may still be downloading it. Try again, or start"
        raise UserError(
            f"Too few verifiers serve {pin.label}: {seats()}, and a task needs {needed}. "
            f"{asked if pin.hub_name else 'Start'} more with "
            f"`peertune node --verifier --model {pin.hub_name or 'FOLDER'}`. Nothing was spent."
        )
    return seats()
