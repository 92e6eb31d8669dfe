"""Whether a job can be trained in exact arithmetic: by its model, its trainers and its verifiers.

Each `why_not` gives a clause for the quote, or None. It is published, so it names no path or peer.
"""

import random
from collections import Counter
from collections.abc import Collection
from fractions import Fraction

import trio

from node.net.interface import RefusedError
from node.peer.messenger import Messenger
from protocol.codec import TaggedRecord
from protocol.errors import PeertuneError
from protocol.messages import ExactReply, Willingness
from protocol.versions import AnyRules

INQUIRY_TIMEOUT_S = 10
_INQUIRY_TRY_S = 3
_SPARE_TRAINERS = 16  # How many are asked, beyond twice as many as the job needs.
# So a colluder's share of the exact pool is at most 1.5 times its share of the ordinary one.
MIN_SHARED_SEATS = Fraction(2, 3)


async def ask_trainers(
    messenger: Messenger, trainers: Collection[str], inquiry: TaggedRecord, needed: int
) -> Counter[Willingness]:
    """Ask a random sample of the trainers, and count their answers. The silent are left out."""
    asked = random.sample(sorted(trainers), min(len(trainers), 2 * needed + _SPARE_TRAINERS))
    answers = Counter[Willingness]()

    async def ask(trainer: str) -> None:
        answer = await _willingness(messenger, trainer, inquiry)
        answers[answer] += 1
        willing = answers[Willingness.WILLING]
        if willing >= needed and 2 * willing >= len(asked) - answers[Willingness.UNWILLING]:
            nursery.cancel_scope.cancel()  # The other answers cannot change the choice.

    with trio.move_on_after(INQUIRY_TIMEOUT_S):
        async with trio.open_nursery() as nursery:
            for trainer in asked:
                nursery.start_soon(ask, trainer)
    return answers


async def _willingness(messenger: Messenger, trainer: str, inquiry: TaggedRecord) -> Willingness:
    """Ask one trainer, until it answers."""
    timeout_s = _INQUIRY_TRY_S
    while True:
        with trio.move_on_after(timeout_s):
            try:
                return (await messenger.ask(trainer, inquiry, ExactReply)).willingness
            except RefusedError:  # As a node of the first release does, which has no such service.
                return Willingness.NOT_IN_EXACT
            except PeertuneError:
                await trio.sleep(1)
                continue
        timeout_s *= 2


def why_not_trainers(answers: Counter[Willingness], needed: int, *, by_default: bool) -> str | None:
    """Say why too few trainers would train the job in exact.

    By default it must also keep half of its trainers, or a few would have every job to themselves.
    """
    willing, others = answers[Willingness.WILLING], answers[Willingness.NOT_IN_EXACT]
    if not willing and not others and answers[Willingness.UNWILLING]:
        return (
            "no trainer that answered would take the job in any precision (each lacks the model "
            "or the bond, or wants a higher price or a smaller task)"
        )
    if not willing:
        return "no trainer offers to train the job in exact arithmetic"
    if willing < needed:
        return f"the job needs {needed} trainers, and exact arithmetic is offered by {willing}"
    if by_default and willing < others:
        return f"exact arithmetic is offered by only {willing} of {willing + others} trainers asked"
    return None


def why_not_verifiers(exact: set[str], rules: AnyRules) -> str | None:
    """Say why the exact pool cannot check a task."""
    if len(exact) < rules.min_seats:
        return (
            f"too few verifiers of the model have proved exact arithmetic: {len(exact)}, and a "
            f"task needs {rules.min_seats}"
        )
    return None


def why_weaker(exact: set[str], ordinary: set[str], rules: AnyRules) -> str | None:
    """Say why the exact pool is easier to take over than the model's ordinary pool.

    Seats in the exact pool alone do not count as shared, so buying them cannot attract jobs.
    """
    if len(ordinary) < rules.min_seats:
        return None  # It could not check the job at all.
    if (shared := len(exact & ordinary)) < MIN_SHARED_SEATS * len(ordinary):
        return f"only {shared} of the model's {len(ordinary)} verifiers check exact arithmetic"
    if len(exact) < min(len(ordinary), rules.dispute_seats):
        return (
            f"only {len(exact)} of the model's {len(ordinary)} verifiers check exact arithmetic, "
            "which leaves too few for an appeal or a jury"
        )
    return None
