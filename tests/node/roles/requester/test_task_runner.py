from types import SimpleNamespace

import pytest

from node.jobs.records import JobState
from node.peer.blob_store import KEEP_S, BlobStore
from node.roles.requester import task_runner
from protocol.errors import PeerError
from protocol.job_plan import JobPlan, Round
from protocol.ledger import Commitment
from tests.node.fakes import HandChain
from tests.node.jobs.samples import job_of
from tests.node.markets import add_task, state_with
from tests.node.peer.test_blob_store import Holders
from tests.protocol.samples import SEED, SPEC

TASK = add_task(state_with(), "me", "first", commitment=Commitment(SEED, SEED, 1))


@pytest.mark.parametrize(
    ("held_mib", "tries"),
    [([0, 0], 2), ([0, 1, 2, 2, 3, 3, 3], 7), ([0.1, 0.2], 2), ([5, 0, 5], 3)],
)
async def test_an_adapter_is_asked_for_while_more_of_it_comes(
    held_mib, tries, tmp_path, monkeypatch
):
    chain, asked = HandChain(), []
    blob_store = BlobStore(tmp_path, chain, Holders(), "me")
    messenger = SimpleNamespace(on_message=lambda *_: None)
    runner = task_runner.TaskRunner(chain, messenger, blob_store, None, None, None)
    blob_store.folder(TASK.id).mkdir()

    async def run_out_of_time(want, *_):
        draft = blob_store.path(want).with_suffix(".from-first.00.part")
        draft.write_bytes(bytes(int(held_mib[len(asked)] * 2**20)))
        asked.append(want)
        raise PeerError("no answer in time")

    monkeypatch.setattr(runner._inputs, "adapter", run_out_of_time)
    with pytest.raises(PeerError):
        await runner._download_while_it_advances(SPEC, TASK)
    assert len(asked) == tries


@pytest.mark.parametrize(
    ("round_", "state", "has_another", "age_s", "can"),
    [
        (0, JobState.RUNNING, True, 0, True),
        (0, JobState.RUNNING, False, 0, False),
        (1, JobState.RUNNING, True, KEEP_S, False),
        (1, JobState.RUNNING, True, KEEP_S + 1, True),
        (1, JobState.CANCELLING, False, 0, True),
        (0, JobState.CANCELLING, False, 0, False),
    ],
)
def test_when_a_paid_adapter_may_be_left_behind(round_, state, has_another, age_s, can):
    rounds = (Round((SEED,), SEED),) * round_
    job = job_of(TASK, plan=JobPlan(SPEC, 2, 2), rounds=rounds, state=state)
    now = TASK.closed_at + age_s
    assert task_runner.can_spare(job, TASK, now, round_has_another=has_another) == can
