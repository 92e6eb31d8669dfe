"""Reads the weights that a task starts from, and those that its trainer delivered."""

from pathlib import Path

from node.worker.messages import Assignment
from protocol.adapter import Layout, MalformedAdapterError, Vector, initial_weights, read_adapter
from protocol.errors import PeerError
from protocol.fold import Moments
from protocol.v2.log import read_moments


def start_weights(layout: Layout, assignment: Assignment) -> Vector:
    if assignment.start_file is None:
        return initial_weights(layout, assignment.spec.recipe.seed)
    try:
        return read_adapter(layout, Path(assignment.start_file).read_bytes())
    except MalformedAdapterError as error:
        raise PeerError(f"the start adapter is malformed: {error}") from error


def start_moments(assignment: Assignment) -> Moments | None:
    if assignment.start_moments_file is None:
        return None
    spec, data = assignment.spec, Path(assignment.start_moments_file).read_bytes()
    return read_moments(data, spec, spec.moment_steps)


def delivered_weights(layout: Layout, assignment: Assignment) -> Vector:
    return read_adapter(layout, Path(assignment.adapter_file).read_bytes())
