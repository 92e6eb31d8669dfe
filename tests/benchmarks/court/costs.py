"""The gas of whole tasks on the real contracts, and what fees and gas add to a bid."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from bootstrap.chain.folder import open_store
from protocol.market import estimate_job
from protocol.pay import Reward
from protocol.v2.log import window_count
from protocol.v2.rules import PRODUCTION_RULES
from tests.benchmarks.court.jobs import GAS_PRICE_WEI, MODELS, PRICING, SEATS, plan_for
from tests.contracts.in_process import InProcessChain
from tests.contracts.v2 import gas
from tests.contracts.v2.job import FORGERY, PASS, TRUE, Job
from tests.contracts.v2.network import RULES, NetworkV2


@contextmanager
def _network():
    rules = replace(RULES, margin=PRODUCTION_RULES.margin)
    with tempfile.TemporaryDirectory() as name, open_store(Path(name)) as store:
        yield NetworkV2(InProcessChain(Path(name), store), rules, SEATS)


def gas_used():
    with _network() as net:
        found = {
            "three_seats": gas.undisputed(net),
            "sixteen_seats": gas.undisputed(net, seats=16),
            "three_seats_five_windows": gas.undisputed(net, windows=5),
        }
        net.gas.clear()
        disputed = Job(net).train().vote(FORGERY, PASS).judge(TRUE).settle()
        found["three_seats_and_ten_jurors"] = gas.collected(net, disputed)
    tasks = {f"gas_{name}": used.total() - used["withdraw"] for name, used in found.items()}
    collected = {name: used.total() for name, used in found.items()}
    return tasks | {"gas_with_pay_collected": collected, "gas_by_call": found}


def fee_share():
    """Everyone's gas is added to the fees, although the flat fees are there to cover the seats'."""
    found = {}
    with _network() as net:
        for model in MODELS:
            plan = plan_for(model)
            estimate = estimate_job(plan, PRICING, Reward())
            sizes = [(spec.shares, window_count(spec)) for spec in plan.round_specs()]
            used = sum(gas.undisputed(net, seats=x, windows=y).total() for x, y in sizes)
            parts = {"fees": estimate.fees_wei, "gas": used * GAS_PRICE_WEI}
            found[f"fee_share_{model}"] = round(sum(parts.values()) / estimate.base_wei, 4)
            found[f"job_{model}"] = {
                "bid_wei": estimate.base_wei,
                "shares_and_windows": sizes,
                "gas": used,
            } | {f"{name}_share": round(wei / estimate.base_wei, 4) for name, wei in parts.items()}
    return found | {"gas_price_wei": GAS_PRICE_WEI}
