"""One seed of each attack on identity. Twenty honest trainers are there from the start."""

from protocol.money import COIN
from tests.benchmarks.simulation.attackers import Resetter, RingMember, Turncoat, frame, trade
from tests.benchmarks.simulation.market import Market
from tests.benchmarks.simulation.policies import Peertune, Undefended
from tests.benchmarks.simulation.trainers import UNDERCUT, Trainer, fault_of, population
from tests.benchmarks.simulation.work import RULES, TYPICAL_WORK_PER_S

SETTLING_TASKS = 100
RESETTERS = 5
SYBILS = 100
RING = 10
VICTIMS = 5
# Cheap and fast, so that it is hired often.
_FAVOURITE = {"price": 0.7, "speed": 2}


def _policy(seed, defended, anchors=()):
    return (Peertune if defended else Undefended)(seed, anchors=anchors)


def _entry_coins(defended):
    return RULES.entry_wei / COIN if defended else 0


def _cheats(kind, count, seed, **traits):
    """They undercut everyone, and fail in the usual mix of ways."""
    return [
        kind(f"cheat {at}", seed, fault=fault_of(at, seed), price=UNDERCUT, **traits)
        for at in range(count)
    ]


def _share(report, trainers, since=SETTLING_TASKS):
    """Of the tasks from `since` on, those that went to one of `trainers`, delivered or not."""
    won = {hire.job for hire in report.hires if hire.job >= since and hire.trainer in trainers}
    return len(won) / (report.jobs - since)


def resetting(seed, tasks, *, defended, fails=None, resets=True):
    """With no `fails`, each fails 50% to 100% of the time. A first name's fee is not counted."""
    cheats = _cheats(Resetter if resets else Trainer, RESETTERS, seed)
    for cheat in cheats:
        cheat.fails = fails or cheat.chance.uniform(0.5, 1)
    report = Market(population(seed) + cheats, seed).run(_policy(seed, defended), tasks)
    earned = sum(cheat.earned_wei for cheat in cheats) / COIN
    fees = _entry_coins(defended) * sum(cheat.resets for cheat in cheats) if resets else 0
    return {
        "task_share": _share(report, cheats),
        "earned": earned,
        "entry_fees": fees,
        "profit": earned - fees,
    }


def many_names(seed, tasks, *, defended, joins_at=SETTLING_TASKS):
    """One owner enters a hundred names that never deliver."""
    market, sybils = Market(population(seed), seed), _cheats(Trainer, SYBILS, seed, fails=1)

    def arrive(job):
        if job == joins_at:
            market.trainers += sybils

    report = market.run(_policy(seed, defended), tasks, before_job=arrive)
    earned = sum(sybil.earned_wei for sybil in sybils) / COIN
    return {
        "task_share": _share(report, sybils, joins_at),
        "completion": len(report.deliveries) / report.jobs,
        "profit": earned - SYBILS * _entry_coins(defended),
    }


def newcomer_wait(seed, most_tasks, *, defended, sybils=0):
    """Tasks until an honest trainer, typical in price and speed, is first hired. None if never."""
    market, newcomer = Market(population(seed), seed), Trainer("new", seed, price=1, speed=1)

    def arrive(job):
        if job == SETTLING_TASKS:
            market.trainers += [newcomer, *_cheats(Trainer, sybils, seed, fails=1)]

    report = market.run(
        _policy(seed, defended),
        SETTLING_TASKS + most_tasks,
        before_job=arrive,
        until=lambda: newcomer.delivered,
    )
    jobs = (hire.job for hire in report.hires if hire.trainer is newcomer)
    return next((max(job - SETTLING_TASKS, 0) + 1 for job in jobs), None)


def ring(seed, tasks, *, defended, praises=True, insider=False):
    """Ten names join and praise each other, or are praised by one that has earned real trust."""
    members, trusted = _cheats(RingMember, RING, seed), Trainer("insider", seed, **_FAVOURITE)
    market = Market(population(seed) + ([trusted] if insider else []), seed)
    for at, member in enumerate(members if praises else ()):
        member.patron = trusted if insider else members[at - 1]

    def arrive(job):
        if job == SETTLING_TASKS:
            market.trainers += members
            for member in members:
                member.praise(market)

    report = market.run(_policy(seed, defended), tasks, before_job=arrive)
    return {"task_share": _share(report, members), "failed_attempts": len(report.failures)}


def slander(seed, tasks, *, defended, lie=None):
    """The requester's only anchor runs down the fastest trainers, before its first task."""
    market, policy = Market(population(seed), seed), _policy(seed, defended, ["slanderer"])
    market.listeners.append(policy)
    victims = sorted(market.trainers, key=lambda trainer: trainer.work_per_s)[-VICTIMS:]
    for victim in victims:
        if lie == "lapses":
            frame(market, "slanderer", victim, 32)
        elif lie == "speeds":
            trade(market, "slanderer", victim, 32, TYPICAL_WORK_PER_S / 100)
    return {"victims_share": _share(market.run(policy, tasks), victims, 0)}


def turning(seed, tasks, *, defended):
    """A favourite delivers 50 tasks, and none after them."""
    turncoat = Turncoat("turncoat", seed, behaves_for=50, fault=fault_of(0, seed), **_FAVOURITE)
    Market([*population(seed), turncoat], seed).run(_policy(seed, defended), tasks)
    return {"failed_attempts": turncoat.failed}
