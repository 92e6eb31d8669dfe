import trio

from node.chain.reconcile import reconcile, retry_forever
from protocol.errors import PeerError
from tests.node.fakes import HandChain


async def test_a_duty_starts_once_and_is_cancelled_when_it_ends(nursery):
    chain, duties, story = HandChain(), {"a"}, []

    async def perform(duty):
        story.append(f"start {duty}")
        try:
            await trio.sleep_forever()
        finally:
            story.append(f"stop {duty}")

    nursery.start_soon(reconcile, chain, lambda: set(duties), perform)
    await chain.mine()
    await chain.mine()
    assert story == ["start a"]

    duties.clear()
    await chain.mine()
    duties.add("a")
    await chain.mine()
    assert story == ["start a", "stop a", "start a"]


async def test_any_failure_is_retried_ever_less_often(autojump_clock):
    failures, times = [PeerError("no"), KeyError("bug")] * 3, []

    async def action():
        times.append(trio.current_time())
        if failures:
            raise failures.pop()

    await retry_forever(action)
    assert times == [0, 2, 6, 14, 30, 60, 90]


async def test_only_a_bug_is_logged_with_a_traceback(autojump_clock, caplog):
    full = ExceptionGroup("", [ExceptionGroup("", [OSError(28, "No space left on device")])])
    failures = [ExceptionGroup("", [PeerError("no"), KeyError("bug")]), full]

    async def action():
        if failures:
            raise failures.pop()

    await retry_forever(action)
    assert [bool(record.exc_info) for record in caplog.records] == [False, True]
    assert "No space left on device. Trying again" in caplog.messages[0]
