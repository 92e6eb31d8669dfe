"""Long and collaborative jobs, through the real roles and contracts. See `scenarios.py`."""

import pytest

from tests.simulation.runs import replay_hint
from tests.simulation.test_roles import simulate

SCENARIOS = ["long-changed", "long-cancelled", "long-stranded"]
SCENARIOS += ["shards-replaced", "shards-rejected", "shards-late", "shards-dead", "shards-cut-off"]
SCENARIOS += ["shards-half-in", "shards-withdrawn", "shards-unseated", "long-unseated"]
INTERRUPTED = ["0/long/requester/after/start_adapter", "0/shards/requester/before/SignedVotes"]
INTERRUPTED += ["0/shards/requester/full/round-1-shard-1.safetens"]


@pytest.fixture(scope="module")
def runs():
    return simulate(*(f"0/{name}" for name in SCENARIOS), *INTERRUPTED)[0]


def results_of(runs, scenario):
    assert not runs[f"0/{scenario}"]["faults_found"], replay_hint(f"0/{scenario}")
    return runs[f"0/{scenario}"]["results"]


def fates(result):
    return [
        [(shard["fate"], *(each["how"] for each in shard["failed"])) for shard in round_["shards"]]
        for round_ in result["rounds"]
    ]


USED = ("used",)


def test_a_job_whose_trainers_cheat_and_die_gives_the_bits_of_one_that_was_left_alone(runs):
    calm, troubled = results_of(runs, "long-changed")
    checkpoints = [[each["adapter"] for each in job["rounds"]] for job in (calm, troubled)]

    assert fates(calm) == [[USED]] * 3
    assert fates(troubled) == [[USED], [("used", "forged")], [("used", "stalled")]]
    assert checkpoints[0] == checkpoints[1]
    assert len(set(checkpoints[0])) == 3
    assert ["once rejected" in job["not_seen"][0] for job in (calm, troubled)] == [False, True]
    assert "one task alone" not in " ".join(calm["not_seen"])
    assert "9 of 9 steps were recomputed" in " ".join(troubled["checked"])


def test_cancelling_lets_the_task_in_training_finish_and_starts_no_more(runs):
    (job,) = results_of(runs, "long-cancelled")
    assert fates(job) == [[USED]] * 2
    assert (job["verdict"], job["complete"], job["steps_done"]) == ("accepted", False, 6)
    assert job["why_stopped"] == "it was cancelled"


def test_with_no_other_trainer_the_last_accepted_adapter_is_delivered(runs):
    (job,) = results_of(runs, "long-stranded")
    assert fates(job) == [[USED], [("rejected", "forged")]]
    assert (job["complete"], job["steps_done"]) == (False, 3)


@pytest.mark.parametrize(
    ("scenario", "first", "second"),
    [
        ("shards-replaced", ("used", "forged"), USED),
        ("shards-dead", ("used", "stalled"), USED),
        ("shards-rejected", ("rejected", "forged"), ("untrained",)),
    ],
)
def test_a_failing_shard_is_reassigned_or_left_out(runs, scenario, first, second):
    (job,) = results_of(runs, scenario)
    assert fates(job) == [[USED, first, USED], [USED, second, USED]]
    assert (job["complete"], job["merges_repeated"], job["audit"]["mode"]) == (True, 2, "full")


def test_a_round_goes_on_without_a_straggler_which_is_back_for_the_next(runs):
    (job,) = results_of(runs, "shards-late")
    assert fates(job) == [[("late",), USED, USED], [USED] * 3]


@pytest.mark.parametrize("scenario", ["shards-cut-off", "shards-half-in"])
def test_paid_adapters_and_their_votes_are_asked_for_until_they_come(runs, scenario):
    (job,) = results_of(runs, scenario)
    assert fates(job) == [[USED, USED]]
    assert job["votes_signed"] == job["votes_cast"] == 6


@pytest.mark.parametrize(
    ("scenario", "rounds"), [("long-unseated", [[USED]] * 3), ("shards-unseated", [[USED] * 2] * 2)]
)
def test_a_job_outlasts_a_restart_of_its_verifier_or_its_trainers(runs, scenario, rounds):
    (job,) = results_of(runs, scenario)
    assert fates(job) == rounds


def test_trainers_that_withdrew_for_want_of_rows_are_hired_again(runs):
    (job,) = results_of(runs, "shards-withdrawn")
    assert fates(job) == [[("used", "withdrew")] * 2, [USED] * 2]


def test_a_shard_stays_with_its_trainer(runs):
    (job,) = results_of(runs, "shards-replaced")
    first, second = ([shard["trainer"] for shard in each["shards"]] for each in job["rounds"])
    assert first == second


@pytest.mark.parametrize("case", INTERRUPTED)
def test_a_requester_that_is_interrupted_between_rounds_carries_on(runs, case):
    assert runs[case]["struck"]
    assert [job["complete"] for job in results_of(runs, case.removeprefix("0/"))] == [True]
