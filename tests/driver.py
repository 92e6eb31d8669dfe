"""Running jobs on a test network through the command line, and watching them on its chain."""

import io
import json
import sys
from abc import ABC, abstractmethod
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from node.cli.main import main
from node.client.http import NodeClient
from node.models.resolve import resolve_model
from node.store.home import Home
from protocol.exact import ARITHMETIC
from protocol.ledger import Phase
from protocol.model import pool_id
from tests.adversaries.conduct import set_conduct


def json_of(finished, status=0):
    assert finished.returncode == status, finished.stderr
    return json.loads(finished.stdout)


def call(*arguments):
    """Run a `peertune` command in this process, which saves a second or more of imports."""
    command, output, errors = ["peertune", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        patch.multiple(sys, argv=command, stdin=io.StringIO(), stdout=output, stderr=errors),
        patch("signal.signal"),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return CompletedProcess(command, ended.value.code or 0, output.getvalue(), errors.getvalue())


def call_json(*arguments, status=0):
    return json_of(call(*arguments, "--json"), status)


def paid(job, role, *purposes):
    return sum(
        payment["amount_wei"]
        for payment in job["payments"]
        if payment["role"] == role and payment["purpose"] in purposes
    )


def judgements(job):
    return [vote["judgement"] for vote in job["votes"]]


def rulings(job):
    return [(dispute["kind"], dispute["outcome"]) for dispute in job["disputes"]]


def penalties(job):
    return [
        (d["kind"], d["amount_wei"]) for d in job["deposits"] if d["kind"].startswith("penalty")
    ]


class NetworkDriver(ABC):
    """The requester's user, on a network of real processes or of simulated ones."""

    def __init__(self, folder, rules, model, examples, verifiers):
        self.folder = folder
        self.rules = rules
        self.model = model
        self.examples = examples
        self.verifiers = verifiers
        self.home = folder / "requester"
        model_id = resolve_model(str(model)).pin.id
        self.pools = {"ordinary": model_id, "exact": pool_id(model_id, ARITHMETIC)}
        self.exact_verifiers = None  # If not all of them.

    @abstractmethod
    def state(self):
        """The chain's state at its newest block."""

    @abstractmethod
    def wait_until(self, condition):
        """Poll `condition`, and return its first true value."""

    def ask(self, *arguments, status=0):
        return call_json(*arguments, "--home", self.home, status=status)

    def catch_up(self, home):
        """Wait until the node in `home` has seen every block so far."""
        block, client = self.state().head.block, NodeClient(Home(home))
        self.wait_until(lambda: client.get("/node")["block"] >= block)

    def seats(self):
        state = self.state()
        return {name: len(state.pool(pool)) for name, pool in self.pools.items()}

    def wait_for_verifiers(self):
        """Wait until both pools are whole, and the requester knows of every seat."""
        exact = self.verifiers if self.exact_verifiers is None else self.exact_verifiers
        self.wait_until(lambda: self.seats() == {"ordinary": self.verifiers, "exact": exact})
        self.catch_up(self.home)

    def submit(self, *flags, **conduct):
        """Start a job once the pool is whole, with the nodes behaving as `conduct` says."""
        set_conduct(self.folder, **conduct)
        self.wait_for_verifiers()
        defaults = ["--model", self.model, "--steps", 10, "--lr", 0.01, "--seed", 0, "-y"]
        defaults += ["--attempts", 1]
        job = self.ask("submit", self.examples, *defaults, *flags)
        client = NodeClient(Home(self.home))
        job["task"] = self.wait_until(lambda: client.get(f"/jobs/{job['job']}").get("task"))
        return job

    def hire_only(self, name, **conduct):
        """Start a job that the named trainer takes. The stock one bids only once it has."""
        job = self.submit("--attempts", 2, homes={name: conduct, "trainer": {"no_bids": True}})
        task = self.task_when(job, lambda task: task.phase == Phase.TRAINING)
        set_conduct(self.folder, homes={name: conduct})
        return job, task

    def task(self, job):
        return self.state().tasks[bytes.fromhex(job["task"][2:])]

    def task_when(self, job, condition):
        def reached():
            task = self.task(job)
            assert condition(task) or task.outcome is None, f"the task ended: {task.outcome.name}"
            return condition(task) and task

        return self.wait_until(reached)

    def outcome(self, job):
        """The job's summary, once it has ended."""
        assert call("logs", "-f", job["job"], "--home", self.home).returncode == 0
        summary = self.ask("status", job["job"])
        paid_in = sum(deposit["amount_wei"] for deposit in summary["deposits"])
        assert paid_in == sum(payment["amount_wei"] for payment in summary["payments"])
        return summary
