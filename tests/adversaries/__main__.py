"""The peertune command, with roles that misbehave on cue."""

from node.cli.main import main
from node.runtime.services import RoleClasses
from tests.adversaries import roles

main(
    RoleClasses(
        roles.ScriptedRequester,
        roles.ScriptedTrainer,
        roles.ScriptedVerifier,
        roles.StubbornSeats,
        "tests.adversaries.worker",
    )
)
