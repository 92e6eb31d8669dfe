"""A requester's real quote and result, with a worker in this process and a made-up settlement."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import trio
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from node.jobs.book import JobState
from node.jobs.request import JobRequest
from node.models import resolve_model
from node.roles import requester
from node.store.database import Database
from node.store.home import Home
from node.worker.desk import Desk
from node.worker.orders import Packet
from protocol.adapter import initial_weights, write_adapter
from protocol.codec import decode, encode
from protocol.hashing import HashStream, content_hash
from protocol.ledger import Commitment
from protocol.receipt import TaskReceipt
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.task import task_id
from tests.protocol import test_receipt as sample


class InProcessWorker:
    """Orders and answers are encoded as they are on the pipe."""

    def __init__(self):
        with warnings.catch_warnings():
            self.desk = Desk("cpu", 1)
        self.answers = []

    def run(self, order, answer):
        found = self.desk.carry_out(Packet(type(order).__name__, encode(order)), print)
        self.answers.append(decode(encode(found), answer))
        return self.answers[-1]


@contextmanager
def in_process(_device):
    yield InProcessWorker()


def giving(value):
    async def give(*_):
        return value

    return give


class Requesting:
    def __init__(self, folder, model):
        self.model, self.home, self.worker = model, Home(folder), InProcessWorker()
        self.home.seed()
        seats = {keys.address for keys in sample.VERIFIERS}
        identities = {each.address: each for each in sample.IDENTITIES}
        state = SimpleNamespace(
            tasks={}, identities=identities, pool=lambda _: seats, head=SimpleNamespace(time=0)
        )
        chain = sample.CHAIN
        self.adapter = folder / "adapter"
        self.peer = SimpleNamespace(
            home=self.home,
            database=Database(self.home.database_file),
            address=sample.REQUESTER.address,
            keys=sample.REQUESTER,
            rules=DEVNET_RULES,
            on_told=lambda *_: None,
            split_seed=giving(bytes(32)),
            custody=SimpleNamespace(path=lambda _: self.adapter),
            chain=SimpleNamespace(state=state, balance_wei=giving(10**24), gas_used=giving(1)),
            network_file=SimpleNamespace(
                chain_id=chain.chain_id,
                market=chain.market,
                deploy_block=chain.deploy_block,
                deploy_block_hash=chain.deploy_block_hash,
                rpc=chain.local_rpc,
                tariff=DEVNET_TARIFF,
            ),
        )
        self.role = requester.Requester(self.peer, self, None)

    async def run(self, order, answer):
        return self.worker.run(order, answer)

    def quote(self, data_file, **settings):
        request = JobRequest(str(data_file), str(self.model), steps=10, seed=0, **settings)
        return trio.run(self.role.quote, request)

    def collect(self, job, state=JobState.RUNNING, **task_changes):
        """Finish the job as if a trainer had delivered seeded weights."""
        layout = next(x.layout for x in self.worker.answers if hasattr(x, "layout"))
        weights = initial_weights(layout, 0) + HashStream("test").uniform(layout.size) / 16
        self.adapter.write_bytes(write_adapter(layout, weights))
        terms = replace(job.terms, budget_wei=sample.TERMS.budget_wei, fee_wei=sample.TERMS.fee_wei)
        task = replace(
            sample.TASK,
            id=task_id(sample.CHAIN.chain_id, sample.CHAIN.market, terms),
            terms=terms,
            deadline=100 + terms.train_s,
            commitment=Commitment(b"l" * 32, content_hash(self.adapter.read_bytes()), 10),
            **task_changes,
        )
        self.peer.chain.state.tasks[task.id] = task
        job = self.role.book.save(replace(job, state=state, terms=terms, task=task.id))
        reports = [sample.report(x, task=task.id, commitment=task.commitment) for x in range(3)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(requester, "fetch_accepted_adapter", giving(self.adapter))
            parts = (TaskReceipt(job.spec, task, tuple(reports)),)
            patch.setattr(requester, "signed_parts", giving(parts))
            trio.run(self.role._collect, job)
        return self.role.book.find(job.id), self.role.result_folder(job)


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
