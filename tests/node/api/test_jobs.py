import math
from pathlib import Path

import openai
import pytest
import trio

from node.common.data_errors import DataFileError
from node.jobs.events import JobEvent
from node.jobs.records import Evaluation, JobState
from protocol import pay
from protocol.errors import LocalError, UserError
from protocol.ledger import Phase
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE, RECEIPT_FILE, contribution_file
from protocol.votes import Verdict
from tests.node.api.served import IGNORE_DEPRECATION, ROWS, until
from tests.protocol.samples import SPEC

pytestmark = IGNORE_DEPRECATION

RESULT = {"README.md": b"card", RECEIPT_FILE: b"{}", CONFIG_FILE: b"[]", ADAPTER_FILE: b"\x00\xff"}
RESULT[contribution_file(0, 1)] = b"a shard's"
CHOSEN = {"n_epochs": 3, "batch_size": 2, "learning_rate_multiplier": 2.5}


async def test_a_job_goes_through_each_status_to_its_files(api):
    api.requester.may_quote = trio.Event()
    job = await api.create(suffix="pirate", metadata={"team": "a"})
    assert (job.status, job.result_files, job.finished_at) == ("validating_files", [], None)
    api.requester.may_quote.set()
    name = (await api.when(job, "queued")).peertune_job
    api.requester.post(name, Phase.TRAINING)
    assert (await api.jobs.retrieve(job.id)).status == "running"
    api.requester.settle(name, files=RESULT)
    done = await api.when(job, "succeeded")
    assert done.fine_tuned_model == f"ft:m:peertune:pirate:{name}"
    assert (done.trained_tokens, done.error) == (pay.training_tokens(SPEC), None)
    assert (done.metadata, done.seed) == ({"team": "a"}, api.requester.asked[0].seed)
    assert done.finished_at >= done.created_at

    files = [await api.files.retrieve(each) for each in done.result_files]
    assert [file.filename for file in files] == [
        ADAPTER_FILE,
        CONFIG_FILE,
        "README.md",
        contribution_file(0, 1),
        RECEIPT_FILE,
    ]
    assert {file.filename: (await api.files.content(file.id)).content for file in files} == RESULT
    listed = [file.id async for file in api.files.list(purpose="fine-tune-results", limit=3)]
    assert sorted(listed) == sorted(done.result_files)
    with pytest.raises(openai.BadRequestError, match="paid for"):
        await api.files.delete(files[0].id)
    with pytest.raises(openai.NotFoundError):
        await api.files.content(files[0].id.replace(ADAPTER_FILE, "../../../api.token"))


@pytest.mark.parametrize(
    "params",
    [
        {"hyperparameters": CHOSEN},
        {"method": {"type": "supervised", "supervised": {"hyperparameters": CHOSEN}}},
    ],
)
async def test_the_parameters_reach_the_request(api, params):
    held_out = await api.upload(b"other", "valid.csv")
    extra = {"peertune": {"rank": 4, "skip_bad_rows": True}}
    job = await api.started(validation_file=held_out.id, seed=0, extra_body=extra, **params)
    [asked] = api.requester.asked
    assert (asked.model, asked.epochs, asked.batch_size, asked.seed) == ("m", 3, 2, 0)
    assert (asked.learning_rate, asked.rank, asked.skip_bad_rows) == (pytest.approx(5e-4), 4, True)
    assert await trio.Path(asked.data_file).read_bytes() == ROWS
    assert await trio.Path(asked.eval_file).read_bytes() == b"other"
    assert (
        job.hyperparameters.to_dict() == job.method.supervised.hyperparameters.to_dict() == CHOSEN
    )
    assert job.validation_file == held_out.id


async def test_auto_is_the_command_lines_default(api):
    job = await api.started(hyperparameters=dict.fromkeys(CHOSEN, "auto"), integrations=[])
    resolved = {"n_epochs": 1, "batch_size": 8, "learning_rate_multiplier": 1}
    assert job.hyperparameters.to_dict() == resolved
    await api.started(extra_body={"peertune": {"precision": "float32"}})
    assert [request.precision for request in api.requester.asked] == ["auto", "float32"]


