"""`verify --replay`: running the replay, its progress, and its outcome in words."""

import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from node.cli.job_steps import data_argument
from node.cli.output import Json, duration, say, show, show_wrapped
from node.cli.wording import counted
from protocol.errors import LocalError, PeerError, UserError

REPLAY_DIFFERS = 3  # The exit status. Any failure to replay gives 1.
_TIMED_STEPS = 3  # After the first, which also pays for loading the model.
_LINE_EVERY_S = 60


def run_replay(
    folder: Path,
    data: str,
    *,
    split: str | None,
    subset: str | None,
    model: str | None,
    device: str | None,
) -> Json:
    """Replay a result that has verified and is replayable, and return the report."""
    from node.results.replay import JobReplay
    from node.worker.blocking_client import blocking_worker

    data_file, started = data_argument(data, split, subset), time.monotonic()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="peertune-replay-") as scratch,
            blocking_worker(device or "auto", for_training=True) as worker,
        ):
            replay = JobReplay(folder, worker, Path(scratch))
            # The rows come first, since the model may be a long download.
            say(f"Making the job's rows again from {data}.")
            key = replay.rebuild_rows(data_file)
            say("They are the rows that the job committed to. Loading the base model.")
            model_folder = replay.find_model(model)
            with _progress(replay.steps) as on_step:
                report = replay.train(key, model_folder, on_step)
    except PeerError as error:  # Of a spec that no honest node would have taken.
        raise UserError(f"{folder} cannot be replayed: {error}.") from error
    except OSError as error:
        where = error.filename or tempfile.gettempdir()
        raise LocalError(f"The replay cannot use {where}: {error.strerror}.") from error
    return report | {"elapsed_s": round(time.monotonic() - started, 1)}


class Pace:
    """A replay's speed, and the lines that say how long it has left."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._first_at = self._said_at = 0.0

    def line(self, done: int, now: float) -> str | None:
        """Note that `done` steps had ended at `now`, and return a line if one is due."""
        if done == 1:
            self._first_at = now
        timed = done - 1
        is_due = timed == _TIMED_STEPS or now - self._said_at >= _LINE_EVERY_S
        if timed < _TIMED_STEPS or done == self._steps or not is_due:
            return None
        self._said_at, step_s = now, (now - self._first_at) / timed
        left = duration(step_s * (self._steps - done))
        return f"Step {done:,} of {self._steps:,}, at {step_s:.2f} s a step: about {left} left."


@contextmanager
def _progress(steps: int) -> Iterator[Callable[[int], None]]:
    """Yield what to call after each step. A terminal gets a bar, and a log a line a minute."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, pace = Console(stderr=True, markup=False, highlight=False, emoji=False), Pace(steps)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=3600,
    ) as live:
        bar = live.add_task("Replaying", total=steps)

        def on_step(done: int) -> None:
            live.update(bar, completed=done)
            line = pace.line(done, time.monotonic())
            if line and (not console.is_terminal or done == 1 + _TIMED_STEPS):
                console.print(line, soft_wrap=True)

        yield on_step


def show_replay(result: Json, folder: Path) -> None:
    """End `verify`'s output with the replay's outcome, or else with how to run one."""
    if "replay" not in result:
        if result["replayable"]:
            show("\nThis job ran in exact arithmetic, so you need not trust any verifier.")
            show("To train it again here from its data, and compare every step:")
            show(f"  peertune verify {shlex.quote(str(folder))} --replay DATA")
        return
    replay = result["replay"]
    if (difference := replay["difference"]) is None:
        show("\nThe replay gave the same adapter, bit for bit.", bold=True, colour="green")
        text = f"It trained {counted(replay['steps'], 'step')} again here, and each one matched."
        if replay["diverged_at"]:
            text += (
                f" Step {replay['diverged_at']:,} diverges here too, so the job was right to stop."
            )
        show_wrapped(f"{text} This check needs no trust in any trainer or verifier.")
        return
    show(
        "\nThe replay differs: this is not the training that was paid for.", bold=True, colour="red"
    )
    show_wrapped(difference["explanation"])
    show(f"  Trainer: {difference['trainer']}")
    show(f"  Task:    {difference['task']}")
    if replay["tasks"] > 1:
        show(f"  In round {difference['round']}, shard {difference['shard']}")
    show_wrapped(
        "Your data and the base model are the job's own, so neither is the cause. Do not use this "
        f"adapter. To train it again, submit the job with --deny-trainer {difference['trainer']}."
    )
    if not result["checked_on_chain"]:
        show_wrapped(
            "The order of the rows was not compared with the chain, so whoever made this folder "
            "could have changed it to blame an honest trainer. To rule that out, verify it with "
            "--rpc."
        )
