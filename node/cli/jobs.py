"""The commands that ask a running node about itself, its peers and its jobs."""

from pathlib import Path
from urllib.parse import quote

import click

from node.cli import job_steps
from node.cli.job_steps import client_for, copy_result
from node.cli.options import PATH, home_option, json_option
from node.cli.output import Json, duration, show, show_json, show_table
from node.cli.report import show_choices, show_outcome, show_rounds
from node.cli.wording import coins
from protocol.errors import UserError

_BAR_WIDTH = 12
_STATES = {
    "quoted": "priced, but not started",
    "abandoned": "dropped before anything was spent",
    "open": "waiting for bids",
    "assigned": "waiting for the chosen trainer",
    "checking": "being checked",
    "undecided": "ended with no verdict",
    "expired": "expired, as no trainer took it",
    "unmerged": "ended with no adapter to merge",
}


@click.command()
@home_option
@json_option
def jobs(home: Path, as_json: bool) -> None:
    """List this node's jobs."""
    listing = client_for(home).get("/jobs")
    if as_json:
        return show_json(listing)
    rows = (
        [job["job"], _describe_state(job), _steps(job), job["model"], Path(job["data_file"]).name]
        for job in listing["jobs"]
    )
    return show_table(["job", "state", "steps", "model", "data"], rows)


@click.command()
@click.argument("job_id", metavar="[JOB]", required=False)
@home_option
@json_option
def status(job_id: str | None, home: Path, as_json: bool) -> None:
    """Show one job, or with no JOB the node itself."""
    client = client_for(home)
    if job_id is not None:
        job = client.get(_path(job_id))
        if as_json:
            return show_json(job)
        show(f"Job {job['job']}: {_describe_state(job)}.")
        if job["progress"]:
            show(f"Steps    {_steps(job)}")
            show(f"Latest   {job['progress']['latest']}")
        show_choices(job)
        return show_outcome(job) if job["verdict"] else show_rounds(job)

    node = client.get("/node")
    if as_json:
        token_file = str(client.home.api_token_file)
        return show_json(node | {"api_url": client.url, "api_token_file": token_file})
    show(f"Roles    {', '.join(node['roles'])}")
    show(f"Address  {node['address']}")
    show(f"Balance  {coins(node['balance_wei'])}")
    show(f"Peers    {node['peers']} connected")
    return show(f"Join at  {' or '.join(node['multiaddrs'])}")


@click.command()
@home_option
@json_option
def peers(home: Path, as_json: bool) -> None:
    """List the peers that this node is connected to.

    A peer's roles are those that it has locked a deposit for, which is called its stake.
    """
    listing = client_for(home).get("/peers")
    if as_json:
        return show_json(listing)
    rows = (
        [peer["peer_id"], peer["address"], ", ".join(peer["roles"]) or None, peer["staked"]]
        for peer in listing["peers"]
    )
    return show_table(["peer", "address", "roles", "coins staked"], rows)


@click.command()
@click.argument("job_id", metavar="JOB")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job ends.")
@home_option
@json_option
def logs(job_id: str, follow: bool, home: Path, as_json: bool) -> None:
    """Show what has happened to a job so far."""
    client = client_for(home)
    if follow:
        job_steps.follow(client, client.get(_path(job_id)))
    if as_json:
        show_json(client.get(f"{_path(job_id)}/lines"))
    elif not follow:
        for line in client.get(f"{_path(job_id)}/lines")["lines"]:
            show(line["text"])


@click.command()
@click.argument("job_id", metavar="JOB")
@home_option
@json_option
def cancel(job_id: str, home: Path, as_json: bool) -> None:
    """Cancel a job, and get back what is not spent.

    A trainer that has begun may finish its task and be paid. You get whatever has been accepted.
    """
    job = client_for(home).post(f"{_path(job_id)}/cancel")
    show_json(job) if as_json else show(f"Job {job['job']}: {_describe_state(job)}.")


@click.command()
@click.argument("job_id", metavar="JOB")
@click.option(
    "--out", type=PATH, metavar="DIR", help="The folder to copy to. [default: adapter-JOB]"
)
@click.option(
    "--checkpoint",
    metavar="N|latest",
    help="Take the adapter as it was after this round, even while the job runs.",
)
@home_option
@json_option
def download(
    job_id: str, out: Path | None, checkpoint: str | None, home: Path, as_json: bool
) -> None:
    """Copy a job's adapter and receipt to a folder."""
    client, suffix = client_for(home), ""
    if checkpoint is None:
        job = client.get(_path(job_id))
    elif checkpoint.isalnum():
        job = client.post(f"{_path(job_id)}/checkpoints/{quote(checkpoint)}")
        suffix = f"-step-{job['step']}"
    else:
        raise UserError("--checkpoint takes a round's number, or `latest`.")
    if job["result"] is None:
        message = f"Job {job['job']} has no result: it is {_describe_state(job)}."
        if any(each["step"] for each in job["rounds"]):
            message += " --checkpoint latest fetches what there is."
        raise UserError(message)
    job = copy_result(job, out or Path(f"adapter-{job['job']}{suffix}"))
    if as_json:
        show_json(job)


def _path(job_id: str) -> str:
    if not job_id.isalnum():
        raise UserError(f"{job_id!r} is not a job's id. `peertune jobs` lists them.")
    return f"/jobs/{quote(job_id)}"


def _steps(job: Json) -> str:
    if job["phase"] != "training" and not (job["progress"] and job["planned_rounds"] > 1):
        return f"{job['steps']:,}"
    done, eta_s = job["progress"]["steps_done"], job["progress"]["eta_s"]
    filled = _BAR_WIDTH * done // job["steps"]
    bar = "█" * filled + "░" * (_BAR_WIDTH - filled)
    return f"{bar} {done:,}/{job['steps']:,}" + (f", {duration(eta_s)} left" if eta_s else "")


def _describe_state(job: Json) -> str:
    if job["phase"] == "closed":
        return (
            f"{job['verdict']}, and still fetching the result"
            if job["verdict"]
            else "collecting results"
        )
    if job["verdict"] == "accepted" and not job["complete"]:
        return f"accepted up to step {job['steps_done']:,}"
    if job["state"] == "cancelling" and job["phase"]:
        return f"cancelling, and still {_STATES.get(job['phase'], job['phase'])}"
    code = str(job["verdict"] or job["phase"] or job["state"])
    return _STATES.get(code, code)
