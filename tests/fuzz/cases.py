"""A case: one valid input, and damaged copies of it. Its seed, target and number decide it all."""

import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

INPUTS_PER_CASE = 20
MAX_MESSAGE_CHARS = 1000


@dataclass(frozen=True)
class Case:
    valid: Any
    damage: Callable[[random.Random, Any], Any]
    read: Callable[[Any], Any]
    errors: type[Exception] | tuple[type[Exception], ...]
    # Given an accepted input and its value. Apart from `read`, so that its errors are no refusals.
    holds: Callable[[Any, Any], bool] = lambda given, value: True


@dataclass(frozen=True)
class Target:
    name: str
    cases: Callable[[random.Random, Path], Iterator[Case]]  # Yields one, and then cleans up.
    default_cases: int


class FuzzError(AssertionError):
    def __init__(self, seed, target, number, given):
        super().__init__(
            f"{target.name} failed on {given!r:.600}\n"
            f"Replay: make fuzz SEED={seed} ARGS='--target {target.name} --case {number}'"
        )


def run_case(target, seed, number):
    """How many of the damaged inputs were accepted, and how many refused."""
    chance = random.Random(f"{seed} {target.name} {number}")
    outcomes, given = Counter(), None
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextmanager(target.cases)(chance, Path(folder)) as case,
        ):
            given = case.valid
            assert case.holds(given, case.read(given)), "the valid input is misread"
            for _ in range(INPUTS_PER_CASE):
                given = case.damage(chance, case.valid)
                outcomes[_outcome(case, given)] += 1
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in a Rust extension is no `Exception`.
        raise FuzzError(seed, target, number, given) from error
    return outcomes


def require_showable(message):
    assert message.isprintable(), f"the message is not printable: {message!a:.600}"
    assert 0 < len(message) <= MAX_MESSAGE_CHARS, f"{len(message)} characters: {message:.300}"


def _outcome(case, given):
    try:
        value = case.read(given)
    except case.errors as error:
        require_showable(str(error))
        return "refused"
    assert case.holds(given, value), f"wrongly accepted as {value!r:.600}"
    return "accepted"
