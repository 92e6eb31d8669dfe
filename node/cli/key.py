"""The command `key`: back up and restore the node's secret key, and set its passphrase."""

import sys
from pathlib import Path

import click

from node.cli.options import PATH, home_option, json_option
from node.cli.output import say, show, show_json
from node.common.files import write_atomically
from protocol.errors import UserError


@click.group()
@home_option
def key(home: Path) -> None:
    """Back up, restore or lock this node's secret key.

    The key is the node's identity, and whoever has it can spend the node's coins.
    """


@key.command()
@click.argument("file", type=PATH)
@home_option
@json_option
def backup(file: Path, home: Path, as_json: bool) -> None:
    """Copy the key to FILE. It keeps its passphrase, if it has one."""
    from node.store.home import Home

    found = Home(home).existing_key()
    if file.exists() or file.is_symlink():
        raise UserError(f"{file} exists, and may be another key's backup. Name a new file.")
    try:
        write_atomically(file, found.to_bytes())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}.") from error
    if not found.is_locked:
        say("It has no passphrase, so whoever reads the file can spend this node's funds.")
    _report(f"The key of {found.address} is in {file}.", found.address, found.is_locked, as_json)


@key.command()
@click.argument("file", type=PATH)
@home_option
@json_option
def restore(file: Path, home: Path, as_json: bool) -> None:
    """Give a home the key in FILE. Another key is never overwritten."""
    from node.store.home import Home
    from node.store.seed import read_seed_file

    found = read_seed_file(file)
    Home(home).restore_key(found)
    say("Never run two nodes with one key: they would miss votes and spoil each other's payments.")
    lock = "the backup's" if found.is_locked else "no"
    _report(
        f"{home} now has the key of {found.address}, with {lock} passphrase.",
        found.address,
        found.is_locked,
        as_json,
    )


@key.command()
@click.option(
    "--from-file", type=PATH, metavar="FILE", help="Read the new passphrase from this file."
)
@click.option("--remove", is_flag=True, help="Keep the key with no passphrase.")
@home_option
@json_option
def passphrase(from_file: Path | None, remove: bool, home: Path, as_json: bool) -> None:
    """Set, change or remove the passphrase. A forgotten one cannot be recovered."""
    from node.store.home import Home

    if remove and from_file:
        raise click.UsageError("Give --from-file or --remove, not both.")
    opened = Home(home)
    seed = opened.existing_key().seed()
    opened.set_passphrase(seed, None if remove else _new_passphrase(from_file))
    say("Earlier backups stay as they were.")
    address = opened.key().address
    _report(
        f"The key of {address} has {'no' if remove else 'the new'} passphrase.",
        address,
        not remove,
        as_json,
    )


def _new_passphrase(file: Path | None) -> str:
    from node.store.passphrase import read_passphrase

    if file is not None:
        return read_passphrase(file)
    if not sys.stdin.isatty():
        raise UserError("There is no terminal to ask at. Pass --from-file.")
    return str(click.prompt("New passphrase", hide_input=True, confirmation_prompt=True, err=True))


def _report(text: str, address: str, is_locked: bool, as_json: bool) -> None:
    show_json({"address": address, "has_passphrase": is_locked}) if as_json else show(text)