async def test_bad_parameters_are_refused_by_name(api):
    file_id = (await api.upload()).id
    clash = {"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 1}}}
    steps = {"peertune": {"steps": 2}}
    for params, param, cause in [
        ({"method": {"type": "dpo", "dpo": {}}}, "method.type", '"dpo" is not supported'),
        ({"method": {"type": "reinforcement"}}, "method.type", '"reinforcement" is not'),
        ({"method": {"type": "\x1b" * 999}}, "method.type", f'"{"?" * 200}" is not'),
        ({"integrations": [{"type": "wandb"}]}, "integrations", "not supported"),
        ({"hyperparameters": {"n_epochs": 0}}, "hyperparameters.n_epochs", ">= 1"),
        ({"hyperparameters": {"beta": 1}}, "hyperparameters.beta", "unknown field"),
        ({"hyperparameters": CHOSEN, "method": clash}, "hyperparameters.n_epochs", "different"),
        ({"hyperparameters": CHOSEN, "extra_body": steps}, "peertune.steps", "not both"),
        ({"seed": -1}, "seed", ">= 0"),
        ({"suffix": "x" * 65}, "suffix", "<= 64"),
        ({"metadata": {str(at): "" for at in range(17)}}, "metadata", "<= 16"),
        ({"training_file": "/etc/hostname"}, "training_file", "uploaded file"),
        ({"validation_file": ""}, "validation_file", "uploaded file"),
        ({"extra_body": {"peertune": {"data_file": "x"}}}, "peertune.data_file", "cannot be set"),
        ({"extra_body": {"peertune": {"rank": 0}}}, "peertune.rank", ">= 1"),
    ]:
        with pytest.raises(openai.BadRequestError) as raised:
            await api.create(**{"training_file": file_id} | params)
        assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
        assert cause in raised.value.body["message"]
    assert (await api.jobs.list()).data == []


async def test_a_bad_body_is_refused(api):
    start = b'{"model": "m", "training_file": '
    for body, status in [
        (b"", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 10_000, 400),
        (start + b'"\\ud800"}', 400),
        (b'{"method": {"type": "\\ud800"}}', 400),
        (start + b'"x", "hyperparameters": {"learning_rate_multiplier": NaN}}', 400),
        (b" " * 70_000, 413),
    ]:
        reply = await api.http.post("/v1/fine_tuning/jobs", headers=api.auth, content=body)
        assert (reply.status_code, reply.headers["x-should-retry"]) == (status, "false")
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_the_limit_on_a_body_is_met_exactly_with_or_without_its_length(api, is_chunked):
    async def error_for(size):
        async def chunks():
            yield b" " * size

        content = chunks() if is_chunked else b" " * size
        reply = await api.http.post("/v1/fine_tuning/jobs", headers=api.auth, content=content)
        return reply.status_code, reply.json()["error"]["message"]

    assert (await error_for(65_536))[0] == 400
    assert await error_for(65_537) == (413, "The request is over 65,536 bytes.")


async def test_a_quote_that_fails_says_why_and_spends_nothing(api):
    def bad_row(file):
        return DataFileError(f"{file} line 2: bad.", Path(file))

    validation_file = (await api.upload(name="valid.csv")).id
    for failure, code, param, message in [
        (
            lambda request: bad_row(request.data_file),
            "invalid_training_file",
            "training_file",
            "train.jsonl line 2: bad.",
        ),
        (
            lambda request: bad_row(request.eval_file),
            "invalid_validation_file",
            "validation_file",
            "valid.csv line 2: bad.",
        ),
        (
            lambda request: LocalError(f"No disk for {request.data_file}."),
            "server_error",
            None,
            "No disk",
        ),
        (lambda _: UserError("Too few verifiers."), "invalid_job", None, "Too few verifiers."),
        (lambda _: LocalError("No memory."), "server_error", None, "No memory."),
        (lambda _: KeyError("secret"), "server_error", None, "The node failed unexpectedly"),
    ]:
        api.requester.failure = failure
        job = await api.when(await api.create(validation_file=validation_file), "failed")
        assert (job.error.code, job.error.param) == (code, param)
        assert job.error.message.startswith(message)
        last = (await api.jobs.list_events(job.id)).data[0]
        assert (last.level, last.message) == ("error", job.error.message)
    assert api.requester.paid_for() == []


async def test_a_job_with_no_adapter_has_failed(api):
    forged, unposted = await api.started(), await api.started()
    api.requester.settle(forged.peertune_job, Verdict.FORGED, files={RECEIPT_FILE: b"{}"})
    job = await api.when(forged, "failed")
    assert (job.error.code, job.result_files, job.fine_tuned_model) == ("task_rejected", [], None)
    assert Verdict.FORGED.meaning in job.error.message
    api.requester._abandon(api.requester.jobs.find(unposted.peertune_job), "No funds.")
    assert (await api.when(unposted, "failed")).error.message == "No funds."


async def test_a_job_that_ran_out_of_attempts_failed_and_one_cancelled_elsewhere_did_not(api):
    given_up, cancelled = await api.started(), await api.started()
    api.requester.settle(given_up.peertune_job, Verdict.CANCELLED, attempts=1)
    assert "1 attempt" in (await api.when(given_up, "failed")).error.message
    api.requester.settle(cancelled.peertune_job, Verdict.CANCELLED)
    assert (await api.when(cancelled, "cancelled", "failed")).status == "cancelled"


async def test_jobs_are_paged_newest_first_and_filtered_by_metadata(api):
    made = [(await api.create(metadata={"odd": str(at % 2)})).id for at in range(5)]
    first = await api.jobs.list(limit=2)
    assert ([job.id for job in first.data], first.has_more) == ([made[4], made[3]], True)
    assert [job.id async for job in api.jobs.list(limit=2)] == made[::-1]
    assert not (await api.jobs.list(limit=5)).has_more
    odd = [job.id async for job in api.jobs.list(limit=1, metadata={"odd": "1"})]
    assert odd == [made[3], made[1]]
    for call in (api.jobs.retrieve, api.jobs.cancel, api.jobs.list_events):
        with pytest.raises(openai.NotFoundError):
            await call(made[0][:-1])


async def test_events_carry_metrics_and_keep_their_ids_as_more_arrive(api):
    job = await api.started()
    early = [event async for event in api.jobs.list_events(job.id)]
    assert [event.level for event in early] == ["info", "warn", "info"]
    for step in range(1, 31):
        loss = math.nan if step == 30 else 1 / step
        api.requester.jobs.add_event(
            job.peertune_job, JobEvent(f"step {step}", "A step.", step, loss)
        )
    api.requester.settle(job.peertune_job, evaluation=Evaluation(5, 2.0, 1.5))
    await api.when(job, "succeeded")
    assert len((await api.jobs.list_events(job.id)).data) == 20
    events = [event async for event in api.jobs.list_events(job.id, limit=7)]
    assert events[-3:] == early
    assert len({event.id for event in events}) == len(events) == 35
    times = [event.created_at for event in events]
    assert times == sorted(times, reverse=True)
    valid, *steps = [event.data for event in events if event.type == "metrics"]
    assert (valid["base_valid_loss"], valid["full_valid_loss"]) == (2.0, 1.5)
    assert [each["step"] for each in steps] == list(range(30, 0, -1))
    assert [each["train_loss"] for each in steps[:2]] == [None, 1 / 29]


async def test_cancelling_during_the_quote_spends_nothing_and_frees_the_file(api):
    api.requester.may_quote = trio.Event()
    job = await api.create()
    await until(lambda: api.requester.asked)
    with pytest.raises(openai.ConflictError, match=job.id):
        await api.files.delete(job.training_file)
    assert (await api.jobs.cancel(job.id)).status == "cancelled"
    assert (await api.jobs.cancel(job.id)).status == "cancelled"
    api.requester.may_quote.set()
    await api.files.delete(job.training_file)
    assert not await trio.Path(api.requester.asked[0].data_file).exists()
    assert api.requester.paid_for() == []


async def test_cancelling_a_queued_job_answers_once_it_is_refunded(api, nursery):
    job = await api.started()

    async def refund():
        book = api.requester.jobs
        await until(lambda: book.find(job.peertune_job).state == JobState.CANCELLING)
        api.requester.settle(job.peertune_job, Verdict.CANCELLED)

    nursery.start_soon(refund)
    assert (await api.jobs.cancel(job.id)).status == "cancelled"


async def test_a_trainer_that_has_begun_still_delivers_what_is_paid_for(api):
    job = await api.started()
    api.requester.post(job.peertune_job, Phase.TRAINING)
    assert (await api.jobs.cancel(job.id)).status == "running"
    assert "may finish" in (await api.jobs.list_events(job.id)).data[0].message
    api.requester.settle(job.peertune_job, files=RESULT)
    assert len((await api.when(job, "succeeded")).result_files) == len(RESULT)
    with pytest.raises(openai.BadRequestError, match="already succeeded"):
        await api.jobs.cancel(job.id)


async def test_there_is_no_pausing_and_no_checkpoint_before_a_task_is_accepted(api):
    job = await api.started()
    for call in (api.jobs.pause, api.jobs.resume):
        with pytest.raises(openai.BadRequestError, match="pause and resume are not supported"):
            await call(job.id)
    assert (await api.jobs.checkpoints.list(job.id)).data == []
