"""A short sample of `make bench-roles`. It runs in processes of its own, as a replay does."""

import json
import subprocess
import sys

import pytest

from tests.chains import ROOT
from tests.simulation.runs import replay_hint

SEEDS = ["1", "v1/18"]
AT_EFFECTS = [
    "0/job/requester/after/post",
    "0/job/requester/before/receipt.json",
    "0/job/requester/full/KeptAttestation",
    "0/job/trainer/after/accept",
    "0/job/trainer/before/step-1",
    "0/job/trainer/full/step-1",
    "0/job/verifier-0/after/join",
    "0/job/verifier-0/after/commit_vote",
    "0/job/verifier-0/full/ShareVote",
    "0/windows/trainer-0/after/commit_window",
    "0/appeal/verifier-6/after/commit_finding",
    "v1/0/job/verifier-0/after/commit_vote",
    "v1/0/appeal/trainer/after/appeal",
]
FLAWS = [
    ("0/forgets-salt/verifier-0/after/commit_vote", "verifier-0 was judged unrevealed"),
    ("0/forgets-log/trainer/after/step-1", "trainer trained step 0 again"),
    ("0/forgets-job/requester/after/post", "a task is still open"),
    ("0/careless", "sent its reveal_vote twice"),
    ("0/careless", "trainer has -1 wei against the events"),
    ("0/careless", "trainer logged an error"),
    ("0/careless", "a receipt does not verify"),
]


def simulate(*cases):
    command = [sys.executable, "-m", "tests.simulation", *cases]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    runs = {run["case"]: run for run in map(json.loads, finished.stdout.splitlines())}
    assert list(runs) == list(cases), finished.stderr
    return runs, finished


@pytest.fixture(scope="module")
def sample():
    return simulate(*dict.fromkeys(case for case, _ in FLAWS), *AT_EFFECTS, *SEEDS)


@pytest.mark.parametrize("case", [*SEEDS, *AT_EFFECTS])
def test_the_roles_come_through(sample, case):
    run = sample[0][case]
    assert not run["faults_found"], replay_hint(case)
    assert run["struck"] and run["jobs"], replay_hint(case)


def test_the_seeds_meet_every_kind_of_bad_delivery(sample):
    for kind in ("lost", "late", "repeated", "reordered"):
        assert all(sample[0][seed]["links"][kind] for seed in SEEDS)


@pytest.mark.parametrize(("case", "fault"), FLAWS)
def test_a_flawed_role_is_caught(sample, case, fault):
    runs, finished = sample
    assert any(fault in found for found in runs[case]["faults_found"]), replay_hint(case)
    assert finished.returncode == 1
    assert replay_hint(case) in finished.stderr


def test_a_seed_gives_one_trace_in_any_process_and_another_seed_another(sample):
    seed, case = SEEDS[0], AT_EFFECTS[0]
    reseeded = "1" + case.removeprefix("0")
    again, _ = simulate(seed, reseeded)
    assert again[seed] == sample[0][seed]
    assert again[reseeded]["digest"] != sample[0][case]["digest"]
