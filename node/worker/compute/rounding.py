"""Runs an engine with less rounding error, or with another machine's, for the audit's slow path.

Both work on the transformers model, so both use the autograd back end. Training uses neither.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from node.worker.compute.float_engine import FloatEngine

_HIGHER = {torch.float32: torch.float64, torch.bfloat16: torch.float32}


@contextmanager
def at_higher_precision(engine: FloatEngine) -> Iterator[None]:
    """Compute in float64 in place of float32, or in float32 in place of bfloat16.

    Widening loses nothing, so narrowing again restores the very same weights.
    """
    module = engine.model.module
    narrow = [(value, value.dtype) for value in module.parameters()]
    experts = module.get_experts_implementation()
    engine.backends.drop_fused()
    try:
        module.set_experts_implementation("eager")  # The grouped kernel has no float64.
        for value, _ in narrow:
            value.grad = None
            value.data = value.data.to(_HIGHER[engine.model.dtype])
        with engine.backends.autograd_only():
            yield
    finally:
        module.set_experts_implementation(experts)
        for value, dtype in narrow:
            value.grad = None
            value.data = value.data.to(dtype)


@contextmanager
def with_rounding_noise(engine: FloatEngine, seed: int, jitter: float) -> Iterator[None]:
    """Round as another machine might: perturb each linear layer's output by up to `jitter` of it.

    Seeds alternate between fused and eager attention. Fused attention loses digits to large scores
    in a way that no noise on the eager kind shows, and the other way round.
    """
    module = engine.model.module
    attentions = ("sdpa", "eager") if module._supports_sdpa else ("eager",)
    draws = torch.Generator().manual_seed(seed)
    states_in_pass: dict[Any, torch.Tensor] = {}

    def perturb(layer: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        generator = draws
        if layer in states_in_pass:  # It is being recomputed, and must come out the same.
            generator = torch.Generator().set_state(states_in_pass[layer])
        states_in_pass[layer] = generator.get_state()
        noise = torch.empty(output.shape).uniform_(-jitter, jitter, generator=generator)
        return (output + output.detach() * noise.to(output.device)).to(output.dtype)

    with ExitStack() as stack:
        stack.enter_context(engine.backends.autograd_only())
        stack.callback(module.set_attn_implementation, module.config._attn_implementation)
        module.set_attn_implementation(attentions[seed % len(attentions)])
        stack.enter_context(module.register_forward_pre_hook(lambda *_: states_in_pass.clear()))
        for layer in engine.model.base_layers:
            stack.enter_context(layer.register_forward_hook(perturb))
        yield
