"""A requester's real quote and result, with a worker in this process and a made-up settlement."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import trio
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from node.common.files import write_atomically
from node.jobs.attempts import terms_of
from node.jobs.folder import JobFolder
from node.jobs.handle import JobHandle
from node.jobs.records import JobState, Posting
from node.jobs.request import JobRequest
from node.jobs.store import JobStore
from node.models.resolve import resolve_model
from node.roles.requester import job_runner
from node.store.database import Database
from node.store.home import Home
from node.worker.dispatch import WorkerDispatcher
from node.worker.messages import Packet
from protocol.adapter import initial_weights, write_adapter
from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.hashing import HashStream, content_hash
from protocol.ledger import Commitment
from protocol.messages import unseal
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.task import task_id
from tests.protocol import test_receipt as sample


class InProcessWorker:
    """Orders and answers are encoded as they are on the pipe."""

    def __init__(self):
        with warnings.catch_warnings():
            self.dispatcher = WorkerDispatcher("cpu", 1)
        self.answers = []

    def run(self, request, answer, on_step=print):
        found = self.dispatcher.handle(Packet(type(request).__name__, encode(request)), on_step)
        self.answers.append(decode(encode(found), answer))
        return self.answers[-1]


@contextmanager
def in_process(_device, **_options):
    yield InProcessWorker()


def giving(value):
    async def give(*_):
        return value

    return give


async def _withheld(*_arguments, **_limits):
    raise PeerError("no peer serves it")


class Requesting:
    def __init__(self, folder, model):
        self.model, self.home, self.worker = model, Home(folder), InProcessWorker()
        self.home.seed()
        seats = {keys.address for keys in sample.VERIFIERS}
        identities = {each.address: each for each in sample.IDENTITIES}
        state = SimpleNamespace(
            version=1,
            tasks={},
            open_tasks={},
            identities=identities,
            pool=lambda _: seats,
            head=SimpleNamespace(time=0),
        )
        state.of_version = lambda _: state
        chain = sample.CHAIN
        self.chain = SimpleNamespace(
            state=state,
            contracts=SimpleNamespace(rules=DEVNET_RULES),
            balance_wei=giving(10**24),
            gas_used=giving(1),
            block_hash=giving(bytes(32)),
        )
        self.role = job_runner.Requester(
            keys=sample.REQUESTER,
            network_file=SimpleNamespace(
                chain_id=chain.chain_id,
                market=chain.market,
                deploy_block=chain.deploy_block,
                deploy_block_hash=chain.deploy_block_hash,
                rpc=chain.local_rpc,
                tariff=DEVNET_TARIFF,
                version=1,
            ),
            chain=self.chain,
            messenger=SimpleNamespace(unseal_stored=self._unseal, on_message=lambda *_: None),
            blob_store=SimpleNamespace(obtain=_withheld),
            home=self.home,
            jobs=JobStore(Database(self.home.database_file)),
            worker=self,
            reputation=None,
        )
        self.role.final_eval._inputs = SimpleNamespace(split_seed=giving(bytes(32)))

    def _unseal(self, data, kind, _version):
        signer, message = unseal(data, kind, sample.CHAIN.network_id)
        return next(x.address for x in sample.IDENTITIES if x.peer_key == signer), message

    async def run(self, request, answer):
        return self.worker.run(request, answer)

    def quote(self, data_file, **settings):
        request = JobRequest(
            str(data_file), **{"model": str(self.model), "steps": 10, "seed": 0} | settings
        )
        return trio.run(self.role.quote, request)

    def collect(self, job, state=JobState.RUNNING, **task_changes):
        """Finish the job as if a trainer had delivered seeded weights."""
        layout = next(x.layout for x in reversed(self.worker.answers) if hasattr(x, "layout"))
        # As in real training, a job that goes on from an adapter ends at another one.
        moves = HashStream("test", *filter(None, [job.spec.start_adapter]))
        weights = initial_weights(layout, 0) + moves.uniform(layout.size) / 16
        adapter = write_adapter(layout, weights)
        terms = terms_of(
            job,
            job.spec,
            DEVNET_TARIFF,
            DEVNET_RULES,
            sample.REQUESTER.address,
            sample.TERMS.budget_wei,
        )
        terms = replace(terms, fee_wei=sample.TERMS.fee_wei)
        task = replace(
            sample.TASK,
            id=task_id(sample.CHAIN.chain_id, sample.CHAIN.market, terms),
            terms=terms,
            deadline=100 + terms.train_s,
            commitment=Commitment(b"l" * 32, content_hash(adapter), 10),
            **task_changes,
        )
        self.chain.state.tasks[task.id] = task
        reports = [sample.report(x, task=task.id, commitment=task.commitment) for x in range(3)]
        self.role.jobs.save_votes(task.id, tuple(reports))
        write_atomically(JobFolder(self.home, job.id).adapter(content_hash(adapter)), adapter)
        self.role.jobs.update(
            job.id, state=state, postings=(Posting(job.spec, terms, task.id, 0, 0),)
        )
        handle = JobHandle(self.role.jobs, self.home, job.id)
        trio.run(self.role._close_round, handle)
        trio.run(self.role._finish, handle)
        return self.role.jobs.find(job.id), self.role.results.folder(job)


def stock_adapter(folder, model, **settings):
    """As PEFT itself saves one, with every trainable tensor moved."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(resolve_model(str(model)).folder)
        adapted = get_peft_model(base, LoraConfig(r=4, task_type="CAUSAL_LM", **settings))
        for value in adapted.parameters():
            if value.requires_grad:
                value += torch.randn_like(value) / 8
    adapted.save_pretrained(folder)
    return folder
