"""A whole model on the fast path. It shares its base weights with the plain one."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from node.worker.compute.batch import BatchGradient, summed_by_row
from node.worker.compute.fused.cpu_threads import MAX_LANES, run_lanes, share_among_lanes
from node.worker.compute.fused.layer import Backward, Layer
from node.worker.compute.fused.loss import token_losses
from node.worker.compute.fused.norm import Norm
from node.worker.compute.fused.packing import Packed
from node.worker.compute.fused.projection import Factors, Projection, spans_of
from node.worker.compute.micro_batching import even_shares, tokens_in
from node.worker.memory_estimate import Pace, fused_pass_bytes
from protocol.adapter import Vector
from protocol.rows import Row

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # Others depend on the longest row.


def longest_fused_row(config: Any) -> float:
    """Zero for a model that only the plain path can run."""
    is_known = (
        config.model_type in _FAMILIES
        and config.hidden_act == "silu"
        and config._attn_implementation == "sdpa"
        and config.rope_parameters.get("rope_type") in _FIXED_ROTATIONS
        and getattr(config, "is_causal", True)
    )
    window = getattr(config, "sliding_window", None)
    if not is_known or not isinstance(window, int | None):
        return 0
    return math.inf if window is None else window


class FusedBackend:
    def __init__(self, model: Any, parameters: Sequence[Tensor]) -> None:
        self._config = model.config
        self._rank = min(parameters[0].shape)
        self._embeddings: Tensor = model.get_input_embeddings().weight.data
        self._head: Tensor = model.get_output_embeddings().weight.data
        self._rotary = model.model.rotary_emb
        self._norm = Norm(model.model.norm)
        sizes = [each.numel() for each in parameters]
        self._weights = self._head.new_zeros(sum(sizes), dtype=torch.float32)
        spans = dict(zip(parameters, spans_of(sizes), strict=True))
        adapters = {x: self._factors(x, spans) for x in model.modules() if isinstance(x, LoraLayer)}
        self._projections: list[Projection] = []

        def project(*layers: Any) -> Projection:
            self._projections.append(Projection(layers, adapters))
            return self._projections[-1]

        layers = model.model.layers
        self._layers = [Layer(each, project, each is layers[-1]) for each in layers]

    def pass_bytes(self, pace: Pace, longest_row: int) -> int:
        lanes = min(MAX_LANES, torch.get_num_threads(), pace.tokens // longest_row)
        gradients = lanes * self._weights.nbytes if self._head.is_cpu else 0
        return gradients + fused_pass_bytes(self._config, self._rank, pace, longest_row)

    def passes_at_once(self, rows: Sequence[Row]) -> int:
        return len(share_among_lanes(rows, len(rows))) if self._head.is_cpu else 1

    def set_weights(self, weights: Tensor) -> None:
        self._weights.copy_(weights)
        for projection in self._projections:
            projection.take_weights()

    @torch.no_grad()
    def token_losses(self, rows: Sequence[Row]) -> Tensor:
        packed = Packed(rows, self._rotary, self._head.device)
        stream = self._embeddings[packed.tokens].float()
        for layer in self._layers:
            stream = layer.forward(stream, packed)[0]
        hidden = self._norm.outputs(self._norm.forward(stream))
        return token_losses(hidden, self._head, packed.targets, with_gradient=False)[0]

    def row_losses(self, rows: Sequence[Row], pace: Pace) -> dict[int, float]:
        def measure(parts: list[list[int]]) -> dict[int, float]:
            losses: dict[int, float] = {}
            for part in parts:
                batch = [rows[at] for at in part]
                losses |= zip(part, summed_by_row(self.token_losses(batch), batch), strict=True)
            return losses

        return dict(ChainMap(*run_lanes(measure, self._plan(rows, pace))))

    def add_up(self, rows: Sequence[Row], labels: int, witness: bool, pace: Pace) -> BatchGradient:
        def add_up_lane(parts: list[list[int]]) -> BatchGradient:
            gradient, losses = torch.zeros_like(self._weights), []
            input_gradients: dict[int, Vector] = {}
            for part in parts:
                packed = Packed([rows[at] for at in part], self._rotary, self._head.device)
                loss, at_inputs = self.run_pass(packed, labels, gradient, pace.recomputes)
                losses.append(loss)
                if witness:
                    input_gradients |= zip(part, packed.by_row(at_inputs), strict=True)
            return BatchGradient(sum(loss.item() for loss in losses), gradient, input_gradients)

        lanes = run_lanes(add_up_lane, self._plan(rows, pace))
        return BatchGradient(
            sum(lane.loss for lane in lanes),
            reduce(Tensor.add_, (lane.gradient for lane in lanes)),
            dict(ChainMap(*(lane.input_gradients for lane in lanes))),
        )

    @torch.no_grad()
    def run_pass(
        self, rows: Packed, labels: int, total: Tensor, recomputes: bool
    ) -> tuple[Tensor, Tensor]:
        """Adds the adapter's gradient to `total`. Gives the loss, and the embeddings' gradient."""
        stream = self._embeddings[rows.tokens].float()
        backwards: list[Backward] = []
        for layer in self._layers:
            forward = layer.forward_keeping_little if recomputes else layer.forward
            stream, backward = forward(stream, rows)
            backwards.append(backward)
        normed = self._norm.forward(stream)
        hidden = self._norm.outputs(normed)
        losses, gradient = token_losses(hidden, self._head, rows.targets, with_gradient=True)
        assert gradient is not None
        gradient = self._norm.backward(gradient.div_(labels), normed)
        while backwards:
            gradient = backwards.pop()(gradient, total)
        return losses.sum() / labels, gradient

    def _plan(self, rows: Sequence[Row], pace: Pace) -> list[list[list[int]]]:
        """For each lane and each of its passes, the rows' positions."""
        fitting = pace.tokens // max(row.length for row in rows)
        lanes = share_among_lanes(rows, fitting if self._head.is_cpu else 1)
        return [_passes(rows, lane, pace.tokens // len(lanes)) for lane in lanes]

    def _factors(self, layer: Any, spans: Mapping[Tensor, slice]) -> Factors:
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
        views = (self._weights[spans[each]].view_as(each) for each in (a, b))
        return Factors(next(views), next(views), spans[a], spans[b], layer.scaling["default"])


def _passes(rows: Sequence[Row], positions: list[int], tokens: int) -> list[list[int]]:
    """As few as fit, and of like size, since a small one makes slow products."""
    count = min(len(positions), -(-tokens_in(rows, positions) // tokens))
    while True:
        shares = even_shares([rows[at] for at in positions], count)
        parts = [[positions[at] for at in share] for share in shares]
        if all(len(part) == 1 or tokens_in(rows, part) <= tokens for part in parts):
            return parts
        count = min(len(positions), count + 1 + count // 16)
