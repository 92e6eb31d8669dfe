"""Getting back what the contracts from before an upgrade still hold of this node's."""

import logging
from contextlib import suppress

from contracts.rpc import RevertedError
from node.chain.interface import Chain
from protocol.money import format_coins

logger = logging.getLogger(__name__)


async def collect_from_predecessor(chain: Chain, address: str) -> bool:
    """Leave its pools, and take the pay and the stakes that are free. Return whether any came."""
    old = chain.state.predecessor
    if old is None or (contracts := chain.contracts.predecessor) is None:
        return False
    calls = [(contracts.withdraw(), old.owed_wei(address))] if old.owed_wei(address) else []
    for pool, stake in old.stakes(address).items():
        if stake.free_at is None:
            calls.append((contracts.leave(pool), 0))
        elif stake.free_at <= chain.state.head.time:
            calls.append((contracts.unstake(pool), stake.amount_wei))
    collected_wei = 0
    for call, amount_wei in calls:
        with suppress(RevertedError):  # It backs a task that is still open.
            await chain.send(call)
            collected_wei += amount_wei
    if collected_wei:
        logger.info("Took back %s from the version 1 contracts.", format_coins(collected_wei))
    return collected_wei > 0
