"""The comparisons fail on a loss or a change, and pass on an addition."""

import pytest

from tests.release.pins import (
    RELEASES,
    changed_inputs,
    changed_keys,
    changed_values,
    key_types,
    read_pin,
)

ANSWER = {"loss": 1.5, "steps": 3, "why": None, "votes": [{"signed": True}]}
FLAG = {"takes": "a value", "env": ["A"], "default": 2, "choices": [1, 2], "min": 1}


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"new": 1, "why": "because", "loss": 2}, []),
        ({"steps": 3.0}, [".steps was integer, and is number"]),
        ({"loss": None}, [".loss was number, and is null"]),
        ({"votes": [{"is_signed": True}]}, [".votes[].signed is gone"]),
    ],
)
def test_keys(change, faults):
    assert changed_keys(key_types(ANSWER), key_types(ANSWER | change)) == faults


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({"new": 1, "loss": 1.5 + 1e-15}, []),
        ({"steps": 4}, [".steps was 3, and is 4"]),
        ({"votes": []}, [".votes had 1 items, and has 0"]),
        ({"votes": [{}]}, [".votes[0].signed is gone"]),
    ],
)
def test_values(change, faults):
    assert changed_values(ANSWER, ANSWER | change) == faults


def test_an_input_may_widen_and_others_may_join_it():
    wider = FLAG | {"env": ["B", "A"], "choices": [1, 2, 3], "min": 0}
    added = {"--b": {"default": {}}, "--b.inner": {"required": True}}
    assert changed_inputs({"--a": FLAG}, {"--a": wider} | added) == []


@pytest.mark.parametrize(
    "today",
    [
        {},
        {"--a": FLAG, "--b": {"required": True}},
        *(
            {"--a": FLAG | change}
            for change in [
                *({"takes": "nothing"}, {"env": ["B"]}, {"default": 1}, {"default": None}),
                *({"choices": [2]}, {"min": 2}, {"max": 9}, {"required": True}),
            ]
        ),
    ],
)
def test_an_input_may_not_narrow(today):
    assert len(changed_inputs({"--a": FLAG}, today)) == 1


def test_a_field_that_defaulted_to_nothing_must_go_on_doing_so():
    assert changed_inputs({"a": {"default": None}}, {"a": {"default": 0}}) != []


def test_every_command_that_prints_json_has_its_keys_pinned():
    assert RELEASES
    for release in RELEASES:
        tours = (read_pin(release, name) for name in ("without_a_node", "on_the_devnet"))
        pinned = {step.partition(":")[0] for tour in tours for step in tour["answers"]} | {"demo"}
        commands = read_pin(release, "commands")
        with_json = {x.removeprefix("peertune ") for x in commands if "--json" in commands[x]}
        assert with_json <= pinned
