"""A deployment, driven through the binding. Every event is held to the protocol's own rules."""

from collections import Counter
from contextlib import contextmanager
from copy import copy
from functools import cache
from types import SimpleNamespace

import pytest
from eth_abi import decode
from eth_utils import get_abi_output_types, keccak, to_checksum_address

from bootstrap.deploy import deploy
from contracts.artifact import load_artifact
from contracts.binding import Call, Contracts, call_data, decode_event
from contracts.rpc import RevertedError
from protocol.identity import Keys
from protocol.ledger import Phase, apply
from protocol.money import COIN
from protocol.rules import TRAINERS, Rules
from protocol.v1.settlement import fault_in_settlement
from protocol.votes import Verdict, majority, median_ballot
from tests.contracts.evm import boa_chain

NOBODY = "0x" + "00" * 20
POOL = keccak(b"pool")
STAKE = 10 * COIN
ENTRY = COIN + 5
# No two times are the same, so a contract that used the wrong one would be caught.
RULES = Rules(
    group_size=3,
    appeal_size=4,
    stake_wei=STAKE,
    entry_wei=ENTRY,
    unbond_s=700,
    open_s=600,
    accept_s=60,
    withdraw_s=500,
    draw_s=400,
    reveal_s=90,
    min_check_s=300,
    min_appeal_s=45,
)
# The bytecode is the same on every EVM. These tests use what an EVM gives it (times, block hashes,
# the chain's id, transfers, reverts and the limit on code), and between them call every function.
ON_BOTH_EVMS = pytest.mark.parametrize(
    "deployment", ["boa", pytest.param("anvil", marks=pytest.mark.full)], indirect=True
)


def refused(reason):
    return pytest.raises(RevertedError, check=lambda error: error.reason == reason)


@cache
def keys_of(name):
    return Keys(name.encode())


class Network:
    def __init__(self, chain, rules=RULES, seats=14):
        self.chain, self.rules = chain, rules
        self.tasks, self.owed, self.stakes = {}, Counter(), Counter()
        self.sent, self.gas, self.entered = [], [], set()
        self.requester = self.account("requester")
        self.market = deploy(self._deployer(), rules).market
        self.calls = Contracts(chain.w3, self.market)
        self.registry = self.calls.leave(POOL).to
        self.court = self.read("Market", "court")
        self.register("requester")
        self.trainer = self.seated_trainer("trainer")
        self.outsider = self.account("outsider")
        self.verifiers = [self.verifier(f"verifier {number}") for number in range(seats)]

    def account(self, name):
        self.chain.open_account(keys_of(name))
        return keys_of(name).address

    def register(self, name):
        keys = keys_of(name)
        return self.send(keys.address, self.calls.register(keys.identity(b"network")))

    def peer(self, name):
        address = self.account(name)
        self.register(name)
        return address

    def verifier(self, name):
        address = self.peer(name)
        self.join(address)
        return address

    def seated_trainer(self, name):
        address = self.peer(name)
        self.send(address, self.calls.join(TRAINERS, self.rules.stake_wei + self.rules.entry_wei))
        return address

    def join(self, holder, pool=POOL):
        return self.send(holder, self.calls.join(pool, self.rules.stake_wei))

    def small_pool(self, holders):
        pool = keccak(b"small pool")
        for holder in holders:
            self.join(holder, pool)
        return pool

    def send(self, sender, call, **options):
        mined = self.chain.send(sender, call.to, call.data, call.value_wei, **options)
        self.sent.append((sender, call))
        self.gas.append((call.name, mined.gas))
        events = [decode_event(log) for log in mined.logs]
        for event in events:
            self._follow_money(event)
            if "task" in event.fields:
                task = apply(self.tasks.get(event.fields["task"]), event)
                self.tasks[task.id] = task
                self._hold_to_protocol(task, event)
        return events

    def raw_call(self, contract, name, *arguments):
        """A call that the binding has no use for."""
        return Call(name, getattr(self, contract.lower()), call_data(contract, name, *arguments))

    def read(self, contract, name, *arguments):
        call = self.raw_call(contract, name, *arguments)
        entry = next(entry for entry in load_artifact(contract).abi if entry.get("name") == name)
        answer = self.chain.w3.eth.call({"to": call.to, "data": call.data})
        (value,) = decode(get_abi_output_types(entry), answer)
        (output,) = entry["outputs"]
        if "components" in output:
            names = [component["name"] for component in output["components"]]
            return SimpleNamespace(**dict(zip(names, value, strict=True)))
        return to_checksum_address(value) if output["type"] == "address" else value

    def skip_to(self, time):
        """The next transaction gets exactly this time."""
        assert time > self.chain.head.time
        self.chain.mine(1, time - 1 - self.chain.head.time)

    def skip_past(self, time):
        """The latest block is later than this time."""
        self.skip_to(max(time, self.chain.head.time) + 2)

    def assert_solvent(self):
        open_tasks = [task for task in self.tasks.values() if task.phase != Phase.CLOSED]
        held = sum(map(_unpaid_wei, open_tasks))
        assert self.chain.balance(self.market) == held + self.owed.total()
        assert self.chain.balance(self.registry) == self.stakes.total()

    @contextmanager
    def rewound(self):
        """Everything done inside is undone afterwards."""
        records = ("tasks", "owed", "stakes", "sent", "gas", "entered")
        saved = {name: copy(getattr(self, name)) for name in records}
        try:
            with self.chain.anchor():
                yield self
        finally:
            vars(self).update(saved)

    def _deployer(self):
        def send(to, data, confirmations=0):
            mined = self.chain.send(self.requester, to, data)
            return {"contractAddress": mined.created, "blockNumber": mined.block, "blockHash": b""}

        return SimpleNamespace(
            address=self.requester, next_nonce=lambda: self.chain.nonce(self.requester), send=send
        )

    def _follow_money(self, event):
        fields = SimpleNamespace(**event.fields)
        match event.name:
            case "Paid":
                self.owed[fields.payee] += fields.amount_wei
            case "Withdrawn":
                assert fields.amount_wei == self.owed.pop(fields.payee, 0)
            case "Joined":
                self.stakes[fields.pool, fields.holder] += fields.paid_wei
            case "Entered":
                assert fields.account not in self.entered
                self.entered.add(fields.account)
            case "Unstaked":
                assert fields.amount_wei == self.stakes.pop((fields.pool, fields.holder), 0)
            case "Penalised":
                self.stakes[self.tasks[fields.task].terms.pool, fields.holder] -= fields.amount_wei

    def _hold_to_protocol(self, task, event):
        if event.name == "Closed":
            assert _unpaid_wei(task) == 0
            assert fault_in_settlement(task, self.rules) is None
        if event.name == "Decided" and event.fields["verdict"] != Verdict.UNDRAWN:
            check = task.checks[event.fields["group"]]
            assert check.verdict == majority(check.ballots, self.rules.group_size)
            median = median_ballot(check.ballots)
            assert event.fields["gain_ppm"] == (median.gain_ppm if median else 0)


@cache
def shared_network():
    """Use it `rewound`."""
    return Network(boa_chain())


def _unpaid_wei(task):
    deposited = sum(deposit.amount_wei for deposit in task.deposits)
    return deposited - sum(payment.amount_wei for payment in task.payments)
