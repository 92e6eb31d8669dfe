import math

import pytest

from protocol.errors import PeerError
from protocol.exact.architecture import (
    EMBEDDINGS,
    OUTPUT_LAYER,
    NotCoveredError,
    architecture_of_config,
    read_architecture,
)

CONFIG = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN = {"model_type": "qwen2", "use_sliding_window": True}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


def architecture_of(changes):
    return architecture_of_config(CONFIG | changes, has_output_layer=False)


SHAPES = architecture_of({}).tensor_shapes()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gemma2"}, "it is a gemma2 model"),
        ({"model_type": ["llama"]}, "and not Llama"),
        ({"model_type": "\x1b[2J" * 10_000}, r"it is a \?\[2J"),
        ({"hidden_act": "gelu"}, "sets hidden_act to gelu"),
        ({"is_causal": False}, "sets is_causal"),
        ({"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "sets quantization_config"),
        ({"per_layer_config": {"0": {}}}, "sets per_layer_config"),
        ({"hidden_size": 36, "head_dim": 8}, "multiples of 8"),
        ({"intermediate_size": 50}, "multiples of 8"),
        ({"head_dim": 12}, "multiples of 8"),
        ({"head_dim": 136}, "wider than 128"),
        ({"num_key_value_heads": 3}, "share their keys evenly"),
        ({"num_attention_heads": 64}, "no usable head_dim"),
        ({"num_hidden_layers": 1025}, "more than 1,024 layers"),
        *(
            ({"vocab_size": value}, "no usable vocab_size")
            for value in (None, 0, -1, 2**20 + 1, 50.0, "50", True, [50])
        ),
        *(
            ({"rms_norm_eps": value}, "no usable rms_norm_eps")
            for value in (None, 0, 1e-21, 10**400, math.nan, math.inf, "1e-6", True)
        ),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is neither true nor false"),
        ({"attention_bias": 1}, "attention_bias is neither"),
        ({"mlp_bias": "no"}, "mlp_bias is neither"),
        (QWEN | {"use_sliding_window": "false"}, "use_sliding_window is neither"),
        ({"model_type": "mistral", "layer_types": None}, "Ministral"),
        ({"model_type": "mistral", "sliding_window": 0}, "no usable sliding_window"),
        (QWEN | {"max_window_layers": -1}, "no usable max_window_layers"),
        (QWEN | {"layer_types": ["full_attention"]}, "for each layer"),
        (QWEN | {"layer_types": 2}, "for each layer"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 2}, "for each layer"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "has no window"),
        ({"rope_theta": 1}, "rope_theta is not above 1"),
        ({"rope_theta": None}, "no usable rope_theta"),
        ({"rope_scaling": "linear"}, "not the same in every layer"),
        ({"rope_parameters": {"full_attention": {}}}, "not the same in every layer"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "of the type dynamic"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "of the type longrope"),
        ({"rope_scaling": {"rope_type": "linear"}}, "no usable factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": None}}, "no usable factor"),
        ({"rope_scaling": {"rope_type": "yarn", "mscale": 0.7}}, "sets mscale"),
        ({"rope_scaling": {"rope_type": "yarn", "truncate": False}}, "sets truncate"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "sets partial_rotary_factor"),
        ({"rope_scaling": LLAMA3}, "no usable original_max_position_embeddings"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 4}}, "not above its low_freq_factor"),
        ({"vocab_size": 51}, f"no {EMBEDDINGS} of the shape"),
        ({"num_hidden_layers": 1024}, "no model.layers.2.input_layernorm.weight"),
        ({"mlp_bias": True}, "no model.layers.0.mlp.gate_proj.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_is_not_covered_is_refused_with_the_reason(changes, reason):
    with pytest.raises(NotCoveredError, match=reason) as refusal:
        read_architecture(CONFIG | changes, SHAPES)
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 120


def test_the_output_layer_may_be_missing_only_if_it_is_tied():
    shapes = {name: shape for name, shape in SHAPES.items() if name != OUTPUT_LAYER}
    tied = CONFIG | {"tie_word_embeddings": True}
    assert read_architecture(tied, shapes).output_layer == EMBEDDINGS
    assert read_architecture(tied, SHAPES).output_layer == OUTPUT_LAYER
    with pytest.raises(NotCoveredError, match=f"no {OUTPUT_LAYER}"):
        read_architecture(CONFIG, shapes)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral"}, (4096, 4096)),
        (QWEN | {"num_hidden_layers": 30}, (None,) * 28 + (4096, 4096)),
        (QWEN | {"sliding_window": None, "max_window_layers": 0}, (None, None)),
        ({"model_type": "qwen3", "layer_types": ["full_attention"] * 2}, (None, None)),
    ],
)
def test_windows_have_the_defaults_of_transformers(changes, windows):
    assert architecture_of(changes).windows == windows


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens", "c_attn"])
def test_only_a_decoder_layers_linear_layers_take_an_adapter(target):
    with pytest.raises(PeerError, match=f"no linear layer named {target}"):
        architecture_of({}).adapter_layout(4, ["q_proj", target])
