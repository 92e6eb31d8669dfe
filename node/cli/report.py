"""A job's outcome, for a person to read."""

import textwrap
from collections import Counter

from node.cli.output import Json, show, show_table
from protocol.money import format_coins, short_address

_PURPOSES = {
    "base": "the winning bid",
    "bonus": "bonus for quality",
    "bond": "its bond back",
    "fee": "fee for checking",
    "refund": "unspent budget",
    "compensation": "compensation from bonds and penalties",
    "appeal_bond": "unspent appeal bond",
    "burn": "burned, so that no party can gain by causing it",
}


def has_many_tasks(job: Json) -> bool:
    return bool(job["trainers"] * job["planned_rounds"] > 1)


def show_choices(job: Json) -> None:
    for choice in job["choices"][-job["trainers"] :] if has_many_tasks(job) else job["choices"]:
        price = format_coins(choice["price_wei"], 6)
        text = f"Chose {short_address(choice['trainer'])} at {price}. {choice['why']}"
        show(textwrap.fill(text, 100, subsequent_indent="  "))


def show_rounds(job: Json) -> None:
    if not has_many_tasks(job) or not job["rounds"]:
        return
    show()
    rows = (
        [
            each["round"],
            shard["shard"],
            shard["trainer"] and short_address(shard["trainer"]),
            each["step"],
            each["loss"] and f"{each['loss']:.4f}",
            _fate(shard),
        ]
        for each in job["rounds"]
        for shard in each["shards"]
    )
    headings = ["round", "shard", "trainer", "checkpoint's step", "its loss", "what became of it"]
    shown = [at for at in range(len(headings)) if at != 1 or job["trainers"] > 1]
    show_table([headings[at] for at in shown], ([row[at] for at in shown] for row in rows))


def _fate(shard: Json) -> str:
    text = f"left out: {shard['why_left_out']}" if shard["why_left_out"] else str(shard["fate"])
    failed = ", ".join(
        f"{short_address(x['trainer'])} ({x['how'].replace('_', ' ')})" for x in shard["failed"]
    )
    if failed:
        text += f"; reassigned from {failed}" if shard["fate"] == "used" else f"; failed: {failed}"
    return text


def _show_many(job: Json) -> None:
    """Each task's votes and payments are in --json, and in `peertune ledger`."""
    if job["verdict"] == "accepted" and not job["complete"]:
        why = f", as {job['why_stopped']}" if job.get("why_stopped") else ""
        show(f"This is the adapter at step {job['steps_done']:,} of {job['steps']:,}{why}.")
    fates = [shard["fate"] for each in job["rounds"] for shard in each["shards"]]
    if job["trainers"] > 1:
        show(f"{fates.count('used'):,} of {len(fates):,} contributions were merged.")
    _show_losses(job)
    if job["loss_before"] and job["rounds"][-1]["adapter"] and not job["rounds"][-1]["loss"]:
        show("No verifier sees the last merge, so this node measured it.")
    show_rounds(job)
    tasks = [*job["earlier_tasks"], job]
    totals = Counter[tuple[str, str]]()
    for payment in (each for task in tasks for each in task["payments"]):
        totals[payment["role"], payment["purpose"]] += payment["amount_wei"]
    show(f"\nPaid out over {len(tasks):,} tasks")
    show_table(
        ["to", "amount", "for"],
        (
            [role, format_coins(wei, 8), _PURPOSES[why]]
            for (role, why), wei in sorted(totals.items())
        ),
    )
    cost = format_coins(abs(job["cost_wei"]), 8)
    show(
        f"The job cost {cost}, and gas."
        if job["cost_wei"] >= 0
        else f"You gained {cost}, less gas."
    )


def show_outcome(task: Json) -> None:
    show()
    if has_many_tasks(task):
        _show_headline(task)
        _show_many(task)
        return
    for earlier in task["earlier_tasks"]:
        back_wei = sum(x["amount_wei"] for x in earlier["payments"] if x["role"] == "requester")
        budget, back = _coins(earlier["deposits"][0]), format_coins(back_wei, 8)
        show(
            f"An earlier task, by {short_address(earlier['trainer'])}, failed: {earlier['reason']}."
        )
        show(f"Of its budget of {budget}, {back} came back, with any compensation.")
    _show_headline(task)
    _show_quality(task)
    if task["votes"]:
        show("\nVotes")
        show_table(["verifier", "vote", "distance", "judged", "reason"], map(_vote, task["votes"]))
    show("\nPaid in")
    show_table(
        ["from", "role", "amount", "as"],
        ([short_address(x["from"]), x["role"], _coins(x), x["kind"]] for x in task["deposits"]),
    )
    show("\nPaid out")
    show_table(
        ["to", "role", "amount", "for"],
        (
            [short_address(x["to"]), x["role"], _coins(x), _PURPOSES[x["purpose"]]]
            for x in task["payments"]
        ),
    )
    if task.get("gas_used"):
        show(f"\nGas used by all parties: {task['gas_used']:,}")


def _show_headline(task: Json) -> None:
    colour = "green" if task["verdict"] == "accepted" else "red"
    show(f"{task['verdict'].capitalize()}: {task['reason']}.", bold=True, colour=colour)


def _show_losses(task: Json) -> None:
    before, after = task["loss_before"], task["loss_after"]
    if before is not None:
        show(f"Held-out loss: {before:.4f} before, {after:.4f} after ({after / before - 1:+.1%}).")
    if why := task.get("why_not_evaluated"):
        show(f"Your evaluation rows were not measured. {why}")
    if own := task.get("evaluation"):
        show(
            f"On your {own['rows']:,} evaluation rows: {own['loss_before']:.4f} before, "
            f"{own['loss_after']:.4f} after."
        )


def _show_quality(task: Json) -> None:
    _show_losses(task)
    if task["verdict"] != "accepted":
        return
    if task["loss_before"] is None:
        show("The held-out rows never reached the verifiers, so quality counts as full.")
    elif task["quality"] == 0:
        show(
            "The loss fell by less than the minimum gain. The agreed training was done, so the bid "
            "is paid, without a bonus. Try more steps or another --lr."
        )
    if task["steps_done"] < task["steps"]:
        show(
            f"Training diverged at step {task['steps_done'] + 1} of {task['steps']}. The adapter "
            "and the pay are for the steps before it. Try a lower --lr."
        )


def _vote(vote: Json) -> list[object]:
    distance = None if vote["distance"] is None else f"{vote['distance']:.3g}× bound"
    name = short_address(vote["verifier"]) + (" (appeal)" if vote["on_appeal"] else "")
    return [name, vote["vote"], distance, vote["judgement"], vote["reason"]]


def _coins(entry: Json) -> str:
    return format_coins(entry["amount_wei"], 8)
