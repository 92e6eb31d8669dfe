"""Real sockets under a clock that a test stops, so that no rate limit refills by itself."""

import time

import pytest
import trio.testing

from tests.node.net.peers import TIMEOUT_S


class OnAStoppableClock:
    @pytest.fixture
    def mock_clock(self):
        return trio.testing.MockClock(rate=1)


async def until_idle(condition):
    """Wait, in real time, until `condition` holds and nothing more happens."""
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        await trio.testing.wait_all_tasks_blocked(0.02)
        if condition():
            return
        assert time.monotonic() < deadline, "the condition never held"
