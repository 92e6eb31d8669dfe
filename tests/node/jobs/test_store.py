import random

import pytest
from msgspec.structs import replace

from node.jobs.events import EventKind, JobEvent
from node.jobs.records import JobResult, JobState
from node.jobs.store import JobRow, JobStore
from node.store.database import Database
from tests.fuzz.records import make_record
from tests.node.jobs.samples import job_of
from tests.node.markets import add_task, state_with

JOB = job_of(add_task(state_with(), "me"))


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "state.sqlite")


@pytest.mark.parametrize("seed", range(5))
def test_every_stored_field_has_its_place_in_a_job(seed):
    row = make_record(random.Random(seed), JobRow)
    row = replace(row, **{["postings", "postings_v2"][seed % 2]: ()})  # A job has one version.
    assert JobRow.of(row.job()) == row


def test_finishing_a_job_keeps_a_change_made_while_it_was_measured(database):
    jobs = JobStore(database)
    jobs.add(JOB)
    jobs.update(JOB.id, state=JobState.CANCELLING, was_cancelled=True)
    jobs.finish(JOB.id, JobResult(gas_used=7))

    job = JobStore(database).find(JOB.id)
    assert (job.state, job.progress.was_cancelled) == (JobState.FINISHED, True)
    assert job.result.gas_used == 7


def test_an_event_is_written_once_even_across_a_restart(database):
    for text in ("first", "second"):
        JobStore(database).add_event(JOB.id, EventKind.POSTED.event(text))
    assert [event.text for event in JobStore(database).events(JOB.id)] == ["first"]


@pytest.mark.parametrize("kind", EventKind)
@pytest.mark.parametrize("prefix", ["", "12 "])
def test_an_event_stored_without_its_kind_gets_it_back(database, kind, prefix):
    event, jobs = kind.event("", 0, 1), JobStore(database)
    jobs.add_event(JOB.id, replace(event, key=prefix + event.key, kind=None))
    assert jobs.events(JOB.id)[0].kind == kind


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("0 Verdict on appeal 1", EventKind.VERDICT),
        ("waiting to post 0 0", EventKind.WAITING),
        ("3 no recheck", EventKind.NO_RECHECK),
        ("trouble not posted", EventKind.TROUBLE),
        ("silent chain 88", EventKind.SILENT_CHAIN),
    ],
)
def test_the_keys_of_version_1_give_their_kinds(key, kind):
    assert JobEvent(key, "").with_kind().kind == kind


def test_the_last_event_of_a_kind_need_not_be_the_last_of_all(database):
    jobs = JobStore(database)
    jobs.add_event(JOB.id, EventKind.NOT_POSTED.event("No funds."))
    jobs.add_event(JOB.id, EventKind.TROUBLE.event("The disk is full."))
    assert jobs.last_event(JOB.id, EventKind.NOT_POSTED).text == "No funds."
    assert jobs.last_event(JOB.id, EventKind.ABANDONED) is None
