"""A worker that notes the processor time of each part of training and checking."""

from node.worker.serve import serve
from tests.benchmarks.audit.notes import note
from tests.benchmarks.stopwatch import Stopwatch

_PARTS = {
    "Train": "logging",
    "CheckStep": "around steps",
    "CheckBlocks": "blocks",
    "CheckDelivery": "delivery",
    "MeasureRows": "held-out rows",
}


def make_dispatcher(device, threads):
    from node.worker.compute.exact.engine import ExactEngine
    from node.worker.dispatch import WorkerDispatcher
    from node.worker.handlers import train
    from protocol.fold import Fold
    from tests.workbench import InlineLogWriter

    class Training(train.TrainingLoop):
        log_writer = InlineLogWriter

    class Dispatcher(WorkerDispatcher):
        training_loop = Training

        def handle(self, packet, report):
            watch, is_training = Stopwatch(), packet.kind == "Train"
            inner = [(WorkerDispatcher, "_load", "loading")]
            inner.append((ExactEngine, "step", "training" if is_training else "redoing steps"))
            if is_training:  # With no audit, it would still need an optimiser and a file.
                inner += [(Fold, "apply", "optimiser"), (train, "write_adapter", "ends")]
                inner.append((train, "start_weights", "ends"))
            with watch.timing(_PARTS.get(packet.kind), *inner):
                answer = super().handle(packet, report)
            note({f"calls {name}": count for name, count in watch.calls.items()})
            note({name: seconds for name, seconds in watch.seconds.items() if name})
            return answer

    return Dispatcher(device, threads)


if __name__ == "__main__":
    serve(make_dispatcher)
