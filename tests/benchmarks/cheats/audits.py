"""Catch rates: check each step and block of a log once, then run real draws over the results."""

import copy
import dataclasses

import numpy as np
from msgspec.structs import replace

from node.worker.handlers.exact_audit import ExactAudit
from node.worker.handlers.float_audit import check_step
from protocol import opening
from protocol.hashing import digest
from protocol.log_encoding import to_entry
from protocol.merkle import MerkleTree
from protocol.sampling import block_changes, draw_blocks, draw_sample, draw_steps
from protocol.task import Audit, AuditMode, Precision
from protocol.votes import Verdict
from tests.benchmarks.common import wilson_interval

DRAWS = 20_000
COSTLY_DRAWS = 1_000  # Where blocks must be drawn too.
FULL_DRAWS = 1_000
TRIMMED_DRAWS = 200  # In place of either of the last two.
FULL_GROUPS = 3


def rate(hits):
    return {
        "caught": sum(hits) / len(hits),
        "interval": wilson_interval(sum(hits), len(hits)),
        "draws": len(hits),
    }


class CheckedLog:
    def __init__(self, trial, run, name):
        self._trial = trial
        self._run = run
        self._name = name.encode()
        self._spec = spec = trial.spec
        self._groups = min(FULL_GROUPS, spec.steps)
        self._full_spec = replace(spec, audit=Audit(AuditMode.FULL, spec.steps, self._groups))
        self._start, self._end, self._roots = trial.start, run.end, run.log.roots()
        if len(self._roots) != spec.steps:
            raise RuntimeError(f"{name} diverged at step {len(self._roots) + 1}")

        steps = range(spec.steps)
        hashes = [run.log.hashes(step) for step in steps]
        self._weight_hashes = [each.weight_hashes for each in hashes]
        self._trees = [MerkleTree.whole(each.leaves) for each in hashes]
        self._entries = [
            np.frombuffer(run.log.entry(step), f"V{run.log.grid.width}") for step in steps
        ]
        self._changes = block_changes(run.log.grid, self._start, self._end)

        self._fail_together = False  # Whether a set of blocks can fail though each passes alone.
        self.failed_blocks = self._failing(range(run.log.grid.blocks))
        self.failed_steps = {
            step
            for step, weights in zip(steps, run.log.weights_before(steps), strict=True)
            if self._step_fails(step, weights)
        }

    def sample_rate(self):
        costly_draws = TRIMMED_DRAWS if self._trial.is_trimmed else COSTLY_DRAWS
        draws = costly_draws if self._blocks_matter else DRAWS
        return rate([self._sample_catches(self._seed(draw)) for draw in range(draws)])

    def full_rate(self):
        """A full audit's shards do not depend on the seed, so its draws cannot disagree."""
        draws = TRIMMED_DRAWS if self._trial.is_trimmed else FULL_DRAWS
        return rate([self._full_catches(self._seed(draw)) for draw in range(draws)])

    def confirm_sample(self):
        """Run whole audits, on a draw that should catch and on one that should miss."""
        seeds = {self._sample_catches(seed): seed for seed in map(self._seed, range(200))}
        for expected, seed in seeds.items():
            finding = self._trial.bench.check(self._trial.verifier, self._run.result, seed)
            self._require(expected, [finding])
        return len(seeds)

    def confirm_full(self):
        bench, log = copy.copy(self._trial.bench), copy.copy(self._run.log)
        bench.spec = log.spec = self._full_spec
        assignment = replace(self._run.result.assignment, spec=self._full_spec)
        result = dataclasses.replace(self._run.result, assignment=assignment, log=log)
        seed, engine = self._seed(0), self._trial.verifier
        findings = [bench.check(engine, result, seed, group) for group in range(self._groups)]
        self._require(self._full_catches(seed), findings)
        return 1

    def _require(self, expected, findings):
        if expected != any(finding.ballot.verdict != Verdict.ACCEPTED for finding in findings):
            raise RuntimeError(f"{self._name}: a whole audit contradicts the draws: {findings}")

    def _seed(self, draw):
        return digest("cheats draw", self._trial.seed, self._name, draw)

    def _sample_catches(self, seed):
        steps = draw_steps(self._spec.steps, self._spec.audit.steps, seed)
        if self.failed_steps.intersection(steps):
            return True
        return self._blocks_matter and self._blocks_fail(draw_blocks(self._changes, seed))

    @property
    def _blocks_matter(self):
        return bool(self.failed_blocks) or self._fail_together

    def _blocks_fail(self, blocks):
        if self._fail_together:
            return not self._blocks_pass(blocks)
        return not self.failed_blocks.isdisjoint(blocks)

    def _full_catches(self, seed):
        spec = self._full_spec
        shards = (
            draw_sample(spec, spec.steps, group, seed, self._start, self._end)
            for group in range(self._groups)
        )
        return any(
            self.failed_steps.intersection(shard.steps) or self._blocks_fail(shard.blocks)
            for shard in shards
        )

    def _step_fails(self, step, weights):
        trial, root = self._trial, self._roots[step]
        if (step, root) not in trial.step_checks:
            rows = trial.bench.rows
            proven = rows.tree.prove(rows.split.batch(step))
            opened = opening.StepOpening(
                to_entry(weights, self._spec.recipe.precision), self._run.log.entry(step), proven
            )
            try:
                committed = opening.opened_step(self._spec, step, root, opened, self._start)
            except opening.ForgeryError:
                return True
            if self._spec.recipe.precision == Precision.EXACT:
                audit = ExactAudit(trial.verifier, seeds=[])
                check = audit.compare_step(step, *committed, rows.batch(step))
            else:
                check = check_step(trial.verifier, self._spec.recipe, *committed, rows.batch(step))
            trial.step_checks[step, root] = check.share
        return trial.step_checks[step, root] > 1

    def _failing(self, blocks):
        """Blocks that pass together pass alone, so only a set that fails is split."""
        if self._blocks_pass(blocks):
            return set()
        if len(blocks) == 1:
            return set(blocks)
        middle = len(blocks) // 2
        failing = self._failing(blocks[:middle]) | self._failing(blocks[middle:])
        self._fail_together |= not failing
        return failing

    def _blocks_pass(self, blocks):
        coordinates = self._run.log.grid.coordinates(blocks)
        openings = (
            opening.BlockOpening(
                b"".join(hashes[block] for block in blocks),
                entry[coordinates].tobytes(),
                tree.prove(blocks),
            )
            for hashes, entry, tree in zip(
                self._weight_hashes, self._entries, self._trees, strict=True
            )
        )
        try:
            opening.check_blocks(self._spec, blocks, self._start, self._end, self._roots, openings)
        except opening.ForgeryError:
            return False
        return True
