"""A base model with an adapter on it: the loss and gradient of a batch at given weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from node.models.dimensions import read_dimensions
from node.worker.compute.autograd import AutogradBackend
from node.worker.compute.batch import BatchGradient, labels_in
from node.worker.compute.fused.backend import FusedBackend, longest_fused_row
from node.worker.compute.lora import (
    add_lora,
    layout_of,
    linear_layers,
    lora_parameters,
    max_positions,
)
from node.worker.compute.micro_batching import Pacing
from node.worker.memory_estimate import Pace
from protocol.adapter import Layout, Vector
from protocol.errors import PeerError
from protocol.rows import SALT_BYTES, Row
from protocol.task import Precision, Recipe
from protocol.tolerance import divergence

T = TypeVar("T")

_DTYPES = {Precision.FLOAT32: torch.float32, Precision.BFLOAT16: torch.bfloat16}
_HIGHER = {torch.float32: torch.float64, torch.bfloat16: torch.float32}
_TRIAL_TOKENS = 16
_TRIAL_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Step:
    loss: float
    gradient: Vector  # Clipped.
    divergence: float
    input_gradients: list[Vector]  # For each row, if asked for.


class Engine:
    def __init__(
        self, folder: Path, precision: Precision, device: torch.device, attention: str = "sdpa"
    ) -> None:
        self.micro_batch_tokens = 512 if device.type == "cpu" else 4096
        self.device = device
        self._dtype = _DTYPES[precision]
        self.model = load_model(folder, self._dtype, attention).to(device)
        self.pacing = Pacing(self.model, device)
        self.model_parameters = sum(value.numel() for value in self.model.parameters())
        self.layout = Layout(())
        self.longest_fused_row = longest_fused_row(self.model.config)
        self.sum_elsewhere: Callable[[Vector, Sequence[Row], int], BatchGradient] | None = None
        self._dimensions = read_dimensions(folder)
        self._vocabulary: int = self.model.get_input_embeddings().weight.shape[0]
        self._attention: str = self.model.config._attn_implementation
        self._attentions = ("sdpa", "eager") if self.model._supports_sdpa else ("eager",)
        kinds = torch.nn.Linear | Conv1D
        self._base_layers = [layer for layer in self.model.modules() if isinstance(layer, kinds)]
        self._adapted: Any = None
        self._shape: tuple[int, float, tuple[str, ...]] | None = None
        self._parameters: list[torch.nn.Parameter] = []
        self._fused: FusedBackend | None = None
        self._has_tried_fused = False
        self._base_norms: dict[torch.nn.Module, float] = {}

    def adapt(self, recipe: Recipe) -> None:
        self._clip_norm = recipe.clip_norm
        shape = (recipe.rank, recipe.alpha, recipe.target_modules)
        if shape == self._shape:
            return
        if self._adapted is not None:
            self._adapted.unload()
        self._adapted = self._shape = self._fused = None
        unknown = set(recipe.target_modules) - linear_layers(self.model).keys()
        if unknown:
            raise PeerError(f"the model has no linear layer named {min(unknown)}")
        self._adapted = add_lora(self.model, *shape)
        self._adapted.eval()  # No dropout anywhere: a step must be repeatable.
        parameters = lora_parameters(self._adapted)
        self._parameters = list(parameters.values())
        self._plain = AutogradBackend(self.model, self._dimensions, self._parameters)
        self.layout = layout_of(parameters)
        if self.longest_fused_row and not self._has_tried_fused and not self._paths_agree():
            self.longest_fused_row, self._fused = 0, None
        self._shape, self._has_tried_fused = shape, True

    def require_runnable(self, rows: Iterable[Row]) -> None:
        longest = max_positions(self.model.config) or math.inf
        for row in rows:
            if row.tokens.max() >= self._vocabulary or row.length > longest:
                raise PeerError("a row does not fit the model's vocabulary or length")

    @torch.no_grad()
    def set_weights(self, weights: Vector) -> None:
        """For those who run `model` itself."""
        self._plain.set_weights(_as_tensor(weights))

    @torch.no_grad()
    def adapter_strength(self, weights: Vector) -> float:
        """The norm of the adapter's change to a layer over the layer's own, averaged."""
        self.set_weights(weights)
        strengths = []
        layers: list[Any] = [each for each in self.model.modules() if isinstance(each, LoraLayer)]
        for layer in layers:
            base = layer.base_layer
            if base not in self._base_norms:
                self._base_norms[base] = max(base.weight.double().norm().item(), 1e-30)
            a, b = layer.lora_A.default.weight.double(), layer.lora_B.default.weight.double()
            change = ((a @ a.T) * (b.T @ b)).sum().abs().sqrt().item()  # Without forming BA.
            strengths.append(layer.scaling["default"] * change / self._base_norms[base])
        return float(np.mean(strengths))

    def loss(self, weights: Vector, rows: Sequence[Row]) -> float:
        """The mean loss of a labelled token."""
        return math.fsum(self.row_losses(weights, rows)) / labels_in(rows)

    def row_losses(self, weights: Vector, rows: Sequence[Row]) -> list[float]:
        """Each row's loss, summed over its labelled tokens."""
        path = self._path_at(weights, rows)
        losses = self._paced(path, rows, partial(path.row_losses, rows))
        return [losses[at] for at in range(len(rows))]

    def step(self, weights: Vector, rows: Sequence[Row], *, witness: bool = False) -> Step:
        if self.sum_elsewhere and not witness:
            sums = self.sum_elsewhere(weights, rows, labels_in(rows))
        else:
            sums = self.sum_here(weights, rows, labels_in(rows), witness=witness)
        gradient = sums.gradient
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float64).item()
        if norm > self._clip_norm:
            gradient *= self._clip_norm / (norm + 1e-6)
        return Step(
            loss=sums.loss,
            gradient=gradient.float().cpu().numpy(),
            divergence=divergence(sums.loss, norm, self._vocabulary),
            input_gradients=[sums.input_gradients[at] for at in sorted(sums.input_gradients)],
        )

    def sum_here(
        self, weights: Vector, rows: Sequence[Row], labels: int, *, witness: bool = False
    ) -> BatchGradient:
        """Each of the batch's `labels` weighs the same, however the batch is cut up."""
        if not rows:
            return BatchGradient(0.0, torch.zeros(self.layout.size), {})
        path = self._path_at(weights, rows)
        return self._paced(path, rows, partial(path.add_up, rows, labels, witness))

    @contextmanager
    def on_plain_path(self) -> Iterator[None]:
        usual, self.longest_fused_row = self.longest_fused_row, 0
        try:
            yield
        finally:
            self.longest_fused_row = usual

    @contextmanager
    def at_higher_precision(self) -> Iterator[None]:
        """Widening loses nothing, so narrowing again restores the very same weights."""
        narrow = [(value, value.dtype) for value in self.model.parameters()]
        experts = self.model.get_experts_implementation()
        self._fused = None  # It would hold on to the narrow weights.
        try:
            self.model.set_experts_implementation("eager")  # The grouped kernel has no float64.
            for value, _ in narrow:
                value.grad = None
                value.data = value.data.to(_HIGHER[self._dtype])
            with self.on_plain_path():
                yield
        finally:
            self.model.set_experts_implementation(experts)
            for value, dtype in narrow:
                value.grad = None
                value.data = value.data.to(dtype)

    @contextmanager
    def as_other_hardware(self, seed: int, jitter: float) -> Iterator[None]:
        """Round as another machine might: shake every layer's output by up to `jitter` of itself.

        Seeds take turns with the attention code. Fused attention loses digits to large scores in
        a way that no shaking of the plain kind shows, and the other way round.
        """
        draws = torch.Generator().manual_seed(seed)
        in_this_pass: dict[Any, torch.Tensor] = {}

        def shake(layer: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
            generator = draws
            if layer in in_this_pass:  # It is being recomputed, and must come out the same.
                generator = torch.Generator().set_state(in_this_pass[layer])
            in_this_pass[layer] = generator.get_state()
            shares = torch.empty(output.shape).uniform_(-jitter, jitter, generator=generator)
            return (output + output.detach() * shares.to(output.device)).to(output.dtype)

        with ExitStack() as stack:
            stack.enter_context(self.on_plain_path())
            stack.callback(self.model.set_attn_implementation, self._attention)
            self.model.set_attn_implementation(self._attentions[seed % len(self._attentions)])
            stack.enter_context(
                self.model.register_forward_pre_hook(lambda *_: in_this_pass.clear())
            )
            for layer in self._base_layers:
                stack.enter_context(layer.register_forward_hook(shake))
            yield

    def _path_at(self, weights: Vector, rows: Sequence[Row]) -> AutogradBackend | FusedBackend:
        path: AutogradBackend | FusedBackend = self._plain
        if max(row.length for row in rows) <= self.longest_fused_row:
            path = self._fused = self._fused or FusedBackend(self.model, self._parameters)
        path.set_weights(_as_tensor(weights))
        return path

    def _paced(
        self, path: AutogradBackend | FusedBackend, rows: Sequence[Row], work: Callable[[Pace], T]
    ) -> T:
        tokens = self.micro_batch_tokens * path.passes_at_once(rows)
        return self.pacing.run(tokens, rows, path.pass_bytes, work)

    def _paths_agree(self) -> bool:
        """A setting that the fast path has never heard of must cost speed, and not a bond."""
        tokens = np.arange(_TRIAL_TOKENS, dtype="<u4") * 7 % self._vocabulary
        rows = [Row(tokens.tobytes(), b"\0" + b"\1" * (_TRIAL_TOKENS - 1), bytes(SALT_BYTES))]
        zeros = np.zeros(self.layout.size, np.float32)
        try:
            fused = self._path_at(zeros, rows).token_losses(rows)
        except (AttributeError, RuntimeError):
            return False
        self.set_weights(zeros)
        plain = self._plain.token_losses(rows)
        return bool((fused - plain).norm() <= _TRIAL_TOLERANCE[self._dtype] * plain.norm())


def _as_tensor(weights: Vector) -> torch.Tensor:
    return torch.from_numpy(np.require(weights, requirements=("W", "A")))


def load_model(folder: Path, dtype: torch.dtype, attention: str) -> Any:
    # Attention is always named, because a config could otherwise name code on the Hub.
    auto: Any = AutoModelForCausalLM
    try:
        model, loading = auto.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    except ValueError:
        if attention == "eager":
            raise
        return load_model(folder, dtype, "eager")  # Not every architecture has another kind.
    if loading["missing_keys"]:
        # They would be filled in at random, differently on every machine.
        raise PeerError(f"the model's files lack {min(loading['missing_keys'])}")
    return model
