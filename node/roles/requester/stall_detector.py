"""Notices from missing progress that a trainer may have stalled."""

from dataclasses import dataclass

from protocol.rules import MAX_CHALLENGES
from protocol.scheduling import stall_timeout_s
from protocol.versions import AnyRules, AnyTask


@dataclass
class StallDetector:
    """Times one attempt's steps, in chain time. Only a step further than the last is progress."""

    attempt: int
    last_step_at: int
    steps_done: int = 0
    longest_gap_s: int = 0

    def record_step(self, steps_done: int, now: int) -> None:
        if steps_done > self.steps_done:
            if self.steps_done:  # The first step also waits for the rows and the model.
                self.longest_gap_s = max(self.longest_gap_s, now - self.last_step_at)
            self.steps_done, self.last_step_at = steps_done, now

    def calls_for_challenge(self, task: AnyTask, rules: AnyRules, now: int) -> bool:
        if task.challenges >= MAX_CHALLENGES or now + rules.accept_s >= task.deadline:
            return False
        gap_s = self.longest_gap_s if self.steps_done else rules.accept_s / 4
        return not task.is_challenged and now - self.last_step_at > stall_timeout_s(
            rules, gap_s, task.challenges
        )
