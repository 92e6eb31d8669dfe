"""Test vectors: small made-up models and batches, and the hashes that the reference gives them.

The hashes are pinned. A change that alters one is a new arithmetic, and needs a new name.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from protocol.adapter import Layout, Vector
from protocol.exact.architecture import EMBEDDINGS, GROUPS, Architecture, architecture_of_config
from protocol.exact.arithmetic import FEATURE_BLOCK, TOKEN_BLOCK, Floats
from protocol.exact.step import ExactSums, finish_step
from protocol.hashing import HashStream, digest
from protocol.rows import SALT_BYTES, Row

ALL_TARGETS = tuple(name.split(".")[-1] for group in GROUPS for name in group)
ADAPTER_SCALE = 1.5
CLIP_NORM = 0.3


@dataclass(frozen=True)
class KnownStep:
    """A model, an adapter and a batch, all drawn from a hash stream, and their step's hash."""

    name: str
    config: Mapping[str, Any]
    rank: int
    lengths: tuple[int, ...]  # Of the rows.
    expected: str
    targets: tuple[str, ...] = ALL_TARGETS
    adapter_size: float = 2.0**-4
    embedding_size: float = 1.0
    odd_embeddings: tuple[float, ...] = ()  # The second feature of every other token, from 0.

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of_config(self.config, has_output_layer=False)

    @cached_property
    def layout(self) -> Layout:
        return self.architecture.adapter_layout(self.rank, self.targets)

    @cached_property
    def rows(self) -> list[Row]:
        rows = []
        for number, length in enumerate(self.lengths):
            drawn = np.frombuffer(self._stream(f"row {number}").take(4 * length), "<u4")
            labels = (drawn >> 30 > 0).astype(np.uint8)
            labels[:2] = 0, 1
            tokens = (drawn % self.architecture.vocabulary).astype("<u4")
            rows.append(Row(tokens.tobytes(), labels.tobytes(), bytes(SALT_BYTES)))
        return rows

    @property
    def labels(self) -> int:
        return sum(int(row.labelled.sum()) for row in self.rows)

    def adapter(self) -> Vector:
        return self._stream("adapter").uniform(self.layout.size) * np.float32(self.adapter_size)

    def tensor(self, name: str) -> Floats:
        shape = self.architecture.tensor_shapes()[name]
        values = self._stream(name).uniform(int(np.prod(shape))).reshape(shape)
        if name.endswith("norm.weight"):
            return values * np.float32(0.5) + np.float32(1)
        size = self.embedding_size if name == EMBEDDINGS else 2.0**-3
        values[..., ::37] *= 16  # Real models have outlying channels.
        values *= np.float32(size)
        if name == EMBEDDINGS:
            values[: 2 * len(self.odd_embeddings) : 2, 1] = self.odd_embeddings
        return values

    def embeddings(self, tokens: NDArray[np.int64]) -> Floats:
        return self.tensor(EMBEDDINGS)[tokens]

    def answer(self, sums: ExactSums) -> str:
        """Hash all that a back end found for the batch, to compare with `expected`."""
        step = finish_step(sums, self.labels, CLIP_NORM, self.architecture.vocabulary)
        return digest(
            "exact test vector",
            sums.loss,
            sums.gradient.astype("<i8").tobytes(),
            *(sums.witnesses[at] for at in range(len(self.rows))),
            step.gradient.astype("<f4").tobytes(),
            step.diverges,
        ).hex()[:32]

    def _stream(self, part: str) -> HashStream:
        return HashStream("exact test vector", self.name.encode(), part.encode())


def _config(family: str, sizes: Sequence[int], **others: Any) -> dict[str, Any]:
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    return {"model_type": family, **dict(zip(names, sizes, strict=True)), **others}


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

KNOWN_STEPS = (
    KnownStep(
        "llama",
        _config("llama", (203, 136, 200, 2, 3, 1, 24), rope_parameters=_LLAMA3_ROPE, mlp_bias=True),
        rank=5,
        lengths=(139, 2, 40),
        expected="b1aa8c75a37e32a027c79c546c3c8e76",
    ),
    KnownStep(
        "mistral",
        _config("mistral", (64, 64, 64, 1, 2, 2, 64), sliding_window=70),
        rank=136,
        lengths=(210,),
        targets=("k_proj", "down_proj"),
        expected="13537bda8a6584550036575f0aa38cc0",
    ),
    KnownStep(
        "qwen2",
        _config(
            "qwen2",
            (90, 32, 48, 2, 4, 2, 8),
            rope_parameters=_YARN_ROPE,
            tie_word_embeddings=True,
            use_sliding_window=True,
            sliding_window=5,
            max_window_layers=1,
        ),
        rank=16,
        lengths=(18, 67),
        embedding_size=2.0**-3,
        expected="215efa2a1d7773109e01737e1dfa4762",
    ),
    KnownStep(
        "qwen3",
        _config("qwen3", (50, 40, 72, 1, 2, 1, 128), attention_bias=True),
        rank=1,
        lengths=(75, 9),
        expected="2a57f9a7ca96be0fdd65cb1a2f828513",
    ),
    KnownStep(
        "saturation",
        _config("llama", (40, 16, 24, 2, 2, 1, 8)),
        rank=2,
        lengths=(21, 6),
        adapter_size=2.0**11,
        expected="053e1b5599579b56d756a90d6ee89255",
    ),
    KnownStep(
        "overflow",
        _config("qwen3", (14, 16, 24, 1, 2, 1, 8)),
        rank=2,
        lengths=(3, 4, 5, 3, 6, 4, 30),
        odd_embeddings=(math.nan, math.inf, -math.inf, 2.0**100, -0.0, 2.0**-140),
        expected="4ee357eae04bb8380bed2edd0eea6819",
    ),
    KnownStep(
        "underflow",
        _config("llama", (40, 16, 24, 1, 2, 1, 8), rms_norm_eps=1e-20),
        rank=2,
        lengths=(21,),
        embedding_size=2.0**-88,
        expected="7700f2c3bbd49e4e61025e5648ce3fd8",
    ),
)


def worst_case_features() -> Floats:
    """Give rows that, once rounded, have products with each other at the very edge of 2^24.

    Large terms stand beside terms of one, and cancel them or not, in every part of a block. An
    adder that drops a low bit of a partial sum gets some of the products wrong.
    """
    stream = HashStream("exact worst case")
    rows = []
    for large in (4, 5, 16, 127):
        for number in range(TOKEN_BLOCK // 4):
            sizes = np.where(np.arange(FEATURE_BLOCK) < large, 4088 / np.sqrt(large), 1)
            signs = stream.signs(FEATURE_BLOCK) if number % 2 else np.float32(1)
            rows.append(np.roll(sizes + number % 3, number // 4 * 31) * signs)
    return np.array(rows, np.float32)


def worst_case_tokens() -> tuple[Floats, Floats]:
    """Give weights and values, each with a row for each token, whose weighted sums are as large."""
    stream = HashStream("exact worst case")
    values = np.rint(stream.uniform(TOKEN_BLOCK * 16).reshape(TOKEN_BLOCK, 16) * 3)
    values[:, :3] = 2048, 2047, -2045
    weights = np.abs(stream.uniform(TOKEN_BLOCK * 16)).reshape(TOKEN_BLOCK, 16)
    weights[:, 4:8] *= stream.signs(TOKEN_BLOCK)[:, None]
    weights[::16, 8:] = 2000
    return weights, values
