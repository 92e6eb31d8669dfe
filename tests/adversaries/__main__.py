"""The peertune command, with roles that misbehave on cue."""

from node.cli.main import main
from node.runtime import Cast
from tests.adversaries.roles import ScriptedRequester, ScriptedTrainer, ScriptedVerifier

main(Cast(ScriptedRequester, ScriptedTrainer, ScriptedVerifier, "tests.adversaries.worker"))
