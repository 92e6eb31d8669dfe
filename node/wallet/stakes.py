"""An account's stakes: putting one down, leaving its pool, and getting it back."""

import logging
from contextlib import suppress

from contracts.rpc import RevertedError
from node.chain.interface import Chain
from node.store.database import Database
from protocol.model import ModelPin
from protocol.money import format_coins
from protocol.rules import TRAINERS

logger = logging.getLogger(__name__)

DUTY_GAS = 1_000_000  # Enough for all that one task or one stake asks of a node.


class Stakes:
    """One account's stakes: for training, and in the pools of each model that it verifies.

    The home keeps the pin of every model that this node has ever staked for, to name its pools.
    """

    def __init__(self, chain: Chain, database: Database, address: str) -> None:
        self._chain = chain
        self._database = database
        self._address = address

    def pools(self) -> list[bytes]:
        """List the pools that hold a stake of this account, seated or unbonding."""
        return list(self._chain.state.stakes(self._address))

    def held(self) -> list[bytes]:
        """List the pools in which this account has a seat."""
        return [pool for pool in self.pools() if self._chain.state.is_seated(pool, self._address)]

    def is_exact(self, pool: bytes) -> bool:
        """Whether the pool is a model's exact one, and not its ordinary one or the trainers'."""
        pin = self._database.get(ModelPin, pool.hex())
        return pin is not None and pin.id != pool

    def label(self, pool: bytes) -> str:
        if pool == TRAINERS:
            return "training"
        pin = self._database.get(ModelPin, pool.hex())
        label = f"verifying {pin.label if pin else pool.hex()[:12]}"
        return f"{label} (exact)" if self.is_exact(pool) else label

    def cost_wei(self, pool: bytes) -> int:
        """Return what it costs to take a seat. Stake that is still unbonding counts towards it."""
        state, rules = self._chain.state, self._chain.contracts.rules
        is_entering = pool == TRAINERS and self._address not in state.entered
        entry_wei = rules.entry_wei if is_entering else 0
        stake = state.stakes(self._address).get(pool)
        return rules.stake_wei - (stake.amount_wei if stake else 0) + entry_wei

    async def join(self, pool: bytes) -> None:
        if pool not in self.held():
            cost_wei = self.cost_wei(pool)
            await self._chain.send(self._chain.contracts.join(pool, cost_wei))
            logger.info("Staked for %s, paying %s.", self.label(pool), format_coins(cost_wei))

    async def leave(self, pool: bytes) -> None:
        if pool in self.held():
            await self._chain.send(self._chain.contracts.leave(pool))

    async def reclaim(self, pool: bytes) -> None:
        """Take a stake back, unless it is seated, is unbonding, or backs an open task."""
        state = self._chain.state
        stake = state.stakes(self._address).get(pool)
        if stake and stake.free_at is not None and stake.free_at <= state.head.time:
            with suppress(RevertedError):
                await self._chain.send(self._chain.contracts.unstake(pool))
                logger.info("Took back a stake of %s.", format_coins(stake.amount_wei))
