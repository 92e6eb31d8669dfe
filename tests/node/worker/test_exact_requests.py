"""What a worker does with requests for exact tasks, and how it picks its back end."""

import json
import shutil
import threading

import pytest
import torch
import transformers
from msgspec.structs import replace
from peft import PeftModel

from node.common.memory import Memory
from node.worker import messages
from node.worker.compute.exact import selection
from node.worker.compute.exact.engine import ExactEngine
from node.worker.compute.exact.portable import PortableKernels
from node.worker.dispatch import WorkerDispatcher
from node.worker.messages import BackendTest
from protocol.adapter import initial_weights
from protocol.adapter_config import adapter_config
from protocol.codec import encode
from protocol.errors import LocalError, PeerError
from protocol.exact.frozen import freeze
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE
from tests.tiny import make_llama_tokenizer
from tests.workbench import Workbench

CPU = torch.device("cpu")
SETTINGS = {"precision": "exact", "steps": 4, "batch_size": 4, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def bench(llama, examples, tmp_path_factory):
    return Workbench(tmp_path_factory.mktemp("bench"), llama, examples, **SETTINGS)


@pytest.fixture
def dispatcher():
    threads = torch.get_num_threads()
    yield WorkerDispatcher("cpu", 1)
    torch.set_num_threads(threads)


@pytest.fixture
def untested(monkeypatch):
    """A process that has tested no back end yet."""
    monkeypatch.setattr(selection, "_proved", {})
    monkeypatch.delenv(selection.BACKEND_VARIABLE, raising=False)


def ask(dispatcher, request):
    packet = messages.Packet(type(request).__name__, encode(request))
    return dispatcher.handle(packet, lambda _step: None)


def test_a_result_has_the_same_loss_in_stock_peft_and_gives_a_sample(
    bench, dispatcher, tmp_path, monkeypatch
):
    assignment = bench.assignment(tmp_path / ADAPTER_FILE)
    rows = (*bench.rows.batch(0), *bench.rows.batch(1))
    (tmp_path / "rows").write_bytes(encode(messages.EvalRows(rows)))
    evaluate = messages.Evaluate(assignment, str(tmp_path / "rows"))
    with monkeypatch.context() as patch:
        patch.delattr("node.worker.compute.lora_model.load_model")
        training = str(bench.folder / "training")
        ask(dispatcher, messages.Train(assignment, training, str(tmp_path / "log")))
        ours = ask(dispatcher, evaluate)

    config = adapter_config(bench.spec, assignment.model_folder, transposed=False)
    (tmp_path / CONFIG_FILE).write_text(json.dumps(config))
    base = transformers.AutoModelForCausalLM.from_pretrained(assignment.model_folder)
    stock, theirs = PeftModel.from_pretrained(base, tmp_path), 0.0
    for row in rows:
        tokens = torch.tensor([row.tokens.tolist()])
        labels = tokens.where(torch.tensor(row.labelled.copy()), -100)
        theirs += stock(input_ids=tokens, labels=labels).loss.item() * int(row.labelled.sum())
    assert ours.after == pytest.approx(theirs, rel=1e-3)
    assert ours.after < 0.95 * ours.before

    sample = ask(dispatcher, messages.GenerateSample(assignment, str(bench.held_out_file)))
    assert sample.before != sample.after
    assert ask(dispatcher, evaluate) == ours


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("Mistral", {}),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen3", {"head_dim": 16}),
    ],
)
def test_each_family_has_the_tensors_that_its_spec_describes(
    family, settings, dispatcher, examples, tmp_path
):
    tokenizer, folder = make_llama_tokenizer(), tmp_path / "model"
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer) + 1,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=11,  # Names sort otherwise than numbers do.
        num_attention_heads=2,
        num_key_value_heads=1,
        **settings,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    bench = Workbench(tmp_path, folder, examples, **SETTINGS)
    engine = dispatcher.engine_for(bench.assignment("adapter"))

    assert engine.layout == bench.prepared.layout
    assert engine.base_parameter_count == bench.prepared.model_parameters


def test_a_model_that_is_tied_but_stores_an_output_layer_trains_and_answers(
    llama, dispatcher, examples, tmp_path
):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    bench = Workbench(tmp_path, folder, examples, **SETTINGS)
    assignment = bench.train(dispatcher.engine_for(bench.assignment("adapter"))).assignment

    sample = ask(dispatcher, messages.GenerateSample(assignment, str(bench.held_out_file)))
    assert sample.before != sample.after


