"""A worker whose training is the one that the network's conduct names."""

from node.worker.serve import serve


def make_dispatcher(device, threads):
    from node.worker.dispatch import WorkerDispatcher
    from tests.adversaries.trainings import scripted_training

    class ScriptedDispatcher(WorkerDispatcher):
        training_loop = staticmethod(scripted_training)

    return ScriptedDispatcher(device, threads)


if __name__ == "__main__":
    serve(make_dispatcher)
