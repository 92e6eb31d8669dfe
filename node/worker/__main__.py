"""`python -m node.worker DEVICE THREADS`: the worker process."""

from node.worker.serve import serve

serve()
