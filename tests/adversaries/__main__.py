"""The peertune command, with roles that misbehave on cue."""

from node.cli.main import main
from node.runtime.services import Cast
from tests.adversaries import roles

main(
    Cast(
        roles.ScriptedRequester,
        roles.ScriptedTrainer,
        roles.ScriptedVerifier,
        roles.StubbornSeats,
        "tests.adversaries.worker",
    )
)
