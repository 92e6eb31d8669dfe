"""How far a running job has come, and what it is waiting for, from the lines of its story."""

from collections.abc import Sequence
from typing import Any

from node.jobs.book import Line

PACE_LINES = 50  # The latest lines, from which the pace is taken.


def progress_of(lines: Sequence[Line], steps: int) -> dict[str, Any]:
    """`eta_s` is for training alone, from the latest step on, at the present trainer's pace."""
    run: list[Line] = []
    for line in lines:
        if line.key.split(" ")[1:2] in (["posted"], ["lapse"]):  # Training starts over.
            run = []
        elif line.steps_done is not None:
            run.append(line)
    first, last = (run[0], run[-1]) if run else (Line("", ""), Line("", ""))
    done, eta_s = last.steps_done or 0, None
    if paced := done - (first.steps_done or 0):
        eta_s = round((steps - done) * (last.time - first.time) / paced)
    latest = lines[-1].text if lines else None
    return {"steps_done": done, "loss": last.loss, "eta_s": eta_s, "latest": latest}
