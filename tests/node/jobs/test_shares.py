import pytest

from protocol.sampling import catch_chance
from protocol.v2.evidence import log_disk_bytes
from protocol.v2.odds import catch_chance_despite, sampled_windows
from tests.benchmarks.court.jobs import MODELS, SEATS, STEPS, plan_for


@pytest.mark.parametrize("model", MODELS)
def test_a_forged_tenth_is_caught_however_it_is_spread_over_the_windows(model):
    (spec,) = plan_for(model).round_specs()
    alone = catch_chance(sampled_windows(spec, STEPS), STEPS // 10)

    assert alone >= 0.95
    assert catch_chance_despite(spec, SEATS, SEATS // 5, STEPS // 10, alone) >= 0.9
    assert log_disk_bytes(spec) <= 20e9
