"""A devnet of real processes, driven through the command line and watched through the chain."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from node.chain.follower import empty_state, reader_for
from tests.chains import ROOT, wait_until
from tests.driver import NetworkDriver, call_json, json_of

PEERTUNE = str(Path(sys.executable).with_name("peertune"))
TIMEOUT_S = 300


def run(*arguments, **options):
    command = [PEERTUNE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False, **options
    )


def run_json(*arguments, status=0):
    return json_of(run(*arguments, "--json"), status)


@contextmanager
def started(*arguments, **streams):
    command = [PEERTUNE, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def status_when_ready(home):
    wait_until((home / "running.json").exists, TIMEOUT_S)
    return call_json("status", "--home", home)


class Network(NetworkDriver):
    """Nodes and workers in processes of their own, on libp2p and a chain whose clock can jump."""

    def __init__(self, folder, devnet, model, examples):
        self.file = devnet.network
        self.reader = reader_for(self.file)
        rules = self.reader.contracts.rules
        super().__init__(folder, rules, model, examples, rules.min_seats)
        self._state = empty_state(self.file)

    def state(self):
        head = self.reader.head()
        for log in self.reader.logs(self._state.head.block + 1, head.block):
            self._state.apply_log(log)
        self._state.head = head
        return self._state

    def wait_until(self, condition):
        return wait_until(condition, TIMEOUT_S, poll_s=0.25)

    @contextmanager
    def another_node(self, name, *flags):
        """Run one more node that follows the conduct, and yield its status."""
        home = self.folder / name
        command = [sys.executable, "-m", "tests.adversaries", "node", "--supervised"]
        command += ["--home", home, "--bootstrap", self.file.bootstrap[0]]
        command += ["--model", self.model, *flags]
        # Workers import nothing from the working directory, and theirs is in `tests` too.
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, env=environment):
            yield status_when_ready(home)

    def pass_time(self, timestamp):
        seconds = max(timestamp - self.reader.head().time + 1, 0)
        self.reader.w3.provider.make_request("evm_increaseTime", [seconds])
        self.wait_until(lambda: self.reader.head().time > timestamp)
