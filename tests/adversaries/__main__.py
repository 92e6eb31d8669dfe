"""The peertune command, with roles that misbehave on cue."""

from node.cli.main import main
from tests.adversaries.roles import SCRIPTED_ROLES

main(SCRIPTED_ROLES)
