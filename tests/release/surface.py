"""Describes the commands, settings, records and contracts of whichever peertune is importable.

It runs against released commits too, so it finds classes by their tags and fields, and names few
modules. As a program, it reads sample records on standard input and prints a release's pins.
"""

import importlib
import json
import sys
import tempfile
from functools import cache
from pathlib import Path

import click
import msgpack
import msgspec
from click.testing import CliRunner
from msgspec import inspect

import node.cli.main
from protocol.codec import Record, decode, encode
from protocol.identity import Keys
from protocol.messages import seal

TREE = Path(node.__file__).parent.parent
SIGNER = Keys(bytes(range(32)))
NETWORK_ID = bytes(range(32, 64))
COMMANDS_WITH_SETTINGS = ("submit", "node", "doctor")
_PACKAGES = ("bootstrap", "node", "protocol")
_UNKNOWN_KEY = "zzzz"


def commands():
    """Map each command line, such as `peertune key backup`, to its arguments and flags."""
    return {line: _parameters(command) for line, command in _walk("peertune", _root_command())}


def _root_command():
    groups = (each for each in vars(node.cli.main).values() if isinstance(each, click.Group))
    return next(group for group in groups if group.name == "peertune")


def _walk(line, command):
    yield line, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _walk(f"{line} {name}", command.get_command(context, name))


def _parameters(command):
    context = click.Context(command, **_root_command().context_settings)
    command._help_option = None  # Cached by click, perhaps by a test that ran it with no root.
    found, position = {}, 0
    for parameter in command.get_params(context):
        facts = _parameter_facts(parameter.to_info_dict())
        if isinstance(parameter, click.Argument):
            position += 1
            found[f"argument {position}"] = facts
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
            found |= dict.fromkeys(names, facts | ({"names": names} if names[1:] else {}))
    return found


def _parameter_facts(info):
    kind, variables = info["type"], info["envvar"]
    facts = {
        "takes": "nothing" if info.get("is_flag") else "values" if info["multiple"] else "a value",
        "required": info["required"] or None,
        "default": info["default"],
        "env": [variables] if isinstance(variables, str) else variables,
        **{fact: kind.get(fact) for fact in ("choices", "min", "max")},
    }
    return json.loads(json.dumps({fact: x for fact, x in facts.items() if x is not None}))


def refused_settings(command, settings):
    """Return the keys of `settings` that a settings file cannot give to `command`.

    Each is tried before a key that is surely unknown, so that the command never runs.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "settings.toml")

        def complaint(line):
            path.write_text(f"{line}\n{_UNKNOWN_KEY} = 1\n")
            arguments = [command, "--config", str(path), "--home", folder]
            result = CliRunner().invoke(_root_command(), arguments)
            return f"{result.output}{result.exception}"

        usual = complaint("")
        assert _UNKNOWN_KEY in usual, usual
        return [
            key for key, x in settings.items() if complaint(f"{key} = {json.dumps(x)}") != usual
        ]


def settings(command):
    """Map each key that a settings file may have to a value that it takes."""
    found = {}
    for parameter in _root_command().commands[command].params:
        names = [*parameter.opts, parameter.name, parameter.name.removesuffix("_wei")]
        keys = {name.lstrip("-") for name in names}
        keys |= {key.replace("-", "_") for key in keys}
        for value in (True, 0.05, 2, "cpu", *getattr(parameter.type, "choices", ())):
            tried = dict.fromkeys(keys - found.keys(), [value] if parameter.multiple else value)
            refused = refused_settings(command, tried)
            found |= {key: given for key, given in tried.items() if key not in refused}
    return {"version": 1} | dict(sorted(found.items()))


@cache
def _record_classes():
    for path in sorted(x for package in _PACKAGES for x in (TREE / package).rglob("*.py")):
        parts = path.relative_to(TREE).with_suffix("").parts
        if "worker" not in parts and "Record, frozen" in path.read_text():
            importlib.import_module(".".join(parts))
    found = [Record]
    for kind in found:
        found += kind.__subclasses__()
    return [kind for kind in found if kind.__module__.partition(".")[0] in _PACKAGES]


def tagged_record(tag):
    """Find the class that is stored or signed under `tag`. In 122ce77 that is its name."""
    classes = _record_classes()
    if any(hasattr(kind, "TAG") for kind in classes):
        matches = [kind for kind in classes if getattr(kind, "TAG", None) == tag]
    else:
        matches = [kind for kind in classes if kind.__name__ == tag]
    assert len(matches) == 1, f"{len(matches)} records have the tag {tag}"
    return matches[0]


def record_with(names):
    """Find the record that begins with these fields. Its class's name is never encoded."""
    matches = [x for x in _record_classes() if set(names) <= set(x.__struct_encode_fields__)]
    assert matches, f"no record has the fields {', '.join(names)}"

    def rank(kind):
        """A record gains fields at its end, and must not lose to a smaller one when it does."""
        present = kind.__struct_encode_fields__
        return max(map(present.index, names)), len(present)

    return min(matches, key=rank)


