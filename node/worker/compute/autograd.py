"""The general back end: any causal language model, through transformers, PEFT and autograd."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from node.worker.compute.backend import Backend
from node.worker.compute.batch import BatchGradient, pad_to_row, sum_by_row, targets_of, tokens_read
from node.worker.compute.lm_head import head_only_at
from node.worker.compute.lora_model import LoraModel
from node.worker.memory_estimate import MicroBatchPlan, pass_bytes
from protocol.adapter import Vector
from protocol.rows import Row


class AutogradBackend(Backend):
    """The `Backend` that runs the model's own code, on padded micro-batches.

    It runs whatever the fused back end cannot, and is the reference for that one's tests.
    """

    def __init__(self, model: LoraModel) -> None:
        self._model = model
        self._module = model.module
        self._embeddings = model.module.get_input_embeddings()
        self._device = model.device

    def pass_bytes(self, plan: MicroBatchPlan, longest_row: int) -> int:
        width_bytes = self._embeddings.weight.element_size()
        # CUDA's fused attention has no float64.
        is_fused = self._module.config._attn_implementation == "sdpa" and (
            width_bytes < 8 or self._device.type == "cpu"
        )
        return pass_bytes(
            self._model.dimensions, plan, longest_row, width_bytes, fused_attention=is_fused
        )

    def parallel_passes(self, rows: Sequence[Row]) -> int:
        return 1

    def set_weights(self, weights: Vector) -> None:
        self._model.set_weights(weights)

    @torch.no_grad()
    def token_losses(self, rows: Sequence[Row]) -> Tensor:
        with self._mixed_precision():
            return self._token_losses(rows)

    def row_losses(self, rows: Sequence[Row], plan: MicroBatchPlan) -> dict[int, float]:
        losses: dict[int, float] = {}
        for part in _micro_batches(rows, plan.tokens):
            batch = [rows[at] for at in part]
            losses |= zip(part, sum_by_row(self.token_losses(batch), batch), strict=True)
        return losses

    def gradient(
        self, rows: Sequence[Row], labels: int, plan: MicroBatchPlan, *, witness: bool
    ) -> BatchGradient:
        loss, parameters = 0.0, self._model.adapter_parameters
        input_gradients: dict[int, Vector] = {}
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)

        for part in _micro_batches(rows, plan.tokens):
            with ExitStack() as stack:
                inputs = stack.enter_context(self._capturing_embeddings()) if witness else []
                stack.enter_context(self._mixed_precision())  # Backward may run layers again.
                if plan.recomputes:
                    stack.enter_context(self._recomputing())
                part_loss = self._token_losses([rows[at] for at in part]).sum() / labels
                part_loss.backward()  # type: ignore[no-untyped-call]
            loss += part_loss.item()
            if inputs and inputs[0].grad is not None:
                for at, padded in zip(part, inputs[0].grad.float().cpu().numpy(), strict=True):
                    input_gradients[at] = pad_to_row(padded, rows[at])

        gradient = torch.cat([x.grad.flatten() for x in parameters if x.grad is not None])
        return BatchGradient(loss, gradient, input_gradients)

    def _token_losses(self, rows: Sequence[Row]) -> Tensor:
        # Padding goes on the right, where a causal model cannot see it, so there is no mask.
        # Only tokens that the fused back end reads go in, so that both overflow or neither does.
        shape = (len(rows), max(map(tokens_read, rows)))
        tokens, predicts = np.zeros(shape, np.int64), np.zeros(shape, np.bool_)
        for at, row in enumerate(rows):
            end = tokens_read(row)
            tokens[at] = np.resize(row.tokens[:end], shape[1])
            predicts[at, :end] = row.labelled[1 : end + 1]
        input_ids = torch.from_numpy(tokens).to(self._device)
        loss_mask = torch.from_numpy(predicts).to(self._device)

        is_bfloat16 = self._embeddings.weight.dtype == torch.bfloat16
        with (
            head_only_at(self._module.get_output_embeddings(), loss_mask),
            torch.autocast(self._device.type, torch.bfloat16, enabled=is_bfloat16),
        ):
            logits = self._module(input_ids=input_ids, use_cache=False).logits
        logits = logits[loss_mask] if logits.shape[:2] == shape else logits[0]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        targets = torch.from_numpy(targets_of(rows)).to(self._device)
        # Not cross_entropy, whose float32 gradient lies sixty times further from float64's.
        losses: Tensor = logits.logsumexp(-1) - logits.gather(-1, targets[:, None])[:, 0]
        return losses

    @contextmanager
    def _mixed_precision(self) -> Iterator[None]:
        """Keep the residual stream in float32, so that only the products are in bfloat16.

        That halves the rounding noise, which the audit needs to tell noise from a missing row.
        """
        with ExitStack() as stack:
            if self._embeddings.weight.dtype == torch.bfloat16:
                stack.enter_context(self._embeddings.register_forward_hook(_widen_output))
                for layer in self._module.modules():
                    if isinstance(layer, torch.nn.LayerNorm):  # It refuses mixed types on a CPU.
                        stack.enter_context(layer.register_forward_pre_hook(_narrow_input))
            yield

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """Turn on gradient checkpointing for each layer.

        The switch in transformers works only in training mode, which would turn dropout on.
        """
        modules = self._module.modules()
        layers: list[Any] = [x for x in modules if isinstance(x, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    @contextmanager
    def _capturing_embeddings(self) -> Iterator[list[Tensor]]:
        captured: list[Tensor] = []

        def capture(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
            captured.append(embeddings.detach().requires_grad_())
            return captured[-1].clone()  # Some models scale their embeddings in place.

        with self._embeddings.register_forward_hook(capture):
            yield captured


def _micro_batches(rows: Sequence[Row], tokens: int) -> Iterator[list[int]]:
    """Group the positions of rows of similar length, so that little is padding."""
    part: list[int] = []
    for at in sorted(range(len(rows)), key=lambda at: rows[at].length):
        if part and (len(part) + 1) * rows[at].length > tokens:
            yield part
            part = []
        part.append(at)
    yield part


def _widen_output(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def _narrow_input(_module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].bfloat16()
