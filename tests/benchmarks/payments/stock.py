"""The stock trainer's own rules, played on measured curves that it cannot see."""

import math

import numpy as np

from protocol import early_stopping
from protocol.money import PPM


def choose(job, incentive, chance):
    """Its rate, its steps, and what choosing cost it, in steps."""
    spec = job.spec
    plan = early_stopping.plan_search(spec, spec.bounds, incentive)
    rows = job.draw_rows(chance, plan.validation_rows)

    def read(steps, losses):
        after = np.array(losses)[rows].tolist()
        return early_stopping.measure_gain(spec, steps, job.before[rows].tolist(), after)

    def probed_gain(rate):
        losses = job.probes[rate, plan.probe_steps]
        return -math.inf if losses is None else read(0, losses).gain

    rates = plan.rates_nano
    rate = (
        early_stopping.pick_rate({r: probed_gain(r) for r in rates})
        if plan.probe_steps
        else rates[0]
    )
    readings = []
    for steps in range(spec.steps + 1):
        if steps in plan.measure_at:
            readings.append(read(steps, job.losses[rate][steps]))
        if steps in plan.stops and early_stopping.should_stop(spec, incentive, readings, steps):
            break
    return rate, steps, plan.cost_in_steps(spec.recipe.batch_size, len(readings))


def profits(market, reward, chance):
    """Mean expected profits in bids, beside those of trainers that measure nothing."""
    job, bid_wei = market.job, market.bid_wei
    pay_wei = market.expected_pay_wei(reward)
    bonus_wei = bid_wei * reward.bonus_ppm // PPM
    lowest, middle, _ = sorted(job.losses)
    rows = []
    for cost_wei in market.costs_wei.tolist():
        by_choice = dict(zip(job.choices, pay_wei - cost_wei * job.steps, strict=True))
        incentive = early_stopping.Incentive(
            cost_wei, bonus_wei, reward.min_gain_ppm, reward.target_gain_ppm
        )
        rate, steps, choosing = choose(job, incentive, chance)
        rows.append(
            {
                "best": max(by_choice.values()),
                "stock": by_choice[rate, steps] - choosing * cost_wei,
                "stock_before_choosing": by_choice[rate, steps],
                "default_rate_all_steps": by_choice[lowest, job.spec.steps],
                "middle_rate_all_steps": by_choice[middle, job.spec.steps],
                "middle_rate_fewest_steps": by_choice[middle, job.spec.base_steps],
            }
        )
    return {key: np.mean([row[key] for row in rows]) / bid_wei for key in rows[0]}
