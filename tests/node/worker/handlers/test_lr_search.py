import dataclasses
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from node.worker import messages
from node.worker.dispatch import WorkerDispatcher
from node.worker.handlers.lr_search import validation_rows
from node.worker.handlers.train import TrainingLoop
from protocol.adapter import initial_weights
from protocol.codec import encode
from protocol.early_stopping import SEARCH_SHARE, Incentive
from protocol.errors import LocalError, PeerError
from protocol.hashing import digest
from protocol.task import AuditMode
from protocol.votes import Reason, Verdict
from tests.tiny import write_examples
from tests.workbench import Workbench

SEED = digest("test seed", 1)
BOUNDS = {"min_steps": 6, "min_learning_rate": 1e-5, "max_learning_rate": 1e-2}
SETTINGS = {"steps": 20, "rank": 4, "alpha": 8} | BOUNDS
EASY = Incentive(step_wei=100, bonus_wei=10_000, min_gain_ppm=0, target_gain_ppm=20_000)
HARD = replace(EASY, bonus_wei=10**7, target_gain_ppm=900_000)


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    return write_examples(tmp_path_factory.mktemp("data") / "rows.jsonl", 200)


@pytest.fixture(scope="module")
def bench(llama, rows_file, tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("bench"), llama, rows_file, **SETTINGS)


@pytest.fixture(scope="module")
def engine(bench):
    return bench.engine()


@pytest.fixture(scope="module")
def easy(bench, engine):
    return bench.choose(engine, EASY)


@pytest.fixture(scope="module")
def hard(bench, engine):
    return bench.choose(engine, HARD)


def diverging_at(last_step):
    class Diverging(TrainingLoop):
        def compute_step(self, step, weights):
            result = super().compute_step(step, weights)
            return dataclasses.replace(result, diverges=True) if step == last_step else result

    return Diverging


def test_it_stops_once_the_target_is_met_and_passes_the_audit(bench, engine, easy):
    ballot = bench.check(engine, easy, SEED).ballot

    assert easy.commitment.chosen_rate_nano == 10_000_000
    assert easy.commitment.chosen_steps == easy.commitment.steps_done == len(easy.losses) == 6
    assert ballot.verdict == Verdict.ACCEPTED
    assert ballot.gain_ppm > EASY.target_gain_ppm


def test_it_trains_on_while_the_bonus_pays_for_it(bench, engine, easy, hard):
    ballots = [bench.check(engine, result, SEED).ballot for result in (easy, hard)]

    assert hard.commitment.chosen_steps == hard.commitment.steps_done == 20
    assert ballots[1].verdict == Verdict.ACCEPTED
    assert ballots[1].gain_ppm > ballots[0].gain_ppm


def test_with_no_bonus_it_does_the_fewest_steps_and_measures_nothing(bench, engine, monkeypatch):
    monkeypatch.setattr(engine, "row_losses", None)
    commitment = bench.choose(engine, replace(EASY, bonus_wei=0)).commitment
    assert (commitment.chosen_steps, commitment.chosen_rate_nano) == (6, 316_227)


def test_it_avoids_a_rate_that_ruins_the_model(llama, rows_file, engine, tmp_path):
    bench = Workbench(tmp_path, llama, rows_file, **SETTINGS | {"max_learning_rate": 10})
    assert bench.choose(engine, EASY).commitment.chosen_rate_nano == 10_000_000


def test_the_search_keeps_to_its_share_of_the_work(bench, engine, monkeypatch):
    passes = []
    for name, cost in (("step", 1), ("row_losses", 0.5)):

        def counted(weights, rows, real=getattr(engine, name), cost=cost):  # noqa: B008
            passes.append(cost * len(rows))
            return real(weights, rows)

        monkeypatch.setattr(engine, name, counted)
    bench.choose(engine, HARD)
    assert 20 * 8 < sum(passes) <= (1 + SEARCH_SHARE) * 20 * 8


def test_a_full_audit_of_an_early_stop_passes_in_every_group(llama, rows_file, engine, tmp_path):
    bench = Workbench(tmp_path, llama, rows_file, groups=2, audit=AuditMode.FULL, **SETTINGS)
    result = bench.choose(engine, EASY)
    findings = [bench.check(engine, result, SEED, group) for group in range(2)]

    assert [finding.ballot.verdict for finding in findings] == [Verdict.ACCEPTED] * 2
    assert all(finding.detail.startswith("3 steps") for finding in findings)


