import pytest
from msgspec.structs import replace

from protocol.errors import PeerError
from protocol.fold import learning_rate
from protocol.ledger import Commitment
from protocol.open_recipe import as_trained
from protocol.task import Audit, AuditMode, Bounds
from tests.protocol.samples import SPEC

OPEN = replace(SPEC, bounds=Bounds(min_steps=2, min_rate_nano=1000, max_rate_nano=9000))


def declaring(steps, rate_nano, steps_done=None):
    done = steps if steps_done is None else steps_done
    return Commitment(bytes(32), bytes(32), done, steps, rate_nano)


def test_a_pinned_recipe_is_audited_as_it_is():
    assert as_trained(SPEC, declaring(0, 0, steps_done=20)) == SPEC


@pytest.mark.parametrize(("steps", "rate_nano"), [(20, 0), (0, 2_000_000)])
def test_a_pinned_recipe_allows_no_choice(steps, rate_nano):
    with pytest.raises(PeerError, match="pinned"):
        as_trained(SPEC, declaring(steps, rate_nano))


@pytest.mark.parametrize(("steps", "rate_nano"), [(2, 1000), (20, 9000)])
def test_the_bounds_themselves_may_be_chosen(steps, rate_nano):
    spec = as_trained(OPEN, declaring(steps, rate_nano))
    assert (spec.steps, spec.recipe.learning_rate, spec.bounds) == (steps, rate_nano / 1e9, None)


@pytest.mark.parametrize(
    ("choice", "named"),
    [
        (declaring(0, 0, steps_done=20), "0 steps"),
        (declaring(1, 1000), "1 steps"),
        (declaring(21, 1000), "21 steps"),
        (declaring(5, 1000, steps_done=6), "5 steps"),
        (declaring(5, 999), "learning rate"),
        (declaring(5, 9001), "learning rate"),
    ],
)
def test_one_past_a_bound_is_refused(choice, named):
    with pytest.raises(PeerError, match=named):
        as_trained(OPEN, choice)


def test_stopping_early_does_not_change_the_steps_before():
    early, whole = (as_trained(OPEN, declaring(steps, 5000)).recipe for steps in (8, 20))
    assert all(learning_rate(early, step) == learning_rate(whole, step) for step in range(8))


@pytest.mark.parametrize(
    ("audit", "steps", "checked"),
    [(SPEC.audit, 2, 2), (SPEC.audit, 9, 3), (Audit(AuditMode.FULL, 20, 2), 9, 9)],
)
def test_the_audit_shrinks_only_to_fit_the_steps(audit, steps, checked):
    assert as_trained(replace(OPEN, audit=audit), declaring(steps, 1000)).audit.steps == checked
