"""Which seats a running node holds: its operator's, and those that requesters ask for."""

import logging
from contextlib import suppress

import trio

from node.chain.interface import Chain
from node.peer.model_cache import ModelCache
from node.store.database import Database
from node.wallet.stakes import Stakes
from protocol.errors import PeerError, PeertuneError, UserError
from protocol.model import ModelPin
from protocol.money import format_coins
from protocol.rules import TRAINERS, Tariff

_RECLAIM_EVERY_S = 30
logger = logging.getLogger(__name__)


class Seats:
    """The pools that a running node has staked in, and so can be hired or drawn from."""

    def __init__(
        self,
        chain: Chain,
        database: Database,
        address: str,
        model_cache: ModelCache,
        tariff: Tariff,
        *,
        trainer: bool,
        verifier: bool,
    ) -> None:
        self._chain = chain
        self._database = database
        self._address = address
        self._tariff = tariff
        self._model_cache = model_cache
        self._trainer = trainer
        self._verifier = verifier
        self._stakes = Stakes(chain, database, address)
        self._own = {self._remember(model.pin) for model in model_cache.own if verifier}
        self._own |= {TRAINERS} if trainer else set()
        self._joined: set[bytes] = set()
        self._joining: set[bytes] = set()  # Asked for, and perhaps mined but not yet confirmed.
        self._request_in, self._requests = trio.open_memory_channel[ModelPin](4)

    def resume_from(self, earlier: "Seats") -> None:
        """Keep what the operator and requesters chose before the node's roles started again."""
        self._own, self._joined, self._joining = earlier._own, earlier._joined, earlier._joining

    async def take(self) -> None:
        """Join the operator's pools. Any other seat that a crash left behind is given up."""
        for pool in set(self._stakes.held()) - self._own - self._joined:
            await self._stakes.leave(pool)
        refusals = []
        for pool in sorted(self._own, key=self._stakes.cost_wei):
            try:
                await self._join(pool)
            except UserError as error:  # One seat that cannot be had must not cost the others.
                refusals.append(error)
        if refusals:
            raise refusals[0]

    async def add(self, model: str | None) -> None:
        """Stake to verify `model`, or with None to train, until the node stops."""
        if not (self._trainer if model is None else self._verifier):
            flag = "--trainer" if model is None else "--verifier"
            raise UserError(f"This node does not run with {flag}, so the stake would do no work.")
        pool = (
            TRAINERS if model is None else self._remember((await self._model_cache.add(model)).pin)
        )
        self._joined.add(pool)  # Or `take` could see the new seat as one to give up.
        await self._join(pool)
        self._own.add(pool)

    def give_up(self, pool: bytes) -> None:
        """Stop serving a pool: until the node stops, it neither rejoins nor keeps the stake."""
        self._own.discard(pool)
        self._joined.add(pool)

    async def leave(self, timeout_s: float) -> None:
        """Leave every pool, as a stopped node must not be drawn. Works while being cancelled."""
        chain, held = self._chain, {*self._stakes.held(), *self._joining}

        async def leave_one(pool: bytes) -> None:
            with suppress(PeertuneError):
                await chain.send_until_mined(chain.contracts.leave(pool))
                held.remove(pool)

        with trio.move_on_after(timeout_s) as scope:
            scope.shield = True
            async with trio.open_nursery() as nursery:
                for pool in list(held):
                    nursery.start_soon(leave_one, pool)
        for pool in held - {TRAINERS}:
            label = self._stakes.label(pool)
            logger.warning("This node may still hold a seat for %s, and be drawn.", label)

    def on_pool_request(self, pin: ModelPin) -> None:
        """Queue a requester's wish for verifiers of this model."""
        # Once a run, so a seat that was lost to a penalty stays lost until the operator acts.
        if self._verifier and pin.id not in self._joined:
            with suppress(trio.WouldBlock):
                self._request_in.send_nowait(pin)

    async def join_on_demand(self) -> None:
        async for pin in self._requests:
            try:
                pool = self._remember((await self._model_cache.obtain(pin)).pin)
                # Strangers' requests must never leave this node without the bond for an appeal.
                needed_wei = self._stakes.cost_wei(pool) + self._chain.contracts.rules.stake_wei
                if await self._chain.balance_wei() < needed_wei:
                    raise PeerError("another stake would leave too little for an appeal")
                await self._join(pool)
            except PeertuneError as error:
                logger.info("Not joining a pool: %s", error)

    async def reclaim_forever(self) -> None:
        """Take back the stake of each pool that this node has left and does not mean to serve."""
        while True:
            for pool in set(self._stakes.pools()) - self._own:
                await self._stakes.reclaim(pool)
            await trio.sleep(_RECLAIM_EVERY_S)

    def _remember(self, pin: ModelPin) -> bytes:
        self._database.put(pin.id.hex(), pin)
        return pin.id

    def _require_capacity(self, pool: bytes) -> None:
        """Refuse a model that this machine cannot check, which would cost fees or stake."""
        if pool != TRAINERS:
            model, rules = self._model_cache.held(pool), self._chain.contracts.rules
            if why := self._model_cache.capacity.why_not_verify(
                model.dimensions, self._tariff, rules
            ):
                raise UserError(f"This machine cannot verify {model.pin.label}: {why}.")

    async def _join(self, pool: bytes) -> None:
        if pool not in self._stakes.held():
            self._require_capacity(pool)
            cost_wei, balance_wei = (
                self._stakes.cost_wei(pool),
                await self._chain.balance_wei(),
            )
            if balance_wei < cost_wei:
                raise UserError(
                    f"A seat for {self._stakes.label(pool)} takes {format_coins(cost_wei)}, and "
                    f"this node has {format_coins(balance_wei, 6)}. Send funds to "
                    f"{self._address}."
                )
            self._joining.add(pool)
            try:
                await self._stakes.join(pool)
            except PeertuneError:
                self._joining.discard(pool)
                raise
        self._joining.discard(pool)
        self._joined.add(pool)
