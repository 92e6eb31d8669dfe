"""Which models the exact step covers, and what it reads from their `config.json`.

The config is read here, with its defaults, so that no version of transformers decides a result.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from protocol.adapter import Layout, Tensor
from protocol.errors import PeerError, excerpt
from protocol.exact.arithmetic import FEATURE_BLOCK
from protocol.exact.rotary import Rotary

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDINGS = "model.embed_tokens.weight"
OUTPUT_LAYER = "lm_head.weight"
FINAL_NORM = "model.norm.weight"
# A decoder layer's linear layers. Those of a group read the same input.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUTPUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
GROUPS = (QKV, OUTPUT, GATE_UP, DOWN)

_WIDTH_MULTIPLE = 8
_MAX_SIZE = 2**20
_MAX_LAYERS = 1024
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "attention_factor"),
}
# Each of these changes what the model computes, unless it is absent or has this value.
_ONLY_VALUES = {
    "hidden_act": "silu",
    "is_causal": True,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "per_layer_config": None,
    "mscale": None,
    "truncate": True,
}


class NotCoveredError(PeerError):
    """A model that the exact step does not cover. The message is a clause that says why."""


@dataclass(frozen=True)
class Architecture:
    """All that the exact step needs to know of a model, besides its weights."""

    vocabulary: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_width: int
    epsilon: float
    rotary: Rotary
    windows: tuple[int | None, ...]  # For each layer, the most tokens that one token attends to.
    biased: frozenset[str]  # The linear layers that have a bias.
    has_head_norms: bool
    is_tied: bool

    @property
    def output_layer(self) -> str:
        return EMBEDDINGS if self.is_tied else OUTPUT_LAYER

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Give the outputs and inputs of a decoder layer's linear layers."""
        queries, keys = self.heads * self.head_width, self.key_heads * self.head_width
        return {
            **dict(zip(QKV, ((x, self.width) for x in (queries, keys, keys)), strict=True)),
            OUTPUT[0]: (self.width, queries),
            **dict.fromkeys(GATE_UP, (self.inner_width, self.width)),
            DOWN[0]: (self.width, self.inner_width),
        }

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """List every tensor that the step reads from the model's files."""
        shapes: dict[str, tuple[int, ...]] = {FINAL_NORM: (self.width,)}
        shapes |= dict.fromkeys((EMBEDDINGS, self.output_layer), (self.vocabulary, self.width))
        for prefix in self.layer_prefixes():
            for name in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"{prefix}{name}.weight"] = (self.width,)
            for name in ("q_norm", "k_norm") if self.has_head_norms else ():
                shapes[f"{prefix}self_attn.{name}.weight"] = (self.head_width,)
            for name, shape in self.linear_shapes().items():
                shapes[f"{prefix}{name}.weight"] = shape
                if name in self.biased:
                    shapes[f"{prefix}{name}.bias"] = shape[:1]
        return shapes

    def layer_prefixes(self) -> Iterator[str]:
        return (f"model.layers.{number}." for number in range(len(self.windows)))

    def adapter_layout(self, rank: int, targets: Sequence[str]) -> Layout:
        """List an adapter's tensors, as PEFT would make and name them."""
        linears = self.linear_shapes()
        by_target = {name.split(".")[-1]: name for name in linears}
        if unknown := set(targets) - by_target.keys():
            raise PeerError(f"the model has no linear layer named {min(unknown)}")
        shapes: dict[str, tuple[int, int]] = {}
        for prefix in self.layer_prefixes():
            for name in map(by_target.__getitem__, targets):
                (outputs, inputs), (a, b) = linears[name], factor_names(prefix + name)
                shapes |= {a: (rank, inputs), b: (outputs, rank)}
        return Layout(tuple(Tensor(*each) for each in sorted(shapes.items())))


def factor_names(linear: str) -> tuple[str, str]:
    """Name the A and the B of a linear layer's adapter."""
    return f"base_model.model.{linear}.lora_A.weight", f"base_model.model.{linear}.lora_B.weight"


def read_architecture(
    config: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]
) -> Architecture:
    """Read a model from its config and its tensors' shapes, or raise `NotCoveredError`."""
    architecture = architecture_of_config(config, has_output_layer=OUTPUT_LAYER in shapes)
    for name, shape in architecture.tensor_shapes().items():
        if tuple(shapes.get(name, ())) != shape:
            raise NotCoveredError(f"its files have no {name} of the shape that its config gives")
    return architecture


