"""Turns a whole batch's gradient into a training step, by clipping its norm."""

from dataclasses import dataclass

import torch

from node.worker.compute.batch import BatchGradient
from protocol.adapter import Vector
from protocol.tolerance import divergence


@dataclass(frozen=True)
class Step:
    """The result of one training step: what a trainer logs, and what a verifier compares."""

    loss: float
    gradient: Vector  # Clipped, in float32.
    divergence: float  # From the loss and the norm before clipping.
    input_gradients: list[Vector]  # For each row, if a witness was asked for. Not clipped.


def clipped_step(batch: BatchGradient, clip_norm: float, vocabulary: int) -> Step:
    """Scale the gradient down to `clip_norm`, in place, as torch's `clip_grad_norm_` would."""
    gradient = batch.gradient
    norm = torch.linalg.vector_norm(gradient, dtype=torch.float64).item()
    if norm > clip_norm:
        gradient *= clip_norm / (norm + 1e-6)
    return Step(
        loss=batch.loss,
        gradient=gradient.float().cpu().numpy(),
        divergence=divergence(batch.loss, norm, vocabulary),
        input_gradients=[batch.input_gradients[at] for at in sorted(batch.input_gradients)],
    )
