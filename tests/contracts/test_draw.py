"""Who is drawn, and from which randomness."""

import random
from collections import Counter
from itertools import permutations

import pytest
from eth_abi import decode, encode
from eth_utils import keccak, to_checksum_address

from contracts.binding import call_data
from protocol.v1.deadlines import DeadlineCall, due_calls
from protocol.votes import Verdict
from tests.contracts.evm import block_hash
from tests.contracts.job import Job
from tests.contracts.network import ON_BOTH_EVMS, POOL, RULES, refused


def draw_from(net, pool, number, wanted, excluded=(), frozen_block=None):
    """Ask the Registry as the Court would, which spares a whole task for each draw."""
    frozen_block = frozen_block or net.chain.head.block
    seed = keccak(number.to_bytes(32))
    data = call_data("Registry", "draw", pool, frozen_block, seed, wanted, excluded)
    answer = net.chain.w3.eth.call({"from": net.court, "to": net.registry, "data": data})
    return tuple(map(to_checksum_address, decode(["address[]"], answer)[0]))


def test_every_ordered_group_is_equally_likely(net):
    pool = net.small_pool(net.verifiers[:6])
    excluded, eligible = net.verifiers[1:3], [net.verifiers[0], *net.verifiers[3:6]]
    counts = Counter(draw_from(net, pool, number, 3, excluded) for number in range(720))
    assert set(counts) == set(permutations(eligible, 3))
    chi_square = sum((count - 30) ** 2 / 30 for count in counts.values())
    assert chi_square < 49.7  # The 99.9th percentile, with 23 degrees of freedom.


@ON_BOTH_EVMS
def test_the_last_eligible_seats_are_found_among_the_most_exclusions(net):
    for number in range(10):
        drawn = draw_from(net, POOL, number, 4, net.verifiers[:12])
        assert sorted(drawn) == sorted(net.verifiers[12:])


def test_a_draw_sees_the_pool_as_it_stood_at_any_earlier_block(net):
    choose = random.Random(0).choice
    pool, seated, history = net.small_pool([]), set(), {}
    for _ in range(40):
        holder = choose(net.verifiers[:4])
        top_up_wei = RULES.stake_wei - net.stakes[pool, holder]
        call = net.calls.leave(pool) if holder in seated else net.calls.join(pool, top_up_wei)
        (event,) = net.send(holder, call, mine=choose([True, False]))
        seated ^= {holder}
        history[event.block] = sorted(seated)
    for block, expected in history.items():
        assert sorted(draw_from(net, pool, block, 4, frozen_block=block)) == expected


@ON_BOTH_EVMS
def test_the_parties_are_never_drawn(net):
    pool = net.small_pool([net.requester, net.trainer, *net.verifiers[:2]])
    assert sorted(Job(net, pool=pool).train().draw().holders) == sorted(net.verifiers[:2])


@ON_BOTH_EVMS
def test_no_holder_sits_twice_in_a_check_that_uses_every_seat(net):
    job = Job(net).train().vote().vote().appeal(net.trainer).vote().vote()
    assert sorted(job.holders) == sorted(net.verifiers)
    assert job.finish().judgements == " ".join(["absent"] * 14)


def test_joining_and_leaving_after_the_freeze_changes_nothing(net):
    job = Job(net).train()
    with net.rewound():
        undisturbed = job.draw().holders
    for holder in (*undisturbed, *[h for h in net.verifiers if h not in undisturbed][:3]):
        net.send(holder, net.calls.leave(POOL))
    for number in range(4):
        net.verifier(f"latecomer {number}")
    assert job.draw().holders == undisturbed


def test_the_seed_comes_from_the_block_after_the_commit(net):
    job = Job(net).assign().accept().commit(mine=False)
    for _ in range(2):
        assert due_calls(job.task, net.chain.head) == []
        with refused("seed not ready"):
            net.send(net.outsider, net.calls.draw(job.terms, 0))
        net.chain.mine()
    assert due_calls(job.task, net.chain.head) == [(DeadlineCall.DRAW, 0)]
    entropy = block_hash(job.check.frozen_block + 1)
    expected = keccak(encode(["bytes32", "bytes32", "uint256"], [entropy, job.id, 0]))
    assert job.draw().check.seed == expected


@ON_BOTH_EVMS
def test_replacements_and_appeals_keep_the_seed_that_picked_the_sample(net):
    job = Job(net).train().vote()
    seed = job.check.seed
    job.vote().appeal(net.trainer).draw()
    assert job.check.seed == seed != job.check.appeal_seed


@ON_BOTH_EVMS
def test_there_is_one_draw(net):
    job = Job(net).train().draw()
    with refused("no draw is due"):
        job.draw()
    with refused("no draw is due"):
        net.send(net.outsider, net.calls.draw(job.terms, 1))


@ON_BOTH_EVMS
@pytest.mark.parametrize("limit", ["time", "blocks"])
def test_a_draw_that_is_left_too_long_is_never_made_again(net, limit):
    job = Job(net).train()
    if limit == "time":
        assert job.check.deadline == net.chain.head.time + RULES.draw_s
        net.skip_to(job.check.deadline)
    else:
        net.chain.mine(256)
    assert due_calls(job.task, net.chain.head) == [(DeadlineCall.DRAW, 0)]
    with refused("not yet"):
        job.advance_check()
    with net.rewound():
        job.draw()

    net.chain.mine()
    assert (DeadlineCall.DRAW, 0) not in due_calls(job.task, net.chain.head)
    with refused("too late"):
        job.draw()
    assert job.advance_check().check.verdict == Verdict.UNDRAWN
    with refused("not open to appeal"):
        job.appeal(job.trainer)