def architecture_of_config(config: Mapping[str, Any], *, has_output_layer: bool) -> Architecture:
    """Read a parsed `config.json`. An output layer in the files is used even if it says "tied"."""
    family = config.get("model_type")
    if family not in FAMILIES:
        named = excerpt(str(family))[:40]
        raise NotCoveredError(f"it is a {named} model, and not Llama, Mistral, Qwen2 or Qwen3")
    _require_usual_values(config)
    width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    usual_key_heads = {"llama": heads, "mistral": 8}.get(family, 32)
    key_heads = _size(
        config, "num_key_value_heads", heads if "num_key_value_heads" in config else usual_key_heads
    )
    head_width = _size(config, "head_dim", 128 if family == "qwen3" else width // heads)
    inner_width = _size(config, "intermediate_size")
    if any(each % _WIDTH_MULTIPLE for each in (width, inner_width, head_width)):
        raise NotCoveredError(f"its widths are not all multiples of {_WIDTH_MULTIPLE}")
    if head_width > FEATURE_BLOCK:
        raise NotCoveredError(f"its attention heads are wider than {FEATURE_BLOCK}")
    if heads % key_heads:
        raise NotCoveredError("its attention heads do not share their keys evenly")
    return Architecture(
        vocabulary=_size(config, "vocab_size"),
        width=width,
        inner_width=inner_width,
        heads=heads,
        key_heads=key_heads,
        head_width=head_width,
        epsilon=_number(config, "rms_norm_eps", 1e-6),
        rotary=_read_rotary(config, head_width),
        windows=_read_windows(config),
        biased=_read_biased(config),
        has_head_norms=family == "qwen3",
        is_tied=_flag(config, "tie_word_embeddings") and not has_output_layer,
    )


def _read_biased(config: Mapping[str, Any]) -> frozenset[str]:
    family = config["model_type"]
    biased: set[str] = set(QKV) if family == "qwen2" else set()
    if family in ("llama", "qwen3") and _flag(config, "attention_bias"):
        biased |= {*QKV, *OUTPUT}
    if family == "llama" and _flag(config, "mlp_bias"):
        biased |= {*GATE_UP, *DOWN}
    return frozenset(biased)


def _read_windows(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    family, layers = config["model_type"], _size(config, "num_hidden_layers")
    if layers > _MAX_LAYERS:
        raise NotCoveredError(f"it has more than {_MAX_LAYERS:,} layers")
    if family == "mistral" and "layer_types" in config:
        raise NotCoveredError("its config sets layer_types, which makes it a Ministral model")
    if family == "llama":
        return (None,) * layers
    slides = family == "mistral" or _flag(config, "use_sliding_window")
    window = None
    if slides and config.get("sliding_window", 4096) is not None:
        window = _size(config, "sliding_window", 4096)
    kinds = config.get("layer_types")
    if family == "mistral" or (kinds is None and window is None):
        return (window,) * layers
    if kinds is None:
        first = _size(config, "max_window_layers", 28, least=0)
        return tuple(window if number >= first else None for number in range(layers))
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(x not in known for x in kinds):
        raise NotCoveredError("its layer_types are not full or sliding attention for each layer")
    if window is None and "sliding_attention" in kinds:
        raise NotCoveredError("its layer_types have sliding attention, but it has no window")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _read_rotary(config: Mapping[str, Any], head_width: int) -> Rotary:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise NotCoveredError("its rotary embedding is not the same in every layer")
    _require_usual_values(rope)
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in _ROPE_SETTINGS:
        raise NotCoveredError(f"its rotary embedding is of the type {excerpt(kind)[:40]}")
    theta = _number(rope if "rope_theta" in rope else config, "rope_theta", 10_000)
    if theta <= 1:
        raise NotCoveredError("its rope_theta is not above 1")
    settings = {
        name: _number(rope, name)
        for name in _ROPE_SETTINGS[kind]
        if kind != "yarn" or name == "factor" or rope.get(name) is not None
    }
    if kind == "llama3" and settings["high_freq_factor"] <= settings["low_freq_factor"]:
        raise NotCoveredError("its high_freq_factor is not above its low_freq_factor")
    if kind in ("llama3", "yarn"):
        name = "original_max_position_embeddings"
        fallback = {name: config.get("max_position_embeddings")}
        settings[name] = _number({**fallback, **rope, **config}, name)
    return Rotary(head_width, kind, theta, **settings)


def _require_usual_values(settings: Mapping[str, Any]) -> None:
    for name, usual in _ONLY_VALUES.items():
        if settings.get(name, usual) != usual:
            raise NotCoveredError(f"its config sets {name} to {excerpt(str(settings[name]))[:40]}")


def _flag(settings: Mapping[str, Any], name: str) -> bool:
    value = settings.get(name)
    if value is not None and not isinstance(value, bool):
        raise NotCoveredError(f"its config's {name} is neither true nor false")
    return bool(value)


def _size(settings: Mapping[str, Any], name: str, default: int = 0, least: int = 1) -> int:
    value = default if settings.get(name) is None else settings[name]
    if type(value) is not int or not least <= value <= _MAX_SIZE:
        raise NotCoveredError(f"its config has no usable {name}")
    return value


def _number(settings: Mapping[str, Any], name: str, default: float = 0) -> float:
    value = settings.get(name, default)
    if type(value) not in (int, float) or not 1e-20 <= value <= 1e20:
        raise NotCoveredError(f"its config has no usable {name}")
    return float(value)
