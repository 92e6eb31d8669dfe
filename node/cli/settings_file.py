"""A command's settings in a TOML file, given to click as its `default_map`.

The keys are the flags' names. Click lets a flag or a variable override them, and checks them.
"""

import difflib
import os
from collections.abc import Callable, Mapping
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


class CommandWithSettingsFile(click.Command):
    """A command whose defaults come from the file that `find_file` picks from its parameters."""

    def __init__(
        self, find_file: Callable[[Mapping[str, Any]], Path | None], **attributes: Any
    ) -> None:
        super().__init__(**attributes)
        self._find_file = find_file

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        """Parse once to learn which file is meant, and again with its settings as defaults."""
        context = super().make_context(info_name, list(args), parent, **extra)
        if context.resilient_parsing or (path := self._find_file(context.params)) is None:
            return context
        keys, defaults = {}, {}
        for key, value in _read(path).items():
            parameter = self._parameter_for(path, key)
            if (name := str(parameter.name)) in keys:
                raise UserError(f"{path}: {key!r} sets what another key has already set.")
            keys[name] = key
            if _is_overridden(context, name):
                continue
            try:
                defaults[name] = _as_typed(parameter, value, path.parent)
            except click.BadParameter as error:
                raise UserError(f"{path}: {key}: {error.message}") from error
        try:
            return super().make_context(info_name, args, parent, default_map=defaults, **extra)
        except click.BadParameter as error:  # The flags and variables have passed already.
            key = keys[str(error.param and error.param.name)]
            raise UserError(f"{path}: {key}: {error.message}") from error

    def _parameter_for(self, path: Path, key: str) -> click.Parameter:
        known = {
            name.lstrip("-").replace("-", "_"): parameter
            for parameter in self.params
            if parameter.name not in _COMMAND_LINE_ONLY
            for name in (*parameter.opts, str(parameter.name).removesuffix("_wei"))
            if len(name) > 2
        }
        if parameter := known.get(key.lower().replace("-", "_")):
            return parameter
        close = difflib.get_close_matches(key.lower(), known, 1)
        hint = f"Did you mean {close[0]}?" if close else "The command's --help lists them."
        raise UserError(f"{path}: {key!r} is not a setting. {hint}")


def _is_overridden(context: click.Context, name: str) -> bool:
    """Tell whether a flag or variable replaces the file's value, which then need not be valid."""
    if name == "data" and context.params["config_file"] is None:
        return False  # The argument is this very file's name.
    sources = click.core.ParameterSource
    return any(
        context.get_parameter_source(each) in (sources.COMMANDLINE, sources.ENVIRONMENT)
        for each in (name, _EITHER_OR.get(name, name))
    )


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
    """Write a value as it would be typed, so that it passes the same checks."""
    if getattr(parameter, "is_flag", False):
        if not isinstance(value, bool):
            raise click.BadParameter("expected true or false.")
        return value
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool | dict | list) for item in items):
        raise click.BadParameter("expected text or a number.")
    texts = list(map(str, items))
    if parameter.multiple:
        return [_resolved(parameter, text, folder) for text in texts]
    if len(texts) != 1 and parameter.name != "target_modules":
        raise click.BadParameter("expected one value, not a list.")
    return _resolved(parameter, ",".join(texts), folder)


def _resolved(parameter: click.Parameter, text: str, folder: Path) -> str:
    """Resolve a path against the file's folder. A name that is no path there may be the Hub's."""
    beside = folder / user_path(text)
    is_path = isinstance(parameter.type, click.Path) or (
        parameter.name in _MAY_BE_NAMES and os.path.exists(beside)  # noqa: PTH110  # Never raises.
    )
    return str(beside) if is_path else text
