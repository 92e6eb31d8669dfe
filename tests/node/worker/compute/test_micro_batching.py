import pytest
import torch

from node.worker.compute.rounding import with_rounding_noise
from node.worker.memory_estimate import MicroBatchPlan, micro_batch_plans
from protocol.errors import LocalError
from protocol.tolerance import tensor_distances
from tests.node.worker.compute.test_engine import trained_looking
from tests.workbench import Workbench


def watch_passes(engine, fails=lambda rows: False):
    """The number of rows each time that the first layer's attention runs."""
    seen = []

    def note(_module, inputs):
        seen.append(len(inputs[0]))
        if fails(seen[-1]):
            torch.empty(2**60, dtype=torch.uint8)

    names = ("layers.0.self_attn.q_proj", "h.0.attn.c_attn")
    layer = next(each for name, each in engine.model.module.named_modules() if name.endswith(names))
    layer.register_forward_pre_hook(note)
    engine.backends.longest_fused_row = 0
    return seen


def test_passes_shrink_to_one_row_before_layers_are_recomputed():
    assert list(micro_batch_plans(640, 200)) == [
        MicroBatchPlan(640),
        MicroBatchPlan(320),
        MicroBatchPlan(200),
        MicroBatchPlan(200, True),
    ]
    assert list(micro_batch_plans(640, 900)) == [MicroBatchPlan(640), MicroBatchPlan(640, True)]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_recomputing_changes_no_bit_of_a_step_a_probe_or_a_witness(
    family, precision, request, examples, tmp_path
):
    bench = Workbench(tmp_path, request.getfixturevalue(family), examples, precision=precision)
    engine, rows = bench.engine(), bench.rows.batch(0)
    engine.batcher.max_pass_tokens = 1
    weights, passes = trained_looking(engine.layout), watch_passes(engine)

    def results():
        step = engine.step(weights, rows, witness=True)
        with with_rounding_noise(engine, 1, 1e-3):
            probe = engine.step(weights, rows)
        return [each.tobytes() for each in (step.gradient, probe.gradient, *step.input_gradients)]

    kept, usual_passes = results(), len(passes)
    engine.batcher.available_bytes = lambda: 0

    assert results() == kept
    assert len(passes) == 3 * usual_passes


def test_running_out_of_memory_is_retried_with_less_and_remembered(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples)
    engine, rows = bench.engine(), bench.rows.batch(0)
    weights = trained_looking(engine.layout)
    whole = engine.step(weights, rows).gradient
    passes = watch_passes(engine, fails=lambda rows: rows > 2)

    split = engine.step(weights, rows).gradient
    assert passes[0] == len(rows)
    assert tensor_distances(engine.layout, bench.spec.recipe, split, whole).max() < 1e-5

    passes.clear()
    engine.step(weights, rows)
    assert max(passes) <= 2


def test_a_row_that_fits_under_no_plan_is_this_machines_fault(llama, examples, tmp_path):
    bench = Workbench(tmp_path, llama, examples)
    engine = bench.engine()
    watch_passes(engine, fails=lambda rows: True)

    with pytest.raises(LocalError, match="tokens does not fit"):
        engine.step(trained_looking(engine.layout), bench.rows.batch(0))
