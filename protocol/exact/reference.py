"""The reference: a model's exact forward and backward pass, one row at a time, in plain NumPy.

Activations are tokens × features. Each forward function returns its own backward function.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from protocol.adapter import Layout, Vector
from protocol.exact import architecture as names
from protocol.exact.architecture import Architecture
from protocol.exact.arithmetic import (
    FEATURE_BLOCK,
    TOKEN_BLOCK,
    Floats,
    Rounded,
    dot,
    exp,
    in_blocks,
    inverse,
    round_features,
    total,
    weighted_sum,
)
from protocol.exact.frozen import FrozenMatrix, freeze
from protocol.exact.step import (
    ExactSums,
    gradient_units,
    loss_units,
    read_row,
    row_witness,
    units_per_gradient,
)
from protocol.rows import Row

T = TypeVar("T")
Backward = Callable[[Floats], T]


def rms_norm(inputs: Floats, weight: Floats, epsilon: float) -> tuple[Floats, Backward[Floats]]:
    per_feature = np.float32(1 / inputs.shape[1])
    inverse_rms = inverse(np.sqrt(total(inputs * inputs) * per_feature + np.float32(epsilon)))
    unit = inputs * inverse_rms

    def backward(gradient: Floats) -> Floats:
        weighted = gradient * weight
        along = total(weighted * unit) * per_feature
        result: Floats = (weighted - unit * along) * inverse_rms
        return result

    return unit * weight, backward


def swiglu(gate: Floats, up: Floats) -> tuple[Floats, Backward[list[Floats]]]:
    sigmoid = inverse(1 + exp(-gate))
    activated = gate * sigmoid

    def backward(gradient: Floats) -> list[Floats]:
        return [gradient * up * (sigmoid + activated * (1 - sigmoid)), gradient * activated]

    return activated * up, backward


def rotate(head: Floats, cos: Floats, sin: Floats) -> Floats:
    first, second = np.hsplit(head, 2)
    return np.hstack([first * cos - second * sin, second * cos + first * sin])


def attend(
    queries: Rounded, keys: Rounded, values: Rounded, window: int | None
) -> tuple[Floats, Backward[list[Floats]]]:
    """Run one head's causal attention, a block of queries at a time."""
    length = len(queries.scales)
    positions = np.arange(length)
    blocks = [slice(first, first + TOKEN_BLOCK) for first in range(0, length, TOKEN_BLOCK)]

    def exp_scores(block: slice) -> Floats:
        behind = positions[block, None] - positions
        is_seen = (behind >= 0) & (behind < (window or length))
        scores = dot(queries.rows(block), keys)
        largest = np.where(is_seen, scores, -np.inf).max(1, keepdims=True)
        return np.where(is_seen, exp(scores - largest), np.float32(0))

    def backward(gradient: Floats) -> list[Floats]:
        grad_queries, grad_keys, grad_values = np.zeros((3, *gradient.shape), np.float32)
        for block in blocks:
            exps, rounded = exp_scores(block), round_features(gradient[block])
            weights = exps * inverse(total(exps))
            grad_weights = dot(rounded, values)
            grad_scores = weights * (grad_weights - total(weights * grad_weights))
            grad_queries[block] = weighted_sum(grad_scores, keys)
            grad_keys += weighted_sum(grad_scores.T, queries.rows(block))
            grad_values += weighted_sum(weights.T, rounded)
        return [grad_queries, grad_keys, grad_values]

    outputs = [
        weighted_sum(exps, values) * inverse(total(exps)) for exps in map(exp_scores, blocks)
    ]
    return np.vstack(outputs), backward


def cross_entropy(logits: Floats, targets: np.ndarray) -> tuple[int, Floats]:
    """Compute the tokens' summed loss, in its units, and its gradient at the logits."""
    at_targets = np.arange(len(targets)), targets
    logits = logits - logits.max(1, keepdims=True)
    exps = exp(logits)
    exp_sums = total(exps)
    gradient = exps * inverse(exp_sums)
    gradient[at_targets] -= 1
    return int(loss_units(exp_sums[:, 0], logits[at_targets]).sum()), gradient


