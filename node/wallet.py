"""A node's money: what it has, what each task earned or cost it, and moving it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from bootstrap.network_file import read_network_file
from contracts.binding import Call
from contracts.rpc import RevertedError
from node.chain.follower import ChainFollower, reader_for
from node.chain.interface import Chain
from node.concurrency import alongside, in_thread
from node.jobs.summary import Json, amount, role_in
from node.models import resolve_model
from node.names import parse_address
from node.seats import Seats
from node.stakes import Stakes
from node.store.database import Database
from node.store.home import Home
from protocol.codec import Record, Wei
from protocol.errors import UserError
from protocol.identity import Keys
from protocol.jsonform import to_json
from protocol.ledger import Task
from protocol.money import format_coins
from protocol.rules import TRAINERS, Tariff
from protocol.settlement import NOBODY


class WalletRequest(Record, frozen=True):
    """`send` takes the first two, and `stake` and `unstake` the others."""

    to: str | None = None
    amount_wei: Wei | None = None
    model: str | None = None
    trainer: bool = False


class Wallet:
    def __init__(
        self, chain: Chain, database: Database, address: str, tariff: Tariff, seats: Seats | None
    ) -> None:
        """`seats` is None when the node is not running."""
        self._chain = chain
        self._address = address
        self._tariff = tariff
        self._seats = seats
        self._stakes = Stakes(chain, database, address)

    async def perform(self, action: str, request: WalletRequest) -> Json:
        """Returns the summary afterwards."""
        actions = {
            "send": self._send,
            "stake": self._stake,
            "unstake": self._unstake,
            "withdraw": self._withdraw,
        }
        if action not in actions:
            raise UserError(f"The wallet can {', '.join(actions)}, but not {action!r}.")
        await actions[action](request)
        return await self.summary()

    async def summary(self) -> Json:
        state, address = self._chain.state, self._address
        stakes = state.stakes(address)
        tasks = [task for task in state.tasks.values() if self._concerns(task)]
        settled = [task for task in tasks if task.outcome is not None]
        own = [task for task in settled if task.terms.requester == address]
        spent_wei = -sum(task.net_wei(address) for task in own)
        return {
            "address": address,
            **amount("balance", await self._chain.balance_wei()),
            **amount("withdrawable", state.owed_wei(address)),
            **amount("staked", sum(stake.amount_wei for stake in stakes.values())),
            **amount("in_open_tasks", sum(map(self._at_stake_wei, tasks))),
            **amount("earned", sum(task.net_wei(address) for task in settled) + spent_wei),
            **amount("spent", spent_wei),
            "stakes": [
                {
                    "pool": to_json(pool),
                    "for": self._stakes.label(pool),
                    "seated": stake.free_at is None,
                    "free_in_s": stake.free_at and max(stake.free_at - state.head.time, 0),
                    **amount("amount", stake.amount_wei),
                }
                for pool, stake in stakes.items()
            ],
            "tasks": list(map(self._earnings, tasks)),
        }

    def _concerns(self, task: Task) -> bool:
        payers = (deposit.payer for deposit in task.deposits)
        return self._address in payers or role_in(task, self._address) == "verifier"

    def _at_stake_wei(self, task: Task) -> int:
        """A bond that an earlier attempt lost is not coming back."""
        if task.outcome is not None or not task.involves(self._address):
            return 0
        is_requester = task.terms.requester == self._address
        return task.escrow_wei if is_requester else max(0, -task.net_wei(self._address))

    def _earnings(self, task: Task) -> Json:
        address = self._address
        items = [(x.kind, -x.amount_wei) for x in task.deposits if x.payer == address]
        items += [(to_json(x.purpose), x.amount_wei) for x in task.payments if x.payee == address]
        return {
            "task": to_json(task.id),
            "role": role_in(task, address),
            "outcome": to_json(task.outcome),
            "items": [{"kind": kind, **amount("amount", wei)} for kind, wei in items],
            **amount("net", task.net_wei(address)),
        }

    async def _send(self, request: WalletRequest) -> None:
        if request.to is None or not request.amount_wei:
            raise UserError("Sending needs an address, and an amount above 0.")
        to, amount_wei = parse_address(request.to), request.amount_wei
        if to in (NOBODY, self._address):
            raise UserError(f"{to} is {'nobody' if to == NOBODY else 'this node'}'s own address.")
        state, balance_wei = self._chain.state, await self._chain.balance_wei()
        busy = any(task.involves(self._address) for task in state.open_tasks.values())
        # Without gas a node cannot vote, answer a challenge or get its stake back.
        kept_wei = self._tariff.flat_fee_wei if busy or self._stakes.pools() else 0
        if amount_wei + kept_wei > balance_wei:
            needs = f", and keeps {format_coins(kept_wei)} for gas while it has stakes or tasks"
            raise UserError(
                f"Cannot send {format_coins(amount_wei)}: this node has "
                f"{format_coins(balance_wei)}{needs if kept_wei else ''}."
            )
        try:
            await self._chain.send(Call("send", to, b"", amount_wei))
        except RevertedError as error:
            raise UserError(f"{to} does not accept payments. Nothing was sent.") from error

    async def _stake(self, request: WalletRequest) -> None:
        if request.trainer == (request.model is not None):
            raise UserError("Say what to stake for: --trainer, or --model M to verify.")
        if self._seats is None:
            raise UserError(
                "Only a running node can stake, since a seat that is drawn while its node is down "
                "is penalised. `peertune node --trainer` and `--verifier` stake by themselves."
            )
        await self._seats.add(request.model)

    async def _unstake(self, request: WalletRequest) -> None:
        """With neither named, every stake."""
        pools = [TRAINERS] if request.trainer else []
        if (model := request.model) is not None:
            pools.append((await in_thread(lambda: resolve_model(model))).pin.id)
        staked = self._stakes.pools()
        if not staked or not set(pools) <= set(staked):
            raise UserError("This node has no such stake. `peertune wallet` lists its stakes.")
        for pool in pools or staked:
            if self._seats is not None:
                self._seats.give_up(pool)
            await self._stakes.leave(pool)
            await self._stakes.reclaim(pool)

    async def _withdraw(self, _request: WalletRequest) -> None:
        if self._chain.state.owed_wei(self._address):
            with suppress(RevertedError):  # A running node was first.
                await self._chain.send(self._chain.contracts.withdraw())
        if self._seats is None:
            for pool in self._stakes.pools():
                await self._stakes.reclaim(pool)


@asynccontextmanager
async def stopped_wallet(home: Home) -> AsyncIterator[Wallet]:
    """Holds the home's lock, so that the key still has one sender."""
    if not home.network_file.exists():
        raise UserError(f"{home.path} has not joined a network. Start `peertune node` in it once.")
    with home.locked(), closing(Database(home.database_file)) as database:
        network, keys = read_network_file(home.network_file), Keys(home.seed())
        chain = ChainFollower(await in_thread(lambda: reader_for(network)), network, keys, database)
        await chain.catch_up()
        async with alongside(chain.follow):
            yield Wallet(chain, database, keys.address, network.tariff, None)
