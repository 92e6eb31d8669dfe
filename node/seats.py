"""A node's seats and stakes: taking them, giving them up, and getting the money back."""

import logging
from contextlib import suppress

import trio

from contracts.rpc import RevertedError
from node.peer import Peer
from node.shelf import Shelf
from protocol.errors import PeerError, PeertuneError
from protocol.model import ModelPin
from protocol.money import format_coins

_RECLAIM_EVERY_S = 30
logger = logging.getLogger(__name__)


class Seats:
    """The home keeps the pin of every pool that this node has ever staked in."""

    def __init__(self, peer: Peer, shelf: Shelf, *, verifier: bool) -> None:
        self._peer = peer
        self._shelf = shelf
        self._verifier = verifier
        self._own = {model.pin.id: model.pin for model in shelf.own if verifier}
        self._joined: set[bytes] = set()
        self._request_in, self._requests = trio.open_memory_channel[ModelPin](4)

    def held(self) -> list[ModelPin]:
        peer = self._peer
        pins = peer.database.all(ModelPin)
        return [pin for pin in pins if peer.address in peer.chain.state.pool(pin.id)]

    async def take(self) -> None:
        """Sit in the operator's pools. Any other seat that a crash left behind is given up."""
        chain = self._peer.chain
        for pin in self.held():
            if pin.id not in self._own and pin.id not in self._joined:
                await chain.send(chain.contracts.leave(pin.id))
        for pin in self._own.values():
            await self._join(pin)

    async def leave(self, patience_s: float) -> None:
        """A node that is not running must not be drawn. Works while being cancelled."""
        chain, held = self._peer.chain, self.held()

        async def leave_one(pin: ModelPin) -> None:
            with suppress(PeertuneError):
                await chain.send_unseen(chain.contracts.leave(pin.id))
                held.remove(pin)

        with trio.move_on_after(patience_s) as scope:
            scope.shield = True
            async with trio.open_nursery() as nursery:
                for pin in list(held):
                    nursery.start_soon(leave_one, pin)
        for pin in held:
            logger.warning("This node may still hold a seat for %s, and be drawn.", pin.label)

    def ask(self, pin: ModelPin) -> None:
        # Once a run, so a seat that was lost to a penalty stays lost until the operator restarts.
        if self._verifier and pin.id not in self._joined:
            with suppress(trio.WouldBlock):
                self._request_in.send_nowait(pin)

    async def join_on_demand(self) -> None:
        async for pin in self._requests:
            try:
                await self._join((await self._shelf.obtain(pin)).pin)
            except PeertuneError as error:
                logger.info("Not joining a pool: %s", error)

    async def keep_reclaiming(self) -> None:
        """Take back the stake of each pool that this node has left and does not mean to serve."""
        chain = self._peer.chain
        while True:
            for pin in self._peer.database.all(ModelPin):
                wanted = pin.id in self._own or pin in self.held()
                if not wanted and (stake_wei := await chain.stake_wei(pin.id)):
                    with suppress(RevertedError):  # Still unbonding, or on an open task.
                        await chain.send(chain.contracts.unstake(pin.id))
                        logger.info("Took back a stake of %s.", format_coins(stake_wei))
            await trio.sleep(_RECLAIM_EVERY_S)

    async def _join(self, pin: ModelPin) -> None:
        peer, chain = self._peer, self._peer.chain
        if peer.address not in chain.state.pool(pin.id):
            top_up_wei = peer.rules.stake_wei - await chain.stake_wei(pin.id)
            # Strangers' requests must never leave this node without the bond for an appeal.
            reserve_wei = 0 if pin.id in self._own else peer.rules.stake_wei
            if reserve_wei and await chain.balance_wei() < top_up_wei + reserve_wei:
                raise PeerError("another stake would leave too little for an appeal")
            peer.database.put(pin.id.hex(), pin)
            await chain.send(chain.contracts.join(pin.id, top_up_wei))
            stake = format_coins(peer.rules.stake_wei)
            logger.info("Took a seat in the pool for %s, with a stake of %s.", pin.label, stake)
        self._joined.add(pin.id)
