"""What a quote takes over from earlier jobs, and what it leaves for those that are running."""

import shutil
from types import SimpleNamespace

import pytest

from node.jobs.records import JobState
from node.peer.capacity import SPARE_DISK_BYTES
from protocol.errors import UserError
from tests.node.results.samples import Requesting, giving
from tests.tiny import write_examples


@pytest.fixture
def node(tmp_path, llama):
    return Requesting(tmp_path / "home", llama)


def test_a_job_from_its_own_result_keeps_the_split_and_goes_on_in_the_order(node, examples):
    first, result = node.collect(node.quote(examples, seed=None, batch_size=3))
    second = node.quote(examples, seed=None, batch_size=2, start_adapter=str(result))
    _, result = node.collect(second)
    third = node.quote(examples, seed=None, start_adapter=str(result))

    assert second.spec.origin.task == third.spec.origin.task == first.postings[0].task
    assert [job.spec.skipped_rows for job in (first, second, third)] == [0, 30, 50]
    assert "from the row where it stopped" in second.quote.notes[-1]


def test_another_homes_receipt_has_no_say_in_the_order(node, examples, llama, tmp_path):
    other = Requesting(tmp_path / "other", llama)
    _, result = other.collect(other.quote(examples, seed=7, rank=2))
    node.collect(node.quote(examples, seed=7))
    spec = node.quote(examples, seed=None, start_adapter=str(result)).spec

    assert (spec.origin, spec.skipped_rows) == (None, 0)


def test_other_rows_or_another_seed_begin_anew(node, examples, tmp_path):
    _, result = node.collect(node.quote(examples))
    other_rows = write_examples(tmp_path / "other.jsonl", 40, seed=9)

    for data, seed in ((other_rows, None), (examples, 1)):
        spec = node.quote(data, seed=seed, start_adapter=str(result)).spec
        assert (spec.origin, spec.skipped_rows) == (None, 0)


def test_the_seed_that_a_job_drew_repeats_it(node, examples):
    first, second = (node.quote(examples, seed=None).spec for _ in range(2))

    assert first.data != second.data
    assert node.quote(examples, seed=first.recipe.seed).spec.data == first.data


def test_money_that_a_running_job_has_yet_to_post_is_not_offered_twice(node, examples):
    job = node.quote(examples, rounds=2)
    node.chain.balance_wei = giving(job.quote.budget_wei * 3 // 2)
    node.quote(examples, rounds=2)
    node.role.jobs.update(job.id, state=JobState.RUNNING)

    with pytest.raises(UserError, match="that its running jobs still need"):
        node.quote(examples, rounds=2)
    node.role.jobs.update(job.id, state=JobState.CANCELLING)
    assert node.quote(examples, rounds=2).quote.budget_wei == job.quote.budget_wei


def test_a_job_whose_checkpoints_would_fill_the_disk_is_refused(node, examples, monkeypatch):
    free = SPARE_DISK_BYTES + 5 * 4 * node.quote(examples).spec.adapter_parameters
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))

    assert node.quote(examples, rounds=5).plan.rounds == 5
    with pytest.raises(UserError, match="The job's adapters need"):
        node.quote(examples, rounds=6)
