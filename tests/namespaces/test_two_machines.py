"""A network started on one machine, and joined from another, as the manual says."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.chains import wait_until
from tests.end_to_end.network import PATIENCE_S, PEERTUNE
from tests.namespaces.machines import two_machines

pytestmark = pytest.mark.full

ASK = """
import sys
from contracts.rpc import connect
reply = connect(sys.argv[1]).provider.make_request(sys.argv[2], [])
print(reply.get("result", reply.get("error", {}).get("code")))
"""
NO_SUCH_METHOD = "-32601\n"


def kill_child(parent, naming):
    (child,) = (x for x in psutil.Process(parent.pid).children() if naming in " ".join(x.cmdline()))
    child.kill()


def test_a_newcomer_waits_for_funds_and_trains_a_job_that_outlives_the_chain_and_a_verifier(
    gpt2, examples, tmp_path, monkeypatch
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    home, model = tmp_path / "newcomer", ["--model", gpt2]
    devnet = [PEERTUNE, "devnet", "--dir", tmp_path / "net", "--nodes", 3, *model, "--json"]
    devnet += ["--confirmations", 2]

    with (
        two_machines() as (founder, newcomer),
        founder.started(*devnet, "--host", founder.ip, stdout=subprocess.PIPE) as network,
    ):
        where = json.loads(network.stdout.readline())
        assert where["rpc"] == f"http://{founder.ip}:4000"
        assert where["bootstrap"].startswith(f"/ip4/{founder.ip}/tcp/4001/")
        methods = ("eth_accounts", "eth_sendTransaction", "evm_increaseTime")
        answers = [newcomer.run(sys.executable, "-c", ASK, where["rpc"], each) for each in methods]
        assert answers == ["[]\n", NO_SUCH_METHOD, NO_SUCH_METHOD]

        node = [PEERTUNE, "node", "--home", home, "--trainer", *model]
        node += ["--bootstrap", where["bootstrap"], "--listen", "/ip4/0.0.0.0/tcp/4100"]
        with newcomer.started(*node, stderr=subprocess.PIPE) as trainer:
            waiting = next(line for line in trainer.stderr if "has no funds" in line)
            address = waiting.split()[-1].removesuffix(".")
            at_home = ["--home", where["requester_home"], "-y", "--json"]
            founder.run(PEERTUNE, "wallet", "send", address, 50, *at_home)
            assert any("Ready as" in line for line in trainer.stderr)

            flags = [*model, "--steps", 4, "--seed", 0, "--allow-trainer", address, "--wait"]
            submit = [PEERTUNE, "submit", examples, *flags, *at_home]
            with founder.started(*submit, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
                assert any(line.startswith("Step") for line in job.stderr)
                kill_child(network, "bootstrap.chain")
                log = tmp_path / "net/verifier-1/node.log"
                wait_until(lambda: "blocks match" in log.read_text(), PATIENCE_S)
                kill_child(network, "verifier-1")
                job = json.loads(job.communicate()[0])

    assert (job["verdict"], job["trainer"]) == ("accepted", address)
    assert [vote["judgement"] for vote in job["votes"]] == ["paid"]
