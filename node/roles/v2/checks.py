"""Checks a task's items on a worker: a whole share for a ballot, or one claim for a finding."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio
from msgspec.structs import replace

from node.common.concurrency import background_tasks, in_thread
from node.peer.blob_store import unchecked
from node.roles.v2.evidence import MissingRowsError, TaskEvidence, UnfairTaskError, fetch_all
from node.store.row_files import read_held_out_rows
from node.worker.messages import (
    Assignment,
    CheckBlocks,
    CheckDelivery,
    Checked,
    CheckStep,
    MeasuredRows,
    MeasureRows,
)
from protocol.errors import PeerError
from protocol.money import PPM
from protocol.task import Precision
from protocol.v2 import pay
from protocol.v2.ballots import (
    BallotDetails,
    RowLosses,
    StatedStep,
    checked_details,
    details_of,
    passing_ballot,
)
from protocol.v2.claims import CLEAR, MISREPORT_FACTOR, Claim, Subject
from protocol.v2.votes import ClaimKind, ShareBallot
from protocol.votes import distance_to_ballot


@dataclass(frozen=True)
class ShareResult:
    """The ballot that a share calls for, and the reason in words."""

    ballot: ShareBallot
    detail: str


def forgery(claim: Claim, fault: str) -> ShareResult:
    # The forger's bond pays the whole fee, however soon it was caught.
    return ShareResult(ShareBallot(ClaimKind.FORGERY, claim.to_bytes(), work_ppm=PPM), fault)


def details_in(evidence: TaskEvidence, share: int) -> BallotDetails:
    """Return a passing ballot's details. Raises `PeerError` unless they fit it and its share."""
    check = evidence.task.check
    assert check
    return checked_details(
        check.passed[share],
        evidence.shares[share],
        pay.share_tokens(evidence.spec),
        were_rows_withheld=check.were_rows_withheld,
    )


