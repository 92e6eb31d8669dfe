"""Simulated trainers: their prices, speeds and ways of failing."""

import random
from enum import Enum, auto

from tests.benchmarks.simulation.work import TARIFF, TYPICAL_WORK_PER_S

UNDERCUT = 0.6


class Fault(Enum):
    CRASH = auto()  # Dies at a random step.
    SILENCE = auto()  # Locks its bond, and is never heard from.
    HOLD = auto()  # Answers every challenge, and never delivers.
    JUNK = auto()  # Takes the full time, and fails the audit.


_MIX = (Fault.CRASH, Fault.JUNK, Fault.SILENCE, Fault.CRASH, Fault.JUNK, Fault.HOLD)


class Trainer:
    """`price` is relative to the tariff, and `speed` to a typical machine."""

    def __init__(self, name, seed, *, fails=0.0, fault=Fault.JUNK, price=None, speed=None):
        self.name = name
        self.chance = random.Random(f"{seed} {name}")
        drawn_price, drawn_speed = self.chance.uniform(0.8, 1.2), 2 ** self.chance.uniform(-1, 1)
        self.price_wei = int(TARIFF.price_wei * (price or drawn_price))
        self.work_per_s = TYPICAL_WORK_PER_S * (speed or drawn_speed)
        self.fails, self.fault = fails, fault
        self.is_busy = False
        self.delivered = self.failed = 0
        self.earned_wei = 0  # Pay, less lost bonds. Computing and gas are taken to be free.

    def will_fail(self):
        return self.chance.random() < self.fails

    def after_failure(self, market):
        """What it does once the failure is on chain."""


def fault_of(number, seed):
    """A third each crash, stall and send junk. Half of the stallers answer challenges."""
    return _MIX[(number + seed) % len(_MIX)]


def population(seed, count=20, unreliable=0.0, *, slips=0.0, undercut=False):
    """Prices and speeds are drawn alike for all. The reliable fail `slips` of the time."""
    chance = random.Random(f"{seed} population")
    trainers = []
    for number in range(count):
        is_bad, rate = number < round(count * unreliable), chance.uniform(0.5, 1)
        trainer = Trainer(
            f"trainer {number}",
            seed,
            fails=rate if is_bad else slips,
            fault=fault_of(number, seed),
        )
        if is_bad and undercut:
            trainer.price_wei = int(trainer.price_wei * UNDERCUT)
        trainers.append(trainer)
    chance.shuffle(trainers)
    return trainers
