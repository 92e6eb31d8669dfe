"""The peertune command, noting the evidence that it sends and the time that it spends on it."""

import time

from node.cli.main import main
from node.peer.blob_store import BlobStore
from node.roles.v2 import evidence, trainer
from node.runtime.services import RoleClasses
from protocol.codec import decode
from protocol.messages import Want
from tests.benchmarks.audit.notes import note


def time_calls(owner, name, part):
    def timed(*arguments):
        started = time.thread_time()
        try:
            return function(*arguments)
        finally:
            note({part: time.thread_time() - started})

    function = getattr(owner, name)
    setattr(owner, name, timed)


async def noted_serve(store, caller, name, serve=BlobStore._serve):
    path = await serve(store, caller, name)
    note({f"sent {decode(name, Want).item.name.lower()}": path.stat().st_size})
    return path


time_calls(trainer, "write_window_evidence", "writing evidence")
time_calls(evidence, "read_step", "around steps")
time_calls(evidence, "committed_batch", "around steps")
BlobStore._serve = noted_serve
main(RoleClasses(worker_module="tests.benchmarks.audit.worker"))
