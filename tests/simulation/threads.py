"""Blocking code on the virtual clock. Each thread is a greenlet, which yields when it sleeps."""

import contextvars

import greenlet
import outcome
import trio

from tests.simulation.process import Killed, current_process

_MOST_DELAY_S = 0.03


def sleep(seconds):
    greenlet.getcurrent().parent.switch(seconds)


async def run_blocking(function):
    """Cancelling stops it where it sleeps, as a kill stops a process."""
    thread = greenlet.greenlet(function)
    thread.gr_context = contextvars.copy_context()
    try:
        while True:
            result = thread.switch()
            if thread.dead:
                return result
            await trio.sleep(result)
    finally:
        if not thread.dead:
            outcome.capture(thread.throw, Killed)


async def run_in_thread(function, *arguments, **_options):
    """For `trio.to_thread.run_sync`. If the caller is cancelled, the thread goes on by itself."""
    process, done, results = current_process.get(), trio.Event(), []
    process.require_alive()

    async def run():
        await trio.sleep(process.entropy.uniform(0, _MOST_DELAY_S))
        results.append(await run_blocking(lambda: outcome.capture(function, *arguments)))
        done.set()

    process.start(run)
    await done.wait()
    return results[0].unwrap()
