"""Trainers that share each batch among two gloo processes."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from bootstrap.ports import free_port
from tests.driver import judgements
from tests.end_to_end.network import PEERTUNE, status_when_ready


@contextmanager
def machine(launcher, network, folder, *flags):
    flags = [*flags, "--trainer", "--model", network.model, "--home", folder / "home"]
    command = [*launcher, PEERTUNE, "node", "--bootstrap", network.file.bootstrap[0], *flags]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(list(map(str, command)), env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


def require_an_accepted_job(network, home, *flags):
    address = status_when_ready(home)["address"]
    job = network.outcome(network.submit("--allow-trainer", address, *flags))
    assert (job["verdict"], job["trainer"]) == ("accepted", address)
    assert judgements(job) == ["paid"] * 3


def test_two_devices_of_one_machine(network, tmp_path):
    with machine([], network, tmp_path, "--devices", 2):
        require_an_accepted_job(network, tmp_path / "home")
    assert "Rank 1 of 2 is ready" in (tmp_path / "home" / "worker.log").read_text()


def test_two_machines_under_torchrun(network, tmp_path, capfd):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--no-python"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    with ExitStack() as stack:
        for rank in (0, 1):
            launcher = [*torchrun, "--node-rank", rank]
            stack.enter_context(machine(launcher, network, tmp_path / str(rank)))
        require_an_accepted_job(network, tmp_path / "0" / "home", "--precision", "float32")
    assert "Rank 1 of 2 is ready" in capfd.readouterr().err
    assert not (tmp_path / "1").exists()
