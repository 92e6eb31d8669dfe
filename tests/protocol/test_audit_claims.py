from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from protocol.audit_claims import what_was_checked, what_was_not_seen
from protocol.rules import DEVNET_RULES
from protocol.task import Audit, AuditMode, Precision
from tests.protocol.samples import SPEC, with_recipe

SAMPLE, FULL = Audit(AuditMode.SAMPLE, 3, 1), Audit(AuditMode.FULL, SPEC.steps, 1)


def claims(precision, audit):
    tasks = [(replace(with_recipe(precision=precision), audit=audit), SPEC.steps)]
    history = SimpleNamespace(audited=tasks, tasks=[], rounds=[])
    return " ".join(what_was_checked(tasks)), " ".join(what_was_not_seen(history, DEVNET_RULES))


@pytest.mark.parametrize("precision", Precision)
def test_only_a_float_audit_admits_a_tolerance(precision):
    checked, unseen = claims(precision, FULL)
    is_exact = precision == Precision.EXACT

    assert ("bit for bit" in checked, "may differ" in checked) == (is_exact, not is_exact)
    assert ("tolerance" in unseen) != is_exact


def test_an_exact_audit_admits_the_steps_that_it_did_not_sample():
    assert "steps that were not sampled" in claims(Precision.EXACT, SAMPLE)[1]
    assert "not sampled" not in claims(Precision.EXACT, FULL)[1]
