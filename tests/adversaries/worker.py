"""A worker whose training is the one that the network's conduct names."""

from pathlib import Path

from node.worker.serve import serve
from tests.adversaries.conduct import conduct_of


def make_dispatcher(device, threads):
    from node.worker.dispatch import WorkerDispatcher
    from tests.adversaries import trainings

    class ScriptedDispatcher(WorkerDispatcher):
        def training_loop(self, engine, assignment, rows, log):
            home = Path(assignment.adapter_file).parents[2]
            kind = getattr(trainings, conduct_of(home).get("training", "TrainingLoop"))
            return kind(engine, assignment, rows, trainings.EditedLog(log._folder, log.spec))

    return ScriptedDispatcher(device, threads)


if __name__ == "__main__":
    serve(make_dispatcher)
