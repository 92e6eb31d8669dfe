"""Turns a whole batch's gradient into a training step, by clipping its norm."""

from dataclasses import dataclass

import torch

from node.worker.compute.batch import BatchGradient
from node.worker.compute.engine import Step
from protocol.adapter import Vector
from protocol.tolerance import STOP_AT_DIVERGENCE, divergence


@dataclass(frozen=True)
class FloatStep(Step):
    """A step in float32 or bfloat16, with what its audit needs."""

    divergence: float  # From the loss and the norm before clipping.
    input_gradients: list[Vector]  # For each row, if a witness was asked for. Not clipped.


def clipped_step(batch: BatchGradient, clip_norm: float, vocabulary: int) -> FloatStep:
    """Scale the gradient down to `clip_norm`, in place, as torch's `clip_grad_norm_` would."""
    gradient = batch.gradient
    norm = torch.linalg.vector_norm(gradient, dtype=torch.float64).item()
    if norm > clip_norm:
        gradient *= clip_norm / (norm + 1e-6)
    score = divergence(batch.loss, norm, vocabulary)
    return FloatStep(
        loss=batch.loss,
        gradient=gradient.float().cpu().numpy(),
        diverges=score > STOP_AT_DIVERGENCE,
        divergence=score,
        input_gradients=[batch.input_gradients[at] for at in sorted(batch.input_gradients)],
    )
