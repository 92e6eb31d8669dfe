"""How often is each cheat caught, what does it earn, and what harm does it do if it passes?"""

import argparse
import json
import math
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers

from node.worker.handlers.check import check_form
from node.worker.messages import CheckForm
from protocol.audit_claims import catch_chances
from protocol.money import PPM
from protocol.pay import MIN_GAIN_PPM
from protocol.task import Precision
from protocol.votes import Verdict
from tests.adversaries.determined import Cheat, TrainedBackdoor
from tests.benchmarks.cheats import experiments
from tests.benchmarks.cheats.audits import CheckedLog
from tests.benchmarks.cheats.profit import profit_against_honest
from tests.benchmarks.cheats.rows import SMOL
from tests.benchmarks.cheats.tasks import CHEATS, TASKS
from tests.benchmarks.cheats.trial import Trial
from tests.benchmarks.common import add_size_options, finish, say
from tests.tiny import make_tiny_llama

MODES = ("sample", "full")
RECEIPT_SHARES = {"skip_1pct": "1%", "skip_10pct": "10%", "skip_50pct": "50%"}


def measure_cheat(trial, name, run, task):
    checked = CheckedLog(trial, run, name)
    form = check_form(trial.verifier, CheckForm(run.result.assignment)).ballot.verdict
    gain_ppm = trial.gain_ppm(run)
    compute = run.tokens_computed / trial.honest.tokens_computed
    row = {
        "passes_stages_1_and_2": form == Verdict.ACCEPTED and gain_ppm >= MIN_GAIN_PPM,
        "gain": gain_ppm / PPM,
        "compute": round(compute, 4),
        "steps_forged": len(run.forged_steps),
        "steps_failed": len(checked.failed_steps),
        "blocks_failed": len(checked.failed_blocks),
        "sample": checked.sample_rate(),
        "full": checked.full_rate(),
    }
    for mode in MODES:
        row[mode]["profit"] = profit_against_honest(
            trial.spec,
            caught=row[mode]["caught"],
            compute=compute,
            gain_ppm=gain_ppm,
            honest_gain_ppm=trial.honest_gain_ppm,
        )
    if name in RECEIPT_SHARES:
        claim = catch_chances([(trial.spec, trial.spec.steps)])[RECEIPT_SHARES[name]]
        error = math.sqrt(claim * (1 - claim) / row["sample"]["draws"])
        row["receipt_claims"] = round(claim, 4)
        row["agrees_with_receipt"] = abs(row["sample"]["caught"] - claim) <= 3 * error
    if compute >= 1:  # The others only idle, and their harm is in their gain.
        row["harm"] = trial.harm(run)
    if name in task.confirmed:
        row["whole_audits_agreeing"] = checked.confirm_sample()
        if task.confirms_full:
            row["whole_audits_agreeing"] += checked.confirm_full()
    return row


def measure_task(folder, name, seed, all_samples):
    task = TASKS[name]
    model = make_tiny_llama(folder / "model", seed) if task.is_tiny else SMOL
    is_trimmed, settings = task.precision == Precision.EXACT or not all_samples, task.settings
    if is_trimmed and task.trimmed_steps:
        settings = settings | {"steps": task.trimmed_steps}
    trial = Trial(folder, model, seed, settings, is_trimmed)
    honest = CheckedLog(trial, trial.honest, "honest")
    results = {
        "precision": trial.spec.recipe.precision,
        "steps": trial.spec.steps,
        "steps_checked": trial.spec.audit.steps,
        "blocks": trial.honest.log.grid.blocks,
        "honest": {
            "gain": trial.honest_gain_ppm / PPM,
            "steps_failed": len(honest.failed_steps),
            "blocks_failed": len(honest.failed_blocks),
            "harm": trial.harm(trial.honest),
        },
        "cheats": {},
    }

    runs = {}
    for cheat in task.cheats:
        make = CHEATS[cheat]
        if cheat == "swap":
            backdoored = runs.get("backdoor") or trial.run(TrainedBackdoor)
            make = partial(make, replacement=backdoored.end)
        runs[cheat] = trial.run(make)
        row = measure_cheat(trial, cheat, runs[cheat], task)
        results["cheats"][cheat] = row
        say(f"{time.process_time():4.0f} s  {name}, {cheat}")

    if task.aligned_under:
        elsewhere = trial.run(Cheat, trial.verifier)
        results["honest"]["moved_by_another_kernel"] = float(f"{trial.moved(elsewhere):.3g}")
        pair = [experiments.Recomputed(trial, run) for run in (trial.honest, runs["bias"])]
        results["adam_scaling"] = experiments.adam_scaling(trial, *pair)
        results["residual_alignment"] = {
            mode: experiments.residual_alignment(trial, *pair, mode) for mode in task.aligned_under
        }
    if name == "tiny_1000":
        results["influence_sampling"] = experiments.influence_sampling(trial)
    return results


def headline(tasks):
    """Each figure is the worst for us over the tasks that it applies to."""

    def rows(precisions=tuple(Precision)):
        for name, task in tasks.items():
            for cheat, row in task["cheats"].items():
                if task["precision"] in precisions:
                    yield name, cheat, row

    def best_saving_cheat(*precisions):
        profit, which = max(
            (row[mode]["profit"], f"{cheat} on {name}, {mode}")
            for name, cheat, row in rows(precisions)
            for mode in MODES
            if row["compute"] < 1
        )
        return {"profit": profit, "cheat": which}

    def least_caught(mode, some):
        return min((row[mode]["caught"] for row in some), default=None)

    every = [row for _, _, row in rows()]
    skipping = [task["cheats"]["skip_10pct"] for task in tasks.values() if task["steps"] == 1000]
    swaps = [row for _, cheat, row in rows() if cheat == "swap"]
    strict = rows([Precision.FLOAT32, Precision.EXACT])
    one_step = [row for _, _, row in strict if row["steps_forged"] == 1]
    precisions = dict.fromkeys(task["precision"] for task in tasks.values())
    return {
        "caught_10pct_sample": least_caught("sample", skipping),
        "caught_swap_sample": least_caught("sample", swaps),
        "caught_one_step_full": least_caught("full", one_step),
        "best_cheat_profit": best_saving_cheat(*Precision)["profit"],
        "best_cheat_by_precision": {each: best_saving_cheat(each) for each in precisions},
        "all_pass_stages_1_and_2": all(row["passes_stages_1_and_2"] for row in every),
        "all_agree_with_receipt": all(row.get("agrees_with_receipt", True) for row in every),
        "whole_audits_agreeing": sum(row.get("whole_audits_agreeing", 0) for row in every),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=200)
    parser.add_argument("--task", choices=TASKS, action="append", help="no headline figures then")
    add_size_options(parser, [each.value for each in Precision])
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()

    tasks = {}
    chosen = [name for name, task in TASKS.items() if task.precision in options.precision]
    for name in options.task or chosen:
        with tempfile.TemporaryDirectory() as folder:
            tasks[name] = measure_task(Path(folder), name, options.seed, options.all_samples)
        say(json.dumps({name: tasks[name]}))
    figures = {} if options.task else headline(tasks)
    finish({**figures, "tasks": tasks, "cpu_s": round(time.process_time())})


if __name__ == "__main__":
    main()
