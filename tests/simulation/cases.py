"""What a run is made of: its machines, its links and its faults, all from a short name.

7                            random faults, by seed 7
7/job                        one job and no faults; the other setups are in `SETUPS`
7/job/trainer/before/12      the same, with a kill before the trainer's twelfth effect
7/job/trainer/after/commit   a kill after its first effect of that name
7/job/trainer/full/12        its disk is full for a while from then; see `AT_AN_EFFECT`
v1/7/job                     any of these on version 1 of the market
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from node.runtime.services import RoleClasses
from protocol import rules as rules_v1
from protocol.rules import DEVNET_TARIFF
from protocol.v2.rules import DEVNET_RULES
from tests.simulation import flawed, scenarios
from tests.simulation.chain import BASE_FEE_WEI
from tests.simulation.network import LinkFaults
from tests.simulation.process import chance_of

# Well inside the shortest deadlines: 45 s to appeal, 60 s to accept or answer, 90 s to reveal.
SHORT_OUTAGE_S = 20
LONG_OUTAGE_S = 400
_RECOVERY_S = 30
_FAULTS_UNTIL_S = 150
FAULTS = ("kill", "disk full", "partition", "endpoint down")
AT_AN_EFFECT = {
    "before": ("kill", "before"),
    "after": ("kill", "after"),
    "full": ("disk full", "before"),
    "cut": ("partition", "before"),
    "down": ("endpoint down", "before"),
}


@dataclass(frozen=True)
class NodePlan:
    """One node of a case: its roles, its endpoint's faults and what its user does."""

    name: str
    jobs: int = 0
    trainer: bool = False
    verifier: bool = False
    exact: bool = True
    has_faulty_kernels: bool = False  # Then no exact back end passes its test.
    classes: RoleClasses = field(default_factory=RoleClasses)
    lag_blocks: int = 0
    lost_replies: float = 0.0
    scenario: Callable | None = None  # What its user does, in place of submitting plain jobs.


@dataclass(frozen=True)
class Fault:
    """A fault to inject, at a time or at one of a machine's effects."""

    kind: str
    machines: tuple[str, ...]
    lasts_s: float
    at_s: float | None = None
    at_effect: tuple[str, str] | None = None  # Before or after, and a number or a name.


@dataclass(frozen=True)
class Case:
    """Everything that decides a run."""

    name: str
    seed: int
    plans: tuple[NodePlan, ...]
    link_faults: LinkFaults = field(default_factory=LinkFaults)
    most_wait_blocks: int = 0
    faults: tuple[Fault, ...] = ()
    rules: object = DEVNET_RULES
    tariff: object = DEVNET_TARIFF
    base_fee_wei: int = BASE_FEE_WEI


def _one_job(verifiers=3, **classes):
    classes = RoleClasses(**classes)
    return (
        NodePlan("requester", jobs=1, classes=classes),
        NodePlan("trainer", trainer=True, classes=classes),
        *(NodePlan(f"verifier-{n}", verifier=True, classes=classes) for n in range(verifiers)),
    )


def _with_scenario(scenario, trainers, jobs=1):
    return (
        NodePlan("requester", jobs=jobs, scenario=scenario),
        *(NodePlan(f"trainer-{n}", trainer=True) for n in range(trainers)),
        *(NodePlan(f"verifier-{n}", verifier=True) for n in range(3)),
    )


