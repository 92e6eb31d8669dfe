"""The real server on loopback, over a requester whose quotes and outcomes a test decides."""

from contextlib import asynccontextmanager, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx2
import openai
import pytest
import trio
from msgspec.structs import replace
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from node.api.openai.job_manager import JobManager
from node.api.openai.routes import OpenAiRoutes
from node.api.server import start_api
from node.common.concurrency import background_tasks
from node.common.config import SpendingCaps
from node.common.files import write_atomically
from node.jobs.records import Job, JobOptions, JobQuote, JobState, Posting
from node.jobs.store import JobStore
from node.roles.requester.job_runner import Requester
from node.store.database import Database
from node.store.home import Home
from protocol.hashing import digest
from protocol.job_plan import JobPlan, Round
from protocol.ledger import Commitment, Deposit, Payment, Phase, Purpose, Task
from protocol.money import COIN
from protocol.pay import Reward
from protocol.rules import DEVNET_RULES
from protocol.votes import Verdict
from tests.node.jobs.samples import changed
from tests.node.markets import address, state_with, terms_of
from tests.protocol.samples import SPEC, keys_of

ROWS = b'{"prompt": "a", "completion": "b"}\n'
TIMEOUT_S = 60
OWN_PATHS = ("/", "/assets/app.js", "/api/v1/node")
# The client marks every fine-tuning call as deprecated.
IGNORE_DEPRECATION = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class FakeRequester(Requester):
    """It starts, cancels and restarts as the real one does, but posts nothing by itself."""

    def __init__(self, chain, home, database):
        super().__init__(
            keys=keys_of("me"),
            network_file=SimpleNamespace(tariff=None),
            chain=chain,
            messenger=SimpleNamespace(on_message=lambda *_: None),
            blob_store=None,
            home=home,
            jobs=JobStore(database),
            worker=None,
            reputation=None,
        )
        self.asked = []
        self.budget_wei = COIN
        self.failure = None
        self.may_quote = trio.Event()
        self.may_quote.set()

    async def quote(self, request):
        self.asked.append(request)
        await self.may_quote.wait()
        if self.failure:
            raise self.failure(request)
        number = len(self.jobs.all())
        options = JobOptions(request.data_file, request.model, recheck=False, attempts=10)
        notes = ("One row was dropped.",)
        quote = JobQuote(JobPlan(SPEC), Reward(), self.budget_wei, "prompt/completion", notes)
        return self.jobs.add(Job(f"{number:08x}", number, options, quote))

    def paid_for(self):
        unpaid = (JobState.QUOTED, JobState.ABANDONED)
        return [job for job in self.jobs.all() if job.state not in unpaid]

    def post(self, job_id, phase=Phase.OPEN, **changes):
        terms = replace(terms_of("me"), budget_wei=self.jobs.find(job_id).quote.budget_wei)
        escrow = (Deposit(address("me"), "budget", terms.budget_wei),)
        task = Task(digest("task", job_id.encode()), terms, 1, phase, deposits=escrow, **changes)
        self._chain.state.tasks[task.id] = task
        self.jobs.update(job_id, postings=(Posting(SPEC, terms, task.id, 0, 0),))
        return task

    def settle(self, job_id, outcome=Verdict.ACCEPTED, cost_wei=0, files=None, **changes):
        job = self.jobs.find(job_id)
        refund = Payment(address("me"), Purpose.REFUND, job.quote.budget_wei - cost_wei)
        done = Commitment(bytes(32), bytes(32), SPEC.steps) if outcome == Verdict.ACCEPTED else None
        task = self.post(job_id, Phase.CLOSED, outcome=outcome, payments=(refund,), commitment=done)
        self.results.folder(job).mkdir(parents=True)
        for name, data in (files or {}).items():
            write_atomically(self.results.folder(job) / name, data)
        rounds = (Round((task.id,), done.adapter_hash),) if done else ()
        job = self.jobs.find(job_id)
        self.jobs.add(changed(job, state=JobState.FINISHED, rounds=rounds, **changes))


class OwnRoutes:
    def table(self):
        async def answer(_request):
            return PlainTextResponse("ok")

        return [Route(path, answer, methods=["GET", "POST"]) for path in OWN_PATHS]


class Served:
    def __init__(self, url, home, manager, http):
        self.url, self.home, self.manager, self.http = url, home, manager, http
        self.requester = manager.requester
        self.port = urlsplit(url).port
        self.token = home.api_token_file.read_text()
        self.auth = {"Authorization": f"Bearer {self.token}"}
        self.client = self.client_through(http)
        self.files, self.jobs = self.client.files, self.client.fine_tuning.jobs

    def client_through(self, http):
        """Each reply must validate against the client's own types."""
        return openai.AsyncOpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.token,
            http_client=http,
            _strict_response_validation=True,
        )

    async def upload(self, data=ROWS, name="train.jsonl"):
        return await self.files.create(file=(name, data), purpose="fine-tune")

    async def create(self, **params):
        file_id = params.pop("training_file", None) or (await self.upload()).id
        return await self.jobs.create(model="m", training_file=file_id, **params)

    async def priced(self, job):
        return await self.when(job, "queued", "failed")

    async def when(self, job, *statuses):
        await until(lambda: self.manager.status(self.manager.records[job.id]) in statuses)
        return await self.jobs.retrieve(job.id)

    async def started(self, **params):
        return await self.when(await self.create(**params), "queued")

    async def raw(self, method, path, headers, body=b""):
        """A connection on which a test has sent just this much."""
        stream = await trio.open_tcp_stream("127.0.0.1", self.port)
        lines = [f"{name}: {value}" for name, value in (self.auth | headers).items()]
        head = [f"{method} {path} HTTP/1.1", f"Host: 127.0.0.1:{self.port}", *lines, "", ""]
        await stream.send_all("\r\n".join(head).encode() + body)
        return stream


async def until(condition):
    with trio.fail_after(TIMEOUT_S):
        while not condition():
            await trio.sleep(0.002)


@asynccontextmanager
async def serving(folder: Path, caps=None, state=None, port=0):
    home = Home(folder)
    with closing(Database(home.database_file)) as database:
        contracts = SimpleNamespace(rules=DEVNET_RULES)
        chain = SimpleNamespace(state=state or state_with("me"), contracts=contracts)
        requester = FakeRequester(chain, home, database)
        manager = JobManager(requester, chain, home, database, caps or SpendingCaps())
        async with background_tasks(manager.run) as nursery:
            url = await start_api(OwnRoutes(), home, nursery, OpenAiRoutes(manager), port=port)
            options = {"trust_env": False, "verify": False, "timeout": TIMEOUT_S}
            async with httpx2.AsyncClient(base_url=url, **options) as http:
                yield Served(url, home, manager, http)
