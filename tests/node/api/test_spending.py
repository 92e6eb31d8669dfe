import json
import time

import httpx2
import openai
import pytest
import trio
import trio.testing

from node.api.openai.idempotency import OVERTAKEN_WINDOW_S, RETRY_WINDOW_S
from node.api.openai.spending import DAY_S
from node.common.config import SpendingCaps
from protocol.errors import LocalError
from protocol.money import COIN
from protocol.rules import DEVNET_RULES
from protocol.votes import Verdict
from tests.node.api.served import IGNORE_DEPRECATION, serving, until

pytestmark = IGNORE_DEPRECATION


class Unreliable(httpx2.AsyncHTTPTransport):
    """Times out on the first `faults` requests: after the node has answered, or before it hears."""

    def __init__(self, faults, *, delivers):
        super().__init__(verify=False, trust_env=False)
        self.faults, self.delivers, self.lost = faults, delivers, []

    async def handle_async_request(self, request):
        if len(self.lost) == self.faults:
            return await super().handle_async_request(request)
        self.lost.append(request)
        if self.delivers:
            await (await super().handle_async_request(request)).aread()
        raise httpx2.ReadTimeout("lost", request=request)


async def create_through(transport, api, file_id):
    async with httpx2.AsyncClient(transport=transport, trust_env=False) as http:
        jobs = api.client_through(http).fine_tuning.jobs
        return await jobs.create(model="m", training_file=file_id)


def retry(count):
    return {"extra_headers": {"x-stainless-retry-count": str(count)}}


async def payments(api):
    for job in (await api.jobs.list(limit=100)).data:
        await api.priced(job)
    return len(api.requester.paid_for())


@pytest.fixture
def pass_time(monkeypatch):
    def by(seconds):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() + seconds)

    return by


async def test_lost_replies_pay_once_and_a_deliberate_repeat_pays_again(api):
    file_id, transport = (await api.upload()).id, Unreliable(2, delivers=True)
    first = await create_through(transport, api, file_id)
    assert (len(transport.lost), await payments(api)) == (2, 1)
    second = await api.create(training_file=file_id)
    assert (second.id != first.id, await payments(api)) == (True, 2)


async def test_a_first_try_that_arrives_after_its_retry_pays_nothing(api):
    file_id, transport = (await api.upload()).id, Unreliable(1, delivers=False)
    job = await create_through(transport, api, file_id)
    assert (await api.http.send(transport.lost[0])).json()["id"] == job.id
    assert await payments(api) == 1
    assert (await api.create(training_file=file_id)).id != job.id


async def test_a_first_try_whose_body_is_slow_pays_nothing_however_slow(api, pass_time):
    file_id = (await api.upload()).id
    body = json.dumps({"model": "m", "training_file": file_id}).encode()
    headers = {"Content-Length": len(body), "x-stainless-retry-count": 0}
    async with await api.raw("POST", "/v1/fine_tuning/jobs", headers, body[:5]) as stream:
        await api.jobs.list()
        await trio.testing.wait_all_tasks_blocked()
        job = await api.create(training_file=file_id, **retry(1))
        pass_time(10 * OVERTAKEN_WINDOW_S)
        await stream.send_all(body[5:])
        reply = b""
        while b"ftjob-" not in reply:
            reply += await stream.receive_some() or pytest.fail(f"it ended after {reply}")
    assert (job.id.encode() in reply, await payments(api)) == (True, 1)


async def test_two_identical_calls_that_both_retry_get_a_job_each(api):
    file_id = (await api.upload()).id
    made = {(await api.create(training_file=file_id)).id for _ in range(2)}
    assert {(await api.create(training_file=file_id, **retry(1))).id for _ in range(2)} == made
    assert await payments(api) == 2


async def test_a_retry_is_not_matched_to_another_job_or_an_old_one(api, pass_time):
    file_id = (await api.upload()).id
    await api.create(training_file=file_id)
    await api.create(training_file=file_id, seed=1, **retry(1))
    assert await payments(api) == 2
    pass_time(OVERTAKEN_WINDOW_S + 1)
    await api.create(training_file=file_id, seed=1)
    assert await payments(api) == 3
    pass_time(RETRY_WINDOW_S)
    await api.create(training_file=file_id, **retry(1))
    assert await payments(api) == 4


