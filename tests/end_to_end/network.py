"""A devnet of real processes, driven through the command line and watched through the chain."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from contracts.binding import decode_event
from node.chain.follower import reader_for
from node.chain.state import ChainState
from node.models.resolve import resolve_model
from tests.adversaries.conduct import set_conduct
from tests.chains import ROOT, wait_until

PEERTUNE = str(Path(sys.executable).with_name("peertune"))
PATIENCE_S = 300


def run(*arguments, **options):
    command = [PEERTUNE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False, **options
    )


def run_json(*arguments, status=0):
    finished = run(*arguments, "--json")
    assert finished.returncode == status, finished.stderr
    return json.loads(finished.stdout)


@contextmanager
def started(*arguments, **streams):
    command = [PEERTUNE, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def paid(job, role, *purposes):
    return sum(
        payment["amount_wei"]
        for payment in job["payments"]
        if payment["role"] == role and payment["purpose"] in purposes
    )


def judgements(job):
    return [vote["judgement"] for vote in job["votes"]]


class Network:
    def __init__(self, folder, devnet, model, examples):
        self.folder = folder
        self.file = devnet.network
        self.model = model
        self.examples = examples
        self.home = folder / "requester"
        self.reader = reader_for(self.file)
        self.rules = self.reader.contracts.rules
        self._pool = resolve_model(str(model)).pin.id
        self._state = ChainState(self.file.id)

    def state(self):
        head = self.reader.head()
        for log in self.reader.logs(self._state.head.block + 1, head.block):
            self._state.apply(decode_event(log))
        self._state.head = head
        return self._state

    def ask(self, *arguments, status=0):
        return run_json(*arguments, "--home", self.home, status=status)

    def submit(self, *flags, **conduct):
        """Start a job once the pool is whole, with the nodes behaving as `conduct` says."""
        set_conduct(self.folder, **conduct)
        seats = self.rules.group_size + self.rules.appeal_size
        wait_until(lambda: len(self.state().pool(self._pool)) == seats, PATIENCE_S)
        defaults = ["--model", self.model, "--steps", 10, "--lr", 0.01, "--seed", 0, "-y"]
        defaults += ["--attempts", 1]
        job = self.ask("submit", self.examples, *defaults, *flags)
        job["task"] = wait_until(lambda: self.ask("status", job["job"]).get("task"), PATIENCE_S)
        return job

    def task_when(self, job, condition):
        def reached():
            task = self.state().tasks[bytes.fromhex(job["task"][2:])]
            assert condition(task) or task.outcome is None, f"the task ended: {task.outcome.name}"
            return condition(task) and task

        return wait_until(reached, PATIENCE_S, poll_s=0.25)

    @contextmanager
    def another_node(self, name, *flags):
        """One more node that follows the conduct. Gives its status."""
        home = self.folder / name
        command = [
            sys.executable,
            "-m",
            "tests.adversaries",
            "node",
            "--supervised",
            "--home",
            home,
        ]
        command += ["--bootstrap", self.file.bootstrap[0], "--model", self.model, *flags]
        # Workers import nothing from the working directory, and theirs is in `tests` too.
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, env=environment):
            wait_until((home / "running.json").exists, PATIENCE_S)
            yield run_json("status", "--home", home)

    def pass_time(self, timestamp):
        seconds = max(timestamp - self.reader.head().time + 1, 0)
        self.reader.w3.provider.make_request("evm_increaseTime", [seconds])
        wait_until(lambda: self.reader.head().time > timestamp)

    def wait_until_the_group_holds(self, task, name):
        pattern = f"verifier-*/blobs/{task.id.hex()}/{name}"
        wait_until(lambda: len(list(self.folder.glob(pattern))) == 3, PATIENCE_S)

    def outcome(self, job):
        """The job's summary, once it has ended."""
        assert (
            run("logs", "-f", job["job"], "--home", self.home, timeout=PATIENCE_S).returncode == 0
        )
        summary = self.ask("status", job["job"])
        paid_in = sum(deposit["amount_wei"] for deposit in summary["deposits"])
        assert paid_in == sum(payment["amount_wei"] for payment in summary["payments"])
        return summary
