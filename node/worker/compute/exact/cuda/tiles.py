"""How values lie in the GPU's memory, and the loads and stores of their tiles.

Activations are tokens × features, and each token starts at a multiple of `ALIGNMENT` features.
Rounded values are float16 integers, rows × whole blocks, and their scales are blocks × rows.
Whatever multiplies a row's number is 64 bits wide.
"""

import triton
import triton.language as tl

from node.worker.compute.exact.cuda.arithmetic import FEATURE_BLOCK, round_features

ALIGNMENT = tl.constexpr(8)
TOKEN_TILE = tl.constexpr(32)  # In the kernels that have no matrix product.


@triton.jit
def round_up(size, multiple: tl.constexpr):
    """Round a size up. The compiler sees that it is a multiple, and can load whole vectors."""
    return (size + (multiple - 1)) // multiple * multiple


@triton.jit
def span(number, size: tl.constexpr):
    """List the indices of a tile along one axis."""
    return number.to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def token_tile(parts):
    """Give this program's tokens, and its number among the `parts` programs that share them."""
    return span(tl.program_id(0) // parts, TOKEN_TILE), tl.program_id(0) % parts


@triton.jit
def load_vector(vector, indices, size):
    return tl.load(vector + indices, indices < size, 0.0)


@triton.jit
def load_tile(values, tokens, count, columns, width):
    """Load activations, with zeros beyond `count` tokens and `width` features."""
    stride = round_up(width, ALIGNMENT)
    inside = (tokens < count)[:, None] & (columns < stride)[None, :]
    tile = tl.load(values + tokens[:, None] * stride + columns[None, :], inside, 0.0)
    return tl.where((columns < width)[None, :], tile, 0.0)


@triton.jit
def store_tile(values, tile, tokens, count, columns, width):
    stride = round_up(width, ALIGNMENT)
    inside = (tokens < count)[:, None] & (columns < stride)[None, :]
    tl.store(values + tokens[:, None] * stride + columns[None, :], tile, inside)


@triton.jit
def load_rounded(
    integers,
    scales,
    first,
    end,
    count,
    block,
    blocks,
    rows: tl.constexpr,
    size: tl.constexpr = FEATURE_BLOCK,
):
    """Load one block of some of `count` rounded rows, from `first`. From `end` on they are zero."""
    # Only scalars change from one turn of a loop to the next, which saves registers.
    within = tl.arange(0, rows)
    inside = within < end - first
    integers += (tl.cast(first, tl.int64) * blocks + block) * size
    places = within.to(tl.int64)[:, None] * blocks * size + tl.arange(0, size)[None, :]
    scales += tl.cast(block, tl.int64) * count + first
    return tl.load(integers + places, inside[:, None], 0.0), tl.load(scales + within, inside, 0.0)


@triton.jit
def store_rounded(integers, scales, tile, rows, count, block, blocks, width):
    """Round one block of some of `count` rows, of which `width` features count, and store it."""
    within = tl.arange(0, tile.shape[1])
    is_feature = block * tile.shape[1] + within < width
    rounded, found = round_features(tl.where(is_feature[None, :], tile, 0.0))
    places = (rows[:, None] * blocks + block) * tile.shape[1] + within[None, :]
    tl.store(integers + places, rounded, (rows < count)[:, None])
    tl.store(scales + tl.cast(block, tl.int64) * count + rows, found, rows < count)


@triton.jit
def head_places(tokens, end, head, heads, width, within):
    """Give the offsets of one head's features among activations, and which of them there are."""
    width = round_up(width, ALIGNMENT)  # It is a multiple already, which this tells the compiler.
    places = (tokens[:, None] * heads + head) * width + within[None, :]
    return places, (tokens < end)[:, None] & (within < width)[None, :]
