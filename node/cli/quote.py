"""A job's quote, for a person to read."""

import statistics

from node.cli.output import Json, duration, say
from node.cli.report import has_many_tasks
from protocol.money import format_coins

# Tokens a second through a billion parameters: roughly what two CPU cores train.
_CPU_SPEED = 15
_PROTOCOL_S = 45


def say_quote(job: Json, trainers: list[Json]) -> None:
    recipe, audit = job["recipe"], job["audit"]
    each = " a task" * has_many_tasks(job)
    audits = {
        "sample": f"{audit['steps']} of the steps are recomputed",
        "full": f"every step is recomputed, by {audit['groups']} group(s){each}",
        "none": "none; only the adapter's form and its held-out loss are checked",
    }
    say(f"Data     {job['rows']:,} rows ({job['shape']}), {job['held_out_rows']} of them held out")
    for note in job["notes"]:
        say(f"         {note}")
    steps, rate, tokens = f"{job['steps']:,}", f"{recipe['learning_rate']:g}", "about"
    if bounds := job["bounds"]:
        steps, tokens = f"{bounds['min_steps']:,} to {steps}", "up to"
        rate = f"{bounds['min_learning_rate']:g} to {bounds['max_learning_rate']:g}"
    say(
        f"Training {steps} steps of {recipe['batch_size']} rows, {tokens} {job['tokens']:,} "
        f"tokens; rank {recipe['rank']}, rate {rate}, {recipe['precision']}"
    )
    rounds, disk = job["planned_rounds"], f"{job['log_bytes'] / 1e9:.3g} GB of disk"
    if job["trainers"] > 1:
        say(f"Trainers {job['trainers']}, each on its own shard, merged {rounds} time(s)")
    if has_many_tasks(job):
        say(
            f"Tasks    {job['trainers'] * rounds:,}, audited and paid one by one; each takes {disk}"
        )
        say(f"         This node keeps their adapters: {job['checkpoints_bytes'] / 1e9:.3g} GB")
    bonus, least, target = (
        f"{100 * job[key]:.4g}%" for key in ("bonus", "min_gain", "target_gain")
    )
    say(f"Bonus    up to {bonus} of the bid, as the held-out loss falls by {least} to {target}")
    say(f"Audit    {audits[audit['mode']]}")
    say(f"         {_assurance(job)}")
    say(f"Time     {_expected_time(job, trainers)}")
    for label, key in (("Only", "allowed_trainers"), ("Never", "denied_trainers")):
        if job[key]:
            say(f"{label:9}{', '.join(job[key])}")
    estimate, budget = (format_coins(job[key], 6) for key in ("estimate_wei", "budget_wei"))
    say(f"Price    about {estimate}, from a budget of {budget}; the rest comes back")


def _expected_time(job: Json, trainers: list[Json]) -> str:
    speeds = [each["speed"] for each in trainers if each["staked"] and each["speed"]]
    # A speed that was measured on small tasks is mostly the time to start up.
    speed = max(statistics.median(speeds) if speeds else 0, _CPU_SPEED)
    where = "at this network's measured speed" if speed > _CPU_SPEED else "on a 2-core CPU"
    work = job["training_work"] + job["checking_work"]
    seconds = _PROTOCOL_S * job["planned_rounds"] + work / speed
    return (
        f"about {duration(seconds)} {where}, once a trainer is free; "
        f"it has {duration(job['train_deadline_s'])} to train{' a task' * has_many_tasks(job)}"
    )


def _assurance(job: Json) -> str:
    if job["audit"]["mode"] == "none":
        return "It shows only that the adapter is well formed and helps."
    if job["audit"]["mode"] == "full" and job["recipe"]["precision"] == "float32":
        return "It shows that the agreed training was followed."
    chance = int(job["catch_chance"]["10%"] * 100)
    seen = f"If a tenth are forged, it sees that {chance}% of the time"
    if has_many_tasks(job):
        seen += ", and repeats only the task that it caught"
    return f"{seen}. It does not exclude poison."
