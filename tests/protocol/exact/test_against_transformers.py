"""The exact step computes the model that transformers and PEFT build from the same files."""

import copy
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.numpy import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from protocol.exact.architecture import OUTPUT_LAYER, architecture_of_config, read_architecture
from protocol.exact.reference import ReferenceModel
from protocol.exact.step import GRADIENT_UNIT, LOSS_UNIT
from protocol.exact.vectors import ALL_TARGETS
from tests.protocol.exact.samples import distance, normal, row_of

SIZES = {
    "vocab_size": 70,
    "hidden_size": 32,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
ROPES = {
    "absent": {},
    "null": {"rope_scaling": None, "rope_parameters": None, "rope_theta": 1e6},
    "new keys": {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    "two thetas": {"rope_parameters": {"rope_theta": 5e5}, "rope_theta": 100.0},
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.5}, "rope_theta": 1e5},
    "two types": {"rope_scaling": {"type": "dynamic", "rope_type": "linear", "factor": 2.0}},
    "old and new keys": {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
    },
    "llama3": {"rope_scaling": LLAMA3 | {ORIGINAL: 8192}, "rope_theta": 5e5},
    "llama3, length outside": {"rope_parameters": LLAMA3 | {ORIGINAL: 8192}, ORIGINAL: 128},
    "yarn": {"rope_scaling": YARN | {ORIGINAL: 32768}, "rope_theta": 1e6},
    "yarn, no length": {"rope_scaling": YARN | {"beta_fast": None, "attention_factor": None}},
    "yarn, tuned": {
        "rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.5}
    },
    "yarn, no ramp": {"rope_scaling": YARN | {ORIGINAL: 6}},
}
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "num_key_value_heads": 2}
MODELS = {
    "llama 2": ("llama", {"rms_norm_eps": 1e-2}, ALL_TARGETS),
    "llama 3": (
        "llama",
        {"num_key_value_heads": 1, "tie_word_embeddings": True, "rope_scaling": LLAMA3}
        | {"max_position_embeddings": 32},
        ("q_proj", "v_proj"),
    ),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24} | ROPES["linear"],
        ("up_proj", "o_proj"),
    ),
    "llama with keys that it ignores": (
        "llama",
        SLIDING | {"head_dim": None, "num_key_value_heads": None, "pretraining_tp": 2},
        ("k_proj",),
    ),
    "mistral": ("mistral", {"num_key_value_heads": 2, "sliding_window": 9}, ALL_TARGETS),
    "mistral with defaults": (
        "mistral",
        {"num_attention_heads": 16, "head_dim": 8, "sliding_window": None, "attention_bias": True},
        ("gate_proj",),
    ),
    "qwen2": (
        "qwen2",
        SLIDING | {"use_sliding_window": False, "max_window_layers": 0},
        ALL_TARGETS,
    ),
    "qwen2 with a window": ("qwen2", SLIDING | {"max_window_layers": 1}, ("down_proj",)),
    "qwen2 said to be tied": (
        "qwen2",
        {"num_key_value_heads": None, "tie_word_embeddings": True},
        ("v_proj", "down_proj"),
    ),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "tie_word_embeddings": True}, ALL_TARGETS),
    "qwen3 with layer types": (
        "qwen3",
        SLIDING
        | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True}
        | {"head_dim": 16, "rope_parameters": YARN | {ORIGINAL: 64}},
        ("q_proj", "k_proj"),
    ),
}
RANK, ALPHA = 3, 5


def random_tensor(seed, name, shape):
    if name.endswith("norm.weight"):
        return 1 + normal(seed, *shape) / 4
    return normal(seed, *shape) * shape[-1] ** -0.5


def autograd(model, rows, labels):
    tokens = [torch.tensor(row.tokens.astype(np.int64))[None] for row in rows]
    loss = sum(
        model(each, labels=each.where(torch.tensor(row.labelled), -100)).loss * row.labelled.sum()
        for each, row in zip(tokens, rows, strict=True)
    )
    (loss / labels).backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return loss.item() / labels, get_peft_model_state_dict(model, gradients)


@pytest.mark.parametrize("case", MODELS)
def test_the_loss_and_the_gradient_are_autograds(case, tmp_path):
    family, settings, targets = MODELS[case]
    config = {"model_type": family, **SIZES, **settings}
    shapes = architecture_of_config(config, has_output_layer="said" in case).tensor_shapes()
    tensors = {x: random_tensor(seed, x, shapes[x]) for seed, x in enumerate(shapes)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    base, loading = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert (OUTPUT_LAYER in shapes) == (base.lm_head.weight is not base.model.embed_tokens.weight)

    architecture = read_architecture(config, shapes)
    layout = architecture.adapter_layout(RANK, targets)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=list(targets)))
    saved = sorted((name, tuple(x.shape)) for name, x in get_peft_model_state_dict(model).items())
    assert [(x.name, x.shape) for x in layout.tensors] == saved

    weights = normal(0, layout.size) / 10
    adapter = {x.name: torch.tensor(weights[span].reshape(x.shape)) for x, span in layout.spans()}
    set_peft_model_state_dict(model, adapter)
    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=80)
    rows = [row_of(tokens, [*range(5, 20), *range(50, 75)]), row_of(tokens[70:], [1, 9])]
    loss, gradients = autograd(model, rows, 42)

    reference = ReferenceModel(architecture, tensors.__getitem__)
    reference.set_adapter(layout, weights, ALPHA / RANK)
    sums = reference.gradient(rows, 42)
    assert sums.loss * LOSS_UNIT / 42 == pytest.approx(loss, abs=2e-3)
    for tensor, span in layout.spans():
        expected = gradients[tensor.name].numpy().ravel()
        assert distance(sums.gradient[span] * GRADIENT_UNIT, expected) < 0.02, tensor.name


@pytest.mark.parametrize("case", ROPES)
@pytest.mark.parametrize("head_width", [8, 128])
def test_the_rotary_tables_are_those_of_transformers(case, head_width):
    config = {"model_type": "llama", **SIZES, "head_dim": head_width, **ROPES[case]}
    config["max_position_embeddings"] = 4096
    theirs = LlamaRotaryEmbedding(AutoConfig.for_model(**copy.deepcopy(config)))
    cos, sin = architecture_of_config(config, has_output_layer=True).rotary.tables(300)
    expected = theirs(torch.zeros(1), torch.arange(300)[None])
    for found, table in zip((cos, sin), expected, strict=True):
        assert np.abs(np.hstack([found, found]) - table[0].numpy()).max() < 1e-4
    # The slowest pairs hardly turn in 300 positions, so compare their angles too.
    np.testing.assert_allclose(np.arctan2(sin[1], cos[1]), theirs.inv_freq.numpy(), rtol=5e-6)
