"""The peertune command, with roles that misbehave on cue."""

from node.cli.main import main
from node.common.imports import importing_libraries

with importing_libraries():
    from tests.adversaries.roles import SCRIPTED_ROLES

main(SCRIPTED_ROLES)
