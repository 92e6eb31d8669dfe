"""The command `doctor`, which prints the checks in `diagnostics`."""

from dataclasses import asdict
from typing import Any

import click

from node.cli.node_options import node_command, read_config
from node.cli.options import json_option
from node.cli.output import show, show_json

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@node_command
@json_option
@click.pass_context
def doctor(context: click.Context, /, as_json: bool, **given: Any) -> int:
    """Find what keeps a node from working, and say how to fix it.

    It checks the key, peers, chain, clock, funds, disk, device and exact arithmetic, and reads the
    same flags, variables and config file as `peertune node`.
    """
    config = read_config(context, given)
    from node.cli.diagnostics import Health, run_checks

    results = []
    for result in run_checks(config):
        results.append(result)
        if not as_json:
            line = f"{result.health:9}{result.check:14}{result.detail}"
            show(line, colour=_COLOURS[result.health])
            if result.fix:
                show(f"{'':23}{result.fix}")
    is_healthy = all(result.health != Health.FAILED for result in results)
    if as_json:
        show_json({"healthy": is_healthy, "checks": list(map(asdict, results))})
    return 0 if is_healthy else 1
