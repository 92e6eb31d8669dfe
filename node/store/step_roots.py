"""A task's file of step roots, with which a replay can name the first step that differs.

The chain has only the root of the whole log. The file is each step's root, end to end.
"""

from protocol.errors import PeerError
from protocol.grid import log_root, split_hashes
from protocol.ledger import Commitment

ROOT_BYTES = 32


def parse_step_roots(data: bytes, commitment: Commitment) -> list[bytes]:
    """Return each step's root. Raises `PeerError` unless they are the committed ones."""
    if len(data) == ROOT_BYTES * commitment.steps_done:
        roots = split_hashes(data)
        if log_root(roots) == commitment.log_root:
            return roots
    raise PeerError("the step roots are not the committed ones")
