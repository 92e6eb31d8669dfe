"""An audit spends no more time or work on a task than its fee pays for."""

from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from node.common.files import frame
from node.roles.v1.audit import AuditRun
from node.store.row_checks import why_not_train
from node.worker.messages import Assignment, CheckWork, Finding
from protocol.codec import encode
from protocol.errors import PeerError
from protocol.ledger import Check, CheckPhase, Commitment, Phase, Task
from protocol.opening import BlockOpening, OpeningHeader, StepOpening
from protocol.rows import RowBundle, RowTree, Split, commit_rows
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF, MAX_PHASE_S
from protocol.sampling import sampled_steps
from protocol.task import Audit, AuditMode
from protocol.v1 import pay as pay_v1
from protocol.votes import Ballot, Reason, Verdict
from tests.node.fakes import HandChain
from tests.protocol.samples import SEED, SPEC, make_row, with_recipe

DATA, BUNDLE = commit_rows([[make_row(number, 64)] for number in range(1024)])
TREE = RowTree(DATA, range(DATA.rows), BUNDLE.proven)
UNFAIR = Ballot(Verdict.UNDECIDED, Reason.UNFAIR_TERMS)
PASSED = Finding(Ballot(Verdict.ACCEPTED, Reason.PASSED), "")


async def audit(spec, inputs, **changes):
    """The ballot, and the checks that the worker was asked for."""
    terms = pay_v1.fair_terms(spec, DEVNET_TARIFF, DEVNET_RULES, "requester", 1, recheck=False)
    task = Task(SEED, replace(terms, **changes), 1, Phase.CHECKING, trainer="trainer")
    checks = (Check(CheckPhase.COMMITTING, 0, 0, seed=SEED),) * spec.audit.groups
    task = replace(task, checks=checks, commitment=Commitment(SEED, SEED, spec.steps))
    chain, worker = HandChain(), SimpleNamespace(run=AsyncMock(return_value=PASSED))
    chain.contracts = SimpleNamespace(rules=DEVNET_RULES)
    run = AuditRun(
        chain=chain,
        inputs=inputs,
        worker=worker,
        tariff=DEVNET_TARIFF,
        task=task,
        group=0,
        model_folder=None,
        until=task.terms.check_s // 2,
    )
    ballot = (await run.run()).ballot
    asked = (call.args[0] for call in worker.run.call_args_list)
    return ballot, [request for request in asked if isinstance(request, CheckWork)]


async def test_a_task_that_pays_nothing_is_voted_on_without_waiting_for_anything():
    assert await audit(SPEC, None, fee_wei=0, check_s=MAX_PHASE_S) == (UNFAIR, [])


@pytest.mark.parametrize(
    ("check_s", "verdict"), [(MAX_PHASE_S, Verdict.UNDECIDED), (2400, Verdict.WITHHELD)]
)
async def test_a_spec_is_not_waited_for_long_and_is_withheld_only_once_the_time_is_up(
    check_s, verdict
):
    inputs = SimpleNamespace(spec=AsyncMock(side_effect=PeerError("it did not arrive")))
    ballot, _ = await audit(SPEC, inputs, check_s=check_s)

    assert ballot.verdict == verdict
    assert inputs.spec.call_args.args[1:] == (["trainer", "requester"], 1200)


def spec_claiming(mean_length, **changes):
    data = replace(DATA, tokens=mean_length * DATA.rows)
    return replace(with_recipe(batch_size=32), data=data, **changes)


def evidence(folder, spec, *, has_blocks=True, row_offset=0):
    split, opening, held_out = Split(spec, BUNDLE.groups, SEED), folder / "o", folder / "h"
    frames = [OpeningHeader(b"", BUNDLE.groups)]
    frames += [BlockOpening(b"", b"", b"")] * spec.steps * has_blocks
    for step in sampled_steps(spec, spec.steps, 0, SEED):
        frames.append(StepOpening(b"", b"", TREE.prove(split.batch(step + row_offset))))
    opening.write_bytes(b"".join(map(frame, frames)))
    held_out.write_bytes(encode(RowBundle(BUNDLE.groups, TREE.prove(split.held_out))))

    async def fetch_opening(*arguments):
        return await arguments[-1](opening)

    return SimpleNamespace(
        spec=AsyncMock(return_value=spec),
        split_seed=AsyncMock(),
        assignment=AsyncMock(return_value=Assignment("", spec, SEED, None, "")),
        adapter=AsyncMock(),
        rows=AsyncMock(return_value=held_out),
        opening=fetch_opening,
    )


@pytest.mark.parametrize(
    ("audited", "has_blocks"), [(SPEC.audit, True), (Audit(AuditMode.FULL, 20, 8), False)]
)
async def test_batches_far_longer_than_was_priced_are_not_run(tmp_path, audited, has_blocks):
    spec = spec_claiming(2, audit=audited)
    assert await audit(spec, evidence(tmp_path, spec, has_blocks=has_blocks)) == (UNFAIR, [])


@pytest.mark.parametrize("mean_length", [64, 7])
async def test_batches_within_the_margin_are_run(tmp_path, mean_length):
    spec = spec_claiming(mean_length)
    ballot, (request,) = await audit(spec, evidence(tmp_path, spec))
    assert ballot == PASSED.ballot and request.held_out_file


async def test_rows_that_are_not_proved_excuse_no_check_and_long_held_out_ones_are_not_run(
    tmp_path,
):
    spec = spec_claiming(2)
    _, (request,) = await audit(spec, evidence(tmp_path, spec, row_offset=1))
    assert request.opening_file and request.held_out_file is None


@pytest.mark.parametrize(("mean_length", "is_refused"), [(16, False), (15, True)])
def test_a_trainer_refuses_a_shard_far_longer_than_was_priced(tmp_path, mean_length, is_refused):
    (tmp_path / "rows").write_bytes(encode(RowBundle(BUNDLE.groups, TREE.prove(range(16)))))
    why = why_not_train(tmp_path / "rows", spec_claiming(mean_length), pay_needs_gain=True)
    assert (why is not None) == is_refused
