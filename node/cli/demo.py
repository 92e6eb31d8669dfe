"""The command `demo`: one job, on a devnet that lasts as long as the job."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from node.cli.devnet import nodes_option, rpc_option, running_devnet
from node.cli.job_steps import (
    client_for,
    copy_result,
    exit_status,
    follow,
    job_request,
    require_free_folder,
)
from node.cli.options import DEFAULT_MODEL, PATH, job_options, json_option
from node.cli.output import Json, say, show, show_json
from node.cli.quote import say_quote
from node.cli.report import show_outcome
from protocol.errors import UserError

SAMPLE = Path(__file__).parent.parent / "data" / "sample.jsonl"
# So few steps need a higher rate than the default to show a change that anyone can see.
_SAMPLE_SETTINGS = {"learning_rate": 1e-3}
_DEFAULT_STEPS = 20


@click.command()
@click.option(
    "--data",
    metavar="FILE",
    help="The rows to train on. [default: 200 answers in a sailor's voice]",
)
@click.option("--model", default=DEFAULT_MODEL, help="A Hugging Face name, or a folder.")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="The folder for the adapter and its receipt. [default: peertune-demo]",
)
@nodes_option
@rpc_option
@job_options
@json_option
def demo(
    data: str | None,
    model: str,
    out: Path | None,
    nodes: int,
    rpc: str | None,
    as_json: bool,
    **settings: Any,
) -> int:
    """Run one job on a private test network.

    The network starts on this machine, with coins that cost nothing, and stops with the job. The
    job has 20 steps, unless --steps or --epochs says otherwise.
    """
    from bootstrap.devnet import ChainOptions
    from node.data.readers.examples import Columns
    from node.data.readers.read import check_readable
    from node.runtime.devnet_plan import REQUESTER

    started = time.monotonic()
    request = job_request(data or SAMPLE, model, settings)
    if "epochs" not in request:
        request.setdefault("steps", _DEFAULT_STEPS)
    if data is None:
        request = _SAMPLE_SETTINGS | request
    columns = Columns(*(settings[f"{name}_column"] for name in ("prompt", "completion", "text")))
    skip_bad_rows = settings["skip_bad_rows"]
    check_readable(Path(request["data_file"]), skip_bad_rows=skip_bad_rows, columns=columns)
    out = out or _unused_folder()
    require_free_folder(out)

    with (
        tempfile.TemporaryDirectory(prefix="peertune-") as folder,
        running_devnet(
            Path(folder), nodes, [model], ChainOptions(rpc), trainers=request.get("trainers", 1)
        ),
    ):
        client = client_for(Path(folder) / REQUESTER)
        say("Preparing the rows.")
        job = client.post("/jobs", request)
        say_quote(job, [])
        job = follow(client, client.post(f"/jobs/{job['job']}/start"))
        if job["result"] is None:
            raise UserError("The job ended before any trainer saw it.")
        job = copy_result(job, out) | {"result": str(out.absolute()), "example": None}
        if job["verdict"] == "accepted":
            say("Trying the adapter on a held-out prompt.")
            job["example"] = client.post(f"/jobs/{job['job']}/try")

    job["seconds"] = round(time.monotonic() - started, 1)
    show_json(job) if as_json else _show_result(job)
    return exit_status(job)


def _unused_folder() -> Path:
    names = itertools.chain(["peertune-demo"], (f"peertune-demo-{n}" for n in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())


def _show_result(job: Json) -> None:
    show_outcome(job)
    if example := job["example"]:
        show("\nA held-out prompt, answered before and after training")
        for label in ("prompt", "before", "after"):
            show(f"  {label:7}" + example[label].replace("\n", "\n" + " " * 9))
    show(f"\nDone in {job['seconds']:.0f} s. `peertune verify {job['out']}` explains the receipt.")
