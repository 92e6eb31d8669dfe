"""Honest rounding passes, however unstable the step, and skipped work does not pass for it."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import transformers

from node.worker.compute.rounding import with_rounding_noise
from node.worker.handlers.float_audit import check_divergence, check_step
from protocol.hashing import digest
from protocol.task import AuditMode, Precision
from protocol.tolerance import TOLERANCES
from protocol.votes import Verdict
from protocol.witness import agree
from tests.tiny import make_gpt2_tokenizer
from tests.workbench import Workbench

SEED = digest("test seed", 1)


@pytest.mark.parametrize("precision", [Precision.FLOAT32, Precision.BFLOAT16])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_saturated_attention_convicts_neither_the_trainer_nor_a_verifier(
    attention, family, precision, request, examples, tmp_path
):
    settings = {"steps": 6, "learning_rate": 1.0, "audit": AuditMode.FULL, "precision": precision}
    bench = Workbench(tmp_path, request.getfixturevalue(family), examples, **settings)
    result = bench.train(bench.engine(attention))

    findings = [bench.check(bench.engine(each), result, SEED) for each in ("sdpa", "eager")]

    assert any("at a higher precision" in finding.detail for finding in findings)
    assert [finding.ballot.verdict for finding in findings] == [Verdict.ACCEPTED] * 2
    assert agree(*(finding.ballot for finding in findings), half_precision=True)


@pytest.mark.parametrize("precision", [Precision.FLOAT32, Precision.BFLOAT16])
@pytest.mark.parametrize("architecture", ["mixtral", "bloom"])
def test_the_slow_path_runs_with_experts_and_without_fused_attention(
    architecture, precision, examples, tmp_path
):
    tokenizer = make_gpt2_tokenizer()
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(tokenizer), **shape, **heads
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    bench = Workbench(tmp_path, tmp_path / "model", examples, steps=2, precision=precision)
    engine, recipe, rows = bench.engine(), bench.spec.recipe, bench.rows.batch(1)
    log = bench.train(engine).log
    (weights,) = log.weights_before([1])

    assert check_step(engine, recipe, weights, log.gradient(0), rows).share > 1
    assert check_step(engine, recipe, weights, log.gradient(1), rows).share < 0.1


@pytest.fixture(scope="module", params=[Precision.FLOAT32, Precision.BFLOAT16])
def midway(request, llama, examples, tmp_path_factory):
    settings = {"steps": 10, "learning_rate": 1e-2, "precision": request.param}
    bench = Workbench(tmp_path_factory.mktemp("bench"), llama, examples, **settings)
    log = bench.train(bench.engine()).log
    (weights,) = log.weights_before([5])
    return bench, log, weights, bench.rows.batch(5)


def test_skipped_work_fails_the_slow_path_alike_for_every_verifier(midway):
    bench, log, weights, rows = midway
    engines = [bench.engine("sdpa"), bench.engine("eager")]
    a_row_short = engines[0].step(weights, rows[:-1]).gradient

    for forged in (a_row_short, log.gradient(4), np.zeros_like(a_row_short)):
        first, second = (check_step(e, bench.spec.recipe, weights, forged, rows) for e in engines)
        assert first.took_slow_path and first.share > 1
        assert second.share == pytest.approx(first.share, rel=0.05)


def test_a_probe_repeats_by_its_seed_and_leaves_the_engine_as_it_was(midway):
    bench, _, weights, rows = midway
    engine, jitter = bench.engine(), TOLERANCES[bench.spec.recipe.precision].jitter
    before = engine.step(weights, rows).gradient.tobytes()

    def probe(seed):
        with with_rounding_noise(engine, seed, jitter):
            return engine.step(weights, rows).gradient.tobytes()

    assert len({before, probe(0), probe(2), probe(1)}) == 4
    assert probe(1) == probe(1)
    assert engine.step(weights, rows).gradient.tobytes() == before


def test_a_step_that_overflows_only_with_other_attention_code_counts_as_diverged(
    midway, monkeypatch
):
    bench, _, weights, rows = midway
    engine = bench.engine("eager")
    assert check_divergence(engine, bench.spec.recipe, weights, rows) > 2
    step = engine.step

    def overflowing_when_fused(*arguments):
        result = step(*arguments)
        fused = engine.model.module.config._attn_implementation == "sdpa"
        return dataclasses.replace(result, divergence=math.inf) if fused else result

    monkeypatch.setattr(engine, "step", overflowing_when_fused)
    assert check_divergence(engine, bench.spec.recipe, weights, rows) < 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapters_strength_is_its_change_over_the_base_weights(
    family, request, examples, tmp_path
):
    engine = Workbench(tmp_path, request.getfixturevalue(family), examples).engine()
    weights = np.random.default_rng(0).normal(0, 0.1, engine.layout.size).astype(np.float32)

    strength = engine.model.adapter_strength(weights)

    layers = [layer for layer in engine.model.module.modules() if hasattr(layer, "lora_A")]
    ratios = [each.get_delta_weight("default").norm() / each.weight.norm() for each in layers]
    assert strength == pytest.approx(np.mean([ratio.item() for ratio in ratios]), rel=1e-5)


def test_a_saturated_step_forgives_digits_that_no_probe_loses_and_a_mild_one_does_not(
    llama, examples, tmp_path
):
    bench = Workbench(tmp_path, llama, examples, steps=26, batch_size=4, learning_rate=0.1)
    engine = bench.engine("eager")
    log = bench.train(engine).log

    def share(step, error):
        (weights,) = log.weights_before([step])
        gradient = log.gradient(step) * (1 + error)
        return check_step(
            engine, bench.spec.recipe, weights, gradient, bench.rows.batch(step)
        ).share

    assert share(1, 0.003) > 1
    assert share(7, 0.003) < 1
    # The run is chaotic by now, so which of its steps are too unstable to judge differs by machine.
    assert any(share(step, -0.5) > 1 for step in (5, 6, 7))


def test_on_the_slow_path_verifiers_that_round_differently_give_one_witness(
    llama, examples, tmp_path
):
    bench = Workbench(tmp_path, llama, examples, precision="bfloat16")
    engines, rows = [bench.engine(), bench.engine("eager")], bench.rows.batch(0)
    weights = np.random.default_rng(0).normal(0, 0.1, engines[0].layout.size).astype(np.float32)
    logged = engines[0].step(weights, rows).gradient

    def gap(logged):
        checks = [check_step(each, bench.spec.recipe, weights, logged, rows) for each in engines]
        first, second = (np.concatenate(check.input_gradients) for check in checks)
        return np.linalg.norm(first - second) / np.linalg.norm(first)

    assert gap(logged * np.float32(1.3)) < 1e-4 < 1e-3 < gap(logged)
