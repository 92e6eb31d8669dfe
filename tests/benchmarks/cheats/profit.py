"""A cheat's average profit against honest work, in bids, on the terms that suit it best.

Honest compute costs the whole bid, so every token skipped saves as much as it ever could. The
price is high enough for the bond to be at its least, one bid.
"""

from protocol import pay
from protocol.money import PPM
from protocol.rules import PRODUCTION_RULES, PRODUCTION_TARIFF
from protocol.v1 import pay as pay_v1

_REQUESTER = "0x" + "11" * 20


def profit_against_honest(spec, *, caught, compute, gain_ppm, honest_gain_ppm):
    """`caught` is the chance of losing pay and bond; `compute`, the share of the work done."""
    rules, tariff = PRODUCTION_RULES, PRODUCTION_TARIFF
    budget = pay_v1.estimate(spec, tariff, rules).budget_wei
    terms = pay_v1.fair_terms(spec, tariff, rules, _REQUESTER, budget, recheck=False)
    price = max(pay.bid_wei(spec, tariff, tariff.price_wei), pay_v1.fees_wei(terms, rules))
    bond = pay_v1.bond_wei(terms, rules, price) / price

    def paid(gain_ppm):
        return 1 + terms.bonus_ppm * pay.quality_ppm(terms, gain_ppm) / PPM**2

    cheating = (1 - caught) * paid(gain_ppm) - caught * bond - compute
    return round(cheating - (paid(honest_gain_ppm) - 1), 4)
