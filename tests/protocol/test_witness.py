import re

import numpy as np
import pytest
from msgspec.structs import replace

from contracts.build import SOURCES
from protocol.hashing import digest
from protocol.votes import Ballot, Reason, Verdict
from protocol.witness import (
    GAIN_TOLERANCE_PPM,
    PROJECTIONS,
    WITNESS_TOLERANCE,
    ExactWitness,
    Witness,
    agree,
    disputes,
    step_weight,
    witness_gap,
)

ALL_ZEROS = Witness(b"").packed()
both_precisions = pytest.mark.parametrize("half_precision", [False, True])


def gradients(seed, steps=3):
    chance = np.random.default_rng(seed)
    return [[chance.normal(size=(n, 16)).astype(np.float32) for n in (5, 9)] for _ in range(steps)]


def packed(steps, seed=0, weights=None):
    witness = Witness(digest("test seed", seed))
    for step, rows in enumerate(steps):
        witness.add(step, rows, weights[step] if weights else 1.0)
    return witness.packed()


def ballot(witness=ALL_ZEROS, gain_ppm=0):
    return Ballot(Verdict.ACCEPTED, Reason.PASSED, 0, 10**6, 10**6 - gain_ppm, witness)


def test_a_witness_follows_the_gradients_direction_and_not_their_size():
    steps = gradients(0)
    scaled = [[row * 2.0 ** (9 * at) for row in rows] for at, rows in enumerate(steps)]
    assert packed(scaled) == packed(steps)


def test_another_seed_or_a_skipped_step_or_row_gives_another_witness():
    steps = gradients(0)
    real = packed(steps)
    for other in (packed(steps, 1), packed(steps[:2]), packed([rows[:1] for rows in steps])):
        assert witness_gap(other, real) > WITNESS_TOLERANCE[True]


@pytest.mark.parametrize(("half_precision", "noise"), [(False, 1e-4), (True, 0.05)])
def test_honest_noise_leaves_witnesses_in_agreement(half_precision, noise):
    for seed in range(100):
        steps = gradients(seed)
        noisy = [
            [row + noise * error for row, error in zip(rows, errors, strict=True)]
            for rows, errors in zip(steps, gradients(1000 + seed), strict=True)
        ]
        assert agree(ballot(packed(steps, seed)), ballot(packed(noisy, seed)), half_precision)


def test_the_best_guess_almost_never_agrees_and_is_nearly_always_slashed():
    steps = gradients(0, steps=1)
    gaps = np.array([witness_gap(packed(steps, seed), ALL_ZEROS) for seed in range(5000)])
    assert (gaps <= WITNESS_TOLERANCE[False]).sum() == 0
    assert (gaps <= WITNESS_TOLERANCE[True]).mean() < 0.001
    assert (gaps > 2 * WITNESS_TOLERANCE[True]).mean() > 0.98


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_step_with_no_usable_gradient_adds_nothing(value):
    assert packed([[np.full((5, 16), value, np.float32)]]) == ALL_ZEROS


def test_a_step_fades_out_without_an_edge():
    strengths = (0, 1, 1.5, 2, 100, np.inf, np.nan)
    assert [step_weight(strength) for strength in strengths] == [1, 1, 0.5, 0, 0, 0, 0]

    steps = gradients(0)
    assert packed(steps, weights=[1, 0, 0]) == packed(steps[:1])
    assert witness_gap(packed(steps, weights=[1e-4, 0, 0]), ALL_ZEROS) <= 2


@both_precisions
@pytest.mark.parametrize("projection", range(PROJECTIONS))
def test_every_projection_must_be_within_the_tolerance(half_precision, projection):
    limit = WITNESS_TOLERANCE[half_precision]
    for gap in (limit, -limit, limit + 1, -limit - 1):
        other = ballot(ALL_ZEROS + (gap << 16 * projection))
        assert agree(ballot(), other, half_precision) == (abs(gap) == limit)


@both_precisions
def test_gains_must_be_within_the_tolerance_unless_one_is_unmeasured(half_precision):
    limit = GAIN_TOLERANCE_PPM[half_precision]
    assert agree(ballot(), ballot(gain_ppm=limit), half_precision)
    assert not agree(ballot(), ballot(gain_ppm=limit + 1), half_precision)
    assert agree(ballot(gain_ppm=500_000), replace(ballot(), loss_before=0), half_precision)


def test_a_check_disputes_ballots_unless_most_agree_with_it():
    own, guess = ballot(packed(gradients(0))), ballot()
    assert not disputes(own, [own, own, guess], half_precision=True)
    assert disputes(own, [own, guess], half_precision=True)


@both_precisions
def test_the_court_has_the_same_tolerances(half_precision):
    source = (SOURCES / "tally.vy").read_text()
    for name, ours in (("WITNESS", WITNESS_TOLERANCE), ("GAIN", GAIN_TOLERANCE_PPM)):
        pattern = rf"^{'HALF_' * half_precision}{name}_TOLERANCE: constant\(uint256\) = (\w+)"
        assert int(re.search(pattern, source, re.MULTILINE)[1]) == ours[half_precision]


def test_an_exact_witness_fits_a_ballot_and_any_change_puts_it_far_off():
    def exact(seed=b"seed", steps=((0, [b"a", b"b"]), (4, [b"c"]))):
        witness = ExactWitness(seed)
        for step, rows in steps:
            witness.add(step, rows)
        return witness.packed()

    others = [
        exact(seed=b"other"),
        exact(steps=[(0, [b"a", b"b"])]),
        exact(steps=[(0, [b"b", b"a"]), (4, [b"c"])]),
        exact(steps=[(0, [b"a", b"b"]), (5, [b"c"])]),
    ]
    assert exact() == 0x75DD9C4BA7B6603D30FD38DD  # Verifiers of every version must agree.
    assert max(others) < 2**96
    assert min(witness_gap(exact(), other) for other in others) > 2 * WITNESS_TOLERANCE[True]
