"""The rules that a version 2 deployment fixes, and their presets."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from protocol.codec import Count, Record, Wei
from protocol.money import COIN
from protocol.rules import PRODUCTION_TARIFF as FIRST_PRODUCTION_TARIFF

MAX_SEATS = 16
MAX_MARGIN = 25
MAX_BATCHES = 8
MAX_JURORS = 150
MAX_HELD_S = 14 * 86400
PAID_BATCHES = 5  # The winning side of a jury never fills more.


class RulesV2(Record, frozen=True):
    """A network's juries, stakes, fees and deadlines, fixed in its contracts in this order."""

    min_seats: Annotated[int, Meta(ge=1, le=MAX_SEATS)]
    margin: Annotated[int, Meta(ge=1, le=MAX_MARGIN)]  # The lead that ends a dispute.
    stake_wei: Wei
    entry_wei: Wei
    min_fee_wei: Wei
    fee_gas: Count  # A vote's flat fee must also buy this much gas.
    hold_wei_per_s: Wei  # What a seat's fee must pay for the time that its stake is held.
    wait_s: Count  # Before a new seat can be drawn.
    unbond_s: Count
    open_s: Count
    accept_s: Count
    withdraw_s: Count
    reveal_s: Count
    grace_s: Count  # After the notice of a missed deadline.
    min_check_s: Count
    min_dispute_s: Count

    @property
    def dispute_seats(self) -> int:
        """How many a pool needs to hear an objection in full."""
        return max(self.min_seats, self.margin)

    def least_flat_fee_wei(self, base_fee_wei: int) -> int:
        return max(self.min_fee_wei, self.fee_gas * base_fee_wei)


DEVNET_RULES = RulesV2(
    min_seats=3,
    margin=3,
    stake_wei=10 * COIN,
    entry_wei=COIN,
    min_fee_wei=COIN // 1000,
    fee_gas=200_000,
    hold_wei_per_s=10**10,
    wait_s=1,
    unbond_s=600,
    open_s=600,
    accept_s=60,
    withdraw_s=600,
    reveal_s=90,
    grace_s=45,
    min_check_s=300,
    min_dispute_s=45,
)
PRODUCTION_RULES = RulesV2(
    min_seats=3,
    margin=10,
    stake_wei=COIN // 10,
    entry_wei=COIN // 100,
    min_fee_wei=COIN // 10**6,
    fee_gas=200_000,
    hold_wei_per_s=10**8,
    wait_s=86400,
    unbond_s=7 * 86400,
    open_s=6 * 3600,
    accept_s=600,
    withdraw_s=3600,
    reveal_s=1800,
    grace_s=1800,
    min_check_s=3600,
    min_dispute_s=3600,
)
# Only a bid has this flat fee now. A verifier's follows the price of gas.
PRODUCTION_TARIFF = replace(FIRST_PRODUCTION_TARIFF, flat_fee_wei=COIN // 100_000)