def fields(kind):
    """Map the path of each field, at any depth, to what it may hold and its default."""
    found = {}

    def visit(path, info, facts):
        found[path] = facts = facts | {"types": []}
        for each in info.types if isinstance(info, inspect.UnionType) else [info]:
            facts["types"].append(type(each).__name__.removesuffix("Type").lower())
            facts |= _limits(each)
            if isinstance(each, inspect.StructType):
                visit_fields(f"{path}.", each)
            elif isinstance(each, inspect.CollectionType):
                visit(f"{path}.*", each.item_type, {})
            elif isinstance(each, inspect.DictType):
                visit(f"{path}.*", each.value_type, {})

    def visit_fields(prefix, struct):
        for field in struct.fields:
            if field.required:
                facts = {"required": True}
            else:
                is_made = field.default is msgspec.NODEFAULT
                default = field.default_factory() if is_made else field.default
                facts = {"default": json.loads(msgspec.json.encode(default))}
            visit(prefix + field.encode_name, field.type, facts)

    visit_fields("", inspect.type_info(kind))
    return found


def _limits(info):
    if isinstance(info, inspect.EnumType):
        return {"choices": [member.value for member in info.cls]}
    if isinstance(info, inspect.LiteralType):
        return {"choices": list(info.values)}
    names = {"ge": "min", "gt": "min", "min_length": "min", "pattern": "pattern"}
    names |= {"le": "max", "lt": "max", "max_length": "max"}
    limits = ((fact, getattr(info, name, None)) for name, fact in names.items())
    return {fact: limit for fact, limit in limits if limit is not None}


def contracts():
    """Map each contract to the signatures of its functions and events."""
    artifacts = sorted(TREE.glob("contracts/artifacts/*.json"))
    return {x.stem: sorted(map(_signature, json.loads(x.read_text())["abi"])) for x in artifacts}


def _signature(entry):
    words = [entry["type"], entry.get("name", "") + _abi_list(entry.get("inputs", []))]
    words.append(entry.get("stateMutability"))
    if entry.get("outputs"):
        words += ["returns", _abi_list(entry["outputs"])]
    return " ".join(filter(None, words))


def _abi_list(items):
    def describe(item):
        kind = item["type"].replace("tuple", _abi_list(item.get("components", [])))
        return " ".join(filter(None, [kind, item.get("indexed") and "indexed", item["name"]]))

    return f"({', '.join(map(describe, items))})"


def _pins(samples):
    sealed = {
        tag: seal(decode(body, tagged_record(tag)), SIGNER, NETWORK_ID).hex()
        for tag, body in samples["sealed"].items()
    }
    frames = samples["encoded"]
    untagged = {name: record_with(msgpack.unpackb(data)) for name, data in frames.items()}
    encoded = {name: encode(decode(frames[name], kind)).hex() for name, kind in untagged.items()}
    untagged |= {name: record_with(names) for name, names in samples["others"].items()}
    return {
        "commands": commands(),
        "settings": {command: settings(command) for command in COMMANDS_WITH_SETTINGS},
        "contracts": contracts(),
        "messages": {"sealed": sealed, "encoded": encoded},
        "tagged_records": {
            tag: fields(tagged_record(tag)) for tag in sorted({*samples["stored"], *sealed})
        },
        "untagged_records": {name: fields(kind) for name, kind in untagged.items()},
    }


if __name__ == "__main__":
    print(json.dumps(_pins(msgpack.unpackb(sys.stdin.buffer.read()))))
