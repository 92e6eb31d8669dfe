"""The command `reputation`: trainers' scores, and the evidence behind one."""

from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import click

from node.cli.job_steps import client_for
from node.cli.options import home_option, json_option
from node.cli.output import Json, show, show_json, show_table
from protocol.money import short_address

_SHOWN_EVIDENCE = 40
_LEGEND = """\
Delivered and failed count tasks, each weighted by its age and by who reported it.
A trainer is proven once it has a good record that includes this node's own tasks.
Speed is in tokens a second, scaled to a model of a billion parameters.
Only a trainer that is staked, meaning that it has locked a deposit, can bid."""


@click.command()
@click.argument("peer", metavar="[PEER]", required=False)
@home_option
@json_option
def reputation(peer: str | None, home: Path, as_json: bool) -> None:
    """Show how likely each trainer is to deliver.

    Each node forms its own view. With PEER, which is an address, its first digits or a peer ID, it
    shows the evidence on that trainer.
    """
    query = "" if peer is None else f"?peer={quote(peer, errors='replace')}"
    found = client_for(home).get(f"/reputation{query}")
    if as_json:
        show_json(found)
    elif peer is not None:
        _explain(found)
    elif not found["peers"]:
        show("No trainer has joined this network yet.")
    else:
        headings = [
            "trainer",
            "chance to deliver",
            "record",
            "delivered",
            "failed",
            "speed",
            "staked",
        ]
        show_table(headings, map(_row, found["peers"]))
        show(f"\n{_LEGEND}")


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
    show(
        f"Record    {peer['successes']:.1f} delivered and {peer['failures']:.1f} failed, weighted "
        "by age and source"
    )
    if peer["speed"]:
        show(f"Speed     {peer['speed']:.3g} tokens a second, scaled to a billion parameters")
    show(f"Trust     its reports on others get {peer['trust']:.1%} of this node's trust")
    if not peer["evidence"]:
        return show("\nThis node has no report of any task that it trained.")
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
    return show_table(["when (UTC)", "task", "how it ended", "reported by", "weight"], rows)
