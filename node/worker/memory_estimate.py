"""Estimates a worker's memory, and lists the ways to use less. `make bench-memory` checks it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from node.models.dimensions import ModelDimensions
from protocol.task import Precision, Spec

PROCESS_BYTES = 700 * 10**6  # Python, torch and transformers.
_ADAPTER_COPIES = 14  # Weights, gradients, moments, log entries and the vectors between them.
_ALLOCATOR_OVERHEAD = 1.5  # Freed memory is not all used again.
_EXACT_LOGITS = 2**26  # Held at once by an exact back end on a GPU. On a CPU they are fewer.


@dataclass(frozen=True)
class MicroBatchPlan:
    """How a batch is cut into passes. Plans differ in their results by rounding at most."""

    tokens: int  # In one pass. A longer row goes by itself.
    recomputes: bool = False  # Keeps only each layer's input, for a third more time.


def micro_batch_plans(max_tokens: int, longest_row: int) -> Iterator[MicroBatchPlan]:
    """List the plans to try, from the fastest to the one that needs the least memory."""
    tokens = max_tokens
    while tokens > longest_row:
        yield MicroBatchPlan(tokens)
        tokens //= 2
    yield MicroBatchPlan(min(max_tokens, longest_row))
    yield MicroBatchPlan(min(max_tokens, longest_row), recomputes=True)


def pass_bytes(
    dimensions: ModelDimensions,
    plan: MicroBatchPlan,
    longest_row: int,
    width_bytes: int,
    *,
    fused_attention: bool,
) -> int:
    """Estimate the peak memory of one forward and backward pass on the autograd back end."""
    sum_bytes = max(width_bytes, 4)  # Sums, scores and logits are never narrower than float32.
    layer = sum_bytes * (9 * dimensions.width + 7 * dimensions.inner_width)
    scores = 0 if fused_attention else sum_bytes * 2 * dimensions.heads * longest_row
    kept = sum_bytes * dimensions.width if plan.recomputes else layer + scores
    logits = sum_bytes * 4 * dimensions.vocabulary
    return int(
        _ALLOCATOR_OVERHEAD
        * max(plan.tokens, longest_row)
        * (dimensions.layers * kept + 2 * (layer + scores) + logits)
    )


def fused_pass_bytes(config: Any, rank: int, plan: MicroBatchPlan, longest_row: int) -> int:
    """Estimate the same on the fused back end, which keeps less of each layer and no logits."""
    heads, width = config.num_attention_heads, config.hidden_size
    head_width = getattr(config, "head_dim", None) or width // heads
    attention = 3 * (heads + config.num_key_value_heads) * head_width
    layer = 4 * (2 * width + attention + 2 * config.intermediate_size + 7 * rank)
    kept = 4 * width if plan.recomputes else layer
    tokens = max(plan.tokens, longest_row)
    return int(_ALLOCATOR_OVERHEAD * tokens * (config.num_hidden_layers * kept + 4 * layer))


def exact_pass_bytes(
    dimensions: ModelDimensions,
    plan: MicroBatchPlan,
    longest_row: int,
    attention_width: int,
    max_logits: int,
) -> int:
    """Estimate the same on an exact back end, which keeps its rounded values in 16 bits.

    `attention_width` is that of a token's queries and keys together.
    """
    width, inner_width = dimensions.width, dimensions.inner_width
    layer = 8 * (width + inner_width) + 2 * (2 * width + inner_width + 2 * attention_width)
    kept = 4 * width if plan.recomputes else layer
    tokens = max(plan.tokens, longest_row)
    logits = 8 * min(max_logits, tokens * dimensions.vocabulary)
    return int(_ALLOCATOR_OVERHEAD * (tokens * (dimensions.layers * kept + 4 * layer) + logits))


def bytes_per_weight(precision: Precision) -> int:
    return 4 if precision == Precision.FLOAT32 else 2


def min_worker_bytes(
    dimensions: ModelDimensions,
    adapter_parameters: int,
    longest_row: int,
    width_bytes: int,
    *,
    checking: bool,
) -> int:
    """Estimate a whole worker's peak memory under the smallest plan, in float32 or bfloat16.

    A verifier must have room for the audit's slow path: twice the precision, and eager attention.
    """
    width_bytes *= 2 if checking else 1
    plan = MicroBatchPlan(longest_row, recomputes=True)
    # The file that the weights came from stays mapped, and widening them makes one more copy.
    weights = dimensions.parameters * (width_bytes + width_bytes // 2)
    return (
        PROCESS_BYTES
        + weights
        + 4 * _ADAPTER_COPIES * adapter_parameters
        + pass_bytes(dimensions, plan, longest_row, width_bytes, fused_attention=not checking)
    )


def min_exact_worker_bytes(
    dimensions: ModelDimensions, adapter_parameters: int, longest_row: int
) -> int:
    """Estimate the same in exact arithmetic, where a verifier needs no more than a trainer."""
    plan = MicroBatchPlan(longest_row, recomputes=True)
    loading = _freezing_bytes(dimensions, max(dimensions.vocabulary, 2 * dimensions.inner_width))
    running = exact_pass_bytes(dimensions, plan, longest_row, 2 * dimensions.width, _EXACT_LOGITS)
    return (
        PROCESS_BYTES
        + bytes_per_weight(Precision.EXACT) * dimensions.parameters
        + 4 * _ADAPTER_COPIES * adapter_parameters
        + max(loading, running)
    )


def exact_loading_threads(dimensions: ModelDimensions, spare_bytes: int) -> int:
    """Count the layers that may be loaded at once. `min_exact_worker_bytes` allows for only one."""
    layer_bytes = _freezing_bytes(dimensions, 2 * dimensions.inner_width)
    return max(1, spare_bytes // 2 // layer_bytes)  # Half is left for other workers.


def _freezing_bytes(dimensions: ModelDimensions, outputs: int) -> int:
    # Deriving a matrix's integers holds it in its file, in float32 and in two layouts.
    return 12 * dimensions.width * outputs


def min_trainer_bytes(spec: Spec, dimensions: ModelDimensions) -> int:
    """Estimate the least memory that one process needs to train a task."""
    sizes, precision = (spec.adapter_parameters, spec.data.longest_row), spec.recipe.precision
    if precision == Precision.EXACT:
        return min_exact_worker_bytes(dimensions, *sizes)
    return min_worker_bytes(dimensions, *sizes, bytes_per_weight(precision), checking=False)
