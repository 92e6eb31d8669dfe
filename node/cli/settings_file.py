"""A command's settings in a TOML file. Its keys are the flags' names, and flags override them."""

import difflib
import os
from pathlib import Path
from typing import Any

import click

from node.common.files import user_path
from protocol.errors import UserError

VERSION = 1
# Consent to spend, and whose money it is, are never a shared file's to give.
_COMMAND_LINE_ONLY = ("yes", "home", "as_json", "config_file", "supervised")
_MAY_BE_NAMES = ("data", "model", "models", "start_adapter")
_EITHER_OR = {"steps": "epochs", "epochs": "steps"}


def with_settings_file(context: click.Context, path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """`given` holds every parameter, as parsed from the command line and the environment."""
    known = {
        name.lstrip("-").replace("-", "_"): parameter
        for parameter in context.command.params
        if parameter.name not in _COMMAND_LINE_ONLY
        for name in (*parameter.opts, str(parameter.name).removesuffix("_wei"))
        if len(name) > 2
    }
    settings, seen = dict(given), set()
    for key, value in _read(path).items():
        parameter = known.get(key.lower().replace("-", "_"))
        if parameter is None:
            close = difflib.get_close_matches(key.lower(), known, 1)
            hint = f"Did you mean {close[0]}?" if close else "The command's --help lists them."
            raise UserError(f"{path}: {key!r} is not a setting. {hint}")
        name = str(parameter.name)
        if name in seen:
            raise UserError(f"{path}: {key!r} sets what another key has already set.")
        seen.add(name)
        overridden = _is_given(context, name) or _is_given(context, _EITHER_OR.get(name, name))
        if not overridden or (name == "data" and given[name] is None):
            try:
                typed = _as_typed(parameter, value, path.parent)
                settings[name] = parameter.process_value(context, typed)
            except click.BadParameter as error:
                raise UserError(f"{path}: {key}: {error.message}") from error
    return settings


def _is_given(context: click.Context, name: str) -> bool:
    sources = click.core.ParameterSource
    return context.get_parameter_source(name) in (sources.COMMANDLINE, sources.ENVIRONMENT)


def _read(path: Path) -> dict[str, Any]:
    from bootstrap.bounded_toml import parse_toml, read_bounded

    try:
        settings = parse_toml(read_bounded(path), exact=True)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not a usable TOML file: {error}.") from error
    if (version := settings.pop("version", VERSION)) != VERSION:
        raise UserError(f"{path} has version {version!r}, and this peertune reads {VERSION}.")
    return settings


def _as_typed(parameter: click.Parameter, value: Any, folder: Path) -> Any:
    """The value as it would be typed, so that it passes the same checks."""
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise click.BadParameter("expected true or false.")
        return value
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool | dict | list) for item in items):
        raise click.BadParameter("expected text or a number.")
    texts = list(map(str, items))
    if parameter.multiple:
        return [_placed(parameter, text, folder) for text in texts]
    if len(texts) != 1 and parameter.name != "target_modules":
        raise click.BadParameter("expected one value, not a list.")
    return _placed(parameter, ",".join(texts), folder)


def _placed(parameter: click.Parameter, text: str, folder: Path) -> str:
    """A path is relative to the file. A name that is no path there may be the Hub's."""
    beside = folder / user_path(text)
    is_path = isinstance(parameter.type, click.Path) or (
        parameter.name in _MAY_BE_NAMES and os.path.exists(beside)  # noqa: PTH110  # Never raises.
    )
    return str(beside) if is_path else text
