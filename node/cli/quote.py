"""Prints a job's quote: what will be trained and checked, and the time and price."""

import statistics
import textwrap

from node.cli.output import WIDTH, Json, duration, say
from node.cli.report import has_many_tasks
from node.cli.wording import coins, counted

# Tokens a second through a billion parameters: roughly what two CPU cores train.
_CPU_SPEED = 15
_PROTOCOL_S = 45


def say_quote(job: Json, trainers: list[Json]) -> None:
    rows = f"{job['rows']:,} rows ({job['shape']})"
    _say("Data", f"{rows}, {job['held_out_rows']} of them held out to measure the loss")
    for note in job["notes"]:
        _say("", note)
    _say("Training", _training(job))
    if why := job.get("why_precision"):
        _say("", f"The precision is {job['precision']}, because {why}.")
    if has_many_tasks(job):
        _say_tasks(job)
    _say("Bonus", _bonus(job))
    _say("Audit", _audit(job))
    _say("", _assurance(job))
    _say("Time", _expected_time(job, trainers))
    for label, key in (("Only", "allowed_trainers"), ("Never", "denied_trainers")):
        if job[key]:
            _say(label, ", ".join(job[key]))
    estimate, budget = coins(job["estimate_wei"]), coins(job["budget_wei"])
    _say("Price", f"about {estimate}, from a budget of {budget}; what is not spent comes back")


def _say(label: str, text: str) -> None:
    lines = textwrap.wrap(text, WIDTH - 9, break_long_words=False, break_on_hyphens=False)
    say(f"{label:9}" + f"\n{'':9}".join(lines))


def _training(job: Json) -> str:
    recipe = job["recipe"]
    steps, rate, roughly = f"{job['steps']:,}", f"{recipe['learning_rate']:g}", "about"
    if bounds := job["bounds"]:
        steps, roughly = f"{bounds['min_steps']:,} to {steps}", "up to"
        rate = f"{bounds['min_learning_rate']:g} to {bounds['max_learning_rate']:g}"
    return (
        f"{steps} steps of {recipe['batch_size']} rows, {roughly} {job['tokens']:,} tokens; "
        f"LoRA rank {recipe['rank']}, learning rate {rate}, {recipe['precision']}"
    )


def _say_tasks(job: Json) -> None:
    trainers, rounds = job["trainers"], job["planned_rounds"]
    if trainers > 1:
        merges = counted(rounds, "time")
        _say(
            "Trainers",
            f"{trainers}, each with its own share of the rows; their adapters are merged {merges}",
        )
    disk = f"{job['log_bytes'] / 1e9:.3g} GB of its trainer's disk"
    _say("Tasks", f"{trainers * rounds:,}, audited and paid one by one; each takes {disk}")
    _say("", f"This node keeps their adapters: {job['checkpoints_bytes'] / 1e9:.3g} GB")


def _bonus(job: Json) -> str:
    bonus, least, target = (
        f"{100 * job[key]:.4g}%" for key in ("bonus", "min_gain", "target_gain")
    )
    return (
        f"up to {bonus} on top of the trainer's bid. It starts when the held-out loss falls by "
        f"{least}, and is paid in full at {target}"
    )


def _audit(job: Json) -> str:
    audit = job["audit"]
    if audit["mode"] == "none":
        return "none; verifiers check only the adapter's file and its held-out loss"
    if audit["mode"] == "sample":
        return f"verifiers recompute {audit['steps']} of the steps, picked at random"
    text = f"every step is recomputed, by {counted(audit['groups'], 'group')} of verifiers"
    if "shares" in audit:
        seats = counted(audit["shares"], "verifier")
        text = f"every step is recomputed, by {audit['copies']} of {seats}"
    return f"{text} for each task" if has_many_tasks(job) else text


def _assurance(job: Json) -> str:
    if job["audit"]["mode"] == "none":
        return "This shows only that the adapter is well formed and lowers the loss."
    if job["audit"]["mode"] == "full" and job["recipe"]["precision"] == "exact":
        return "This shows that the agreed training was followed, bit for bit."
    if job["audit"]["mode"] == "full" and job["recipe"]["precision"] == "float32":
        return "This shows that the agreed training was followed."
    chance = int(job["catch_chance"]["10%"] * 100)
    caught = f"A trainer who fakes a tenth of the steps is caught {chance}% of the time"
    if has_many_tasks(job):
        caught += ", and only the task that was caught is trained again"
    if job["recipe"]["precision"] == "exact":
        return f"{caught}. A change in a step that is not picked, such as a backdoor, can pass."
    return f"{caught}. A small, deliberate change, such as a backdoor, can still pass."


def _expected_time(job: Json, trainers: list[Json]) -> str:
    speeds = [each["speed"] for each in trainers if each["staked"] and each["speed"]]
    # A speed that was measured on small tasks is mostly the time to start up.
    speed = max(statistics.median(speeds) if speeds else 0, _CPU_SPEED)
    where = "at this network's measured speed" if speed > _CPU_SPEED else "on a 2-core CPU"
    work = job["training_work"] + job["checking_work"]
    seconds = _PROTOCOL_S * job["planned_rounds"] + work / speed
    deadline = f"its deadline is {duration(job['train_deadline_s'])}"
    if has_many_tasks(job):
        deadline += " for each task"
    return f"about {duration(seconds)} {where}, once a trainer is free; {deadline}"
