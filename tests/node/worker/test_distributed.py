"""Two gloo processes, of which this one leads."""

import pytest
import torch
from msgspec.structs import replace

from node.store.gradient_log import GradientLog
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.float_engine import FloatEngine
from node.worker.dispatch import WorkerDispatcher
from node.worker.messages import Packet, Train
from node.worker.torchrun import ProcessRank, torchrun_rank
from protocol.codec import encode
from protocol.errors import LocalError, UserError
from protocol.votes import Verdict
from tests.protocol.samples import SEED
from tests.workbench import Result, Workbench


@pytest.fixture(scope="module")
def dispatcher():
    dispatcher = WorkerDispatcher("cpu", torch.get_num_threads())
    yield dispatcher
    dispatcher.leader.stop_helpers()


def train(dispatcher, bench, name, report=lambda step: None):
    assignment, folder = bench.assignment(bench.folder / f"{name}.adapter"), bench.folder / name
    train_request = Train(assignment, str(bench.folder / "training"), str(folder), devices=2)
    commitment = dispatcher.handle(Packet("Train", encode(train_request)), report)
    return Result(assignment, GradientLog(folder, bench.spec), commitment, [])


@pytest.mark.parametrize(
    ("family", "batch_size", "precision"),
    [("llama", 5, "float32"), ("llama", 1, "float32"), ("gpt2", 4, "bfloat16")],
)
def test_shared_batches_pass_the_full_audit(
    family, batch_size, precision, dispatcher, request, examples, tmp_path, monkeypatch
):
    settings = {"steps": 6, "batch_size": batch_size, "precision": precision, "audit": "full"}
    bench = Workbench(tmp_path, request.getfixturevalue(family), examples, **settings)
    led, steps, local_sums = [], [], FloatEngine.local_sums

    def note(engine, weights, rows, *others):
        led.append(len(rows))
        return local_sums(engine, weights, rows, *others)

    with monkeypatch.context() as patch:
        patch.setattr(FloatEngine, "local_sums", note)
        shared = train(dispatcher, bench, "shared", steps.append)

    assert len(led) == 6
    assert max(led) <= -(-batch_size // 2)
    finding = bench.check(bench.engine(), shared, SEED)
    assert finding.ballot.verdict == Verdict.ACCEPTED
    assert finding.detail.startswith("6 steps")
    assert "higher precision" not in finding.detail
    alone = bench.train(bench.engine()).losses
    assert [step.loss for step in steps] == pytest.approx(
        alone, rel=1e-5 + (family == "gpt2") / 100
    )


@pytest.mark.parametrize("batch_size", [5, 1])  # With one row, the helper has none.
def test_two_processes_give_the_bits_of_one_in_exact_arithmetic(
    batch_size, dispatcher, llama, examples, tmp_path, monkeypatch
):
    bench = Workbench(tmp_path, llama, examples, steps=3, batch_size=batch_size, precision="exact")
    alone, led, steps, local_sums = bench.train(bench.engine()), [], [], ExactEngine.local_sums

    def note(engine, weights, rows, labels):
        led.append(len(rows))
        return local_sums(engine, weights, rows, labels)

    monkeypatch.setattr(ExactEngine, "local_sums", note)
    shared = train(dispatcher, bench, "shared", steps.append)

    assert len(led) == 3
    assert max(led) <= -(-batch_size // 2)
    assert shared.commitment == alone.commitment
    assert [step.loss for step in steps] == alone.losses


def test_a_helper_that_dies_is_replaced_and_the_result_is_the_same(
    dispatcher, llama, examples, tmp_path
):
    bench = Workbench(tmp_path, llama, examples, steps=8)
    unbroken = train(dispatcher, bench, "unbroken")

    def kill_helper(step):
        if step.steps_done == 3:
            dispatcher.leader.stop_helpers()

    with pytest.raises(LocalError, match="rank 1 is gone"):
        train(dispatcher, bench, "broken", kill_helper)
    assert train(dispatcher, bench, "broken").commitment == unbroken.commitment


def test_a_helpers_own_failure_is_named_and_the_next_task_runs(
    dispatcher, llama, examples, tmp_path
):
    bench = Workbench(tmp_path, llama, examples, steps=2)
    expected = train(dispatcher, bench, "before").commitment
    missing = replace(bench.assignment("adapter"), model_folder=str(tmp_path / "missing"))

    with (
        pytest.raises(LocalError, match=r"rank 1 failed: .*missing"),
        dispatcher.leader.sharing_batches(bench.engine(), missing),
    ):
        pass
    assert train(dispatcher, bench, "after").commitment == expected


def test_each_process_takes_the_next_gpu_and_its_share_of_the_threads():
    places = [ProcessRank(rank, 4, rank % 2, 2) for rank in range(4)]
    assert [place.device("cuda:2") for place in places] == ["cuda:2", "cuda:3"] * 2
    assert [places[1].device(first) for first in ("cuda", "cpu")] == ["cuda:1", "cpu"]
    assert [places[0].threads(cores) for cores in (1, 8)] == [1, 4]


def test_only_torchrun_makes_a_rank_of_the_environment(monkeypatch):
    for name, value in {"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}.items():
        monkeypatch.setenv(name, str(value))
    assert torchrun_rank() is None
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UserError, match="store, which it is not sharing"):
        torchrun_rank()
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert torchrun_rank() == ProcessRank(1, 2, 0, 1)
