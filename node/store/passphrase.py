"""Where a passphrase comes from: a file or the terminal. Flags would show it to other users."""

import os
import sys
from getpass import getpass
from pathlib import Path

from node.common.files import user_path
from protocol.errors import UserError

VARIABLE = "PEERTUNE_PASSPHRASE_FILE"
_MAX_CHARS = 1024


def passphrase_for(key_file: Path) -> str:
    if named := os.environ.get(VARIABLE):
        return read_passphrase(user_path(named))
    if not sys.stdin.isatty():
        raise UserError(
            f"{key_file} has a passphrase, and there is no terminal to ask at. Put it in a file, "
            f"and name that file in {VARIABLE}."
        )
    try:
        return getpass(f"Passphrase for {key_file}: ")
    except EOFError:
        raise UserError("No passphrase was given.") from None


def read_passphrase(path: Path) -> str:
    """Read a passphrase from the first line of a file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            line = file.readline(_MAX_CHARS + 1).removesuffix("\n")
    except OSError as error:
        raise UserError(f"Cannot read the passphrase in {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the passphrase as UTF-8.") from None
    if not 0 < len(line) <= _MAX_CHARS:
        raise UserError(f"{path} should open with a passphrase of 1 to {_MAX_CHARS:,} characters.")
    return line
