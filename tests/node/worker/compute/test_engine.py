import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load
from transformers import AutoModelForCausalLM

from node.worker.compute.rounding import at_higher_precision
from protocol.adapter import initial_weights, write_adapter
from protocol.errors import PeerError
from protocol.rows import Row
from protocol.tolerance import tensor_distances
from tests.workbench import Workbench


def trained_looking(layout):
    """B starts at zero, which would hide any fault in A's gradient."""
    noise = np.random.default_rng(0).normal(0, 0.05, layout.size).astype(np.float32)
    return initial_weights(layout, 0) + noise


def stock_step(folder, layout, weights, rows, clip_norm):
    """The padded, masked batch that a Hugging Face user would write."""
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    assert sorted(get_peft_model_state_dict(model)) == [tensor.name for tensor in layout.tensors]
    set_peft_model_state_dict(model, load(write_adapter(layout, weights)))

    def padded(values, filler):
        tensors = [torch.tensor(np.asarray(each, np.int64)) for each in values]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    loss = model(
        input_ids=padded([row.tokens for row in rows], 0),
        attention_mask=padded([np.ones(row.length) for row in rows], 0),
        labels=padded([np.where(row.labelled, row.tokens.astype(int), -100) for row in rows], -100),
    ).loss
    loss.backward()
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    torch.nn.utils.clip_grad_norm_(trainable.values(), clip_norm)
    gradient = torch.cat([trainable[name].grad.flatten() for name in sorted(trainable)])
    return loss.item(), gradient.numpy()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("clip_norm", [0.1, 1000.0])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_step_agrees_with_stock_transformers_and_peft(
    family, clip_norm, request, examples, tmp_path
):
    folder = request.getfixturevalue(family)
    bench = Workbench(tmp_path, folder, examples, clip_norm=clip_norm)
    engine = bench.engine()
    engine.batcher.max_pass_tokens = 70
    weights = trained_looking(engine.layout)
    # Rows with different numbers of labels show a loss that is averaged per micro-batch.
    rows = [
        Row(row.token_bytes[: -4 * cut or None], row.label_bytes[: -cut or None], row.salt)
        for cut, row in enumerate(bench.rows.batch(0))
    ]

    ours = engine.step(weights, rows)
    loss, gradient = stock_step(folder, engine.layout, weights, rows, clip_norm)

    assert ours.loss == pytest.approx(loss, rel=1e-5)
    assert engine.loss(weights, rows) == pytest.approx(loss, rel=1e-5)
    assert tensor_distances(engine.layout, bench.spec.recipe, ours.gradient, gradient).max() < 1e-4
    assert (np.linalg.norm(ours.gradient) == pytest.approx(0.1, rel=1e-4)) == (clip_norm == 0.1)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_step_repeats_exactly_despite_dropout_and_a_visit_to_higher_precision(
    precision, gpt2, examples, tmp_path
):
    bench = Workbench(tmp_path, gpt2, examples, precision=precision)
    engine = bench.engine()
    weights, rows = trained_looking(engine.layout), bench.rows.batch(0)

    first = engine.step(weights, rows).gradient
    with at_higher_precision(engine):
        precise = engine.step(weights, rows).gradient
    again = engine.step(weights, rows, witness=True).gradient

    assert first.tobytes() == again.tobytes()
    assert first.tobytes() != precise.tobytes()


def test_one_engine_serves_recipe_after_recipe(llama, examples, tmp_path):
    wide = Workbench(tmp_path / "wide", llama, examples)
    narrow = Workbench(tmp_path / "narrow", llama, examples, rank=2, target_modules=("v_proj",))
    engine = wide.engine()
    engine.set_recipe(narrow.spec.recipe)
    weights, rows = trained_looking(engine.layout), narrow.rows.batch(0)

    assert engine.layout == narrow.prepared.layout
    fresh = narrow.engine().step(weights, rows)
    assert engine.step(weights, rows).gradient.tobytes() == fresh.gradient.tobytes()


@pytest.mark.parametrize(("token", "length"), [(10**6, 4), (5, 257)])
def test_rows_that_the_model_cannot_run_are_the_peers_fault(
    token, length, gpt2, examples, tmp_path
):
    row = Row(np.full(length, token, "<u4").tobytes(), b"\0" + b"\1" * (length - 1), bytes(16))
    with pytest.raises(PeerError, match="vocabulary or length"):
        Workbench(tmp_path, gpt2, examples).engine().require_runnable([row])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_vocabulary_keeps_its_digits_on_any_number_of_threads(threads, examples, tmp_path):
    bench = Workbench(tmp_path, "distilbert/distilgpt2", examples, batch_size=1)
    engine, rows = bench.engine(), bench.rows.batch(0)
    weights, usual = initial_weights(engine.layout, 0), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ours = engine.step(weights, rows).gradient
    finally:
        torch.set_num_threads(usual)
    with at_higher_precision(engine):
        precise = engine.step(weights, rows).gradient

    assert tensor_distances(engine.layout, bench.spec.recipe, ours, precise).max() < 1e-4
