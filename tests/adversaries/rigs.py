"""Requesters whose cheating takes other code, and not only other conduct.

Each takes the network and a `MonkeyPatch`, and may give the network other examples.
"""

import json

from msgspec import structs

from node.data import stats
from node.jobs import attempts
from node.peer import task_inputs
from node.roles import trainer
from node.roles.v2 import trainer as trainer_v2
from node.worker.handlers import prepare
from protocol import rows
from protocol.money import COIN
from protocol.v2.pay import PricingV2
from tests.tiny import write_examples


def _change_terms(monkeypatch, **changes):
    standard = attempts.terms_of
    monkeypatch.setattr(
        attempts, "terms_of", lambda *given: structs.replace(standard(*given), **changes)
    )


def junk_rows(network, _monkeypatch):
    """A quarter of the rows share one prompt, and teach nothing."""
    network.examples = write_examples(network.folder / "junk.jsonl", 300)
    with network.examples.open("a") as file:
        junk = ({"prompt": "x", "completion": f"#{number}%"} for number in range(100))
        file.writelines(json.dumps(row) + "\n" for row in junk)


def junk_in_one_group(network, monkeypatch):
    junk_rows(network, monkeypatch)
    monkeypatch.setattr(stats, "largest_fair_group", max)


def understated_rows(network, monkeypatch):
    """Requester and trainer are one person, so neither holds the rows to the claimed size."""

    def understated(groups):
        data, bundle = rows.commit_rows(groups)
        return structs.replace(data, tokens=2 * data.rows), bundle

    def unweighed(tree, data, *proof):
        weighed(tree, structs.replace(data, tokens=data.rows * data.longest_row), *proof)

    weighed = rows.RowTree.__init__
    monkeypatch.setattr(prepare, "commit_rows", understated)
    monkeypatch.setattr(rows.RowTree, "__init__", unweighed)
    monkeypatch.setattr(task_inputs, "max_bundle_bytes", lambda _: 2**20)
    monkeypatch.setattr(trainer, "why_not_train", lambda *_, **__: None)
    monkeypatch.setattr(trainer_v2, "why_not_checked", lambda *_: None)
    network.examples = write_examples(network.folder / "understated.jsonl", 100)


def huge_fee(_network, monkeypatch):
    _change_terms(monkeypatch, share_fee_wei=5 * COIN)


def hurried_jury(network, monkeypatch):
    """Only colluders could vote in time. The requester and its trainer pass over that."""

    def for_seats_only(pricing, *terms):
        return None if pricing.base_fee_wei else fault(pricing, *terms)  # Only parties read gas.

    fault = PricingV2.fault_in_terms
    monkeypatch.setattr(PricingV2, "fault_in_terms", for_seats_only)
    _change_terms(monkeypatch, jury_s=network.rules.min_check_s)
