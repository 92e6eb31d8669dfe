"""The fused back end, and the rule for which models and rows it can run."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from node.worker.compute.backend import Backend
from node.worker.compute.batch import BatchGradient, as_tensor, sum_by_row
from node.worker.compute.fused.cpu_threads import MAX_THREADS, run_in_threads, split_among_threads
from node.worker.compute.fused.layer import Backward, DecoderLayer
from node.worker.compute.fused.loss import token_losses
from node.worker.compute.fused.norm import RmsNorm
from node.worker.compute.fused.packing import PackedRows
from node.worker.compute.fused.projection import LoraFactors, Projection, spans_of
from node.worker.compute.row_splitting import split_into_passes
from node.worker.memory_estimate import MicroBatchPlan, fused_pass_bytes
from protocol.adapter import Vector
from protocol.rows import Row

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # Others depend on the longest row.


def longest_fused_row(config: Any) -> float:
    """Find the longest row that the fused back end can run on this model: zero if none."""
    is_known = (
        config.model_type in _FAMILIES
        and config.hidden_act == "silu"
        and config._attn_implementation == "sdpa"
        and config.rope_parameters.get("rope_type") in _STATIC_ROPE_TYPES
        and getattr(config, "is_causal", True)
    )
    window = getattr(config, "sliding_window", None)
    if not is_known or not isinstance(window, int | None):
        return 0
    return math.inf if window is None else window


class FusedBackend(Backend):
    """The `Backend` for Llama's family, which packs rows and has its own backward pass.

    It shares the base weights with the transformers model, and keeps its own copy of the adapter's.
    It must be built again when the model's adapter or dtype changes.
    """

    def __init__(self, model: Any, parameters: Sequence[Tensor]) -> None:
        self._config = model.config
        self._rank = min(parameters[0].shape)
        self._embeddings: Tensor = model.get_input_embeddings().weight.data
        self._head: Tensor = model.get_output_embeddings().weight.data
        self._rotary = model.model.rotary_emb
        self._norm = RmsNorm(model.model.norm)
        sizes = [each.numel() for each in parameters]
        self._weights = self._head.new_zeros(sum(sizes), dtype=torch.float32)
        spans = dict(zip(parameters, spans_of(sizes), strict=True))
        adapters = {x: self._factors(x, spans) for x in model.modules() if isinstance(x, LoraLayer)}
        self._projections: list[Projection] = []

        def project(*layers: Any) -> Projection:
            self._projections.append(Projection(layers, adapters))
            return self._projections[-1]

        layers = model.model.layers
        self._layers = [DecoderLayer(each, project, each is layers[-1]) for each in layers]

    def pass_bytes(self, plan: MicroBatchPlan, longest_row: int) -> int:
        threads = min(MAX_THREADS, torch.get_num_threads(), plan.tokens // longest_row)
        gradients = threads * self._weights.nbytes if self._head.is_cpu else 0
        return gradients + fused_pass_bytes(self._config, self._rank, plan, longest_row)

    def parallel_passes(self, rows: Sequence[Row]) -> int:
        return len(split_among_threads(rows, len(rows))) if self._head.is_cpu else 1

    def set_weights(self, weights: Vector) -> None:
        self._weights.copy_(as_tensor(weights))
        for projection in self._projections:
            projection.refresh_weights()

    @torch.no_grad()
    def token_losses(self, rows: Sequence[Row]) -> Tensor:
        packed = PackedRows(rows, self._rotary, self._head.device)
        residual = self._embeddings[packed.tokens].float()
        for layer in self._layers:
            residual = layer.forward(residual, packed)[0]
        hidden = self._norm.outputs(self._norm.forward(residual))
        return token_losses(hidden, self._head, packed.targets, with_gradient=False)[0]

    def row_losses(self, rows: Sequence[Row], plan: MicroBatchPlan) -> dict[int, float]:
        def thread_losses(parts: list[list[int]]) -> dict[int, float]:
            losses: dict[int, float] = {}
            for part in parts:
                batch = [rows[at] for at in part]
                losses |= zip(part, sum_by_row(self.token_losses(batch), batch), strict=True)
            return losses

        return dict(ChainMap(*run_in_threads(thread_losses, self._schedule(rows, plan))))

    def gradient(
        self, rows: Sequence[Row], labels: int, plan: MicroBatchPlan, *, witness: bool
    ) -> BatchGradient:
        def thread_gradient(parts: list[list[int]]) -> BatchGradient:
            gradient, losses = torch.zeros_like(self._weights), []
            input_gradients: dict[int, Vector] = {}
            for part in parts:
                packed = PackedRows([rows[at] for at in part], self._rotary, self._head.device)
                loss, grad_inputs = self.run_pass(packed, labels, gradient, plan.recomputes)
                losses.append(loss)
                if witness:
                    input_gradients |= zip(part, packed.by_row(grad_inputs), strict=True)
            return BatchGradient(sum(loss.item() for loss in losses), gradient, input_gradients)

        results = run_in_threads(thread_gradient, self._schedule(rows, plan))
        return BatchGradient(
            sum(each.loss for each in results),
            reduce(Tensor.add_, (each.gradient for each in results)),
            dict(ChainMap(*(each.input_gradients for each in results))),
        )

    @torch.no_grad()
    def run_pass(
        self, rows: PackedRows, labels: int, adapter_gradient: Tensor, recomputes: bool
    ) -> tuple[Tensor, Tensor]:
        """Run one forward and backward pass, and add its result to `adapter_gradient`.

        Returns the loss, and the gradient at the input embeddings.
        """
        residual = self._embeddings[rows.tokens].float()
        backwards: list[Backward] = []
        for layer in self._layers:
            forward = layer.forward_checkpointed if recomputes else layer.forward
            residual, backward = forward(residual, rows)
            backwards.append(backward)
        normed = self._norm.forward(residual)
        hidden = self._norm.outputs(normed)
        losses, gradient = token_losses(hidden, self._head, rows.targets, with_gradient=True)
        assert gradient is not None
        gradient = self._norm.backward(gradient.div_(labels), normed)
        while backwards:
            gradient = backwards.pop()(gradient, adapter_gradient)
        return losses.sum() / labels, gradient

    def _schedule(self, rows: Sequence[Row], plan: MicroBatchPlan) -> list[list[list[int]]]:
        """List the rows' positions for each thread, and within it for each pass."""
        fitting = plan.tokens // max(row.length for row in rows)
        by_thread = split_among_threads(rows, fitting if self._head.is_cpu else 1)
        return [split_into_passes(rows, part, plan.tokens // len(by_thread)) for part in by_thread]

    def _factors(self, layer: Any, spans: Mapping[Tensor, slice]) -> LoraFactors:
        a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
        views = (self._weights[spans[each]].view_as(each) for each in (a, b))
        return LoraFactors(next(views), next(views), spans[a], spans[b], layer.scaling["default"])
