"""A base model with an adapter on it: the loss and gradient of a batch at given weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from node.models.anatomy import read_anatomy
from node.worker.footprint import Pace
from node.worker.head import only_at
from node.worker.lora import add_lora, layout_of, linear_layers, lora_parameters, max_positions
from node.worker.pacing import Pacing, micro_batches
from protocol.adapter import Layout, Vector
from protocol.compare import divergence
from protocol.errors import PeerError, UserError
from protocol.rows import Row
from protocol.task import Precision, Recipe

_DTYPES = {Precision.FLOAT32: torch.float32, Precision.BFLOAT16: torch.bfloat16}
_HIGHER = {torch.float32: torch.float64, torch.bfloat16: torch.float32}


@dataclass(frozen=True)
class Step:
    loss: float
    gradient: Vector  # Clipped.
    divergence: float
    input_gradients: list[Vector]  # For each row, if asked for.


def pick_device(name: str) -> torch.device:
    """Apple's GPUs are never picked: they have no float64, which the slow path needs."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.startswith("cuda"):
        if not torch.cuda.is_available():
            raise UserError(f"--device {name} was asked for, but torch finds no CUDA device.")
        # TF32 has ten bits of mantissa, and would fail a float32 audit.
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
    return torch.device(name)


class Engine:
    def __init__(
        self, folder: Path, precision: Precision, device: torch.device, attention: str = "sdpa"
    ) -> None:
        self.micro_batch_tokens = 640 if device.type == "cpu" else 4096
        self._device = device
        self._dtype = _DTYPES[precision]
        self.model = load_model(folder, self._dtype, attention).to(device)
        self.pacing = Pacing(self.model, read_anatomy(folder), device)
        self.model_parameters = sum(value.numel() for value in self.model.parameters())
        self.layout = Layout(())
        self._vocabulary: int = self.model.get_input_embeddings().weight.shape[0]
        self._attention: str = self.model.config._attn_implementation
        self._attentions = ("sdpa", "eager") if self.model._supports_sdpa else ("eager",)
        kinds = torch.nn.Linear | Conv1D
        self._base_layers = [layer for layer in self.model.modules() if isinstance(layer, kinds)]
        self._adapted: Any = None
        self._parameters: list[torch.nn.Parameter] = []
        self._base_norms: dict[torch.nn.Module, float] = {}

    def adapt(self, recipe: Recipe) -> None:
        if self._adapted is not None:
            self._adapted.unload()
            self._adapted = None
        unknown = set(recipe.target_modules) - linear_layers(self.model).keys()
        if unknown:
            raise PeerError(f"the model has no linear layer named {min(unknown)}")
        self._adapted = add_lora(self.model, recipe.rank, recipe.alpha, recipe.target_modules)
        self._adapted.eval()  # No dropout anywhere: a step must be repeatable.
        self._clip_norm = recipe.clip_norm
        parameters = lora_parameters(self._adapted)
        self._parameters = list(parameters.values())
        self.layout = layout_of(parameters)

    def require_runnable(self, rows: Iterable[Row]) -> None:
        longest = max_positions(self.model.config) or math.inf
        for row in rows:
            if row.tokens.max() >= self._vocabulary or row.length > longest:
                raise PeerError("a row does not fit the model's vocabulary or length")

    def set_weights(self, weights: Vector) -> None:
        flat = torch.tensor(weights, device=self._device)
        with torch.no_grad():
            for parameter, (_, span) in zip(self._parameters, self.layout.spans(), strict=True):
                parameter.copy_(flat[span].view_as(parameter))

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
        return math.fsum(self.row_losses(weights, rows)) / _labels_in(rows)

    @torch.no_grad()
    def row_losses(self, weights: Vector, rows: Sequence[Row]) -> list[float]:
        """Each row's loss, summed over its labelled tokens."""

        def measure(pace: Pace) -> list[float]:
            losses: dict[int, float] = {}
            for part in micro_batches(rows, pace.tokens):
                batch = [rows[at] for at in part]
                with self._mixed_precision():
                    by_row = torch.split(
                        self._token_losses(batch), [_labels_in([x]) for x in batch]
                    )
                losses |= {at: each.sum().item() for at, each in zip(part, by_row, strict=True)}
            return [losses[at] for at in range(len(rows))]

        self.set_weights(weights)
        return self.pacing.run(self.micro_batch_tokens, rows, measure)

    def step(self, weights: Vector, rows: Sequence[Row], *, witness: bool = False) -> Step:
        self.set_weights(weights)
        return self.pacing.run(self.micro_batch_tokens, rows, partial(self._step, rows, witness))

    def _step(self, rows: Sequence[Row], witness: bool, pace: Pace) -> Step:
        labels = _labels_in(rows)
        loss = 0.0
        input_gradients: dict[int, Vector] = {}
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)

        for part in micro_batches(rows, pace.tokens):
            with ExitStack() as stack:
                inputs = stack.enter_context(self._watching_inputs()) if witness else []
                stack.enter_context(self._mixed_precision())  # Backward may run layers again.
                # Every token of the batch weighs the same, however the batch is cut up.
                share = self._token_losses([rows[at] for at in part]).sum() / labels
                share.backward()  # type: ignore[no-untyped-call]
            loss += share.item()
            if inputs and inputs[0].grad is not None:
                for at, padded in zip(part, inputs[0].grad.float().cpu().numpy(), strict=True):
                    input_gradients[at] = padded[: rows[at].length]

        gradient = torch.cat([p.grad.flatten() for p in self._parameters if p.grad is not None])
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float64).item()
        if norm > self._clip_norm:
            gradient *= self._clip_norm / (norm + 1e-6)
        return Step(
            loss=loss,
            gradient=gradient.float().cpu().numpy(),
            divergence=divergence(loss, norm, self._vocabulary),
            input_gradients=[input_gradients[at] for at in sorted(input_gradients)],
        )

    @contextmanager
    def at_higher_precision(self) -> Iterator[None]:
        """Widening loses nothing, so narrowing again restores the very same weights."""
        narrow = [(value, value.dtype) for value in self.model.parameters()]
        experts = self.model.get_experts_implementation()
        try:
            self.model.set_experts_implementation("eager")  # The grouped kernel has no float64.
            for value, _ in narrow:
                value.grad = None
                value.data = value.data.to(_HIGHER[self._dtype])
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
            stack.callback(self.model.set_attn_implementation, self._attention)
            self.model.set_attn_implementation(self._attentions[seed % len(self._attentions)])
            stack.enter_context(
                self.model.register_forward_pre_hook(lambda *_: in_this_pass.clear())
            )
            for layer in self._base_layers:
                stack.enter_context(layer.register_forward_hook(shake))
            yield

    def _token_losses(self, rows: Sequence[Row]) -> torch.Tensor:
        # Padding goes on the right, where a causal model cannot see it, so there is no mask.
        shape = (len(rows), max(row.length for row in rows))
        tokens, predicts = np.zeros(shape, np.int64), np.zeros(shape, np.bool_)
        for at, row in enumerate(rows):
            tokens[at, : row.length] = row.tokens
            predicts[at, : row.length - 1] = row.labelled[1:]
        input_ids = torch.from_numpy(tokens).to(self._device)
        wanted = torch.from_numpy(predicts).to(self._device)

        is_narrow = self.model.get_input_embeddings().weight.dtype == torch.bfloat16
        with (
            only_at(self.model.get_output_embeddings(), wanted),
            torch.autocast(self._device.type, torch.bfloat16, enabled=is_narrow),
        ):
            logits = self.model(input_ids=input_ids, use_cache=False).logits
        logits = logits[wanted] if logits.shape[:2] == shape else logits[0]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        targets = input_ids.roll(-1, dims=1)[wanted]
        # Not cross_entropy, whose float32 gradient lies sixty times further from float64's.
        losses: torch.Tensor = logits.logsumexp(-1) - logits.gather(-1, targets[:, None])[:, 0]
        return losses

    @contextmanager
    def _mixed_precision(self) -> Iterator[None]:
        """In bfloat16 only the products are narrow. Summing the layers' outputs in float32 halves
        the rounding noise, which the audit needs to tell noise from a missing row."""
        embeddings = self.model.get_input_embeddings()
        with ExitStack() as stack:
            if embeddings.weight.dtype == torch.bfloat16:
                stack.enter_context(embeddings.register_forward_hook(_widen_output))
                for layer in self.model.modules():
                    if isinstance(layer, torch.nn.LayerNorm):  # It refuses mixed types on a CPU.
                        stack.enter_context(layer.register_forward_pre_hook(_narrow_input))
            yield

    @contextmanager
    def _watching_inputs(self) -> Iterator[list[torch.Tensor]]:
        seen: list[torch.Tensor] = []

        def watch(_module: Any, _inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
            seen.append(embeddings.detach().requires_grad_())
            return seen[-1].clone()  # Some models scale their embeddings in place.

        with self.model.get_input_embeddings().register_forward_hook(watch):
            yield seen


def _widen_output(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.float()


def _narrow_input(_module: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return inputs[0].bfloat16()


def _labels_in(rows: Sequence[Row]) -> int:
    return sum(int(row.labelled.sum()) for row in rows)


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
