"""Jobs of 1,000 steps, as a requester plans them under the production rules."""

from msgspec.structs import replace

from node.jobs.request import JobRequest
from node.jobs.shares import plan_shares
from protocol.sampling import default_audit_steps
from protocol.v2.pay import PricingV2
from protocol.v2.rules import PRODUCTION_RULES, PRODUCTION_TARIFF
from tests.protocol.samples import EXACT, with_recipe

SEATS, STEPS = 200, 1000
GAS_PRICE_WEI = 10**7  # 0.01 gwei.
PRICING = PricingV2(PRODUCTION_RULES, PRODUCTION_TARIFF, GAS_PRICE_WEI)
# The parameters of SmolLM2-135M and of Llama-2-7B, and of their adapters at rank 16.
MODELS = {"135m": (134_515_008, 4_884_480), "7b": (6_738_415_616, 39_976_960)}
_ROWS, _MEAN_TOKENS, _LONGEST_ROW = 3000, 183, 512  # Like GSM8K's.


def plan_for(model):
    whole = replace(
        with_recipe(EXACT, total_steps=STEPS, batch_size=8, rank=16),
        model_parameters=MODELS[model][0],
        adapter_parameters=MODELS[model][1],
        data=replace(EXACT.data, rows=_ROWS, tokens=_ROWS * _MEAN_TOKENS, longest_row=_LONGEST_ROW),
        steps=STEPS,
        audit=replace(EXACT.audit, steps=default_audit_steps(STEPS)),
    )
    return plan_shares(JobRequest("", "", steps=STEPS), whole, PRICING, SEATS)
