"""Prints a job's outcome: its verdict, losses, rounds, votes and payments."""

from collections import Counter, defaultdict

from node.cli.output import Json, show, show_table, show_wrapped
from node.cli.wording import (
    coins,
    describe_deposit,
    describe_distance,
    describe_judgement,
    describe_outcome,
    describe_payment,
    describe_vote,
)
from protocol.money import format_coins, short_address

_LAPSES = {"timed_out": "missed its deadline", "stalled": "stopped answering"}


def has_many_tasks(job: Json) -> bool:
    return bool(job["trainers"] * job["planned_rounds"] > 1)


def show_choices(job: Json) -> None:
    for choice in job["choices"][-job["trainers"] :] if has_many_tasks(job) else job["choices"]:
        trainer, bid = short_address(choice["trainer"]), coins(choice["price_wei"])
        show_wrapped(f"Chose trainer {trainer}, which bid {bid}. {choice['why']}", rest="  ")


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
    headings = ["round", "shard", "trainer", "checkpoint's step", "held-out loss", "its work"]
    shown = [at for at in range(len(headings)) if at != 1 or job["trainers"] > 1]
    show_table([headings[at] for at in shown], ([row[at] for at in shown] for row in rows))


def _fate(shard: Json) -> str:
    text = f"left out: {shard['why_left_out']}" if shard["why_left_out"] else str(shard["fate"])
    failed = ", ".join(
        f"{short_address(x['trainer'])} ({_LAPSES.get(x['how']) or describe_outcome(x['how'])})"
        for x in shard["failed"]
    )
    if failed:
        text += f"; reassigned from {failed}" if shard["fate"] == "used" else f"; failed: {failed}"
    return text


def _show_many_tasks(job: Json) -> None:
    """Sum up a job of several tasks. Each one's votes are in --json, and its pay in `ledger`."""
    if job["verdict"] == "accepted" and not job["complete"]:
        why = f", as {job['why_stopped']}" if job.get("why_stopped") else ""
        show(f"This is the adapter at step {job['steps_done']:,} of {job['steps']:,}{why}.")
    fates = [shard["fate"] for each in job["rounds"] for shard in each["shards"]]
    if job["trainers"] > 1:
        show(f"{fates.count('used'):,} of the trainers' {len(fates):,} adapters were merged.")
    _show_losses(job)
    if job["loss_before"] and job["rounds"][-1]["adapter"] and not job["rounds"][-1]["loss"]:
        show("No verifier sees the last merged adapter, so this node measured its loss.")
    show_rounds(job)
    tasks = [*job["earlier_tasks"], job]
    totals = Counter[tuple[str, str]]()
    for payment in (each for task in tasks for each in task["payments"]):
        totals[payment["role"], payment["purpose"]] += payment["amount_wei"]
    show(f"\nPaid out over {len(tasks):,} tasks")
    show_table(
        ["to", "coins", "for"],
        (
            [role, format_coins(wei, 8), describe_payment(why)]
            for (role, why), wei in sorted(totals.items())
        ),
    )
    cost = coins(abs(job["cost_wei"]), 8)
    show(
        f"The job cost {cost}, plus the chain's transaction fees (gas)."
        if job["cost_wei"] >= 0
        else f"You gained {cost}, less the chain's transaction fees (gas)."
    )


def show_outcome(task: Json) -> None:
    show()
    if has_many_tasks(task):
        _show_headline(task)
        _show_many_tasks(task)
        return
    for earlier in task["earlier_tasks"]:
        back_wei = sum(x["amount_wei"] for x in earlier["payments"] if x["role"] == "requester")
        budget, back = coins(earlier["deposits"][0]["amount_wei"], 8), coins(back_wei, 8)
        show(
            f"An earlier task, by {short_address(earlier['trainer'])}, failed: {earlier['reason']}."
        )
        show(f"Of its budget of {budget}, {back} came back.")
    _show_headline(task)
    _show_quality(task)
    if task["votes"]:
        _show_votes(task)
    _show_disputes(task)
    _show_money(task)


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
        show("The held-out rows never reached the verifiers, so the whole bonus is paid.")
    elif task["quality"] == 0:
        show(
            "The loss fell by less than --min-gain. The agreed training was done, so the trainer "
            "gets its bid, without a bonus. Try more steps or another --lr."
        )
    if task["steps_done"] < task["steps"]:
        show(
            f"Training diverged at step {task['steps_done'] + 1} of {task['steps']}. The adapter "
            "and the pay are for the steps before it. Try a lower --lr."
        )


def _show_votes(task: Json) -> None:
    is_recomputed = task["audit"]["mode"] != "none"
    show("\nVotes of the verifiers, who were picked at random to check the work")
    show_table(
        ["verifier", "vote", "its result against the trainer's", "the verifier was"],
        (_vote_row(vote, is_recomputed=is_recomputed) for vote in task["votes"]),
    )
    verifiers = defaultdict[str, list[str]](list)
    for vote in task["votes"]:
        if vote["reason"]:
            verifiers[vote["reason"]].append(short_address(vote["verifier"]))
    for reason, names in verifiers.items():
        who = "Each" if len(names) == len(task["votes"]) else ", ".join(names)
        show_wrapped(f"{who} reported: {reason}.", "  ", "    ")
    if is_recomputed and task["recipe"]["precision"] != "exact":
        show(
            "  Machines round differently, so a recomputed gradient need only match within a "
            "tolerance."
        )


def _show_disputes(task: Json) -> None:
    for each in task.get("disputes", ()):
        who = short_address(each["claimant"]) if each["claimant"] else "A verifier"
        ruling = {"hung": "could not decide", None: "has not decided"}.get(
            each["outcome"], f"{each['outcome']} that"
        )
        show_wrapped(
            f"{who} claimed that {each['claim']}. A jury of {len(each['jurors'])} {ruling}, with "
            f"{each['votes_for']} for the claim and {each['votes_against']} against it.",
            "  ",
            "    ",
        )


def _vote_row(vote: Json, *, is_recomputed: bool) -> list[object]:
    name, distance = short_address(vote["verifier"]), vote["distance"]
    return [
        f"{name} (on appeal)" if vote["on_appeal"] else name,
        describe_vote(vote["vote"]),
        describe_distance(distance) if is_recomputed and distance is not None else None,
        describe_judgement(vote["judgement"]),
    ]


def _show_money(task: Json) -> None:
    show("\nPaid in to the chain")
    show_table(
        ["from", "role", "coins", "as"],
        (
            [short_address(x["from"]), x["role"], _amount(x), describe_deposit(x["kind"])]
            for x in task["deposits"]
        ),
    )
    show("\nPaid out")
    show_table(
        ["to", "role", "coins", "for"],
        (
            [short_address(x["to"]), x["role"], _amount(x), describe_payment(x["purpose"])]
            for x in task["payments"]
        ),
    )
    if gas := task.get("gas_used"):
        show(
            f"\nAll parties' transactions used {gas:,} gas, the unit in which a chain charges fees."
        )


def _amount(entry: Json) -> str:
    return format_coins(entry["amount_wei"], 8)
