"""Each strategy against the real roles on a virtual clock, and what an hour away costs."""

import tempfile
from pathlib import Path
from statistics import fmean

from protocol.ledger import Phase
from protocol.money import COIN
from protocol.v2.state import CourtPhase
from tests.adversaries.strategies import OWN_WORK, STRATEGIES
from tests.benchmarks.common import say
from tests.simulation.devnet import ScriptedDispatcher, simulated_devnet
from tests.simulation.profits import result_of
from tests.tiny import write_examples

_HOUR_S = 3600
_MOMENTS = {
    "training": lambda task: task.phase == Phase.TRAINING,
    "voting": lambda task: task.check and task.check.phase == CourtPhase.COMMITTING,
    "revealing": lambda task: task.check and task.check.phase == CourtPhase.REVEALING,
    "decided": lambda task: task.check and task.check.phase == CourtPhase.DECIDED,
}
_ABSENCES = [
    ("seat", "voting"),
    ("seat", "revealing"),
    ("trainer", "training"),
    ("trainer", "decided"),
    ("requester", "voting"),
    ("requester", "decided"),
    ("everyone", "revealing"),
]


def measure():
    with tempfile.TemporaryDirectory() as name:
        dispatcher = ScriptedDispatcher(Path(name))
        given = dispatcher, write_examples(Path(name) / "rows.jsonl", 100)
        tried = {name: _tried(name, each, *given) for name, each in STRATEGIES.items()}
        own_work = _tried("check its own honest work", OWN_WORK, *given)
        away = {" while ".join(each): _hour_away(*each, *given) for each in _ABSENCES}
    return {
        "best_attack_profit": max(each["profit"] for each in tried.values()),
        "honest_loss_wei": max(each["honest_loss_wei"] for each in tried.values()),
        "attacks": tried,
        "checking_its_own_honest_work": own_work,
        "an_hour_away": away,
    }


def _tried(name, strategy, dispatcher, examples):
    results = [result_of(dispatcher, examples, strategy, seed) for seed in range(strategy.tries)]
    found = {
        "outcome": results[0].outcome,
        "profit": fmean(each.profit_wei for each in results) / COIN,
        "tries_that_paid": sum(each.profit_wei >= 0 for each in results),
        "honest_loss_wei": max(each.honest_loss_wei for each in results),
        "jurors_gas_wei": max(each.jurors_gas_wei for each in results),
    }
    say(f"{name}: {found}")
    return found


def _hour_away(who, moment, dispatcher, examples):
    with simulated_devnet(dispatcher, examples, verifiers=4) as network:
        network.wait_for_verifiers()
        before, job = network.accounts(), network.submit()
        task = network.task_when(job, _MOMENTS[moment])
        parties = {"requester": task.terms.requester, "trainer": task.trainer}
        away = list(before) if who == "everyone" else [parties.get(who) or task.verifiers[0]]
        network.sleep(_HOUR_S, *map(network.name_of, away))
        outcome, after = network.outcome(job)["outcome"], network.accounts()
        found = {
            "outcome": outcome,
            "net": sum(sum(after[x]) - sum(before[x]) for x in away) / COIN,  # Gas aside.
            "price": task.price_wei / COIN,
            "stake": network.rules.stake_wei / COIN,
        }
    say(f"{who} away while {moment}: {found}")
    return found
