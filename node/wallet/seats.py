"""Which seats a running node holds: its operator's, and those that requesters ask for."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from node.chain.interface import Chain
from node.models.resolve import LocalModel
from node.peer.exact_proof import ExactProof
from node.peer.model_cache import ModelCache
from node.store.database import Database
from node.wallet.penalties import recent_penalties, why_not_rejoin
from node.wallet.predecessor import collect_from_predecessor
from node.wallet.reserve import spare_wei
from node.wallet.stakes import Stakes
from protocol.errors import PeerError, PeertuneError, UserError
from protocol.exact import ARITHMETIC
from protocol.model import ModelPin, pool_id
from protocol.money import format_coins
from protocol.rules import TRAINERS, Tariff

_MAINTAIN_EVERY_S = 30
logger = logging.getLogger(__name__)


class Seats:
    """The pools that a running node has staked in, and so can be hired or drawn from.

    A model has an ordinary pool and an exact one, and a seat in each takes a stake. The exact seat
    is an extra: it is taken only with money to spare, and the lack of one stops nothing.
    """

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
        exact_proof: ExactProof | None = None,
    ) -> None:
        """With no `exact_proof`, the node takes no exact seat."""
        self._chain = chain
        self._database = database
        self._address = address
        self._tariff = tariff
        self._model_cache = model_cache
        self._trainer = trainer
        self._verifier = verifier
        self._stakes = Stakes(chain, database, address)
        self._exact_proof = exact_proof
        self._models: dict[bytes, LocalModel] = {}  # By pool.
        self._own = {TRAINERS} if trainer else set()
        for model in model_cache.own if verifier else ():
            self._own.add(self._remember(model))
            if exact_proof is not None:
                self._own.add(self._remember(model, ARITHMETIC))
        self._logged: dict[bytes, str] = {}  # Why each exact seat was last not taken.
        self._joined: set[bytes] = set()
        self._serving: set[bytes] = set()  # Joined, and not given up since.
        self._joining: set[bytes] = set()  # Asked for, and perhaps mined but not yet confirmed.
        self._request_in, self._requests = trio.open_memory_channel[ModelPin](4)

    def resume_from(self, earlier: "Seats") -> None:
        """Keep what the operator and requesters chose before the node's roles started again."""
        self._own, self._joined, self._joining = earlier._own, earlier._joined, earlier._joining
        self._models, self._serving = earlier._models, earlier._serving

    async def take(self) -> None:
        """Join the operator's pools. Any other seat that a crash left behind is given up."""
        for pool in set(self._stakes.held()) - self._own - self._joined:
            await self._stakes.leave(pool)
        refusals = []
        for pool in sorted(self._own_ordinary(), key=self._stakes.cost_wei):
            try:
                await self._join(pool)
            except UserError as error:  # One seat that cannot be had must not cost the others.
                refusals.append(error)
        if self._exact_proof is not None:
            await self._exact_proof.backend()  # A trainer too is ready only once it is tested.
        for pool in sorted(filter(self._is_exact, self._own)):
            await self._try_exact(pool)
        if refusals:
            raise refusals[0]

    async def add(self, model: str | None, exact: bool | None = None) -> None:
        """Stake to verify `model`, or with None to train, until the node stops.

        `exact` picks one of the model's two seats. With None, the exact one is taken if it can be.
        """
        if not (self._trainer if model is None else self._verifier):
            flag = "--trainer" if model is None else "--verifier"
            raise UserError(f"This node does not run with {flag}, so the stake would do no work.")
        if model is None:
            await self._add(TRAINERS, self._join)
            return
        found = await self._model_cache.add(model)
        if not exact:
            await self._add(self._remember(found), self._join)
        if exact:
            await self._add(self._remember(found, ARITHMETIC), self._join_exact)
        elif exact is None and self._exact_proof is not None:
            await self._add(self._remember(found, ARITHMETIC), self._try_exact)

    async def _add(self, pool: bytes, join: Callable[[bytes], Awaitable[None]]) -> None:
        self._joined.add(pool)  # Or `take` could see the new seat as one to give up.
        await join(pool)
        if pool in self._stakes.held():
            self._own.add(pool)

    def give_up(self, pool: bytes) -> None:
        """Stop serving a pool: until the node stops, it neither rejoins nor keeps the stake."""
        self._own.discard(pool)
        self._serving.discard(pool)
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
        if self._verifier and self._unjoined(pin):
            with suppress(trio.WouldBlock):
                self._request_in.send_nowait(pin)

    async def join_on_demand(self) -> None:
        async for pin in self._requests:
            try:
                await self._join_for_a_requester(await self._model_cache.obtain(pin))
            except PeertuneError as error:
                logger.info("Not joining a pool: %s", error)

    async def _join_for_a_requester(self, model: LocalModel) -> None:
        unjoined = self._unjoined(model.pin)
        ordinary = self._remember(model) if model.pin.id in unjoined else None
        # Read now, or the exact seat's gas would count.
        free_wei = await spare_wei(self._chain, self._address)
        # Exact first: a requester that sees the ordinary seat must not have to wait for the other.
        if unjoined - {ordinary}:
            await self._try_exact(self._remember(model, ARITHMETIC), ordinary)
        if ordinary is not None:
            # Strangers' requests must never leave this node without the bond for an appeal.
            needed_wei = self._stakes.cost_wei(ordinary) + self._chain.contracts.rules.stake_wei
            if free_wei < needed_wei:
                raise PeerError("another stake would leave too little for an appeal")
            await self._join(ordinary)

    def _unjoined(self, pin: ModelPin) -> set[bytes]:
        """List the model's pools that a requester can still make this node join.

        It joins each once a run, so no request can win back a seat that was lost to a penalty.
        """
        exact = {pool_id(pin.id, ARITHMETIC)} if self._exact_proof else set()
        return {pin.id, *exact} - self._joined

    async def maintain_forever(self) -> None:
        """Answer each lost seat, and take back the stakes that this node no longer needs."""
        while True:
            for pool in sorted(self._serving - set(self._stakes.held()), key=self._is_exact):
                await self._answer_penalty(pool)
            for pool in set(self._stakes.pools()) - self._own:
                await self._stakes.reclaim(pool)
            if await collect_from_predecessor(self._chain, self._address):
                with suppress(UserError):  # A seat may have been waiting for that money.
                    await self.take()
            await trio.sleep(_MAINTAIN_EVERY_S)

    async def _answer_penalty(self, pool: bytes) -> None:
        """Say why the seat was lost, and take it again if this node was only away."""
        state, rules = self._chain.state, self._chain.contracts.rules
        free_wei = await spare_wei(self._chain, self._address)
        penalties = recent_penalties(state, self._address, pool)
        if not penalties or pool not in self._serving:
            self._serving.discard(pool)
            return
        lost = f"Lost the seat for {self._stakes.label(pool)}: {penalties[-1].description}."
        why_not = why_not_rejoin(penalties, rules)
        if why_not is None and free_wei <= self._stakes.cost_wei(pool):
            why_not = "it cannot spare the money"
        if why_not:
            advice = "`peertune wallet stake` takes it again."
            logger.warning("%s This node stays out, as %s. %s", lost, why_not, advice)
            self._serving.discard(pool)
        else:
            logger.warning("%s Taking it again.", lost)
            self._joining.add(pool)
            await self._stakes.join(pool)
            self._joining.discard(pool)

    def _remember(self, model: LocalModel, arithmetic: str | None = None) -> bytes:
        """Note which model a pool is for, and return the pool's id."""
        pool = pool_id(model.pin.id, arithmetic)
        self._database.put(pool.hex(), model.pin)
        self._models[pool] = model
        return pool

    def _is_exact(self, pool: bytes) -> bool:
        return pool != TRAINERS and pool != self._models[pool].pin.id

    def _own_ordinary(self) -> set[bytes]:
        return {pool for pool in self._own if not self._is_exact(pool)}

    async def _try_exact(self, pool: bytes, next_pool: bytes | None = None) -> None:
        """Take an exact seat, or else log why not."""
        try:
            await self._join_exact(pool, next_pool)
        except UserError as error:
            if self._logged.get(pool) != str(error):
                logger.info("%s", error)
            self._logged[pool] = str(error)

    async def _join_exact(self, pool: bytes, next_pool: bytes | None = None) -> None:
        """Take an exact seat, if that leaves enough for the other seats and for an appeal.

        `next_pool` is one that the node is about to join.
        """
        backend = await self._proved_backend(pool)
        others = (self._own_ordinary() | {next_pool or pool}) - {pool, *self._stakes.held()}
        kept_wei = self._chain.contracts.rules.stake_wei + sum(map(self._stakes.cost_wei, others))
        cost_wei = self._stakes.cost_wei(pool)
        if cost_wei and await spare_wei(self._chain, self._address) < cost_wei + kept_wei:
            raise UserError(
                f"No seat is taken for {self._stakes.label(pool)}: it takes a stake of "
                f"{format_coins(cost_wei)}, and this node keeps {format_coins(kept_wei)} for its "
                f"other seats and an appeal. Send funds to {self._address}, and run "
                "`peertune wallet stake --model MODEL`."
            )
        await self._join(pool, backend)

    async def _proved_backend(self, pool: bytes) -> str:
        """Name the back end that would check an exact pool's tasks. With none, leave the pool."""
        if self._exact_proof is None:
            why = "this node runs with --no-exact"
        elif uncovered := self._models[pool].exact_coverage.why_not_model:
            why = f"exact arithmetic does not cover the model: {uncovered}"
        elif backend := await self._exact_proof.backend():
            return backend
        else:
            why = "this machine has not proved exact arithmetic"
        self.give_up(pool)
        await self._stakes.leave(pool)  # A crash can have left a seat from when the test passed.
        raise UserError(f"No seat is taken for {self._stakes.label(pool)}, as {why}.")

    def _require_capacity(self, pool: bytes, exact_backend: str | None) -> None:
        """Refuse a model that this machine cannot check, which would cost fees or stake."""
        if pool != TRAINERS:
            model, rules = self._models[pool], self._chain.contracts.rules
            if why := self._model_cache.capacity.why_not_verify(
                model.dimensions, self._tariff, rules, exact_backend
            ):
                how = " in exact arithmetic" if exact_backend else ""
                raise UserError(f"This machine cannot verify {model.pin.label}{how}: {why}.")

    async def _join(self, pool: bytes, exact_backend: str | None = None) -> None:
        if pool not in self._stakes.held():
            self._require_capacity(pool, exact_backend)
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
        self._serving.add(pool)
