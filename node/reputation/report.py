"""Scores and their evidence as the JSON that commands print."""

from node.chain.state import ChainState
from node.common.summaries import Json, summarise_score
from node.net.peer_id import peer_id
from protocol.jsonform import to_json
from protocol.reputation import Reputation
from protocol.rules import TRAINERS

MAX_LISTED = 1000


def list_peers(view: Reputation, state: ChainState) -> Json:
    """The trainers that are staked, and any other whose training this node has word of."""
    staked = state.pool(TRAINERS)
    trainers = staked | {subject for subject in view.subjects() if view.weighted_evidence(subject)}
    best = sorted(trainers, key=lambda address: (-view.score(address).mean, address))[:MAX_LISTED]
    return {"peers": [_peer(view, state, address) for address in best], "attestations": len(view)}


def explain_peer(view: Reputation, state: ChainState, address: str) -> Json:
    evidence = [
        {
            "task": to_json(each.task),
            "attempt": each.attempt,
            "author": each.author,
            "own": each.author == view.me,
            "conduct": to_json(each.conduct),
            "time": each.time,
            "weight": weight,
        }
        for each, weight in view.weighted_evidence(address)[-MAX_LISTED:]
    ]
    return _peer(view, state, address) | {"evidence": evidence}


def _peer(view: Reputation, state: ChainState, address: str) -> Json:
    identity = state.identities.get(address)
    return {
        "address": address,
        "peer_id": identity and peer_id(identity.peer_key),
        "staked": state.is_seated(TRAINERS, address),
        "trust": view.trust(address),
        **summarise_score(view.score(address)),
    }