class TaskChecks:
    """One node's checks of a task. They raise what `TaskEvidence` does, or `LocalError`."""

    def __init__(self, evidence: TaskEvidence, model_folder: Path) -> None:
        self._evidence = evidence
        self._worker = evidence.tools.worker
        self._model_folder = model_folder

    async def check_share(self, share: int) -> ShareResult:
        """Check every item of a share, up to the first that is clearly forged."""
        evidence, work = self._evidence, self._evidence.shares[share]
        tokens, rows_file = await self._fetch_share(share)
        await self._require_priced(share, sum(tokens.values()), rows_file)
        steps, worst = [], 0.0
        for claim in (Claim(Subject.DELIVERY), *evidence.items(share)):
            found = await self.check(claim)
            if found.distance > CLEAR:
                return forgery(claim, found.fault)
            worst = max(worst, found.distance)
            if claim.subject == Subject.STEP:
                steps.append(StatedStep(found.witness, tokens[claim]))
        rows = (await self._measure(rows_file, tuple(work.rows))).rows if rows_file else ()
        details = details_of(steps, rows, distance_to_ballot(worst / CLEAR))
        ballot = passing_ballot(details, pay.share_tokens(evidence.spec))
        return ShareResult(ballot, await self._describe(share))

    async def _fetch_share(self, share: int) -> tuple[dict[Claim, int], Path | None]:
        """Fetch side by side, so that neither party's silence uses up the other's time."""
        evidence, check = self._evidence, self._evidence.task.check
        assert check
        rows: list[Path | MissingRowsError] = []
        rows_settled = trio.Event()

        async def fetch_rows() -> None:
            if evidence.shares[share].rows and not check.were_rows_withheld:
                try:
                    rows.append(await evidence.held_out_rows())
                except MissingRowsError as error:
                    rows.append(error)
            rows_settled.set()

        async with background_tasks(fetch_rows):
            await evidence.delivery()
            steps = [claim for claim in evidence.items(share) if claim.subject == Subject.STEP]
            blocks = [claim for claim in evidence.items(share) if claim.subject == Subject.BLOCKS]
            tokens = await fetch_all(steps, evidence.step_tokens)
            await fetch_all(blocks, partial(evidence.item, use=unchecked))
            await rows_settled.wait()
        for each in rows:
            if isinstance(each, MissingRowsError):
                raise each
            return tokens, each
        return tokens, None

    async def _require_priced(self, share: int, tokens: int, rows_file: Path | None) -> None:
        evidence = self._evidence
        if rows_file is not None:
            seed = (await evidence.delivery()).assignment.split_seed
            rows = await in_thread(lambda: read_held_out_rows(rows_file, evidence.spec, seed))
            tokens += sum(rows[position].length for position in evidence.shares[share].rows)
        if tokens > pay.MAX_UNPAID_FACTOR * pay.share_tokens(evidence.spec):
            raise UnfairTaskError("the sampled rows are far longer than those that were priced")

    async def _describe(self, share: int) -> str:
        evidence = self._evidence
        steps = len(evidence.shares[share].steps)
        sets = [claim for claim in evidence.items(share) if claim.subject == Subject.BLOCKS]
        if not evidence.task.terms.audited:
            return "the adapter is well formed; the training was not audited"
        slices = sum([len((await evidence.blocks_of(claim))[1]) for claim in sets])
        how = " bit for bit" if evidence.spec.recipe.precision == Precision.EXACT else ""
        return (
            f"{steps} step(s) recomputed and {slices} slices of the adapter rebuilt, "
            f"all matching{how}"
        )

    async def check(
        self, claim: Claim, jury_seed: bytes | None = None, stated_witness: int | None = None
    ) -> Checked:
        """Check the trainer's work in one item of the sample, or in its delivery."""
        evidence, assignment = self._evidence, await self._assignment()
        summary_file = str((await evidence.delivery()).summary_file)
        if claim.subject == Subject.DELIVERY:
            try:
                return await self._worker.run(CheckDelivery(assignment, summary_file), Checked)
            except PeerError as error:
                raise UnfairTaskError(str(error)) from error

        async def run(path: Path) -> Checked:
            files = assignment, summary_file, str(path)
            if claim.subject == Subject.STEP:
                step = evidence.shares[claim.share].steps[claim.position]
                return await self._worker.run(
                    CheckStep(*files, step, jury_seed, stated_witness), Checked
                )
            window, blocks = await evidence.blocks_of(claim)
            return await self._worker.run(CheckBlocks(*files, window, tuple(blocks)), Checked)

        return await evidence.item(claim, run)

    async def check_ballot(self, claim: Claim, jury_seed: bytes | None = None) -> Checked:
        """Check what a passing ballot says of one item. The distance is then the seat's."""
        evidence, details = self._evidence, details_in(self._evidence, claim.share)
        if claim.subject == Subject.ROW:
            position = evidence.shares[claim.share].rows[claim.position]
            stated = details.rows[claim.position]
            measured = await self._measure(await evidence.held_out_rows(), (position,), stated)
            return Checked(measured.stated_distance)
        step = details.step(claim.position) if claim.subject == Subject.STEP else None
        if step and step.tokens != await evidence.step_tokens(claim):
            return Checked(math.inf)
        found = await self.check(claim, jury_seed, step.witness if step else None)
        return replace(
            found, distance=max(found.distance / MISREPORT_FACTOR, found.stated_distance)
        )

    async def _measure(
        self, rows_file: Path, positions: tuple[int, ...], stated: RowLosses | None = None
    ) -> MeasuredRows:
        request = MeasureRows(await self._assignment(), str(rows_file), positions, stated)
        try:
            return await self._worker.run(request, MeasuredRows)
        except PeerError as error:
            raise UnfairTaskError(str(error)) from error

    async def _assignment(self) -> Assignment:
        assignment = (await self._evidence.delivery()).assignment
        return replace(assignment, model_folder=str(self._model_folder))
