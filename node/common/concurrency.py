"""Running blocking calls and background tasks under trio."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """Run a blocking function in a thread.

    Cancelling returns at once, and leaves the thread to finish by itself.
    """
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True)  # type: ignore[call-arg, unused-ignore]


@asynccontextmanager
async def background_tasks(
    *tasks: Callable[[], Awaitable[object]],
) -> AsyncIterator[trio.Nursery]:
    """Run `tasks` until the body ends. A lone failure comes out as itself, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            for task in tasks:
                nursery.start_soon(task)
            yield nursery
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
