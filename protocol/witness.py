"""A verifier's evidence that it really ran the backward passes.

It comes from the gradient at the input embeddings, which only a whole backward pass yields and
which is in nothing that the trainer sends.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from protocol.hashing import HashStream, digest
from protocol.rows import Row
from protocol.votes import UNMEASURED_GAIN, Ballot

PROJECTIONS = 6
_SCALE = 4096
_MIDDLE = 2**15
# The Court's, by whether the task is in bfloat16.
WITNESS_TOLERANCE = {False: 40, True: 1200}
GAIN_TOLERANCE_PPM = {False: 500, True: 10_000}


class ExactWitness:
    """A running hash of the gradients at the input embeddings, for a task in exact arithmetic.

    The Court reads its 96 bits as six projections. Equal hashes agree, and a guess is far off. Each
    seed hashes the rows' own evidence, so one seed's witness says nothing of another's.
    """

    def __init__(self, seed: bytes) -> None:
        self._hash = digest("exact witness seed", seed)

    def add(self, step: int, row_witnesses: Sequence[bytes]) -> None:
        """Take in one step: each row's `row_witness`, in batch order."""
        self._hash = digest("exact witness step", self._hash, step, *row_witnesses)

    def packed(self) -> int:
        return int.from_bytes(self._hash[: 2 * PROJECTIONS], "little")


class Witness:
    """A running sum of random projections of the gradients at the input embeddings.

    Each projection is about a standard normal, so machines that round differently nearly agree.
    """

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._total = np.zeros(PROJECTIONS)
        self._squared_weights = 0.0

    def add(
        self, step: int, row_gradients: Sequence[NDArray[np.float32]], weight: float = 1.0
    ) -> None:
        """Take in one step: a tokens by width gradient for each row, in batch order."""
        stream = HashStream("witness", self._seed, step)
        projections = np.zeros(PROJECTIONS)
        squares = 0.0
        with np.errstate(invalid="ignore", over="ignore"):
            for single in row_gradients:
                gradient = single.astype(np.float64)
                tokens, width = gradient.shape
                left = stream.signs(PROJECTIONS * tokens).reshape(PROJECTIONS, tokens)
                right = stream.signs(PROJECTIONS * width).reshape(PROJECTIONS, width)
                projections += np.einsum("pt,tw,pw->p", left, gradient, right)
                squares += float(np.square(gradient).sum())
        # A small gradient counts as much as a large one, so no step can be skipped unseen.
        if 0 < squares < math.inf:
            self._total += weight * projections / math.sqrt(squares)
        self._squared_weights += weight**2

    def packed(self) -> int:
        """Pack the projections into one integer, sixteen bits each, as the Court compares them."""
        return _packed(self._total / math.sqrt(max(self._squared_weights, 1)))


def project_rows(
    seed: bytes, rows: Sequence[Row], row_gradients: Sequence[NDArray[np.float32]]
) -> NDArray[np.float64]:
    """Return what some rows add to one step's witness: the projections, and then the squared norm.

    A row's directions come from the row itself, so a batch can be shared out in any way.
    """
    sums = np.zeros(PROJECTIONS + 1)
    with np.errstate(invalid="ignore", over="ignore"):
        for row, single in zip(rows, row_gradients, strict=True):
            stream, gradient = HashStream("row witness", seed, row.leaf), single.astype(np.float64)
            left, right = (stream.signs(PROJECTIONS * x).reshape(-1, x) for x in gradient.shape)
            sums[:-1] += (left * np.einsum("tw,pw->pt", gradient, right.astype("f8"))).sum(axis=1)
            sums[-1] += np.einsum("tw,tw", gradient, gradient)
    return sums


def step_witness(sums: NDArray[np.float64], weight: float = 1.0) -> int:
    """Pack the `project_rows` of a whole batch, as the contracts compare witnesses."""
    is_usable = np.isfinite(sums).all() and sums[-1] > 0
    return _packed(weight * sums[:-1] / math.sqrt(sums[-1]) if is_usable else np.zeros(PROJECTIONS))


def _packed(projections: NDArray[np.float64]) -> int:
    values = np.rint(projections * _SCALE) + _MIDDLE
    return int.from_bytes(values.clip(0, 2**16 - 1).astype("<u2").tobytes(), "little")


def step_weight(adapter_strength: float) -> float:
    """Return how much a step counts in the witness.

    It fades as its adapter grows from the base weights' size to twice that. Beyond that attention
    saturates, and honest backward passes stop agreeing. The strength comes from committed weights
    and the fade has no edge, so every verifier finds the same weight.
    """
    return min(1.0, 2 - adapter_strength) if adapter_strength < 2 else 0.0


def witness_gap(first: int, second: int) -> int:
    """Return the largest difference between two witnesses' projections, in 4096ths."""
    shifts = range(0, 16 * PROJECTIONS, 16)
    return max(abs((first >> shift & 0xFFFF) - (second >> shift & 0xFFFF)) for shift in shifts)


def agree(first: Ballot, second: Ballot, half_precision: bool) -> bool:
    """Whether the Court takes these two for the same check, made twice."""
    gains = (first.gain_ppm, second.gain_ppm)
    same_gain = (
        UNMEASURED_GAIN in gains or max(gains) - min(gains) <= GAIN_TOLERANCE_PPM[half_precision]
    )
    return (
        same_gain
        and witness_gap(first.witness, second.witness) <= WITNESS_TOLERANCE[half_precision]
    )


def disputes(own: Ballot, ballots: Sequence[Ballot], half_precision: bool) -> bool:
    """Whether most of these ballots cannot have come from the check that gave `own`."""
    return 2 * sum(agree(own, ballot, half_precision) for ballot in ballots) <= len(ballots)
