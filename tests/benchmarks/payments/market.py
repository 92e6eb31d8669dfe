"""Trainers that know each curve and maximise expected profit, under three rules at equal spend.

Every rule pays the same bid. What its bonus leaves of the spend is added as a fixed sum.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from protocol import pay
from protocol.money import PPM
from protocol.rules import DEVNET_RULES, DEVNET_TARIFF, MAX_BONUS_PPM
from protocol.v1 import pay as pay_v1

TARIFF = replace(DEVNET_TARIFF, flat_fee_wei=0)  # Gas is not simulated.
TRAINERS = 200
COSTS = (0.25, 1.0)  # Of a step, as shares of its price. A dearer trainer would not bid.
_REQUESTER = "0x" + "11" * 20


def terms_of(job, reward):
    return pay_v1.fair_terms(
        job.spec, TARIFF, DEVNET_RULES, _REQUESTER, 0, recheck=False, reward=reward
    )


def qualities(reward, gains_ppm):
    clipped = gains_ppm.clip(reward.min_gain_ppm, reward.target_gain_ppm)  # Only to save calls.
    distinct, places = np.unique(clipped, return_inverse=True)
    return np.array([pay.quality_ppm(reward, gain) for gain in distinct.tolist()])[places] / PPM


def draw_step_costs_wei(job, chance, count):
    shares = chance.uniform(*COSTS, count)
    return np.array([pay.step_wei(job.spec, round(TARIFF.price_wei * share)) for share in shares])


def threshold(reward, share):
    """All of the bonus from this share of the way to the target, and none below."""
    gain_ppm = round(reward.min_gain_ppm + share * (reward.target_gain_ppm - reward.min_gain_ppm))
    return pay.Reward(reward.bonus_ppm, gain_ppm - 1, gain_ppm)


@dataclass(frozen=True)
class Response:
    choices: np.ndarray  # One for each trainer.
    spend_wei: float


class Market:
    """One job and one seed's trainers. They know the odds of the held-out draw, not its result."""

    def __init__(self, job, chance):
        self.job = job
        self.bid_wei = pay.bid_wei(job.spec, TARIFF, TARIFF.price_wei)
        self.costs_wei = draw_step_costs_wei(job, chance, TRAINERS)
        self._expected_gains_ppm = job.draw_gains_ppm(chance, TRAINERS)
        self._gains_ppm = job.draw_gains_ppm(chance, TRAINERS)
        self._mean_gains_ppm = self._expected_gains_ppm.mean(axis=0)
        self._odds = {}

    def paid_wei(self, terms, quality):
        return sum(pay.earned_wei(terms, self.bid_wei, terms.base_steps, round(quality * PPM)))

    def expected_quality(self, rule):
        key = rule.min_gain_ppm, rule.target_gain_ppm
        if key not in self._odds:
            self._odds[key] = qualities(rule, self._expected_gains_ppm).mean(axis=0).tolist()
        return self._odds[key]

    def expected_pay_wei(self, rule):
        terms = terms_of(self.job, rule)
        return np.array([self.paid_wei(terms, each) for each in self.expected_quality(rule)])

    def respond(self, rule):
        """A trainer that has nothing to gain from the rate is taken to pick the best one."""
        pay_wei = self.expected_pay_wei(rule)
        profits = pay_wei - np.outer(self.costs_wei, self.job.steps)
        best = profits == profits.max(axis=1, keepdims=True)
        choices = np.where(best, self._mean_gains_ppm, -1).argmax(axis=1)
        return Response(choices, pay_wei[choices].mean())

    def largest_bonus_within(self, rule, spend_wei):
        low, high = 0, MAX_BONUS_PPM
        while high - low > 1000:
            middle = (low + high) // 2
            offer = pay.Reward(middle, rule.min_gain_ppm, rule.target_gain_ppm)
            low, high = (
                (middle, high) if self.respond(offer).spend_wei <= spend_wei else (low, middle)
            )
        return pay.Reward(low, rule.min_gain_ppm, rule.target_gain_ppm)

    def outcome(self, rule, reward, spend_wei):
        """Each trainer meets a fresh held-out draw. Quality is on the requester's own scale."""
        response, terms = self.respond(rule), terms_of(self.job, rule)
        gains_ppm = self._gains_ppm[np.arange(TRAINERS), response.choices]
        fixed_wei = spend_wei - response.spend_wei
        paid = [fixed_wei + self.paid_wei(terms, each) for each in qualities(rule, gains_ppm)]
        return {
            "quality": qualities(reward, gains_ppm).mean(),
            "gain": gains_ppm.mean() / PPM,
            "steps": self.job.steps[response.choices].mean(),
            "spend_in_bids": np.mean(paid) / self.bid_wei,
            "fixed_in_bids": fixed_wei / self.bid_wei,
        }

    def compare(self, reward):
        """The spend is what `reward` costs under the product's rule."""
        spend_wei = self.respond(reward).spend_wei
        rules = {
            "flat": pay.Reward(0),
            "threshold": self.largest_bonus_within(threshold(reward, 1), spend_wei),
            "threshold_halfway": self.largest_bonus_within(threshold(reward, 0.5), spend_wei),
            "proportional": reward,
        }
        return {name: self.outcome(rule, reward, spend_wei) for name, rule in rules.items()}
