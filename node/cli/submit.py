"""The command `submit`: quote a job, ask for consent, post it, and perhaps wait for it."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from node.cli.job_steps import (
    client_for,
    command_for,
    copy_result,
    exit_status,
    follow,
    job_request,
    require_free_folder,
)
from node.cli.options import PATH, home_option, job_options, json_option
from node.cli.output import say, show, show_json
from node.cli.quote import say_quote
from node.cli.report import show_outcome
from node.cli.settings_file import CommandWithSettingsFile
from node.common.files import user_path
from protocol.errors import UserError


def _job_file(given: Mapping[str, Any]) -> Path | None:
    """Find the file of settings: --config, or else a FILE that ends in .toml."""
    named: Path | None = given["config_file"]
    if named is None and (given["data"] or "").lower().endswith(".toml"):
        return user_path(given["data"])
    return named


@click.command(cls=CommandWithSettingsFile, find_file=_job_file)
@click.argument("data", metavar="FILE", required=False)
@click.option("--model", help="A Hugging Face name, or a folder. [required without --from]")
@click.option(
    "--config",
    "config_file",
    type=PATH,
    metavar="TOML",
    help="A file of settings. Flags override it.",
)
@click.option("--wait", is_flag=True, help="Follow the job to its end.")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="Wait for the job, and put the adapter and its receipt here.",
)
@click.option("-y", "--yes", is_flag=True, help="Accept the price without asking.")
@job_options
@home_option
@json_option
@click.pass_context
def submit(context: click.Context, /, config_file: Path | None, **given: Any) -> int:
    """Price a fine-tuning job, and offer it to trainers.

    FILE is a data file, a folder of them, a Hub dataset's name, or a TOML file of settings.
    """
    if config_file is None and context.default_map is not None:  # FILE held the settings.
        given["data"] = context.default_map.get("data")
    # With no terminal to ask at, a typed budget is the consent to spend it. A file's is not.
    typed = context.get_parameter_source("budget_wei") == click.core.ParameterSource.COMMANDLINE
    given["yes"] |= typed and not sys.stdin.isatty()
    if given["start_adapter"] is not None:
        given["model"] = given["model"] or ""
    for name, flag in (("data", "FILE"), ("model", "--model")):
        if given[name] is None:
            raise click.UsageError(f"Give {flag}, or set `{name}` in a TOML file.")
    return _submit(**given)


def _submit(
    data: str,
    model: str,
    wait: bool,
    out: Path | None,
    yes: bool,
    home: Path,
    as_json: bool,
    **settings: Any,
) -> int:
    client = client_for(home)
    if out is not None:
        require_free_folder(out)
    request = job_request(data, model, settings)
    if not (yes or sys.stdin.isatty()):
        raise UserError("There is no terminal to confirm the price at. Pass -y or --budget.")

    say(f"Preparing {data} for {model or settings['start_adapter']}.")
    job = client.post("/jobs", request)
    say_quote(job, client.get("/reputation")["peers"])
    if not (yes or click.confirm("Start the job at this price?", err=True)):
        client.post(f"/jobs/{job['job']}/cancel")
        raise UserError("The job was not started. Nothing was spent.")
    job = client.post(f"/jobs/{job['job']}/start")

    if not wait and out is None:
        show_json(job) if as_json else show(f"Started job {job['job']}.")
        say(f"Follow it with {command_for(client, 'logs -f', job)}.")
        return 0
    try:
        job = follow(client, job)
    except KeyboardInterrupt:
        say(f"Job {job['job']} carries on. {command_for(client, 'cancel', job)} stops it.")
        raise
    if job["result"] is None:
        raise UserError(f"Job {job['job']} ended before any trainer saw it. Nothing was spent.")
    if not as_json:
        show_outcome(job)
    if out is not None:
        job = copy_result(job, out)
    else:
        say(f"{command_for(client, 'download', job)} fetches the result.")
    if as_json:
        show_json(job)
    return exit_status(job)
