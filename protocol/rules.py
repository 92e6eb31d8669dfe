"""A network's rules and prices, and their presets for a devnet and for production."""

from typing import Annotated

from msgspec import Meta

from protocol.codec import Count, Record, Wei
from protocol.money import COIN, PPM

MAX_GROUPS = 8
MAX_PHASE_S = 90 * 86400
MAX_BONUS_PPM = 20 * PPM
MAX_CHALLENGES = 7
TRAINERS = bytes(32)  # The pool that trainers stake in. Nobody is drawn from it.
_Rate = Annotated[int, Meta(ge=1, lt=2**62)]


class Rules(Record, frozen=True):
    """A network's group sizes, stakes and deadlines, fixed in its contracts in this order."""

    group_size: Annotated[int, Meta(ge=1, le=3)]
    appeal_size: Annotated[int, Meta(ge=0, le=4)]
    stake_wei: Wei
    entry_wei: Wei  # Burned, once, for each name that trains.
    unbond_s: Count
    open_s: Count
    accept_s: Count
    withdraw_s: Count
    draw_s: Count
    reveal_s: Count
    min_check_s: Count
    min_appeal_s: Count

    @property
    def min_seats(self) -> int:
        """The fewest verifiers that can check a task."""
        return self.group_size

    @property
    def dispute_seats(self) -> int:
        """How many a pool needs to hear an objection in full."""
        return self.group_size + self.appeal_size


class Tariff(Record, frozen=True):
    """A network's standard prices, and the slowest machine that its deadlines allow for.

    It is part of the network file, so that every node expects the same.
    """

    price_wei: Wei  # For a million tokens through a billion parameters.
    flat_fee_wei: Wei  # Added to each bid and verifier fee, to cover gas.
    slowest_flops: _Rate
    slowest_bytes_per_s: _Rate
    slack_s: Count  # For fetching and loading a model.


DEVNET_RULES = Rules(
    group_size=3,
    appeal_size=4,
    stake_wei=10 * COIN,
    entry_wei=COIN,
    unbond_s=600,
    open_s=600,
    accept_s=60,
    withdraw_s=600,
    draw_s=180,
    reveal_s=90,
    min_check_s=300,
    min_appeal_s=45,
)
DEVNET_TARIFF = Tariff(
    price_wei=10 * COIN,
    flat_fee_wei=COIN // 500,
    slowest_flops=10**10,
    slowest_bytes_per_s=5 * 10**6,
    slack_s=600,
)

PRODUCTION_RULES = Rules(
    group_size=3,
    appeal_size=4,
    stake_wei=COIN // 10,
    entry_wei=COIN // 100,
    unbond_s=7 * 86400,
    open_s=6 * 3600,
    accept_s=600,
    withdraw_s=3600,
    draw_s=1800,
    reveal_s=1800,
    min_check_s=3600,
    min_appeal_s=3600,
)
PRODUCTION_TARIFF = Tariff(
    price_wei=COIN // 10_000,
    flat_fee_wei=COIN // 10_000,
    slowest_flops=5 * 10**10,
    slowest_bytes_per_s=10**6,
    slack_s=3600,
)
