"""How far a running job has come, and what it is waiting for, from the lines of its story."""

from collections.abc import Sequence
from typing import Any

from node.jobs.book import Line

PACE_LINES = 50  # The latest lines, from which the pace is taken.


def curve_of(lines: Sequence[Line]) -> list[Line]:
    """The lines of steps, less those of trainers who failed."""
    curve: list[Line] = []
    for line in lines:
        if line.resumes_from is not None:
            curve = [each for each in curve if (each.steps_done or 0) <= line.resumes_from]
        elif line.steps_done is not None:
            curve.append(line)
    return curve


def progress_of(lines: Sequence[Line], steps: int, accepted_steps: int = 0) -> dict[str, Any]:
    """`eta_s` is for training alone, from the latest step on, at the present trainer's pace."""
    run = [line for line in curve_of(lines) if (line.steps_done or 0) > accepted_steps]
    first, last = (run[0], run[-1]) if run else (Line("", ""), Line("", ""))
    done, eta_s = last.steps_done or accepted_steps, None
    if run and (paced := done - (first.steps_done or 0)):
        eta_s = round((steps - done) * (last.time - first.time) / paced)
    latest = lines[-1].text if lines else None
    return {"steps_done": done, "loss": last.loss, "eta_s": eta_s, "latest": latest}
