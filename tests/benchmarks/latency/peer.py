"""The peertune command, with workers that note when they train and check."""

from node.cli.main import main
from node.runtime.services import RoleClasses

main(RoleClasses(worker_module="tests.benchmarks.latency.worker"))