async def test_an_idempotency_key_names_one_job_for_good(api, pass_time):
    file_id = (await api.upload()).id

    async def create(key, count=0, **params):
        headers = {"Idempotency-Key": key} | retry(count)["extra_headers"]
        return (await api.create(training_file=file_id, extra_headers=headers, **params)).id

    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(create, "a")
    [job] = (await api.jobs.list()).data
    assert await create("b", count=1) != job.id
    assert await payments(api) == 2
    pass_time(30 * DAY_S)
    await api.files.delete(file_id)
    assert await create("a") == job.id
    with pytest.raises(openai.ConflictError, match="other parameters") as raised:
        await create("a", seed=1)
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"


async def test_a_restart_during_the_quote_pays_once(tmp_path):
    async with serving(tmp_path) as api:
        api.requester.may_quote = trio.Event()
        job = await api.create()
        await until(lambda: api.requester.asked)
    for quotes in (1, 0):
        async with serving(tmp_path) as api:
            assert (await api.create(training_file=job.training_file, **retry(1))).id == job.id
            assert (await payments(api), len(api.requester.asked)) == (1, quotes)


@pytest.mark.parametrize("has_started", [False, True])
async def test_a_stop_just_before_or_after_the_start_pays_once(tmp_path, has_started):
    async with serving(tmp_path) as api:
        start, stopped = api.requester.start, trio.Event()

        def stop(job):
            if has_started:
                start(job)
            stopped.set()
            raise LocalError("The power is cut.")

        api.requester.start = stop
        job = await api.create()
        await stopped.wait()
    async with serving(tmp_path) as api:
        name = (await api.when(job, "queued")).peertune_job
        assert [each.id for each in api.requester.paid_for()] == [name]
        assert len(api.requester.asked) == (0 if has_started else 1)
        api.requester.settle(name)
        await api.when(job, "succeeded")


async def test_the_default_caps_follow_the_stake(api):
    api.requester.budget_wei = DEVNET_RULES.stake_wei + 1
    job = await api.priced(await api.create())
    assert (job.error.code, api.requester.paid_for()) == ("job_cap_exceeded", [])
    assert "--api-job-cap" in job.error.message
    api.requester.budget_wei -= 1
    jobs = [await api.priced(await api.create()) for _ in range(4)]
    assert [job.status for job in jobs] == ["queued", "queued", "queued", "failed"]
    assert "--api-day-cap" in jobs[-1].error.message


async def test_jobs_priced_at_once_cannot_share_the_last_of_the_cap(tmp_path):
    async with serving(tmp_path, SpendingCaps(day_wei=2 * COIN)) as api:
        api.requester.may_quote = trio.Event()
        for _ in range(6):
            await api.create()
        await until(lambda: len(api.requester.asked) > 2)
        api.requester.may_quote.set()
        assert await payments(api) == 2


async def test_the_day_counts_escrows_less_refunds_and_lasts_across_restarts(tmp_path, pass_time):
    async def starts(budget_wei):
        api.requester.budget_wei = budget_wei
        return (await api.priced(await api.create())).status == "queued"

    caps = SpendingCaps(day_wei=2 * COIN)
    async with serving(tmp_path, caps) as api:
        paid, refunded = await api.started(), await api.started()
        assert not await starts(1)
        api.requester.settle(paid.peertune_job, cost_wei=COIN // 2)
        api.requester.settle(refunded.peertune_job, Verdict.EXPIRED)
        await api.when(refunded, "failed")
    async with serving(tmp_path, caps, api.manager.chain.state) as api:
        assert not await starts(3 * COIN // 2 + 1)
        assert await starts(3 * COIN // 2)
        pass_time(DAY_S - 600)
        assert not await starts(1)
        pass_time(601)
        assert not await starts(COIN // 2 + 1)  # The open escrow counts, however old it is.
        assert await starts(COIN // 2)
