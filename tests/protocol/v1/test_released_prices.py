"""Released nodes refuse terms below their own sums, so these must stay as 122ce77 gave them."""

import json
from dataclasses import astuple
from itertools import product
from pathlib import Path

from msgspec import structs

from protocol import rules
from protocol.task import Audit, AuditMode
from protocol.v1 import pay
from tests.protocol.samples import SPEC, with_recipe

PRESETS = {
    "devnet": (rules.DEVNET_TARIFF, rules.DEVNET_RULES),
    "production": (rules.PRODUCTION_TARIFF, rules.PRODUCTION_RULES),
}
AUDITS = {"none": (0, 1), "sample": (30, 1), "full": (1000, 8)}


def prices():
    found = {}
    for preset, mode, parameters in product(PRESETS, AUDITS, (10**8, 7 * 10**9)):
        tariff, its_rules = PRESETS[preset]
        spec = structs.replace(
            with_recipe(SPEC, total_steps=1000),
            steps=1000,
            model_parameters=parameters,
            audit=Audit(AuditMode(mode), *AUDITS[mode]),
        )
        terms = pay.fair_terms(spec, tariff, its_rules, "", 0, recheck=True)
        found[f"{preset} {mode} {parameters}"] = [
            spec.hash.hex()[:16],
            *(x for x in structs.astuple(terms) if isinstance(x, int)),
            *astuple(pay.estimate(spec, tariff, its_rules))[:3],
            *(each(terms, its_rules, 10**16) for each in (pay.bond_wei, pay.most_wei)),
        ]
    return found


def test_specs_terms_estimates_and_bonds_are_the_released_ones():
    assert prices() == json.loads(Path(__file__).with_name("released_prices.json").read_text())
