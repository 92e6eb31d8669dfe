"""Identities, seats, stakes, and the rules that a deployment refuses."""

import pytest
from msgspec.structs import replace

from contracts.binding import deployment_data
from protocol.identity import Identity
from protocol.rules import MAX_PHASE_S, TRAINERS
from tests.contracts.ballots import ACCEPT, FORGED
from tests.contracts.job import Job
from tests.contracts.network import (
    ENTRY,
    NOBODY,
    ON_BOTH_EVMS,
    POOL,
    RULES,
    STAKE,
    Network,
    refused,
)


@ON_BOTH_EVMS
@pytest.mark.parametrize(
    ("contract", "field", "limit", "beyond", "reason"),
    [
        ("Registry", "unbond_s", RULES.draw_s + 1, RULES.draw_s, "unbonding too short"),
        ("Registry", "stake_wei", 1, 0, "no stake"),
        ("Market", "accept_s", 1, 0, "bad times"),
        ("Market", "accept_s", MAX_PHASE_S, MAX_PHASE_S + 1, "bad times"),
        ("Market", "open_s", MAX_PHASE_S, MAX_PHASE_S + 1, "bad times"),
        ("Court", "group_size", 1, 0, "bad group size"),
        ("Court", "group_size", 3, 4, "bad group size"),
        ("Court", "appeal_size", 4, 5, "bad appeal size"),
    ],
)
def test_a_networks_rules_are_bounded(net, contract, field, limit, beyond, reason):
    def deploy_with(value):
        data = deployment_data(contract, replace(RULES, **{field: value}), net.market, net.market)
        net.chain.send(net.outsider, None, data)

    deploy_with(limit)
    with refused(reason):
        deploy_with(beyond)


@ON_BOTH_EVMS
def test_a_registration_carries_its_proof_and_is_for_good(net):
    (event,) = net.register("outsider")
    identity = Identity(*(event.fields[name] for name in ("account", "peer_key", "proof")))
    assert identity.is_proven(b"network")
    assert net.read("Registry", "peer_key", net.outsider) == identity.peer_key
    with refused("already registered"):
        net.register("outsider")


def test_the_empty_key_cannot_be_registered(net):
    with refused("empty key"):
        net.send(net.outsider, net.calls.register(Identity(net.outsider, bytes(32), b"")))


def test_a_seat_needs_a_registration(net):
    with refused("not registered"):
        net.join(net.outsider)


@pytest.mark.parametrize("error_wei", [-1, 1])
def test_a_seat_costs_exactly_the_stake(net, error_wei):
    with refused("wrong stake"):
        net.send(net.trainer, net.calls.join(POOL, STAKE + error_wei))


@pytest.mark.parametrize("error_wei", [-ENTRY, -1, 1])
def test_a_first_seat_among_the_trainers_costs_exactly_the_stake_and_the_entry_fee(net, error_wei):
    with refused("wrong stake"):  # A verifier's seat does not count as an entry.
        net.send(net.verifiers[0], net.calls.join(TRAINERS, STAKE + ENTRY + error_wei))


@ON_BOTH_EVMS
def test_the_entry_fee_is_burned(net):
    account, expected = net.peer("newcomer"), net.chain.balance(NOBODY) + ENTRY
    joined, entered = net.send(account, net.calls.join(TRAINERS, STAKE + ENTRY))
    assert entered.fields == {"account": account, "fee_wei": ENTRY}
    assert joined.fields["paid_wei"] == net.calls.stake_wei(TRAINERS, account) == STAKE
    assert net.chain.balance(NOBODY) == expected


def test_the_entry_fee_is_paid_once_even_after_unstaking(net):
    (left,) = net.send(net.trainer, net.calls.leave(TRAINERS))
    net.skip_to(left.fields["free_at"])
    net.send(net.trainer, net.calls.unstake(TRAINERS))
    with refused("wrong stake"):
        net.send(net.trainer, net.calls.join(TRAINERS, STAKE + ENTRY))
    assert [event.name for event in net.join(net.trainer, TRAINERS)] == ["Joined"]


def test_a_network_may_charge_no_entry_fee(net):
    free = Network(net.chain, replace(RULES, entry_wei=0), seats=0)
    assert free.read("Registry", "is_trainer", free.trainer)


def test_a_holder_has_one_seat_in_a_pool(net):
    with refused("already seated"):
        net.send(net.verifiers[0], net.calls.join(POOL, 0))


def test_only_a_seated_holder_leaves(net):
    with refused("not seated"):
        net.send(net.trainer, net.calls.leave(POOL))


@ON_BOTH_EVMS
@pytest.mark.parametrize("pool", [POOL, TRAINERS], ids=["verifier", "trainer"])
def test_a_stake_comes_back_once_after_leaving_and_unbonding(net, pool):
    holder = net.trainer if pool == TRAINERS else net.verifiers[0]
    unstake = net.calls.unstake(pool)
    with refused("still seated"):
        net.send(holder, unstake)
    (left,) = net.send(holder, net.calls.leave(pool))
    assert left.fields["free_at"] == net.chain.head.time + RULES.unbond_s
    net.skip_to(left.fields["free_at"] - 1)
    with refused("still unbonding"):
        net.send(holder, unstake)

    net.chain.mine()
    expected = net.chain.balance(holder) + STAKE
    net.send(holder, unstake)
    assert net.chain.balance(holder) == expected
    with refused("no stake"):
        net.send(holder, unstake)


def test_a_stake_is_held_until_every_task_that_drew_it_settles(net):
    pool, holder = net.small_pool(net.verifiers[:3]), net.verifiers[0]
    jobs = [Job(net, pool=pool).train().vote(ACCEPT, ACCEPT, ACCEPT) for _ in range(2)]
    (left,) = net.send(holder, net.calls.leave(pool))
    net.skip_to(left.fields["free_at"])
    for job in jobs:
        with refused("on an open task"):
            net.send(holder, net.calls.unstake(pool))
        job.advance()
    net.send(holder, net.calls.unstake(pool))


def test_leaving_and_rejoining_does_not_shed_a_duty(net):
    job = Job(net).train().draw()
    holder = job.holders[0]
    for call in (net.calls.leave(POOL), net.calls.join(POOL, 0), net.calls.leave(POOL)):
        net.send(holder, call)
    net.skip_past(net.chain.head.time + RULES.unbond_s)
    with refused("on an open task"):
        net.send(holder, net.calls.unstake(POOL))


@ON_BOTH_EVMS
def test_a_penalty_costs_the_seat_until_the_stake_is_topped_up(net):
    job = Job(net).train().vote(ACCEPT, ACCEPT, None).finish()
    assert net.read("Registry", "pool_size", POOL) == len(net.verifiers) - 1
    net.send(job.holders[2], net.calls.join(POOL, STAKE // 10))
    assert net.read("Registry", "pool_size", POOL) == len(net.verifiers)


def test_a_stake_that_is_already_gone_does_not_block_a_second_settlement(net):
    pool, liar = net.small_pool(net.verifiers[:3]), net.verifiers[0]
    jobs = [Job(net, pool=pool).train().draw() for _ in range(2)]
    for job in jobs:
        ballots = [FORGED if holder == liar else ACCEPT for holder in job.holders]
        for move in (job.commit_vote, job.reveal):
            for seat, ballot in enumerate(ballots):
                move(seat, ballot)
    assert [job.finish().profit(liar) for job in jobs] == [-STAKE, 0]