def project(
    inputs: Rounded, integers: np.ndarray, factors: tuple[Floats, Floats] | None
) -> tuple[Floats, Floats | None]:
    """Multiply by frozen integers, and by an adapter's two factors. Also give the value between."""
    blocks = in_blocks(integers.astype(np.float32), FEATURE_BLOCK)
    outputs = dot(inputs, Rounded(blocks, np.ones(blocks.shape[:2], np.float32), inputs.width))
    if factors is None:
        return outputs, None
    low_rank = dot(inputs, round_features(factors[0]))
    return dot(round_features(low_rank), round_features(factors[1]), outputs), low_rank


class ReferenceModel:
    """A base model with a LoRA adapter, computed as the definition says.

    `read` gives a tensor of the model's files in float32.
    """

    def __init__(self, architecture: Architecture, read: Callable[[str], Floats]) -> None:
        self.architecture = architecture
        self._read = read
        self._frozen: dict[str, FrozenMatrix] = {}
        self._frozen["lm_head"] = freeze([read(architecture.output_layer)])[0]
        for prefix in architecture.layer_prefixes():
            for group in names.GROUPS:
                matrices = freeze([read(f"{prefix}{name}.weight") for name in group])
                self._frozen |= zip((prefix + name for name in group), matrices, strict=True)

    def set_adapter(self, layout: Layout, weights: Vector, scale: float) -> None:
        """Use this adapter in later calls. `scale` is LoRA's alpha over its rank."""
        self._layout, self._scale = layout, np.float32(scale)
        self._adapter = {x.name: weights[span].reshape(x.shape) for x, span in layout.spans()}

    def row_losses(self, rows: Sequence[Row]) -> list[int]:
        """Compute each row's summed loss, in its units."""
        with np.errstate(all="ignore"):
            return [self._forward(row)[0] for row in rows]

    def gradient(self, rows: Sequence[Row], labels: int) -> ExactSums:
        """Compute what `rows` add to a batch that has `labels` labelled tokens."""
        sums = ExactSums(np.zeros(self._layout.size, np.int64))
        with np.errstate(all="ignore"):
            for position, row in enumerate(rows):
                self._row_gradients: dict[str, Floats] = {}
                loss, backward = self._forward(row)
                sums.loss += loss
                sums.witnesses[position] = row_witness(backward())
                flat = np.concatenate([self._row_gradients[name].ravel() for name in self._adapter])
                sums.gradient += gradient_units(flat, units_per_gradient(labels))
        return sums

    def _forward(self, row: Row) -> tuple[int, Callable[[], Floats]]:
        tokens, positions, targets = read_row(row)
        residual = self._read(names.EMBEDDINGS)[tokens]
        backwards = []
        windows = self.architecture.windows
        for prefix, window in zip(self.architecture.layer_prefixes(), windows, strict=True):
            outputs, attention_backward = self._attention(prefix, residual, window)
            residual = residual + outputs
            outputs, feed_forward_backward = self._feed_forward(prefix, residual)
            residual = residual + outputs
            backwards += [attention_backward, feed_forward_backward]
        normed, norm_backward = self._norm("model.norm", residual[positions])
        (logits,), head_backward = self._linears("", ["lm_head"], normed)
        loss, grad_logits = cross_entropy(logits, targets)

        def backward() -> Floats:
            gradient = np.zeros_like(residual)
            gradient[positions] = norm_backward(head_backward([grad_logits]))
            for block_backward in reversed(backwards):
                gradient = gradient + block_backward(gradient)
            return gradient

        return loss, backward

    def _feed_forward(self, prefix: str, inputs: Floats) -> tuple[Floats, Backward[Floats]]:
        normed, norm_backward = self._norm(prefix + "post_attention_layernorm", inputs)
        (gate, up), gate_up_backward = self._linears(prefix, names.GATE_UP, normed)
        inner, swiglu_backward = swiglu(gate, up)
        (outputs,), down_backward = self._linears(prefix, names.DOWN, inner)

        def backward(gradient: Floats) -> Floats:
            return norm_backward(gate_up_backward(swiglu_backward(down_backward([gradient]))))

        return outputs, backward

    def _attention(
        self, prefix: str, inputs: Floats, window: int | None
    ) -> tuple[Floats, Backward[Floats]]:
        sizes = self.architecture
        sharing = sizes.heads // sizes.key_heads
        normed, norm_backward = self._norm(prefix + "input_layernorm", inputs)
        (q, k, v), qkv_backward = self._linears(prefix, names.QKV, normed)
        score_scale = np.float32(1 / math.sqrt(sizes.head_width))
        queries, queries_backward = self._heads(prefix + "self_attn.q_norm", q, score_scale)
        keys, keys_backward = self._heads(prefix + "self_attn.k_norm", k, np.float32(1))
        values = [round_features(each) for each in np.hsplit(v, sizes.key_heads)]
        heads = [
            attend(each, keys[number // sharing], values[number // sharing], window)
            for number, each in enumerate(queries)
        ]
        attended = np.hstack([outputs for outputs, _ in heads])
        (outputs,), output_backward = self._linears(prefix, names.OUTPUT, attended)

        def backward(gradient: Floats) -> Floats:
            by_head = np.hsplit(output_backward([gradient]), sizes.heads)
            found = np.array([head[1](each) for head, each in zip(heads, by_head, strict=True)])
            # The heads that share a key and a value add their gradients in order.
            by_key_head = found[:, 1:].reshape(sizes.key_heads, sharing, *found[0, 1:].shape)
            shared = np.add.accumulate(by_key_head, axis=1)[:, -1]
            grad_q, grad_k = queries_backward(found[:, 0]), keys_backward(shared[:, 0])
            return norm_backward(qkv_backward([grad_q, grad_k, np.hstack(list(shared[:, 1]))]))

        return outputs, backward

    def _heads(
        self, norm: str, inputs: Floats, scale: np.float32
    ) -> tuple[list[Rounded], Backward[Floats]]:
        """Normalise each head if the model does that, and then rotate, scale and round it."""
        cos, sin = self.architecture.rotary.tables(len(inputs))
        heads = [
            self._norm(norm, head) if self.architecture.has_head_norms else (head, np.copy)
            for head in np.hsplit(inputs, inputs.shape[1] // self.architecture.head_width)
        ]

        def backward(by_head: Floats) -> Floats:
            pairs = zip(heads, by_head, strict=True)
            return np.hstack([head[1](rotate(each * scale, cos, -sin)) for head, each in pairs])

        return [round_features(rotate(head, cos, sin) * scale) for head, _ in heads], backward

    def _norm(self, name: str, inputs: Floats) -> tuple[Floats, Backward[Floats]]:
        return rms_norm(inputs, self._read(name + ".weight"), self.architecture.epsilon)

    def _linears(
        self, prefix: str, group: Sequence[str], inputs: Floats
    ) -> tuple[list[Floats], Callable[[Sequence[Floats]], Floats]]:
        """Run linear layers that read one input. Their gradients at it are added in order."""
        rounded = round_features(inputs * self._frozen[prefix + group[0]].column_scales)
        layers = [self._linear(prefix, name, rounded) for name in group]

        def backward(gradients: Sequence[Floats]) -> Floats:
            found = [layer[1](each) for layer, each in zip(layers, gradients, strict=True)]
            return sum(found[1:], found[0])

        return [outputs for outputs, _ in layers], backward

    def _linear(self, prefix: str, name: str, inputs: Rounded) -> tuple[Floats, Backward[Floats]]:
        row_scales, integers, column_scales = self._frozen[prefix + name]
        a_name, b_name = names.factor_names(prefix + name)
        # The adapter is moved inside the frozen scales, where the rounded values are.
        a_scales, b_scales = inverse(column_scales), self._scale / row_scales
        factors = None
        if a_name in self._adapter:
            factors = self._adapter[a_name] * a_scales, self._adapter[b_name] * b_scales[:, None]
        outputs, low_rank = project(inputs, integers, factors)
        outputs = outputs * row_scales
        if name in self.architecture.biased:
            outputs = outputs + self._read(f"{prefix}{name}.bias")

        def backward(gradient: Floats) -> Floats:
            rounded = round_features(gradient * row_scales)
            transposed = (factors[1].T, factors[0].T) if factors else None
            grad_inputs, grad_low_rank = project(rounded, integers.T, transposed)
            if low_rank is not None and grad_low_rank is not None:
                self._row_gradients[a_name] = weighted_sum(grad_low_rank.T, inputs) * a_scales
                self._row_gradients[b_name] = (weighted_sum(low_rank.T, rounded) * b_scales).T
            return grad_inputs * column_scales

        return outputs, backward
