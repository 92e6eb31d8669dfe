"""The steps that commands share: build a job's request, follow the job, and copy its result."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.cli.output import Json, printable, say
from node.common.files import user_path
from protocol.errors import UserError

if TYPE_CHECKING:
    from node.client.http import NodeClient

# Those that any result may have. The tokenizer's other files are known only at the end.
_RESULT_FILES = (
    "adapter_model.safetensors",
    "adapter_config.json",
    "receipt.json",
    "README.md",
    "metrics.json",
    "replay.json",
    "replay_start.enc",
    "contributions",
    "tokenizer.json",
    "tokenizer_config.json",
)


def client_for(home: Path) -> "NodeClient":
    from node.client.http import NodeClient
    from node.store.home import Home

    return NodeClient(Home(home))


def data_argument(text: str | Path, split: str | None = None, config: str | None = None) -> Path:
    """Find a file or folder, or else fetch a Hub dataset, since workers cannot reach the Hub."""
    path = user_path(text)
    if not path.parent.exists():
        from node.data.readers.hub import fetch_dataset, is_dataset_name

        if is_dataset_name(str(text)):
            say(f"There is no file {text}, so fetching the Hub dataset of that name.")
            return fetch_dataset(str(text), split=split, config=config)
    if split or config:
        raise UserError(f"--split and --subset go with a Hub dataset, and {text} is a path.")
    return path


def adapter_argument(text: str) -> Path:
    """Find a folder, or else fetch a Hub adapter."""
    path = user_path(text)
    if not os.path.exists(path.parent):  # noqa: PTH110  # Never raises.
        from node.models.errors import reported_as
        from node.models.hub import download_adapter, is_hub_name

        if is_hub_name(text):
            say(f"There is no folder {text}, so fetching the Hub adapter of that name.")
            with reported_as(UserError, text):
                return download_adapter(text)
    return path


def job_request(data: str | Path, model: str, settings: dict[str, Any]) -> Json:
    """Build the body of a request for a job. Paths are absolute, as the node runs elsewhere."""
    if settings["steps"] is not None and settings["epochs"] is not None:
        raise UserError("Give --steps or --epochs, not both.")
    given = {name: value for name, value in settings.items() if value is not None}
    path = data_argument(data, given.pop("split", None), given.pop("config", None))
    if "start_adapter" in given and given.keys() & {"rank", "alpha", "target_modules"}:
        from node.jobs.request import SHAPE_IS_THE_ADAPTERS

        raise UserError(SHAPE_IS_THE_ADAPTERS)
    if "start_adapter" in given:
        given["start_adapter"] = adapter_argument(given["start_adapter"])
    for name in given.keys() & {"eval_file", "start_adapter"}:
        given[name] = str(given[name].absolute())
    return {"data_file": str(path.absolute()), "model": model_argument(model), **given}


def model_argument(model: str) -> str:
    return str(Path(model).absolute()) if model and Path(model).exists() else model


def command_for(client: "NodeClient", command: str, job: Json) -> str:
    return f"`peertune {command} {job['job']} --home {shlex.quote(str(client.home.path))}`"


def follow(client: "NodeClient", job: Json) -> Json:
    """Show the job's events as they happen, and return its summary once it has ended."""
    from node.client.http import NodeNotRunningError

    try:
        return _follow(client, job)
    except NodeNotRunningError:
        raise UserError(
            f"The node in {client.home.path} has stopped. Do not submit again: job {job['job']} "
            "and its budget are kept. Start the node, and follow the job with "
            f"{command_for(client, 'logs -f', job)}."
        ) from None


def _follow(client: "NodeClient", job: Json) -> Json:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    columns = (SpinnerColumn(), *Progress.get_default_columns())
    seen, ended = 0, False
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=3600,
    ) as live:
        bar = live.add_task("Waiting", total=job["steps"])
        while not ended:
            page = client.get(f"/jobs/{job['job']}/lines?start={seen}")
            seen, ended = seen + len(page["lines"]), page["ended"]
            for line in page["lines"]:
                done = line["steps_done"]
                if done is not None and console.is_terminal:
                    live.update(bar, completed=done, description=line["text"])
                else:
                    if line["resumes_from"] is not None:  # A new trainer has a pace of its own.
                        live.reset(bar, completed=line["resumes_from"])
                    console.print(printable(line["text"]), soft_wrap=True)
    summary: Json = client.get(f"/jobs/{job['job']}")
    return summary


def exit_status(job: Json) -> int:
    """Return 0 only for a whole, accepted job. One that stopped early is not what was asked for."""
    return 0 if job["verdict"] == "accepted" and job["complete"] else 1


def require_free_folder(out: Path, names: Sequence[str] = _RESULT_FILES) -> None:
    """Refuse a folder that cannot be written, or that holds a result, before anything is spent."""
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write to {out}: {nearest} is not a writable folder.")
    if taken := [name for name in names if (out / name).exists()]:
        raise UserError(f"{out} already holds {taken[0]}. Pass another --out, or remove it.")


def copy_result(job: Json, out: Path) -> Json:
    try:
        files = sorted(x for x in Path(job["result"]).iterdir() if not x.name.startswith("."))
    except OSError as error:
        raise UserError(f"Cannot read the result in {job['result']}: {error.strerror}.") from error
    require_free_folder(out, [file.name for file in files])
    try:
        out.mkdir(parents=True, exist_ok=True)
        for file in files:
            (shutil.copytree if file.is_dir() else shutil.copyfile)(file, out / file.name)
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror or error}. The result is in {job['result']}."
        ) from error
    what = "adapter and its receipt are" if job["verdict"] == "accepted" else "receipt is"
    say(f"The {what} in {out}.")
    return job | {"out": str(out.absolute())}
