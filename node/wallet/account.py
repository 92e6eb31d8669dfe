"""A node's money: what it has, what each task earned or cost it, and moving it."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

import trio

from bootstrap.network_file import read_network_file
from contracts.binding import Call
from contracts.rpc import ChainError, RevertedError
from node.chain.due_calls import due_calls
from node.chain.follower import ReorganisedError, open_chain
from node.chain.interface import Chain
from node.common.concurrency import background_tasks, in_thread
from node.common.summaries import Json, amount, role_in
from node.models.resolve import resolve_model
from node.peer.lookup import parse_address
from node.store.database import Database
from node.store.home import Home
from node.wallet.penalties import penalty_kind
from node.wallet.predecessor import collect_from_predecessor
from node.wallet.seats import Seats
from node.wallet.stakes import DUTY_GAS, Stakes
from protocol.codec import Record, Wei
from protocol.errors import UserError
from protocol.exact import ARITHMETIC
from protocol.identity import Keys
from protocol.jsonform import to_json
from protocol.market import objection_wei
from protocol.model import pool_id
from protocol.money import NOBODY, format_coins
from protocol.rules import TRAINERS
from protocol.versions import AnyTask

_SEND_GAS = 30_000
_TIMEOUT_S = 900
_OUTCOME_UNKNOWN = "may have gone through: look at `peertune wallet` before you repeat it."


class WalletRequest(Record, frozen=True):
    """The arguments of a wallet action.

    `send` takes the first three, and `stake` and `unstake` the others.
    """

    to: str | None = None
    amount_wei: Wei | None = None
    everything: bool = False
    model: str | None = None
    trainer: bool = False
    exact: bool | None = None  # Picks one of the model's two seats. None is both.


class Wallet:
    """What `peertune wallet` does: report a node's money, send it, stake it and withdraw it."""

    def __init__(self, chain: Chain, database: Database, address: str, seats: Seats | None) -> None:
        """`seats` is None when the node is not running."""
        self._chain = chain
        self._address = address
        self._seats = seats
        self._stakes = Stakes(chain, database, address)

    async def perform(self, action: str, request: WalletRequest) -> Json:
        """Carry out `send`, `stake`, `unstake` or `withdraw`, and return what to show."""
        # Staking may first have to fetch a model.
        with trio.move_on_after(math.inf if action == "stake" else _TIMEOUT_S):
            return await self._perform(action, request)
        raise ChainError(
            f"The chain confirmed nothing in {_TIMEOUT_S} s. The {action} {_OUTCOME_UNKNOWN}"
        )

    async def _perform(self, action: str, request: WalletRequest) -> Json:
        """Dispatch the action. A payment returns no summary, so nothing fails once it is made."""
        if action == "send":
            return await self._send(request)
        actions = {
            "stake": self._stake,
            "unstake": self._unstake,
            "withdraw": self._withdraw,
        }
        if action not in actions:
            raise UserError(f"The wallet can send, {', '.join(actions)}, but not {action!r}.")
        if request.exact is not None and request.model is None:
            raise UserError("--exact and --no-exact pick one of a model's seats, so give --model.")
        await actions[action](request)
        return await self.summary()

    async def summary(self) -> Json:
        """Return the balance, the stakes, and what each task earned or cost."""
        state, address = self._chain.state, self._address
        stakes = state.stakes(address)
        tasks = [task for task in state.tasks.values() if self._concerns(task)]
        settled = [task for task in tasks if task.outcome is not None]
        own = [task for task in settled if task.terms.requester == address]
        spent_wei = -sum(task.net_wei(address) for task in own)
        burned_wei = sum(each.amount_wei for each in state.burned(address))
        old = state.predecessor
        old_stakes, old_owed_wei = (old.stakes(address), old.owed_wei(address)) if old else ({}, 0)
        all_stakes = [(x, "") for x in stakes.items()] + [
            (x, ", on version 1") for x in old_stakes.items()
        ]
        entry_wei = self._chain.contracts.rules.entry_wei if address in state.entered else 0
        return {
            "address": address,
            **amount("balance", await self._chain.balance_wei()),
            **amount("withdrawable", state.owed_wei(address) + old_owed_wei),
            **amount("staked", sum(stake.amount_wei for (_, stake), _ in all_stakes)),
            **amount("in_open_tasks", sum(map(self._at_stake_wei, tasks))),
            **amount(
                "earned", sum(task.net_wei(address) for task in settled) + spent_wei - burned_wei
            ),
            **amount("spent", spent_wei),
            **amount("entry_fee", entry_wei),
            "stakes": [
                {
                    "pool": to_json(pool),
                    "for": self._stakes.label(pool) + where,
                    "exact": self._stakes.is_exact(pool),
                    "seated": stake.free_at is None,
                    "free_in_s": stake.free_at and max(stake.free_at - state.head.time, 0),
                    **amount("amount", stake.amount_wei),
                }
                for (pool, stake), where in all_stakes
            ],
            "tasks": list(map(self._earnings, tasks)),
        }

    def _concerns(self, task: AnyTask) -> bool:
        payers = (deposit.payer for deposit in task.deposits)
        return self._address in payers or role_in(task, self._address) == "verifier"

    def _at_stake_wei(self, task: AnyTask) -> int:
        """Return what this node has in an open task. A bond that it has lost does not count."""
        if task.outcome is not None or not task.involves(self._address):
            return 0
        is_requester = task.terms.requester == self._address
        return task.escrow_wei if is_requester else max(0, -task.net_wei(self._address))

    def _earnings(self, task: AnyTask) -> Json:
        address = self._address
        items = [(x.kind, -x.amount_wei) for x in task.deposits if x.payer == address]
        items += [(to_json(x.purpose), x.amount_wei) for x in task.payments if x.payee == address]
        burned = [each for each in self._chain.state.burned(address) if each.task == task.id]
        items += [(penalty_kind(each), -each.amount_wei) for each in burned if each.amount_wei]
        return {
            "task": to_json(task.id),
            "role": role_in(task, address),
            "outcome": to_json(task.outcome),
            "items": [{"kind": kind, **amount("amount", wei)} for kind, wei in items],
            **amount("net", sum(wei for _, wei in items)),
        }

    async def _send(self, request: WalletRequest) -> Json:
        if request.to is None or request.everything == bool(request.amount_wei):
            raise UserError("Sending needs an address, and an amount above 0.")
        to = parse_address(request.to)
        if to in (NOBODY, self._address):
            raise UserError(f"{to} is {'nobody' if to == NOBODY else 'this node'}'s own address.")
        balance_wei, reserve_wei = await self._chain.balance_wei(), await self._reserve_wei()
        amount_wei = request.amount_wei or balance_wei - reserve_wei
        if not 0 < amount_wei <= balance_wei - reserve_wei:
            raise UserError(
                f"This node has {format_coins(balance_wei)}, and must keep "
                f"{format_coins(reserve_wei)} to pay the chain's transaction fees (gas) and to "
                "look after any stakes and open tasks. `wallet send ADDRESS all` sends the rest."
            )
        try:
            transaction = await self._chain.send(Call("send", to, b"", amount_wei))
        except RevertedError as error:
            raise UserError(f"{to} does not accept payments. Nothing was sent.") from error
        except ChainError as error:
            raise ChainError(f"{error} The payment {_OUTCOME_UNKNOWN}") from error
        return {"to": to, "transaction": to_json(transaction), **amount("amount", amount_wei)}

    async def _reserve_wei(self) -> int:
        """Return the part of the balance that cannot be sent away.

        Without it a node could not vote, answer a challenge, appeal or get its stake back.
        """
        rules, address = self._chain.contracts.rules, self._address
        tasks = [task for task in self._chain.state.open_tasks.values() if task.involves(address)]
        gas = _SEND_GAS + DUTY_GAS * (len(tasks) + len(self._stakes.pools()))
        appeals_wei = sum(objection_wei(task.terms, rules) for task in tasks)
        # A transaction must cover twice the base fee, though it pays less.
        return appeals_wei + 2 * gas * await self._chain.gas_price_wei()

    async def _stake(self, request: WalletRequest) -> None:
        if request.trainer == (request.model is not None):
            raise UserError("Say what to stake for: --trainer, or --model M to verify.")
        if self._seats is None:
            raise UserError(
                "Only a running node can stake, since a verifier that is picked for an audit "
                "while its node is down loses part of its stake. `peertune node --trainer` and "
                "`--verifier` stake by themselves."
            )
        await self._seats.add(request.model, request.exact)

    async def _unstake(self, request: WalletRequest) -> None:
        """Leave the pools that the request names, or every pool if it names none."""
        named = [[TRAINERS]] if request.trainer else []
        if (model := request.model) is not None:
            ordinary = (await in_thread(lambda: resolve_model(model))).pin.id
            seats = {False: ordinary, True: pool_id(ordinary, ARITHMETIC)}
            named.append(list(seats.values()) if request.exact is None else [seats[request.exact]])
        staked = self._stakes.pools()
        if not staked or any(set(pools).isdisjoint(staked) for pools in named):
            raise UserError("This node has no such stake. `peertune wallet` lists its stakes.")
        # A model's exact seat is given up even if it is not held, or a requester could ask for it.
        everything = [*staked, *(pool_id(pool, ARITHMETIC) for pool in staked)]
        for pool in [pool for pools in named for pool in pools] or everything:
            if self._seats is not None:
                self._seats.give_up(pool)
            await self._stakes.leave(pool)
            await self._stakes.reclaim(pool)

    async def _withdraw(self, _request: WalletRequest) -> None:
        chain = self._chain
        if self._seats is None:  # A running node moves its own tasks on.
            for task in list(chain.state.open_tasks.values()):
                settling = chain.contracts.advance(task.terms)
                if any(due.call == settling for due in due_calls(chain, task, self._address)):
                    with suppress(RevertedError):
                        await chain.send(settling)
        await collect_from_predecessor(chain, self._address)
        if self._chain.state.owed_wei(self._address):
            with suppress(RevertedError):  # A running node was first.
                await self._chain.send(self._chain.contracts.withdraw())
        for pool in self._stakes.pools():
            await self._stakes.reclaim(pool)


@asynccontextmanager
async def stopped_wallet(home: Home) -> AsyncIterator[Wallet]:
    """Open the wallet of a node that is not running.

    It holds the home's lock, so that the key still has one sender.
    """
    if not home.network_file.exists():
        raise UserError(f"{home.path} has not joined a network. Start `peertune node` in it once.")
    network, keys = read_network_file(home.network_file), Keys(home.seed())
    with home.locked(), closing(Database(home.database_file)) as database:
        chain = await open_chain(network, keys, database)
        try:
            async with background_tasks(chain.follow):
                await chain.wait_for_sent()
                yield Wallet(chain, database, keys.address, None)
        except ReorganisedError as error:
            raise ChainError(f"{error} What you asked for {_OUTCOME_UNKNOWN}") from error
