"""How much one node trusts other peers' attestations: EigenTrust, restarted at that node."""

from collections import defaultdict
from collections.abc import Collection, Mapping

_PASSED_ON = 0.5
_HOPS = 8  # After which less than 0.4% is still under way.
_ANCHORS_SHARE = 0.5


def eigentrust(
    me: str, anchors: Collection[str], local_trust: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    """Return each peer's share of `me`'s trust.

    `local_trust` is how well each peer has been served by each other. A peer keeps half of what
    reaches it and passes the rest on. One that trusts nobody keeps it all, so a group holds just
    what flows into it, however it splits up or praises itself.
    """
    own = _shares(local_trust.get(me, {}))
    named = _shares({anchor: 1.0 for anchor in anchors if anchor != me})
    arriving: defaultdict[str, float] = defaultdict(float)
    for shares, part in ((own, 1 - _ANCHORS_SHARE), (named, _ANCHORS_SHARE)):
        for peer, share in shares.items():
            arriving[peer] += share * (part if own and named else 1)

    trust: defaultdict[str, float] = defaultdict(float)
    onward: dict[str, dict[str, float]] = {}
    for _ in range(_HOPS):
        arrived, arriving = arriving, defaultdict(float)
        for peer, amount in arrived.items():
            if peer not in onward:
                others = {to: value for to, value in local_trust.get(peer, {}).items() if to != me}
                onward[peer] = _shares(others)
            trust[peer] += amount * (1 - _PASSED_ON if onward[peer] else 1)
            for to, share in onward[peer].items():
                arriving[to] += amount * _PASSED_ON * share
    for peer, amount in arriving.items():
        trust[peer] += amount
    return dict(trust)


def _shares(values: Mapping[str, float]) -> dict[str, float]:
    total = sum(value for value in values.values() if value > 0)
    return {peer: value / total for peer, value in values.items() if value > 0}
