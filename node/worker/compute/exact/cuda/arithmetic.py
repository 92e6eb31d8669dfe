"""`protocol.exact.arithmetic` on Triton's two-dimensional tiles.

Three things that Triton offers are not exact, and no kernel may use them: `/` and `tl.sqrt` on
floats, `tl.sum` over more than two floats, and `total + tl.dot(...)`, which the compiler turns into
a product that starts from `total`.
"""

import triton
import triton.language as tl

from protocol.exact import arithmetic, step

FEATURE_BLOCK = tl.constexpr(arithmetic.FEATURE_BLOCK)
TOKEN_BLOCK = tl.constexpr(arithmetic.TOKEN_BLOCK)
SUM_BLOCK = tl.constexpr(arithmetic.SUM_BLOCK)

_LARGEST = tl.constexpr(float(arithmetic.LARGEST))
_SMALLEST_SCALE = tl.constexpr(float(arithmetic.SMALLEST_SCALE))
_PER_LARGEST = tl.constexpr(float(arithmetic.PER_LARGEST))
_PER_NORM = tl.constexpr(float(arithmetic.PER_NORM))
_PER_ABSOLUTE_SUM = tl.constexpr(float(arithmetic.PER_ABSOLUTE_SUM))
_LOG2_E = tl.constexpr(float(arithmetic.LOG2_E))
_MAX_EXPONENT = tl.constexpr(float(arithmetic.MAX_EXPONENT))
_C5, _C4, _C3, _C2, _C1, _C0 = (tl.constexpr(float(x)) for x in arithmetic.EXP2_COEFFICIENTS)
_MAX_GRADIENT_UNITS = tl.constexpr(float(step.MAX_GRADIENT_UNITS))
_TREE_LEVELS = tl.constexpr(arithmetic.FEATURE_BLOCK.bit_length() - 1)

# From 2^23 on, every float32 is whole. So adding `_ROUNDER` rounds a number within ±2^22.
_WHOLE = tl.constexpr(2.0**23)
_ROUNDER = tl.constexpr(1.5 * 2.0**23)


@triton.jit
def tree_sum(values):
    """Sum each row by adding neighbours in pairs. A sum of two has only one order."""
    for _ in tl.static_range(_TREE_LEVELS):
        if values.shape[1] > 2:
            values = tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2)
    return tl.sum(values, 1)


@triton.jit
def inverse(values):
    return tl.div_rn(tl.full(values.shape, 1, tl.float32), values)


@triton.jit
def clamp(values, limit: tl.constexpr):
    # The comparison, unlike `tl.maximum`, takes NaN to -limit in the interpreter too.
    return tl.minimum(tl.where(values > -limit, values, -limit), limit)


@triton.jit
def exp(values):
    exponent = clamp(values * _LOG2_E, _MAX_EXPONENT)
    shifted = exponent + _ROUNDER
    fraction = exponent - (shifted - _ROUNDER)
    power = (fraction * _C5 + _C4) * fraction + _C3
    power = ((power * fraction + _C2) * fraction + _C1) * fraction + _C0
    # The low bits of `shifted` hold the whole part.
    bits = (shifted.to(tl.int32, bitcast=True) + 127) << 23
    return power * bits.to(tl.float32, bitcast=True)


@triton.jit
def round_features(values):
    """Round each row, which is one block of features. Give its integers and its scale."""
    values = clamp(values, _LARGEST)
    return _rounded(values, tl.sqrt_rn(tree_sum(values * values)) * _PER_NORM)


@triton.jit
def _rounded(values, by_norm):
    by_largest = tl.max(tl.abs(values), 1) * _PER_LARGEST
    scales = tl.maximum(tl.maximum(by_norm, by_largest), _SMALLEST_SCALE)
    integers = (values * inverse(scales)[:, None] + _ROUNDER) - _ROUNDER
    return integers.to(tl.float16), scales


@triton.jit
def weighted_sum(weights, integers, token_scales):
    """Compute `weights @ values` over one block of tokens. An absent token's weight must be 0."""
    weights = clamp(weights * token_scales[None, :], _LARGEST)
    rounded, scales = _rounded(weights, tree_sum(tl.abs(weights)) * _PER_ABSOLUTE_SUM)
    return tl.dot(rounded, integers) * scales[:, None]


@triton.jit
def gradient_units(gradient, factor):
    units = clamp(gradient * factor, _MAX_GRADIENT_UNITS)
    rounder = tl.where(units < 0, -_WHOLE, _WHOLE)
    return tl.where(tl.abs(units) < _WHOLE, (units + rounder) - rounder, units).to(tl.int64)
