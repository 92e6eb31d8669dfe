import trio

from node.common.backoff import Backoff


def test_delays_grow_to_the_limit_and_start_again_after_a_reset():
    backoff = Backoff(2, 30)
    assert [backoff.next_delay_s() for _ in range(6)] == [2, 4, 8, 16, 30, 30]
    backoff.reset()
    assert backoff.delay_s == 2


async def test_it_sleeps_for_each_delay_in_turn(autojump_clock):
    backoff = Backoff(1, 10, factor=1.5)
    await backoff.sleep()
    await backoff.sleep()
    assert trio.current_time() == 2.5
