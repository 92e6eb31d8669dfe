"""Rotary position tables, made without a maths library: those differ in their last digits."""

import math
from dataclasses import dataclass
from decimal import ROUND_HALF_EVEN, Context, Decimal
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from protocol.exact.arithmetic import Floats

# The decimal standard has `ln` and `exp` correctly rounded.
_DECIMAL = Context(prec=40, rounding=ROUND_HALF_EVEN)
_TURN = 2 * math.pi


@dataclass(frozen=True)
class Rotary:
    """A model's rotary embedding, under the names of its config's `rope_parameters`."""

    head_width: int
    rope_type: str  # default, linear, llama3 or yarn.
    rope_theta: float
    factor: float = 1.0
    original_max_position_embeddings: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None

    def tables(self, length: int) -> tuple[Floats, Floats]:
        """Compute the cosines and the sines, each as positions × half a head's width."""
        turns = np.arange(length, dtype=np.float64)[:, None] * self._turns_per_position
        angles = (turns - np.rint(turns)) * _TURN
        cos, sin = np.ones_like(angles), np.ones_like(angles)
        for order in range(28, 0, -2):
            cos = 1 - cos * (angles * angles) / (order * (order - 1))
            sin = 1 - sin * (angles * angles) / (order * (order + 1))
        size = self._amplitude()
        return (cos * size).astype(np.float32), (sin * angles * size).astype(np.float32)

    @cached_property
    def _turns_per_position(self) -> NDArray[np.float64]:
        half, log_theta = self.head_width // 2, _ln(self.rope_theta)
        turns = [_exp(-log_theta * pair / half) / _TURN for pair in range(half)]
        shares = (self._unscaled_share(pair, each) for pair, each in enumerate(turns))
        return np.array(
            [x * kept + x / self.factor * (1 - kept) for x, kept in zip(turns, shares, strict=True)]
        )

    def _unscaled_share(self, pair: int, turns: float) -> float:
        """Say how much of a frequency is left as it is. The rest is divided by `factor`."""
        if self.rope_type == "llama3":
            in_context = turns * self.original_max_position_embeddings
            return _ramp(in_context, self.low_freq_factor, self.high_freq_factor)
        if self.rope_type == "yarn":
            low = max(math.floor(self._pair_that_turns(self.beta_fast)), 0)
            high = min(math.ceil(self._pair_that_turns(self.beta_slow)), self.head_width - 1)
            return 1 - _ramp(pair, low, high)
        return 0.0 if self.rope_type == "linear" else 1.0

    def _pair_that_turns(self, times: float) -> float:
        positions_per_radian = self.original_max_position_embeddings / (times * _TURN)
        return self.head_width // 2 * _ln(positions_per_radian) / _ln(self.rope_theta)

    def _amplitude(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        return 0.1 * _ln(max(self.factor, 1.0)) + 1


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 0.001), 0.0), 1.0)


def _ln(value: float) -> float:
    return float(_DECIMAL.ln(Decimal(value)))


def _exp(value: float) -> float:
    return float(_DECIMAL.exp(Decimal(value)))
