from pathlib import Path

import psutil
import pytest
import trio

from node.worker.client import MAX_LOG_BYTES, WorkerProcess
from node.worker.messages import SampleAnswers, StepDone
from protocol.errors import LocalError, UserError

# The real main loop around a dispatcher that needs no torch.
WORKER = """
import os, signal
from node.worker.messages import SampleAnswers, StepDone
from node.worker.serve import serve
from protocol.codec import decode
from protocol.errors import UserError

class Dispatcher:
    def handle(self, packet, report):
        command = decode(packet.body, SampleAnswers).prompt
        print("libraries print")
        report(StepDone(os.getpid(), 0.0, 0))
        if command == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if command == "hang":
            signal.pause()
        if command == "fault":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if command == "refuse":
            raise UserError("your fault")
        return SampleAnswers(command, "", str(1 / len(command)))

serve(lambda device, threads: Dispatcher())
"""


@pytest.fixture
async def ask(tmp_path, monkeypatch, nursery):
    (tmp_path / "stand_in.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = WorkerProcess("stand_in", "cpu", 1, tmp_path / "worker.log")
    nursery.start_soon(worker.supervise)

    async def ask(command, on_start=lambda: None):
        def note(step: StepDone):
            ask.pids.append(step.steps_done)
            on_start()

        return await worker.run(SampleAnswers(command, "", ""), SampleAnswers, note)

    ask.pids = []
    return ask


async def test_a_failed_order_keeps_its_fault_and_the_worker(ask):
    with pytest.raises(UserError, match="your fault"):
        await ask("refuse")
    with pytest.raises(LocalError, match="ZeroDivisionError"):
        await ask("")
    assert (await ask("ok")).after == "0.5"
    assert len(set(ask.pids)) == 1


async def test_a_worker_whose_gpu_faulted_is_replaced(ask):
    with pytest.raises(LocalError, match="illegal memory access"):
        await ask("fault")
    assert (await ask("ok")).after == "0.5"
    assert len(set(ask.pids)) == 2


async def test_a_killed_worker_is_reported_and_replaced(ask):
    with pytest.raises(LocalError, match="lack of memory"):
        await ask("die")
    assert (await ask("ok")).after == "0.5"


async def test_a_stuck_worker_is_reported_and_replaced(ask, monkeypatch):
    await ask("ok")
    with monkeypatch.context() as patch, pytest.raises(LocalError, match="did nothing"):
        patch.setattr("node.worker.client.STUCK_S", 0.5)
        await ask("hang")
    assert (await ask("ok")).after == "0.5"


async def test_cancelling_an_order_ends_the_process(ask):
    with trio.CancelScope() as scope:
        await ask("hang", scope.cancel)
    assert not psutil.pid_exists(ask.pids[0])


async def test_a_long_log_is_set_aside_when_a_worker_starts(ask, tmp_path):
    (tmp_path / "worker.log").write_bytes(bytes(MAX_LOG_BYTES + 1))
    await ask("ok")
    assert (tmp_path / "worker.log").stat().st_size < 100
    assert (tmp_path / "worker.log.1").stat().st_size == MAX_LOG_BYTES + 1


async def test_a_worker_is_the_first_to_go_when_memory_runs_out(ask):
    await ask("ok")
    assert Path(f"/proc/{ask.pids[0]}/oom_score_adj").read_text() == "1000\n"
