"""Each decoder gives a value that holds, or its own error in words fit to show. Nothing else."""

from collections import Counter

import pytest

from tests.fuzz.cases import Case, FuzzError, Target, run_case
from tests.fuzz.damage import damage_bytes
from tests.fuzz.targets import OTHER_TARGETS, TARGETS

SEED = 0


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_damaged_input_is_read_well_or_refused_well(target):
    outcomes = sum((run_case(target, SEED, n) for n in range(target.default_cases)), Counter())
    assert outcomes["refused"]


def test_records_are_found_in_every_package_that_has_them():
    assert {target.name for target in TARGETS} >= {
        "msgpack:protocol.task.Spec",
        "msgpack:node.net.wire.ResponseHeader",
        "json:bootstrap.network_file.NetworkFile",
    }


@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.name)
def test_a_case_replays_with_the_same_inputs(target):
    def inputs():
        given = []

        def cases(chance, folder):
            for case in target.cases(chance, folder):
                given.extend(repr(case.damage(chance, case.valid)) for _ in range(5))
            yield Case(b"", damage_bytes, bytes, ())

        run_case(Target(target.name, cases, 1), SEED, 0)
        return given

    assert inputs() == inputs()


def raising(error, *, only_if_damaged=True):
    def read(data):
        if data != b"valid" or not only_if_damaged:
            raise error
        return data

    return read


@pytest.mark.parametrize(
    "read",
    [
        raising(KeyError("another type")),
        raising(ValueError("\x1b[2J")),
        raising(ValueError("long" * 1000)),
        raising(ValueError("refuses everything"), only_if_damaged=False),
        lambda data: b"valid",
    ],
)
def test_a_faulty_decoder_fails_and_says_how_to_replay(read):
    def cases(chance, folder):
        yield Case(b"valid", damage_bytes, read, ValueError, lambda data, value: data == value)

    with pytest.raises(FuzzError, match="make fuzz SEED=5 ARGS='--target faulty --case 3'"):
        run_case(Target("faulty", cases, 1), 5, 3)
