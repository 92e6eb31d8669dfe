"""peertune doctor."""

from dataclasses import asdict
from typing import Any

import click

from node.cli.node_options import node_options, read_config
from node.cli.options import json_option
from node.cli.output import show, show_json

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@node_options
@json_option
@click.pass_context
def doctor(context: click.Context, /, as_json: bool, **given: Any) -> int:
    """Check a node's key, peers, chain, clock, funds, disk and device, and say how to fix each.

    It reads the same flags, variables and config file as `peertune node`.
    """
    config = read_config(context, given)
    from node.cli.diagnostics import Health, examine

    findings = []
    for finding in examine(config):
        findings.append(finding)
        if not as_json:
            line = f"{finding.health:9}{finding.check:14}{finding.detail}"
            show(line, colour=_COLOURS[finding.health])
            if finding.fix:
                show(f"{'':23}{finding.fix}")
    is_healthy = all(finding.health != Health.FAILED for finding in findings)
    if as_json:
        show_json({"healthy": is_healthy, "checks": list(map(asdict, findings))})
    return 0 if is_healthy else 1
