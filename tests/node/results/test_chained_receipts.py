"""A requester signs its own receipts, so each way to misreport a job's rounds must be refused."""

import itertools

import pytest
from msgspec.structs import replace

from node.common.files import write_atomically
from node.results.metrics import json_file
from node.results.verify import verify_folder
from node.store.home import Home
from protocol.adapter import write_adapter
from protocol.adapter_config import adapter_config
from protocol.audit_claims import what_was_not_seen
from protocol.hashing import HashStream, content_hash
from protocol.job_history import JobHistory
from protocol.job_plan import JobPlan, Round
from protocol.ledger import Commitment
from protocol.merge import merge_files
from protocol.receipt import (
    ADAPTER_FILE,
    CONFIG_FILE,
    RECEIPT_FILE,
    FileHash,
    ReceiptError,
    TaskReceipt,
    contribution_file,
)
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF
from protocol.task import Origin, task_id
from protocol.v1.pay import fair_terms
from protocol.votes import MAX_DISTANCE, Ballot, Reason, Verdict
from tests.protocol import test_receipt as sample
from tests.protocol.samples import LAYOUT, SEED, SPEC, with_recipe

PLAN = JobPlan(SPEC, 2, 3)
FORGED = Ballot(Verdict.FORGED, Reason.BLOCK.value, MAX_DISTANCE)


def adapter_of(*slot):
    return write_adapter(LAYOUT, HashStream("adapter", *slot).uniform(LAYOUT.size))


def settled(spec, adapter, is_forged):
    terms = fair_terms(
        spec, DEVNET_TARIFF, DEVNET_RULES, sample.TERMS.requester, 2000, recheck=False
    )
    terms = replace(terms, fee_wei=sample.TERMS.fee_wei)
    task = replace(
        sample.TASK,
        id=task_id(sample.CHAIN.chain_id, sample.CHAIN.market, terms),
        terms=terms,
        deadline=100 + terms.train_s,
        commitment=Commitment(SEED, content_hash(adapter), spec.steps),
    )
    if is_forged:
        seats = tuple(replace(seat, ballot=FORGED) for seat in sample.SEATS)
        check = replace(sample.CHECK, seats=seats, verdict=Verdict.FORGED)
        back = sample.Payment(terms.requester, sample.Purpose.COMPENSATION, 650)
        *fees, refund = sample.payments(0, 0, 0, 2000)
        task = replace(task, checks=(check,), outcome=Verdict.FORGED, quality_ppm=0)
        return TaskReceipt(spec, replace(task, payments=(*fees, back, refund)), ())
    reports = (sample.report(x, task=task.id, commitment=task.commitment) for x in range(3))
    return TaskReceipt(spec, task, tuple(reports))


class Job:
    """Two rounds of three shards. In the first, the third shard is forged."""

    def __init__(self, folder, plan=PLAN, used=((0, 1), (0, 1, 2)), merge=merge_files, **later):
        self.folder, parts, rounds, start, origin = folder, [], [], None, None
        for round_, shards in enumerate(used):
            for shard in range(plan.trainers):
                spec = replace(
                    plan.task_spec(round_, shard, start, origin), **later if round_ else {}
                )
                parts.append(settled(spec, adapter_of(round_, shard), (round_, shard) == (0, 2)))
                origin = Origin(parts[0].state.id, parts[0].spec.body_hash)
                write_atomically(
                    folder / contribution_file(round_, shard), adapter_of(round_, shard)
                )
            adapter = merge(LAYOUT.hash, [adapter_of(round_, shard) for shard in shards])
            start = content_hash(adapter)
            ids = (parts[plan.trainers * round_ + shard].state.id for shard in shards)
            rounds.append(Round(tuple(ids), start))
        files = {ADAPTER_FILE: adapter, CONFIG_FILE: json_file(adapter_config(SPEC, "", False))}
        for name, data in files.items():
            write_atomically(folder / name, data)
        hashes = tuple(FileHash(name, content_hash(data)) for name, data in files.items())
        self.receipt = replace(
            sample.RECEIPT, course=plan, tasks=tuple(parts), rounds=tuple(rounds), files=hashes
        )

    def verify(self, **changes):
        receipt = replace(self.receipt, **changes).signed(sample.REQUESTER)
        write_atomically(self.folder / RECEIPT_FILE, receipt.to_bytes())
        return verify_folder(self.folder, Home(self.folder / "no-home"), None, offline=True)


def test_a_true_receipt_says_what_was_left_out_and_speaks_for_the_whole_job(tmp_path):
    found = Job(tmp_path).verify()
    fates = [[shard["fate"] for shard in each["shards"]] for each in found["rounds"]]

    assert fates == [["used", "used", "rejected"], ["used"] * 3]
    assert (found["verdict"], found["complete"], found["merges_repeated"]) == ("accepted", True, 2)
    assert "15 of 50 steps were recomputed" in " ".join(found["checked"])
    assert "the job's 5 groups" in found["not_seen"][-1]


