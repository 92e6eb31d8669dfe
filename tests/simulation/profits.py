"""Plays a strategy on a simulated network, and says who gained what against honest play."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import pytest

from protocol.ledger import Purpose
from protocol.v2.votes import ClaimKind, JuryOutcome
from protocol.votes import Verdict
from tests.adversaries.strategies import Strategy
from tests.simulation.chain import BASE_FEE_WEI
from tests.simulation.devnet import simulated_devnet

_JUROR_GAS = 85_000


@dataclass(frozen=True)
class Played:
    task: object
    net_wei: dict  # By address, before gas.
    gas_wei: dict

    def address_of(self, member):
        check = self.task.check
        if member in ("requester", "trainer"):
            return self.task.terms.requester if member == "requester" else self.task.trainer
        former = (seat.holder for seat in check.former_seats if seat.share == member)
        return next(former, check.shares[member].holder)

    def addresses_of(self, member):
        if member == "juror":
            return {dispute.jurors[0].holder for dispute in self.task.check.disputes}
        return {self.address_of(member)}

    def after_gas_wei(self, address):
        return self.net_wei[address] - self.gas_wei[address]

    @property
    def is_accepted(self):
        return self.task.outcome == Verdict.ACCEPTED


@dataclass(frozen=True)
class Result:
    outcome: str
    profit_wei: int
    honest_loss_wei: int  # Of the honest party that lost most, gas aside.
    jurors_gas_wei: int  # What an honest party repaid to jurors that found its files.


def _play(dispatcher, examples, strategy, seed):
    with (
        simulated_devnet(dispatcher, examples, seed=seed) as network,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        if strategy.rig:
            strategy.rig(network, monkeypatch)
        network.wait_for_verifiers()
        before = network.accounts()
        job = network.outcome(network.submit(*strategy.flags, **strategy.conduct))
        after = network.accounts()
        gas_wei = {x: after[x][1] - before[x][1] for x in before}
        net_wei = {x: after[x][0] - before[x][0] + gas_wei[x] for x in before}
        return Played(network.task(job), net_wei, gas_wei)


@cache
def _honest(dispatcher, examples, flags, rig, seed):
    return _play(dispatcher, examples, Strategy((), flags=flags, rig=rig), seed)


def result_of(dispatcher, examples, strategy, seed=0):
    """Saved work counts as worth all of its pay, and an adapter as worth what it honestly costs."""
    played = _play(dispatcher, examples, strategy, seed)
    honest = _honest(dispatcher, examples, strategy.flags, strategy.honest_rig, seed)
    coalition = set().union(*map(played.addresses_of, strategy.members))
    profit_wei = sum(map(played.after_gas_wei, coalition))
    for member in set(strategy.members) - {"juror", *strategy.work_skipped}:
        if member != "requester" or played.is_accepted:
            profit_wei -= honest.after_gas_wei(honest.address_of(member))

    # A juror that also holds a share has checked that one honestly.
    others = set().union(*(played.addresses_of(x) for x in strategy.members if x != "juror"))
    fees = (x for x in played.task.payments if x.purpose == Purpose.FEE)
    profit_wei -= sum(x.amount_wei for x in fees if x.payee in coalition - others)

    cheats = coalition.union(*map(played.addresses_of, strategy.work_skipped))
    due_wei = dict.fromkeys(played.net_wei.keys() - cheats, 0)
    was_trained = "trainer" not in strategy.work_skipped and played.task.commitment is not None
    for party in ("requester", "trainer"):
        is_due = was_trained and (party == "trainer" or played.is_accepted)
        if is_due and played.address_of(party) in due_wei:
            due_wei[played.address_of(party)] = honest.net_wei[honest.address_of(party)]
    repaid_wei = _repaid_to_jurors_wei(played.task, due_wei)
    losses = (due - played.net_wei[x] - repaid_wei[x] for x, due in due_wei.items())
    return Result(
        played.task.outcome.name.lower(), profit_wei, max(0, *losses), sum(repaid_wei.values())
    )


def _repaid_to_jurors_wei(task, honest_parties):
    repaid = Counter()
    for dispute in task.check.disputes if task.check else ():
        holder = task.terms.requester if dispute.kind == ClaimKind.MISSING_ROWS else task.trainer
        is_false_alarm = dispute.kind.is_download and dispute.outcome == JuryOutcome.DISMISSED
        if is_false_alarm and holder in honest_parties:
            repaid[holder] += dispute.votes[1] * _JUROR_GAS * BASE_FEE_WEI
    return repaid