def test_a_task_that_this_worker_cannot_match_is_refused(bench, gpt2, dispatcher):
    assignment, spec = bench.assignment("adapter"), bench.spec
    refused = {
        "arithmetic exact-2": replace(spec, recipe=replace(spec.recipe, arithmetic="exact-2")),
        "named lm_head": replace(spec, recipe=replace(spec.recipe, target_modules=("lm_head",))),
        "other tensors": replace(spec, model_parameters=spec.model_parameters + 1),
        "describes other": replace(spec, layout_hash=bytes(32)),
    }
    for message, other in refused.items():
        with pytest.raises(PeerError, match=message):
            dispatcher.engine_for(replace(assignment, spec=other))
    with pytest.raises(PeerError, match="does not cover the model: it is a gpt2 model"):
        dispatcher.engine_for(replace(assignment, model_folder=str(gpt2)))


def test_running_out_of_memory_changes_the_plan_and_no_bit(bench, monkeypatch):
    kernels = PortableKernels(CPU)
    engine, rows = bench.engine(kernels=kernels), bench.rows.batch(0)
    weights = initial_weights(engine.layout, 0)
    whole, sizes, activations = engine.step(weights, rows), [], kernels.activations

    def one_row_at_most(values):
        sizes.append(len(values))
        if len(values) > bench.spec.data.longest_row:
            raise MemoryError
        return activations(values)

    monkeypatch.setattr(kernels, "activations", one_row_at_most)
    split = engine.step(weights, rows)

    assert sizes[0] > bench.spec.data.longest_row
    assert (split.loss, split.gradient.tobytes()) == (whole.loss, whole.gradient.tobytes())


class OneBitOff(PortableKernels):
    def download(self, values):
        return super().download(values) ^ 1


def offer(monkeypatch, **kinds):
    """Make these the only back ends, and return a list that gets the name of each one built."""
    built = []

    def builder(name):
        return lambda: built.append(name) or kinds[name](CPU)

    monkeypatch.setattr(selection, "candidates", lambda *_: {name: builder(name) for name in kinds})
    return built


@pytest.mark.usefixtures("untested")
def test_a_wrong_back_end_gives_way_to_the_next_and_each_is_tested_once(
    bench, dispatcher, monkeypatch
):
    built = offer(monkeypatch, wrong=OneBitOff, right=PortableKernels)
    ask(dispatcher, messages.FindDevice())
    assert not built  # A node needs that answer to start, even with --no-exact.
    wrong, right = ask(dispatcher, messages.ProveExact()).tests
    engine = dispatcher.engine_for(bench.assignment("adapter"))

    assert (wrong.backend, "not exact" in wrong.fault) == ("wrong", True)
    assert right == BackendTest("right", None)
    assert type(engine.kernels) is PortableKernels
    assert built == ["wrong", "right"]


@pytest.mark.usefixtures("untested")
@pytest.mark.parametrize(
    ("name", "why"),
    [
        (" Wrong", '"wrong" is not used: its matrix products are not exact'),
        ("rihgt", "PEERTUNE_EXACT_BACKEND names it, but the choices here are right, wrong"),
    ],
)
def test_a_forced_back_end_is_the_only_one_tried_and_must_pass(name, why, llama, monkeypatch):
    offer(monkeypatch, right=PortableKernels, wrong=OneBitOff)
    monkeypatch.setenv("PEERTUNE_EXACT_BACKEND", name)

    with pytest.raises(LocalError, match=f"No back end has proved .* on cpu.*{why}"):
        ExactEngine(llama, CPU, 1)


@pytest.mark.parametrize("has_spare_memory", [True, False])
def test_layers_are_loaded_side_by_side_only_with_memory_to_spare(
    has_spare_memory, bench, monkeypatch
):
    weights_bytes, threads = 2 * bench.spec.model_parameters, set()
    memory = Memory(2**40, 2**40 if has_spare_memory else weights_bytes)

    def noting_the_thread(weights):
        threads.add(threading.current_thread())
        return freeze(weights)

    monkeypatch.setattr("node.worker.compute.exact.engine.find_memory", lambda: memory)
    monkeypatch.setattr("node.worker.compute.exact.model.freeze", noting_the_thread)
    ExactEngine(bench.model.folder, CPU, 64, PortableKernels(CPU))

    assert (threads != {threading.current_thread()}) == has_spare_memory
