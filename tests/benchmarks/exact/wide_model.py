"""A few layers at a 7B model's widths, whose weights are seeded random numbers."""

import json

import torch
from safetensors.torch import save_file

from protocol.exact.architecture import EMBEDDINGS, architecture_of_config

VOCABULARY = 32_000
_HEADS, _HEAD_WIDTH = 32, 128
# Llama 2 7B's sizes, as a Qwen2, which has biases on its queries, keys and values.
_CONFIG = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": _HEADS * _HEAD_WIDTH,
    "intermediate_size": 11_008,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _HEADS,
    "max_position_embeddings": 4096,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_MASSIVE = {415: 1000, 2533: -300, 3431: 100}  # By channel, where the others are about 1.
_NORM_SPREAD = 0.7  # Of a norm weight's logarithm. The largest is then about 12 times the median.
_KEY_BIAS = 100  # Keys are about 1 without it.
_SLOWEST_CHANNELS = [62, 63, 126, 127]  # Of a head. The rotary embedding hardly turns them.


def random_tensors(layers):
    """Embeddings are about 1, which is also about what each layer adds to the residual."""
    config, chance = _config(layers), torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in (
        architecture_of_config(config, has_output_layer=True).tensor_shapes().items()
    ):
        if name.endswith("norm.weight"):
            tensors[name] = torch.ones(shape, dtype=torch.bfloat16)
        else:
            spread = 1 if name == EMBEDDINGS else 0.02
            tensors[name] = torch.empty(shape).normal_(0, spread, generator=chance).bfloat16()
    return tensors


def plant_outliers(tensors, tokens):
    """Add massive activations at these tokens, heavy-tailed norm weights and large key biases."""
    chance = torch.Generator().manual_seed(1)
    for channel, value in _MASSIVE.items():
        tensors[EMBEDDINGS][tokens, channel] = value
    for name, tensor in tensors.items():
        if name.endswith("norm.weight"):
            weights = torch.empty(tensor.shape).log_normal_(0, _NORM_SPREAD, generator=chance)
            tensor.copy_(weights / weights.square().mean().sqrt())
        elif name.endswith("k_proj.bias"):
            biases = torch.randn(_HEADS, len(_SLOWEST_CHANNELS), generator=chance) * _KEY_BIAS
            tensor.view(_HEADS, _HEAD_WIDTH)[:, _SLOWEST_CHANNELS] = biases.bfloat16()


def save(folder, layers, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_config(layers)))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _config(layers):
    return _CONFIG | {"num_hidden_layers": layers}