def test_a_receipt_warns_of_what_a_catch_does_not_undo(tmp_path):
    forger, *others = Job(tmp_path).verify()["not_seen"]
    (alone,) = (line for line in others if "one task alone" in line)

    assert "its 5 accepted task(s). The adapter holds them from round 1 on" in forger
    assert "accepted up to 78% of the time" in alone  # 2 of the other 9 steps are drawn.


@pytest.mark.parametrize(("outcome", "named"), [("WITHHELD", True), ("UNDECIDED", False)])
def test_a_forger_is_named_though_it_withholds_its_opening(outcome, named, tmp_path):
    receipt = Job(tmp_path).receipt
    parts = list(receipt.tasks)
    parts[2] = replace(parts[2], state=replace(parts[2].state, outcome=Verdict[outcome]))
    unseen = what_was_not_seen(JobHistory(PLAN, parts, receipt.rounds), DEVNET_RULES)
    assert ("once rejected" in unseen[0]) == named


def test_the_votes_on_every_accepted_task_show_as_signed(tmp_path):
    tasks = Job(tmp_path).verify()["earlier_tasks"]
    signed = {(task["outcome"], vote["signed"]) for task in tasks for vote in task["votes"]}
    assert signed == {("accepted", True), ("forged", False)}


def test_accepted_work_that_was_not_merged_shows_as_late(tmp_path):
    found = Job(tmp_path, used=((0, 1), (2,))).verify()
    assert [shard["fate"] for shard in found["rounds"][1]["shards"]] == ["late", "late", "used"]


def test_a_checkpoint_verifies_and_is_not_complete(tmp_path):
    found = Job(tmp_path, used=((0, 1),)).verify()
    assert (found["complete"], found["steps_done"], found["steps"]) == (False, 10, 20)


def test_a_long_job_that_diverges_in_its_last_task_is_not_complete():
    plan = JobPlan(SPEC, 2)
    first, last = (settled(spec, b"", is_forged=False) for spec in plan.round_specs())
    stopped = replace(last.state, commitment=replace(last.state.commitment, steps_done=1))
    rounds = [Round((part.state.id,), SEED) for part in (first, last)]
    history = JobHistory(plan, [first, replace(last, state=stopped)], rounds)

    assert JobHistory(plan, [first, last], rounds).is_complete
    assert (history.is_complete, history.steps_done) == (False, 11)


def _with_poison(layout_hash, files):
    return merge_files(layout_hash, itertools.chain(files, [adapter_of(0, 2)]))


@pytest.mark.parametrize(
    ("lie", "fault"),
    [
        ({"used": ((0, 1, 2), (0, 1))}, "round 1 uses a task that was not accepted"),
        ({"used": ((0, 0, 1), (0, 1))}, "round 1 lists other tasks"),
        ({"merge": _with_poison}, "round 1's adapter is not the merge"),
        (
            {"merge": _with_poison, "used": ((0,), (0,))},
            "not end with the adapter that was checked",
        ),
        ({"start_adapter": content_hash(adapter_of(0, 2))}, "round 2 does not carry on"),
        ({"origin": None}, "hold out the same rows"),
        ({"recipe": with_recipe(learning_rate=1.0).recipe}, "round 2 does not carry on"),
        ({"audit": replace(SPEC.audit, steps=1)}, "round 2 does not carry on"),
        ({"reposts": 1}, "not a failed try"),
    ],
)
def test_a_misreported_job_is_refused(lie, fault, tmp_path):
    with pytest.raises(ReceiptError, match=fault):
        Job(tmp_path, **lie).verify()


def test_rounds_cannot_be_dropped_or_swapped(tmp_path):
    job = Job(tmp_path)
    first, second = job.receipt.rounds
    for changes in (
        {"rounds": (second,)},
        {"rounds": (second, first)},
        {"rounds": (second,), "tasks": job.receipt.tasks[3:]},
        {"rounds": (first, second, second)},
        {"tasks": job.receipt.tasks[:-1]},
        {"course": replace(PLAN, trainers=2)},
    ):
        with pytest.raises(ReceiptError, match=r"round|place"):
            job.verify(**changes)


def test_a_changed_or_missing_contribution_is_named(tmp_path):
    job, path = Job(tmp_path), tmp_path / contribution_file(1, 2)
    path.write_bytes(adapter_of(0, 2))
    with pytest.raises(ReceiptError, match=r"round-2-shard-3\.safetensors is not the adapter"):
        job.verify()
    path.unlink()
    with pytest.raises(ReceiptError, match=r"round-2-shard-3\.safetensors is missing"):
        job.verify()
