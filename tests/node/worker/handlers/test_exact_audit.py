"""Exact tasks, through the product's own training, opening and checking."""

import pytest

from node.worker.memory_estimate import MicroBatchPlan
from protocol.hashing import digest
from protocol.opening import max_opening_bytes
from protocol.votes import MAX_DISTANCE, Reason, Verdict
from tests.adversaries import trainings
from tests.workbench import Workbench

SEED = digest("test seed", 1)
SETTINGS = {"precision": "exact", "steps": 5, "batch_size": 4, "learning_rate": 1e-2}
ROW_BY_ROW = MicroBatchPlan(1, recomputes=True)


@pytest.fixture(scope="module")
def bench(llama, examples, tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("bench"), llama, examples, **SETTINGS)


@pytest.fixture(scope="module")
def engine(bench):
    return bench.engine()


@pytest.fixture(scope="module")
def honest(bench, engine):
    return bench.train(engine)


def test_honest_work_gets_one_ballot_from_every_verifier(bench, engine, honest):
    verifiers = [engine, bench.engine(plan=ROW_BY_ROW)]
    (finding,) = {bench.check(each, honest, SEED) for each in verifiers}

    assert (finding.ballot.verdict, finding.ballot.distance) == (Verdict.ACCEPTED, 0)
    assert finding.ballot.loss_after < 0.95 * finding.ballot.loss_before
    assert finding.detail.endswith("all matching bit for bit")
    assert bench.open(honest, SEED).stat().st_size <= max_opening_bytes(bench.spec)


@pytest.mark.parametrize(
    ("cheat", "reason", "detail"),
    [
        (trainings.ChangedToken, Reason.STEP, "gradient at step 1 differs"),
        (trainings.FlippedBit, Reason.STEP, "layers.1.self_attn.v_proj.lora_B.weight"),
        (trainings.SwappedAdapter, Reason.BLOCK, "adapter does not follow"),
        (trainings.FeignedDivergence, Reason.DIVERGENCE, "step 4 does not diverge"),
    ],
)
def test_a_cheat_is_rejected_with_its_reason(cheat, reason, detail, bench, engine):
    finding = bench.check(engine, bench.train(engine, cheat), SEED)

    assert (finding.ballot.verdict, finding.ballot.reason) == (Verdict.FORGED, reason)
    assert finding.ballot.distance == MAX_DISTANCE
    assert detail in finding.detail
