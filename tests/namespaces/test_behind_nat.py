"""A network started on one machine, and joined from behind NAT, as the manual says."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.chains import wait_until
from tests.end_to_end.network import PEERTUNE, TIMEOUT_S
from tests.namespaces.machines import machines_around_a_nat

pytestmark = pytest.mark.full

ASK = """
import sys
from contracts.rpc import connect
reply = connect(sys.argv[1]).provider.make_request(sys.argv[2], [])
print(reply.get("result", reply.get("error", {}).get("code")))
"""
NO_SUCH_METHOD = "-32601\n"
DIAL = """
import socket, sys
with socket.socket() as caller:
    caller.settimeout(1)
    print("answered" if caller.connect_ex((sys.argv[1], int(sys.argv[2]))) == 0 else "silent")
"""


def can_dial(machine, ip, port):
    return machine.run(sys.executable, "-c", DIAL, ip, port) == "answered\n"


def peers_of(machine, home):
    return json.loads(machine.run(PEERTUNE, "peers", "--home", home, "--json"))


def kill_child(parent, naming):
    (child,) = (x for x in psutil.Process(parent.pid).children() if naming in " ".join(x.cmdline()))
    child.kill()


def test_newcomers_behind_nat_finish_a_job_that_outlives_the_chain_and_a_verifier(
    gpt2, examples, tmp_path, monkeypatch
):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    trainer_home, requester_home = tmp_path / "trainer", tmp_path / "requester"
    model = ["--model", gpt2]
    devnet = [PEERTUNE, "devnet", "--dir", tmp_path / "net", "--nodes", 3, *model, "--json"]
    devnet += ["--confirmations", 2]

    with (
        machines_around_a_nat() as (founder, router, newcomer, customer),
        founder.started(*devnet, "--host", founder.ip, stdout=subprocess.PIPE) as network,
    ):
        where = json.loads(network.stdout.readline())
        assert where["rpc"] == f"http://{founder.ip}:4000"
        assert where["bootstrap"].startswith(f"/ip4/{founder.ip}/tcp/4001/")
        methods = ("eth_accounts", "eth_sendTransaction", "evm_increaseTime")
        answers = [newcomer.run(sys.executable, "-c", ASK, where["rpc"], each) for each in methods]
        assert answers == ["[]\n", NO_SUCH_METHOD, NO_SUCH_METHOD]

        def fund(node):
            waiting = next(line for line in node.stderr if "has no funds" in line)
            address = waiting.split()[-1].removesuffix(".")
            at_home = ["--home", where["requester_home"], "-y", "--json"]
            founder.run(PEERTUNE, "wallet", "send", address, 50, *at_home)
            return address

        node = [PEERTUNE, "node", "--bootstrap", where["bootstrap"]]
        training = ["--home", trainer_home, "--trainer", *model]
        training += ["--listen", "/ip4/0.0.0.0/tcp/4100"]
        with (
            newcomer.started(*node, *training, stderr=subprocess.PIPE) as trainer,
            customer.started(*node, "--home", requester_home, stderr=subprocess.PIPE) as requester,
        ):
            address, _ = fund(trainer), fund(requester)
            for each in (trainer, requester):
                assert any("Ready as" in line for line in each.stderr)
            assert can_dial(newcomer, newcomer.ip, 4100)
            assert not can_dial(founder, newcomer.ip, 4100)
            assert not can_dial(founder, router.ip, 4100)
            assert not can_dial(customer, newcomer.ip, 4100)
            wait_until(lambda: len(peers_of(newcomer, trainer_home)["relays"]) == 2, TIMEOUT_S)
            assert peers_of(newcomer, trainer_home)["dialable"] is False
            assert peers_of(founder, where["requester_home"])["dialable"] is True

            flags = [*model, "--steps", 4, "--seed", 0, "--allow-trainer", address, "--wait"]
            submit = [
                PEERTUNE,
                "submit",
                examples,
                *flags,
                "--home",
                requester_home,
                "-y",
                "--json",
            ]
            with customer.started(*submit, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
                assert any(line.startswith("Step") for line in job.stderr)
                kill_child(network, "bootstrap.chain")
                peers = peers_of(customer, requester_home)["peers"]
                assert address in [each["address"] for each in peers if each["relayed"]]
                log = tmp_path / "net/verifier-1/node.log"
                wait_until(lambda: "all matching" in log.read_text(), TIMEOUT_S)
                kill_child(network, "verifier-1")
                job = json.loads(job.communicate()[0])

    assert (job["verdict"], job["trainer"]) == ("accepted", address)
    assert [vote["judgement"] for vote in job["votes"]] == ["paid"]
