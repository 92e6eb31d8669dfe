"""The homes and flags of a devnet's nodes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bootstrap.devnet import DevnetNode
from node.common.config import available_cores
from node.net.peer_id import peer_id
from node.store.home import Home
from protocol.identity import Keys

REQUESTER = "requester"
_PARTIES = 2


def devnet_node(path: Path, arguments: Sequence[str], module: str = "node") -> DevnetNode:
    home = Home(path)
    keys = Keys(home.seed())
    name = peer_id(keys.peer_key)
    return DevnetNode(home.path, keys.address, name, tuple(arguments), home.runtime_file, module)


def verifiers_among(nodes: int) -> int:
    return nodes - _PARTIES


def plan_nodes(
    folder: Path, nodes: int, models: Sequence[str], trainers: int = 1
) -> list[DevnetNode]:
    """A requester, which is also the bootstrap peer, a trainer, verifiers, and any more trainers.

    The first two relay, so that a newcomer behind NAT has a relay and a spare.
    """
    serving = ["--any-model", *(part for model in models for part in ("--model", model))]
    # A group's three verifiers work at once, and threads that share a core waste it.
    verifier = ["--verifier", "--threads", str(max(1, available_cores() // 3)), *serving]
    sharing = ["--threads", str(max(1, available_cores() // trainers))] if trainers > 1 else []
    trainer = ["--trainer", *sharing, *serving]
    return [
        devnet_node(folder / REQUESTER, ["--relay"]),
        devnet_node(folder / "trainer", ["--relay", *trainer]),
        *(
            replace(devnet_node(folder / f"verifier-{n + 1}", verifier), exact_seats=len(models))
            for n in range(verifiers_among(nodes))
        ),
        *(devnet_node(folder / f"trainer-{n + 1}", trainer) for n in range(1, trainers)),
    ]
