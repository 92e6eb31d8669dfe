"""Open recipes, in which the trainer picks the learning rate and the steps, within bounds."""

from msgspec.structs import replace

from protocol.errors import PeerError
from protocol.ledger import Commitment
from protocol.task import NANO, Spec


def pinned(spec: Spec, steps: int, rate_nano: int) -> Spec:
    """Return the spec with the trainer's choice filled in.

    The schedule still spans the most steps, so a trainer can choose when to stop as it goes.
    """
    recipe = replace(spec.recipe, learning_rate=rate_nano / NANO)
    audit = replace(spec.audit, steps=min(spec.audit.steps, steps))
    return replace(spec, recipe=recipe, steps=steps, audit=audit, bounds=None)


def as_trained(spec: Spec, commitment: Commitment) -> Spec:
    """Return the spec that the audit holds the trainer to, given the choice that it declared.

    Raises `PeerError` if that choice is not allowed.
    """
    steps, rate_nano, bounds = commitment.chosen_steps, commitment.chosen_rate_nano, spec.bounds
    if bounds is None:
        if steps or rate_nano:
            raise PeerError("the trainer declares a choice, but the recipe is pinned")
        return spec
    if not max(bounds.min_steps, commitment.steps_done) <= steps <= spec.steps:
        raise PeerError(f"the trainer's choice of {steps:,} steps is out of bounds")
    if not bounds.min_rate_nano <= rate_nano <= bounds.max_rate_nano:
        raise PeerError(f"the trainer's learning rate of {rate_nano / NANO:g} is out of bounds")
    return pinned(spec, steps, rate_nano)