SETUPS = {
    "long": _with_scenario(scenarios.long_job, 1),
    "long-changed": _with_scenario(scenarios.long_job_twice, 3, jobs=2),
    "long-cancelled": _with_scenario(scenarios.cancelled_long_job, 1),
    "long-stranded": _with_scenario(scenarios.long_job_whose_only_trainer_cheats, 1),
    "long-unseated": _with_scenario(scenarios.long_job_whose_pool_runs_short, 1),
    "shards": _with_scenario(scenarios.sharded_job, 2),
    "shards-replaced": _with_scenario(scenarios.sharded_job_with_a_cheat, 4),
    "shards-rejected": _with_scenario(scenarios.sharded_job_with_a_cheat, 3),
    "shards-cut-off": _with_scenario(scenarios.sharded_job_whose_requester_is_cut_off, 2),
    "shards-half-in": _with_scenario(
        scenarios.sharded_job_whose_requester_is_cut_off_with_one_adapter, 2
    ),
    "shards-withdrawn": _with_scenario(scenarios.sharded_job_whose_rows_do_not_come, 2),
    "shards-unseated": _with_scenario(scenarios.sharded_job_whose_trainers_restart, 2),
    "shards-late": _with_scenario(scenarios.sharded_job_with_a_straggler, 3),
    "shards-dead": _with_scenario(scenarios.sharded_job_with_a_death, 4),
    "job": _one_job(),
    "windows": _with_scenario(scenarios.job_in_windows, 1),
    "appeal": _one_job(7, **flawed.LIARS),
    "forgets-salt": _one_job(verifier_v2=flawed.ForgetfulVerifier),
    "forgets-log": _one_job(trainer_v2=flawed.ForgetfulTrainer),
    "careless": _one_job(
        requester=flawed.CorruptingRequester,
        trainer_v2=flawed.LeakingTrainer,
        verifier_v2=flawed.ImpatientVerifier,
    ),
    "forgets-job": _one_job(requester=flawed.ForgetfulRequester),
}


def parse_case(name):
    if name.startswith("v1/"):
        return replace(parse_case(name[3:]), name=name, rules=rules_v1.DEVNET_RULES)
    seed, *rest = name.split("/")
    if not rest:
        return _random_case(int(seed))
    case = Case(name, int(seed), SETUPS[rest[0]])
    if len(rest) == 1:
        return case
    _, machine, how, effect = rest
    if how not in AT_AN_EFFECT or machine not in (plan.name for plan in case.plans):
        raise ValueError(f"{name} names no case. See tests/simulation/cases.py.")
    kind, moment = AT_AN_EFFECT[how]
    lasts_s = SHORT_OUTAGE_S / 2 if kind == "kill" else SHORT_OUTAGE_S
    fault = Fault(kind, (machine,), lasts_s, at_effect=(moment, effect))
    return replace(case, faults=(fault,))


def _random_case(seed):
    chance = chance_of(seed, "case")
    has_liars = chance.random() < 0.2
    classes = RoleClasses(**flawed.LIARS) if has_liars else RoleClasses()
    plans = [NodePlan("requester", jobs=1 if has_liars else chance.randint(1, 2))]
    for number in range(chance.randint(1, 2)):
        plans.append(NodePlan(f"trainer-{number}", trainer=True, verifier=chance.random() < 0.3))
    plans += [
        NodePlan(f"verifier-{number}", verifier=True)
        for number in range(7 if has_liars else chance.randint(3, 4))
    ]
    plans = [
        replace(plan, classes=classes, lag_blocks=chance.choice((0, 0, 1, 3)), lost_replies=0.1)
        for plan in plans
    ]
    link_faults = LinkFaults(
        loss=chance.choice((0.02, 0.1, 0.2)), repeats=0.05, late=0.1, most_delay_s=0.3
    )
    # With liars about, an honest majority depends on nobody being away for long.
    has_long = not has_liars and chance.random() < 0.25
    faults = _random_faults(chance, [plan.name for plan in plans], has_long)
    return Case(str(seed), seed, tuple(plans), link_faults, chance.choice((0, 2, 6)), faults)


def _random_faults(chance, names, has_long):
    """A machine has time to recover between two, or they would add up to one long outage."""
    faults, free_at = [], dict.fromkeys(names, 0.0)
    times = sorted(chance.uniform(0, _FAULTS_UNTIL_S) for _ in range(2 * len(names)))
    long_from = chance.uniform(20, 90) if has_long else None
    for at_s in times:
        kind = chance.choices(FAULTS, (4, 2, 1, 1))[0]
        free = [name for name in names if free_at[name] <= at_s]
        # Most of what can go wrong is in the two parties.
        free.sort(key=lambda name: chance.random() * (3 if name.startswith("verifier") else 1))
        machines = tuple(free[: chance.randint(1, 3) if kind == "partition" else 1])
        lasts_s = chance.uniform(1, SHORT_OUTAGE_S)
        if long_from is not None and at_s >= long_from and machines:
            long_from, machines = None, machines[:1]
            lasts_s = chance.uniform(3 * SHORT_OUTAGE_S, LONG_OUTAGE_S)
        if machines:
            faults.append(Fault(kind, machines, lasts_s, at_s))
            free_at |= dict.fromkeys(machines, at_s + lasts_s + _RECOVERY_S)
    return tuple(faults)
