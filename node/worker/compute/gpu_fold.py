"""The fold on a GPU. It is used only once it has given the CPU's very bits on this device."""

import sys

import numpy as np
import torch

from protocol.adapter import Vector
from protocol.fold import Fold, step_scalars
from protocol.hashing import HashStream
from protocol.task import Precision, Recipe, Schedule

_TRIAL_SIZE, _TRIAL_STEPS = 2**16, 6
USUAL_RECIPE = Recipe(
    rank=16,
    alpha=32,
    target_modules=("q_proj",),
    learning_rate=2e-4,
    schedule=Schedule.COSINE,
    warmup_steps=1,
    total_steps=_TRIAL_STEPS,
    batch_size=8,
    clip_norm=1,
    weight_decay=0.01,
    beta1=0.9,
    beta2=0.999,
    epsilon=1e-8,
    precision=Precision.FLOAT32,
    seed=0,
)


class DeviceFold:
    """One kernel for each operation, so that none can be fused with the next."""

    def __init__(
        self, recipe: Recipe, first_step: int, start: Vector, device: torch.device
    ) -> None:
        self.weights = start.copy()
        self._scalars = step_scalars(recipe, first_step)
        self._weights = torch.tensor(start, device=device)
        self._mean = torch.zeros_like(self._weights)
        self._square = torch.zeros_like(self._weights)

    def apply(self, logged: Vector) -> None:
        device = self._weights.device
        gradient = torch.tensor(logged, device=device)
        # As tensors on the device: CUDA divides by a plain number by multiplying by its inverse.
        scalars = torch.tensor(np.array(next(self._scalars)), device=device)
        beta1, rest1, beta2, rest2, correction, epsilon, stride, decay = scalars
        self._mean.mul_(beta1).add_(gradient * rest1)
        self._square.mul_(beta2).add_((gradient * gradient).mul_(rest2))
        # torch's float32 root can be a bit off. A float64 root has enough digits to round right.
        size = self._square.double().sqrt_().float().div_(correction).add_(epsilon)
        self._weights.mul_(decay).sub_((self._mean / size).mul_(stride))
        self.weights = self._weights.to("cpu", copy=True).numpy()

    def state(self) -> list[Vector]:
        return [each.cpu().numpy() for each in (self._weights, self._mean, self._square)]


def start_fold(
    recipe: Recipe, first_step: int, start: Vector, device: torch.device
) -> Fold | DeviceFold:
    if device.type != "cpu" and folds_exactly(recipe, device):
        return DeviceFold(recipe, first_step, start, device)
    return Fold(recipe, first_step, start)


def folds_exactly(recipe: Recipe, device: torch.device) -> bool:
    """Tried on gradients of every size, down to those whose squares are denormal or vanish."""
    stream = HashStream("fold trial")
    sizes = np.ldexp(np.float32(1), -(np.arange(_TRIAL_SIZE) % 150))
    start = stream.uniform(_TRIAL_SIZE) * sizes[::-1]
    on_cpu = Fold(recipe, 0, start)
    try:
        on_device = DeviceFold(recipe, 0, start, device)
        for _ in range(min(_TRIAL_STEPS, recipe.total_steps)):
            gradient = stream.uniform(_TRIAL_SIZE) * sizes
            on_cpu.apply(gradient)
            on_device.apply(gradient)
        pairs = zip(on_cpu.state(), on_device.state(), strict=True)
        is_exact = all(ours.tobytes() == theirs.tobytes() for ours, theirs in pairs)
    except RuntimeError:
        is_exact = False
    if not is_exact:
        print(f"{device} does not fold exactly, so the CPU will.", file=sys.stderr)
    return is_exact
