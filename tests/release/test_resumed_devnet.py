"""Today's code resumes each release's devnet, and answers as the release did."""

import pytest

from tests.chains import ROOT
from tests.release.devnet import Peertune, reserved_folder, set_clock_back, unpack
from tests.release.pins import changed_answers, changed_values, read_pin
from tests.release.tour import Tour

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("release/test_resumed_devnet")]


@pytest.fixture(scope="module")
def tour(release):
    with reserved_folder() as folder:
        unpack(release, folder)
        set_clock_back()
        return Tour(Peertune(ROOT, folder), read_pin(release, "release")).on_the_devnet()


@pytest.fixture(scope="module")
def released(release):
    return read_pin(release, "on_the_devnet")


def test_old_jobs_events_uploads_and_balances_are_unchanged(released, tour):
    assert changed_values(released["values"], tour.values) == []


def test_commands_and_routes_answer_with_their_released_status_and_keys(released, tour):
    assert changed_answers(released, tour.notes()) == []


def test_protocols_topics_requests_and_metrics_keep_their_names(released, tour):
    lost = [
        f"{of}: {x}" for of, xs in released["names"].items() for x in xs if x not in tour.names[of]
    ]
    assert lost == []


def test_the_stopped_job_finishes_in_its_first_attempt(tour):
    job, checked = tour.last["download: stopped"], tour.last["verify: stopped"]
    assert (job["verdict"], job["steps_done"]) == ("accepted", job["steps"])
    assert (job["task"], job["attempts"]) == (tour.facts["stopped_task"], [])
    assert checked["valid"] and checked["checked_on_chain"]


def test_a_new_job_runs(tour):
    job, checked = tour.last["submit"], tour.last["verify: a new job"]
    assert job["verdict"] == "accepted" and job["loss_after"] < job["loss_before"]
    assert checked["valid"] and checked["checked_on_chain"]
