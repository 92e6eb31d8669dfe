"""The types of a task, its terms and a network's rules, in either version of the market."""

from protocol.ledger import Task
from protocol.rules import Rules
from protocol.task import Terms
from protocol.v2.rules import RulesV2
from protocol.v2.state import TaskV2
from protocol.v2.terms import TermsV2

AnyRules = Rules | RulesV2
AnyTask = Task | TaskV2
AnyTerms = Terms | TermsV2


def version_of(rules: AnyRules) -> int:
    return 2 if isinstance(rules, RulesV2) else 1
