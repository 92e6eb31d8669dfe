"""Small seeded markets, which must come out the same way round as the benchmarks."""

import pytest

from protocol.v1 import pay as pay_v1
from tests.benchmarks import identity, scheduling
from tests.benchmarks.simulation import attacks
from tests.benchmarks.simulation.estimates import mean_of, reduction
from tests.benchmarks.simulation.market import MAX_BONDED_ATTEMPTS, Market
from tests.benchmarks.simulation.policies import Peertune, Random, RoundRobin
from tests.benchmarks.simulation.trainers import Fault, Trainer, population
from tests.benchmarks.simulation.work import RULES, STEPS, work_of

SEED = 7


def run(policy, tasks):
    return Market(population(SEED, unreliable=0.5), SEED).run(policy(SEED), tasks)


def off_and_on(attack, tasks, key, **settings):
    return [attack(SEED, tasks, defended=each, **settings)[key] for each in (False, True)]


def test_reputation_loses_far_less_time_than_round_robin_and_completes_every_task():
    ours, theirs = run(Peertune, 300), run(RoundRobin, 300)
    assert sorted(hire.job for hire in ours.deliveries) == list(range(300))
    assert ours.failed_s < theirs.failed_s / 5


def test_a_seed_replays():
    assert scheduling.figures_of(run(Peertune, 40)) == scheduling.figures_of(run(Peertune, 40))


@pytest.mark.parametrize("fault", Fault)
def test_a_job_tries_each_trainer_once_takes_each_bond_and_gives_up(fault):
    trainers = [Trainer(f"t{at}", SEED, fails=1, fault=fault) for at in range(12)]
    report = Market(trainers, SEED).run(Random(SEED), 1)
    assert len({hire.trainer for hire in report.failures}) == MAX_BONDED_ATTEMPTS
    assert len(report.hires) == MAX_BONDED_ATTEMPTS
    all_terms = [work_of("requester", steps).terms for steps in STEPS]
    for hire in report.hires:
        bonds = [pay_v1.bond_wei(terms, RULES, hire.price_wei) for terms in all_terms]
        assert -hire.trainer.earned_wei in bonds
        assert (hire.seconds in [terms.train_s for terms in all_terms]) == (fault == Fault.HOLD)


def test_shared_attestations_spare_a_latecomer_failures():
    first = Market(population(SEED, unreliable=0.5), SEED)
    first.run(Peertune(SEED), 200)
    alone = scheduling.join_late(first, SEED, pulls=False)
    told = scheduling.join_late(first, SEED, pulls=True, anchors=["requester"])
    assert told["failed_attempts"] < alone["failed_attempts"] / 2


def test_resetters_win_little_and_lose_money():
    off, on = (attacks.resetting(SEED, 300, defended=each) for each in (False, True))
    assert on["task_share"] < off["task_share"] / 2
    assert on["profit"] < 0 < on["entry_fees"]


@pytest.mark.parametrize(
    ("attack", "settings"),
    [(attacks.many_names, {}), (attacks.ring, {}), (attacks.ring, {"insider": True})],
)
def test_many_names_and_rings_take_the_market_only_with_the_defences_off(attack, settings):
    off, on = off_and_on(attack, 150, "task_share", **settings)
    assert off > 0.2 > on


@pytest.mark.parametrize("lie", ["lapses", "speeds"])
def test_slander_starves_its_victims_only_with_the_defences_off(lie):
    off, on = off_and_on(attacks.slander, 60, "victims_share", lie=lie)
    assert off < 0.1 < on


def test_a_turncoat_is_dropped_sooner():
    off, on = off_and_on(attacks.turning, 400, "failed_attempts")
    assert 0 < on < off / 2


def test_an_honest_newcomer_gets_work():
    assert attacks.newcomer_wait(SEED, 1000, defended=True) is not None


def test_intervals_and_break_even_prices():
    low, high = mean_of([0, 1] * 50)["interval"]
    assert (low, high) == pytest.approx((0.4, 0.6), abs=0.011)
    assert reduction([1, 2, 3], [10, 20, 30]) == {"mean": 0.9, "interval": [0.9, 0.9]}
    assert identity.break_even_coins(2, 6) == round(3 * identity.tariff_price_coins(), 2)
    assert identity.break_even_coins(-2, 6) is None