def test_training_at_another_rate_than_declared_is_convicted(bench, engine, easy):
    lied = bench.as_declared(easy, chosen_rate_nano=easy.commitment.chosen_rate_nano - 10)
    ballot = bench.check(engine, lied, SEED, opening=bench.open(easy, SEED)).ballot
    assert (ballot.verdict, ballot.reason) == (Verdict.FORGED, Reason.BLOCK)


def test_declaring_more_steps_than_were_done_is_convicted(bench, engine, easy):
    ballot = bench.check(engine, bench.as_declared(easy, chosen_steps=20), SEED).ballot
    assert (ballot.verdict, ballot.reason) == (Verdict.FORGED, Reason.DIVERGENCE)


@pytest.mark.parametrize("choice", [{"chosen_rate_nano": 10_000_001}, {"chosen_steps": 21}])
def test_a_choice_out_of_bounds_cannot_be_audited(choice, bench, easy):
    with pytest.raises(PeerError, match="out of bounds"):
        bench.as_declared(easy, **choice)


def test_divergence_after_the_fewest_steps_is_declared_as_a_stop(bench, engine):
    result = bench.choose(engine, HARD, diverging_at(8))
    assert (result.commitment.steps_done, result.commitment.chosen_steps) == (8, 8)
    assert bench.check(engine, result, SEED).ballot.verdict == Verdict.ACCEPTED


def test_divergence_before_the_fewest_steps_is_declared_as_divergence(bench, engine):
    commitment = bench.choose(engine, HARD, diverging_at(2)).commitment
    assert (commitment.steps_done, commitment.chosen_steps) == (2, 6)


@pytest.mark.parametrize("killed_at", [0, 3, 7])
def test_a_restart_at_another_price_makes_the_same_choice(killed_at, bench, engine, hard, tmp_path):
    class Killed(TrainingLoop):
        def compute_step(self, step, weights):
            if step == killed_at:
                raise MemoryError
            return super().compute_step(step, weights)

    with pytest.raises(MemoryError):
        bench.choose(engine, HARD, Killed, tmp_path)
    resumed = bench.choose(engine, replace(EASY, bonus_wei=0), folder=tmp_path)

    assert resumed.commitment == hard.commitment
    assert resumed.losses == hard.losses[killed_at:]


def test_a_restart_after_the_end_computes_nothing(bench, engine, easy, monkeypatch):
    monkeypatch.setattr(engine, "step", None)
    monkeypatch.setattr(engine, "row_losses", None)
    again = bench.choose(engine, HARD, folder=Path(easy.assignment.adapter_file).parent)
    assert again.commitment == easy.commitment


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"torn")])
def test_a_log_without_its_rate_is_this_nodes_fault(damage, bench, engine, tmp_path):
    bench.choose(engine, EASY, folder=tmp_path)
    damage(tmp_path / "log" / "choice")
    with pytest.raises(LocalError, match="learning rate"):
        bench.choose(engine, EASY, folder=tmp_path)


def test_the_dispatcher_chooses_and_reports_only_logged_steps(bench, easy, tmp_path):
    assignment, reports = bench.assignment(tmp_path / "adapter"), []
    train_request = messages.Train(
        assignment, str(bench.folder / "training"), str(tmp_path / "log"), EASY
    )
    dispatcher = WorkerDispatcher("cpu", torch.get_num_threads())

    assert (
        dispatcher.handle(messages.Packet("Train", encode(train_request)), reports.append)
        == easy.commitment
    )
    assert [report.steps_done for report in reports] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("steps", [3, 60])
def test_no_watched_prompt_is_trained_on_while_it_is_read(steps, llama, tmp_path):
    lines = write_examples(tmp_path / "data.jsonl", 60).read_text().splitlines()
    answers = [line.replace("sound.", f"sound {n}.") for n in range(3) for line in lines]
    (tmp_path / "data.jsonl").write_text("\n".join(answers))
    bench = Workbench(tmp_path, llama, tmp_path / "data.jsonl", steps=steps)
    watched, unseen_steps = validation_rows(bench.spec, bench.rows, 5)

    def prompts(rows):
        return {row.tokens[: row.labelled.argmax()].tobytes() for row in rows}

    assert len(prompts(watched)) == 5
    assert not any(prompts(bench.rows.batch(at)) & prompts(watched) for at in range(unseen_steps))
    assert unseen_steps == steps or prompts(bench.rows.batch(unseen_steps)) & prompts(watched)


def test_rows_losses_are_those_of_each_row_alone(bench, engine):
    rows, weights = bench.rows.batch(0), initial_weights(engine.layout, 0)
    alone = [engine.loss(weights, [row]) * row.labelled.sum() for row in rows]
    assert engine.row_losses(weights, rows) == pytest.approx(alone, rel=1e-5)
