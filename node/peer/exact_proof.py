"""Whether this machine has proved its exact arithmetic, by a worker's test on known answers."""

import logging
from collections.abc import Sequence

import trio

from node.worker.messages import BackendTest, BackendTests, ProveExact, Worker
from protocol.errors import PeertuneError
from protocol.exact import ARITHMETIC

logger = logging.getLogger(__name__)


class ExactProof:
    """The result of one worker's start-up test, which is run when it is first asked for."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._tests: Sequence[BackendTest] | None = None
        self._testing = trio.Lock()

    async def backend(self) -> str | None:
        """Name the back end that passed, or return None if this machine may do no exact work."""
        async with self._testing:
            if self._tests is None:
                self._tests = await self._test()
        return proved_backend(self._tests)

    async def _test(self) -> Sequence[BackendTest]:
        try:
            tests = (await self._worker.run(ProveExact(), BackendTests)).tests
        except PeertuneError as error:
            logger.warning("Exact arithmetic could not be tested, so it is not used. %s", error)
            return ()
        if proved_backend(tests):
            logger.info("%s", describe_tests(tests))
        else:
            logger.warning("%s `peertune doctor` says what to do.", describe_tests(tests))
        return tests


def proved_backend(tests: Sequence[BackendTest]) -> str | None:
    """Name the back end in use. They are tried in turn, so only the last can have passed."""
    return tests[-1].backend if tests and tests[-1].fault is None else None


def describe_tests(tests: Sequence[BackendTest]) -> str:
    """Say which back end is used, and why each one that failed is not."""
    if backend := proved_backend(tests):
        outcome = f'Exact arithmetic ({ARITHMETIC}) is proved on the back end "{backend}".'
    else:
        outcome = f"Exact arithmetic ({ARITHMETIC}) is not proved, so this node does no exact work."
    faults = (f'"{test.backend}" is not used: {test.fault}.' for test in tests if test.fault)
    return " ".join([outcome, *faults])
