from node.cli.replay import Pace


def test_the_time_left_leaves_out_loading_and_is_said_soon_and_then_once_a_minute():
    pace = Pace(1000)
    lines = [pace.line(step, 500 + 2 * step) for step in range(1, 40)]
    assert list(filter(None, lines)) == [
        "Step 4 of 1,000, at 2.00 s a step: about 33 min left.",
        "Step 34 of 1,000, at 2.00 s a step: about 32 min left.",
    ]
