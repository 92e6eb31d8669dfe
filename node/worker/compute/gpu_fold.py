"""The fold (AdamW over logged gradients) on a GPU, used only where it gives the CPU's bits."""

import sys

import numpy as np
import torch

from protocol.adapter import Vector
from protocol.fold import Fold, Moments, step_scalars
from protocol.hashing import HashStream
from protocol.task import Precision, Recipe, Schedule

_SELF_TEST_SIZE, _SELF_TEST_STEPS = 2**16, 6
SELF_TEST_RECIPE = Recipe(
    rank=16,
    alpha=32,
    target_modules=("q_proj",),
    learning_rate=2e-4,
    schedule=Schedule.COSINE,
    warmup_steps=1,
    total_steps=_SELF_TEST_STEPS,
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
    """A `Fold` that runs on a torch device.

    Each operation is a kernel of its own, so that none can be fused with the next.
    """

    def __init__(
        self,
        recipe: Recipe,
        first_step: int,
        start: Vector,
        device: torch.device,
        moments: Moments | None = None,
    ) -> None:
        self.weights = start.copy()
        self._scalars = step_scalars(recipe, first_step, moments.steps if moments else 0)
        self._weights = torch.tensor(start, device=device)
        self._mean = torch.zeros_like(self._weights)
        self._square = torch.zeros_like(self._weights)
        if moments:
            self._mean = torch.tensor(moments.mean, device=device)
            self._square = torch.tensor(moments.square, device=device)

    def apply(self, logged: Vector) -> None:
        device = self._weights.device
        gradient = torch.tensor(logged, device=device)
        # As tensors on the device: CUDA divides by a plain number by multiplying by its inverse.
        scalars = torch.tensor(np.array(next(self._scalars)), device=device)
        beta1, rest1, beta2, rest2, correction, epsilon, step_size, decay = scalars
        self._mean.mul_(beta1).add_(gradient * rest1)
        self._square.mul_(beta2).add_((gradient * gradient).mul_(rest2))
        # torch's float32 root can be a bit off. A float64 root has enough digits to round right.
        denominator = self._square.double().sqrt_().float().div_(correction).add_(epsilon)
        self._weights.mul_(decay).sub_((self._mean / denominator).mul_(step_size))
        self.weights = self._weights.to("cpu", copy=True).numpy()

    def state(self) -> list[Vector]:
        return [each.cpu().numpy() for each in (self._weights, self._mean, self._square)]


def start_fold(
    recipe: Recipe,
    first_step: int,
    start: Vector,
    device: torch.device,
    moments: Moments | None = None,
) -> Fold | DeviceFold:
    """Start the fold on the device if it is exact there, and otherwise on the CPU."""
    if device.type != "cpu" and folds_exactly(recipe, device):
        return DeviceFold(recipe, first_step, start, device, moments)
    return Fold(recipe, first_step, start, moments)


def folds_exactly(recipe: Recipe, device: torch.device) -> bool:
    """Test whether the fold on this device gives the CPU's bits.

    It tries gradients of every size, down to those whose squares are denormal or vanish.
    """
    stream = HashStream("fold trial")
    sizes = np.ldexp(np.float32(1), -(np.arange(_SELF_TEST_SIZE) % 150))
    start = stream.uniform(_SELF_TEST_SIZE) * sizes[::-1]
    on_cpu = Fold(recipe, 0, start)
    try:
        on_device = DeviceFold(recipe, 0, start, device)
        for _ in range(min(_SELF_TEST_STEPS, recipe.total_steps)):
            gradient = stream.uniform(_SELF_TEST_SIZE) * sizes
            on_cpu.apply(gradient)
            on_device.apply(gradient)
        pairs = zip(on_cpu.state(), on_device.state(), strict=True)
        is_exact = all(ours.tobytes() == theirs.tobytes() for ours, theirs in pairs)
    except RuntimeError:
        is_exact = False
    if not is_exact:
        print(f"{device} does not fold exactly, so the CPU will.", file=sys.stderr)
    return is_exact
