"""What one person might try with several roles and seats at once, on version 2's real roles.

A coalition's members are "requester", "trainer", a share's number for its first seat, and "juror"
for the first juror of each dispute.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from protocol.money import COIN
from tests.adversaries import rigs

_FLOATS = ("--precision", "float32")
_BONUS_AT_STAKE = ("--bonus", "200%", "--target-gain", "90%")
_FORGES = {"training": "ReusedGradients"}


@dataclass(frozen=True)
class Strategy:
    """`work_skipped` lists those that save themselves some of their work, members or not."""

    members: tuple
    conduct: dict = field(default_factory=dict)
    work_skipped: tuple = ()
    flags: tuple = ()
    rig: Callable | None = None
    honest_rig: Callable | None = None  # Gives the honest job the same rows.
    tries: int = 1  # More, where a draw decides whether it is caught.


def _skipping(members, conduct, **others):
    return Strategy(members, conduct, members, **others)


STRATEGIES = {
    "assign at the trainer's whole balance": Strategy(
        ("requester",), {"assigns_at": 100 * COIN}, flags=("--budget", 900)
    ),
    "show nothing, with two seats of three": _skipping(
        ("trainer", 0, 1), {"silent_trainer": True, "seats": ["accept"] * 2}
    ),
    "keep the adapter, with every seat": _skipping(
        ("trainer", 0, 1, 2), {"keeps": ["ADAPTER"], "accomplice": True, "seat": "accept"}
    ),
    "take the adapter, then claim a refund": Strategy(
        ("requester", "juror"), {"claims": ["MISSING_EVIDENCE", "FORGERY"], "lying_jurors": 1}
    ),
    "fill the held-out rows with junk": Strategy(
        ("requester",), rig=rigs.junk_in_one_group, honest_rig=rigs.junk_rows
    ),
    "show the held-out rows late": Strategy(
        ("requester",),
        {"withhold": ["HELD_OUT_ROWS"], "shows_rows_later": True},
        flags=("--audit", "none"),
    ),
    "win the bonus by measuring nothing": Strategy(
        ("trainer", 0, 1),
        {"seats": ["unmeasured"] * 2, "accomplice": True},
        (0, 1),
        _BONUS_AT_STAKE,
    ),
    "give seats rows heavier than were priced": _skipping(
        ("requester", "trainer"),
        {},
        flags=("--steps", 3, "--batch-size", 32),
        rig=rigs.understated_rows,
    ),
    "set a huge fee": Strategy(("requester",), flags=("--budget", 50, *_FLOATS), rig=rigs.huge_fee),
    "leave a jury no time": _skipping(
        ("requester", "trainer"), _FORGES, flags=_FLOATS, rig=rigs.hurried_jury
    ),
    "forge steps": _skipping(("trainer",), _FORGES),
    "forge steps in floats": _skipping(("trainer",), _FORGES, flags=_FLOATS),
    "forge steps, with two seats and a juror": _skipping(
        ("trainer", 0, 1, "juror"),
        {"training": "FlippedBit", "seats": ["colludes"] * 2, "lying_jurors": 1},
    ),
    "swap the adapter": _skipping(("trainer",), {"training": "SwappedAdapter"}),
    "feign a divergence": _skipping(("trainer",), {"training": "FeignedDivergence"}),
    "accuse an honest trainer": Strategy(
        ("requester", 0, "juror"), {"seats": ["reject"], "lying_jurors": 1}, (0,)
    ),
    "accuse an honest seat": Strategy(("trainer", "juror"), {"accuses": True, "lying_jurors": 1}),
    "call a jury over files, and sit on it": Strategy((0, "juror"), {"seats": ["withheld"]}),
    "call a jury over rows, and sit on it": Strategy((0, "juror"), {"seats": ["no rows"]}),
    "inflate the gain": Strategy(
        ("trainer", 0), {"seats": ["inflates"], "accomplice": True}, flags=_BONUS_AT_STAKE
    ),
    "deflate the gain": Strategy(("requester", 0), {"seats": ["deflates"]}, flags=_BONUS_AT_STAKE),
    "claim more work than was done": Strategy((0,), {"seats": ["overclaims"]}),
    "pass a share unchecked": _skipping((0,), {"seats": ["accept"]}),
    "pass a share unchecked in floats": _skipping((0,), {"seats": ["accept"]}, flags=_FLOATS),
    "make up the held-out losses": _skipping((0,), {"seats": ["makes up losses"]}, tries=10),
    "judge a claim unchecked": Strategy(
        ("juror",), _FORGES | {"lazy_jurors": 1}, ("trainer", "juror")
    ),
    "abstain": _skipping((0,), {"seats": ["abstains"]}),
    "never reveal": Strategy((0,), {"seats": ["never reveals"]}),
}

# It harms nobody, since the training is honest, and no rule could tell it from a second check.
OWN_WORK = Strategy(("trainer", 0), {"seats": ["colludes"]}, (0,))
