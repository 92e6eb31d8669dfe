"""peertune reputation."""

from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import click

from node.cli.job_steps import client_for
from node.cli.options import home_option, json_option
from node.cli.output import Json, show, show_json, show_table
from protocol.money import short_address

_SHOWN_EVIDENCE = 40


@click.command()
@click.argument("peer", metavar="[PEER]", required=False)
@home_option
@json_option
def reputation(peer: str | None, home: Path, as_json: bool) -> None:
    """Show how likely each trainer is to deliver, as this node sees it, or the evidence on one.

    PEER is an address, its first digits, or a peer ID.
    """
    query = "" if peer is None else f"?peer={quote(peer, errors='replace')}"
    found = client_for(home).get(f"/reputation{query}")
    if as_json:
        show_json(found)
    elif peer is not None:
        _explain(found)
    elif not found["peers"]:
        show("No trainer has staked on this network yet.")
    else:
        headings = ["trainer", "score", "standing", "delivered", "failed", "speed", "staked"]
        show_table(headings, map(_row, found["peers"]))
        show("\nSpeed is in tokens a second, scaled to a model of a billion parameters.")


def _score(peer: Json) -> str:
    return f"{peer['score']:.2f} ± {peer['uncertainty']:.2f}"


def _row(peer: Json) -> list[object]:
    counts = (f"{peer[key]:.1f}" for key in ("successes", "failures"))
    speed, staked = peer["speed"] and f"{peer['speed']:.3g}", "yes" if peer["staked"] else "no"
    return [peer["address"], _score(peer), peer["standing"], *counts, speed, staked]


def _explain(peer: Json) -> None:
    show(f"Address   {peer['address']}")
    show(f"Peer ID   {peer['peer_id']}")
    show(f"Score     {_score(peer)}, {peer['standing']}: the chance that it delivers a task")
    show(f"Record    {peer['successes']:.1f} delivered and {peer['failures']:.1f} failed, weighed")
    if peer["speed"]:
        show(f"Speed     {peer['speed']:.3g} tokens a second through a billion parameters")
    show(f"Its word  has {peer['trust']:.1%} of this node's trust")
    if not peer["evidence"]:
        return show("\nThis node has no word of its training.")
    shown = peer["evidence"][-_SHOWN_EVIDENCE:]
    rows = (
        [
            f"{datetime.fromtimestamp(each['time'], UTC):%Y-%m-%d %H:%M}",
            each["task"][2:10],
            each["conduct"],
            "this node" if each["own"] else short_address(each["author"]),
            f"{each['weight']:.2f}",
        ]
        for each in shown
    )
    show(f"\nEvidence: the last {len(shown)} of {len(peer['evidence'])}")
    return show_table(["when (UTC)", "task", "conduct", "says", "weight"], rows)
