"""Users who submit job after job to nodes that may be dead or frozen just then."""

import time

from node.client.http import NodeClient, NodeNotRunningError
from node.store.home import Home
from protocol.errors import LocalError, UserError
from tests.benchmarks.common import say

SETTINGS = {"steps": 6, "batch_size": 2, "rank": 4, "learning_rate": 1e-2, "precision": "float32"}
# Of every six jobs, one is long and one is collaborative.
CUTS = ({}, {}, {"rounds": 2}, {}, {}, {"rounds": 2, "trainers": 2})
STUCK_AFTER_S = 1500  # Longer than any one of a devnet's deadlines.


def _insist(home, call, deadline):
    while time.monotonic() < deadline:
        try:
            return call(NodeClient(Home(home)))
        except (NodeNotRunningError, LocalError):
            time.sleep(1)
        except UserError as error:  # Such as too few verifiers just now.
            say(f"{home.name} refused: {error}")
            time.sleep(5)
    raise TimeoutError


def run_job(home, model, data_file, cut):
    """Its summary, or None if it never ended. A quote that a kill has voided is asked for again."""
    started = time.monotonic()
    order = {"data_file": str(data_file), "model": str(model), **SETTINGS, **cut}

    def ask(method, path, *body):
        return _insist(home, lambda node: method(node, path, *body), started + STUCK_AFTER_S)

    try:
        while True:
            job = ask(NodeClient.post, "/jobs", order)["job"]
            ask(NodeClient.post, f"/jobs/{job}/start")
            seen, ended = 0, False
            while not ended:
                page = ask(NodeClient.get, f"/jobs/{job}/lines?start={seen}", 60)
                seen, ended = seen + len(page["lines"]), page["ended"]
            summary = ask(NodeClient.get, f"/jobs/{job}", 60)
            if summary["state"] != "abandoned":
                seconds = time.monotonic() - started
                say(f"{time.strftime('%X')} {job}: {summary['verdict']} in {seconds:.0f} s")
                return summary | {"seconds": seconds}
    except TimeoutError:
        return None
