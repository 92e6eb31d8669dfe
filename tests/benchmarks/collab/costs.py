"""What the simulation charges for each thing that a node does, as measured on this machine."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bootstrap.devnet import ChainOptions, run_devnet
from node.client.http import NodeClient
from node.runtime.devnet_plan import devnet_node
from node.store.home import Home
from node.worker.environment import training_environment
from protocol.adapter import Layout, Tensor, write_adapter
from protocol.merge import merge_files
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.sampling import SAMPLED_BLOCKS
from tests.benchmarks.common import say
from tests.benchmarks.network import transfer

_TRANSFER_MB, _TRANSACTIONS, _MERGED = 300, 15, 8


@dataclass(frozen=True)
class Costs:
    """In seconds of one core, for the default recipe on SmolLM2-135M and GSM8K."""

    train_step_s: float
    check_step_s: float
    check_block_s: float  # For one block at one step.
    check_once_s: float
    held_out_s: float
    open_step_s: float  # For each step that is checked.
    open_log_s: float  # For each step of the log.
    merge_s: float  # For each contribution.
    bytes_per_s: float
    transaction_s: float  # From asking a node to send one, until its state shows it.


def measure():
    command = [sys.executable, "-m", f"{__package__}.parts"]
    environment = training_environment() | {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
    found = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    seconds, steps, checked = found["seconds"], found["steps"], found["checked"]
    # Each check was timed beside a plain step on its rows, which cancels the machine's drift.
    redoing = (
        seconds["redoing steps"] / seconds["steps beside checks"] * seconds["training"] / steps
    )
    with tempfile.TemporaryDirectory() as folder:
        mb_per_s = transfer.measure(Path(folder), _TRANSFER_MB)["transfer_mb_s"]
    costs = Costs(
        train_step_s=(seconds["training"] + seconds["logging"]) / steps,
        check_step_s=redoing + seconds["checking around steps"] / checked,
        check_block_s=seconds["checking blocks"] / steps / SAMPLED_BLOCKS,
        check_once_s=seconds["checking once"],
        held_out_s=seconds["held-out loss"],
        open_step_s=seconds["opening steps"] / checked,
        open_log_s=(seconds["opening once"] + seconds["opening blocks"]) / steps
        + seconds["refolding"] / found["refolded"],
        merge_s=_merge_s(found["adapter_bytes"] // 4),
        bytes_per_s=1e6 * mb_per_s,
        transaction_s=_transaction_s(),
    )
    costs = Costs(**{name: float(f"{x:.4g}") for name, x in asdict(costs).items()})
    say(json.dumps(asdict(costs)))
    return costs


def _merge_s(parameters):
    layout = Layout((Tensor("weights", (1, parameters)),))
    data, began = write_adapter(layout, np.ones(parameters, np.float32)), time.process_time()
    merge_files(layout.hash, [data] * _MERGED)
    return (time.process_time() - began) / _MERGED


def _transaction_s():
    seconds, chance = [], random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        nodes = [devnet_node(Path(name) / each, []) for each in ("payer", "payee")]
        with run_devnet(Path(name), nodes, DEVNET_RULES, DEVNET_TARIFF, ChainOptions(None), say):
            client = NodeClient(Home(nodes[0].home))
            for _ in range(_TRANSACTIONS):
                time.sleep(chance.random())  # To meet the blocks at any moment.
                began = time.monotonic()
                client.post("/wallet/send", {"to": nodes[1].address, "amount_wei": 1})
                seconds.append(time.monotonic() - began)
    return statistics.fmean(seconds)
