"""The fused back end is held to the autograd one, which test_engine holds to stock PEFT."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from node.worker.compute.autograd import AutogradBackend
from node.worker.compute.float_engine import FloatEngine
from node.worker.compute.fused import cpu_threads, layer
from node.worker.compute.fused.backend import FusedBackend
from node.worker.compute.fused.loss import token_losses
from node.worker.compute.fused.packing import PackedRows
from node.worker.compute.lora import add_lora, linear_layers, lora_parameters
from node.worker.compute.lora_model import LoraModel
from node.worker.compute.rounding import at_higher_precision
from node.worker.handlers.float_audit import check_step
from protocol.rows import Row
from protocol.task import Precision
from protocol.tolerance import fast_share, tensor_distances
from tests.node.worker.compute.test_engine import trained_looking
from tests.protocol.samples import SPEC

VOCABULARY = 2049  # Two whole chunks, and one of a single token.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama with yarn": ("llama", {"rope_parameters": YARN | {"rope_theta": 100.0}}),
    "mistral": ("mistral", {"num_key_value_heads": 4}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}


def make_engine(folder, kind="llama", precision="float32", targets=None, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for value in model.parameters():  # Biases start at zero, and norms at one.
            value.data += 0.1 * torch.randn_like(value)
    model.save_pretrained(folder)
    engine = FloatEngine(LoraModel(folder, Precision(precision), torch.device("cpu")))
    targets = targets or tuple(linear_layers(engine.model.module))
    engine.recipe = replace(SPEC.recipe, target_modules=targets, precision=Precision(precision))
    engine.set_recipe(engine.recipe)
    return engine


def make_rows():
    """Labels after a prompt, in turns, short of the end, everywhere, and on a second token."""
    chance = np.random.default_rng(0)
    rows = []
    for labels in ("0" * 9 + "1" * 12, "0011001110001", "00011100000", "0" + "1" * 30, "01"):
        tokens = chance.integers(0, VOCABULARY, len(labels)).astype("<u4")
        tokens[-1] = VOCABULARY - 1
        rows.append(Row(tokens.tobytes(), bytes(map(int, labels)), bytes(16)))
    return rows


def require_like_autograd(engine, monkeypatch):
    weights, rows = trained_looking(engine.layout), make_rows()
    with at_higher_precision(engine):
        plain, plain_losses = (
            engine.step(weights, rows, witness=True),
            engine.row_losses(weights, rows),
        )
    monkeypatch.delattr(AutogradBackend, "_token_losses")
    fused = engine.step(weights, rows, witness=True)

    assert fused.loss == pytest.approx(plain.loss, rel=1e-6)
    assert engine.row_losses(weights, rows) == pytest.approx(plain_losses, rel=1e-5)
    assert (
        tensor_distances(engine.layout, engine.recipe, fused.gradient, plain.gradient).max() < 1e-5
    )
    for ours, theirs in zip(fused.input_gradients, plain.input_gradients, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_losses_and_witnesses_are_autograds(name, tmp_path, monkeypatch):
    kind, settings = MODELS[name]
    require_like_autograd(make_engine(tmp_path, kind, **settings), monkeypatch)


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("up_proj",), ("down_proj", "k_proj")])
@pytest.mark.parametrize("tokens", [1, 40])
def test_so_they_are_with_few_layers_adapted_and_small_passes(
    targets, tokens, tmp_path, monkeypatch
):
    engine = make_engine(tmp_path, targets=targets)
    engine.batcher.max_pass_tokens = tokens
    require_like_autograd(engine, monkeypatch)


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def test_so_they_are_in_threads_and_every_run_gives_the_same_bits(threads, tmp_path, monkeypatch):
    threads(2)
    monkeypatch.setattr(cpu_threads, "_MIN_TOKENS", 1)
    engine, names, run_pass = make_engine(tmp_path), set(), FusedBackend.run_pass

    def note(*arguments):
        names.add((threading.current_thread().name[:4], torch.get_num_threads()))
        return run_pass(*arguments)

    monkeypatch.setattr(FusedBackend, "run_pass", note)
    require_like_autograd(engine, monkeypatch)
    steps = [engine.step(trained_looking(engine.layout), make_rows()) for _ in range(5)]
    assert len({step.gradient.tobytes() for step in steps}) == 1
    assert (names, torch.get_num_threads()) == ({("rows", 1)}, 2)


@pytest.mark.parametrize(
    ("cores", "lengths", "count"),
    [
        (1, [200] * 8, 1),
        (2, [200] * 8, 2),
        (2, [20] * 8, 1),
        (2, [900, 100, 100], 1),
        (6, [200] * 8, 3),
        (32, [200] * 16, 8),
    ],
)
def test_threads_are_used_only_where_they_keep_the_cores_busy(cores, lengths, count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    rows = [SimpleNamespace(length=length) for length in lengths]
    shares = cpu_threads.split_among_threads(rows, len(rows))
    assert len(shares) == count
    assert sorted(at for share in shares for at in share) == list(range(len(rows)))


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_in_bfloat16_it_is_as_near_to_float32_as_autograd(kind, tmp_path):
    engine = make_engine(tmp_path, kind, "bfloat16")
    weights, rows = trained_looking(engine.layout), make_rows()
    fused = engine.step(weights, rows).gradient
    with engine.backends.autograd_only():
        plain = engine.step(weights, rows).gradient
    with at_higher_precision(engine):
        precise = engine.step(weights, rows).gradient

    shares = [fast_share(engine.layout, engine.recipe, each, precise) for each in (fused, plain)]
    assert fused.tobytes() != plain.tobytes()
    assert shares[0] < min(1, 1.25 * shares[1])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_recomputing_changes_no_bit(precision, tmp_path, monkeypatch):
    engine = make_engine(tmp_path, "qwen3", precision)
    engine.batcher.max_pass_tokens = 1
    weights, rows = trained_looking(engine.layout), make_rows()
    attentions = watch_attention(monkeypatch)
    first, usual = engine.step(weights, rows).gradient, len(attentions)
    engine.batcher.available_bytes = lambda: 0

    assert engine.step(weights, rows).gradient.tobytes() == first.tobytes()
    assert len(attentions) == 3 * usual


def watch_attention(monkeypatch, fails=lambda tokens: False):
    seen, forward = [], layer._Attention.forward

    def note(self, residual, rows):
        seen.append(len(residual))
        if self._is_last and fails(len(residual)):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, residual, rows)

    monkeypatch.setattr(layer._Attention, "forward", note)
    return seen


def test_a_step_that_runs_out_of_memory_midway_starts_again_from_nothing(tmp_path, monkeypatch):
    engine = make_engine(tmp_path)
    weights, rows = trained_looking(engine.layout), make_rows()
    whole = engine.step(weights, rows).gradient
    engine.batcher.max_pass_tokens = 64
    fates = iter([False, True])
    watch_attention(monkeypatch, lambda tokens: next(fates, False))

    retried = engine.step(weights, rows).gradient
    assert next(fates, None) is None
    assert tensor_distances(engine.layout, engine.recipe, retried, whole).max() < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 20}),
        ("llama", {"sliding_window": "none"}),
        ("gemma", {"head_dim": 8}),
    ],
)
def test_what_it_cannot_run_runs_on_autograd(kind, settings, tmp_path, monkeypatch):
    engine = make_engine(tmp_path, kind, **settings)
    attentions = watch_attention(monkeypatch)
    assert engine.step(trained_looking(engine.layout), make_rows()).gradient.any()
    assert not attentions


def test_a_model_that_computes_otherwise_than_its_family_runs_on_autograd(tmp_path, monkeypatch):
    assert make_engine(tmp_path / "usual").backends.longest_fused_row
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x, usual=mlp.forward: 1.5 * usual(self, x))
    assert not make_engine(tmp_path / "changed").backends.longest_fused_row


def test_a_broken_token_that_no_label_depends_on_upsets_neither_back_end(tmp_path):
    """Else the slow path would overflow, and so acquit whatever the trainer had logged."""
    engine, rows = make_engine(tmp_path), make_rows()
    engine.model.module.get_input_embeddings().weight.data[[0, VOCABULARY - 1]] = float("nan")
    weights = trained_looking(engine.layout)
    honest = engine.step(weights, rows).gradient

    assert check_step(engine, engine.recipe, weights, honest, rows).share < 1
    assert check_step(engine, engine.recipe, weights, honest[::-1], rows).share > 1


def test_base_weights_are_held_once(tmp_path):
    engine = make_engine(tmp_path)
    attention = engine.model.module.model.layers[0].self_attn
    weights = [each.base_layer.weight for each in (attention.q_proj, attention.v_proj)]
    merged = engine.backends._fused._layers[0]._attention._qkv_proj._weight
    assert {each.untyped_storage().data_ptr() for each in weights} == {merged.data_ptr()}


def test_a_loss_near_zero_keeps_its_digits():
    chance = torch.Generator().manual_seed(0)
    weight = torch.randn(VOCABULARY, 64, generator=chance)
    targets = np.array([0, 1024, VOCABULARY - 1])
    hidden = (0.6 * weight[targets]).double().requires_grad_()
    precise = torch.nn.functional.cross_entropy(
        hidden @ weight.double().T, torch.tensor(targets), reduction="none"
    )
    precise.sum().backward()

    losses, gradient = token_losses(hidden.detach().float(), weight, targets, with_gradient=True)
    assert precise.min() < 1e-7
    assert losses.tolist() == pytest.approx(precise.tolist(), rel=1e-3, abs=0)
    assert ((gradient - hidden.grad).norm(dim=1) < 1e-3 * hidden.grad.norm(dim=1)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pass_stays_on_its_device_and_never_waits_for_a_value(dtype, tmp_path):
    """The meta device holds no values and mixes with no other, so it stands in for a GPU."""
    engine = make_engine(tmp_path, "qwen3")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    adapted = add_lora(model, 4, 8, engine.recipe.target_modules).to("meta")
    parameters = list(lora_parameters(adapted).values())
    backend = FusedBackend(model, parameters)

    weights = torch.zeros(sum(each.numel() for each in parameters))
    backend.set_weights(weights.numpy())
    rows = PackedRows(make_rows(), model.model.rotary_emb, torch.device("meta"))
    assert all(each.is_meta for each in backend.run_pass(rows, 50, weights.to("meta"), True))
