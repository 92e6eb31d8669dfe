"""The command `dashboard`, which opens the node's web page with its token."""

import html
import os
import sys
import webbrowser
from pathlib import Path
from urllib.parse import quote

import click

from node.cli.job_steps import client_for
from node.cli.options import home_option, json_option
from node.cli.output import say, show, show_json

OPENER_FILE = "dashboard.html"


@click.command()
@click.option("--no-open", is_flag=True, help="Only print the link.")
@home_option
@json_option
def dashboard(no_open: bool, home: Path, as_json: bool) -> None:
    """Open a web page of the node's jobs, peers and money."""
    client = client_for(home)
    client.get("/node")  # A node that was killed leaves its address behind.
    token = client.home.api_token_file.read_text().strip()
    # A browser sends no fragment to any server, so no log can hold the token.
    url = f"{client.url}/#token={quote(token, safe='')}"
    if as_json:
        return show_json({"url": url})
    show(url)
    say("Keep this link to yourself: its token can spend this node's funds.")
    if not no_open and _has_browser():
        _open(url, client.home.path / OPENER_FILE)
    return None


def _has_browser() -> bool:
    """Tell whether there is a display. A text browser cannot run the page."""
    settings = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform != "linux" or any(map(os.environ.get, settings))


def _open(url: str, opener: Path) -> None:
    """Open `url` through a private file, since other users can read a browser's command line."""
    from node.common.files import write_atomically

    page = f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">\n'
    try:
        write_atomically(opener, page.encode())
    except OSError as error:
        return say(f"Cannot write {opener}: {error.strerror}. Open the link yourself.")
    if not webbrowser.open(opener.absolute().as_uri()):
        say("No browser could be started. Open the link yourself.")
    return None
