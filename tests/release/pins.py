"""The pins of each release, and how today's code may differ from them.

A pin is a JSON file in a release's folder, written by `scripts/make_release_fixtures.py`.
Each comparison returns what was lost or changed, in words. What was added is no fault.
"""

import json
import math
from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/release.json"))
_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_SETS = ("names", "types", "env")


def read_pin(release, name):
    return json.loads((release / f"{name}.json").read_text())


def key_types(value):
    """Map the path of each key in a JSON value, such as `.votes[].signed`, to its types."""
    found = {}

    def visit(path, each):
        found.setdefault(path or ".", set()).add(_JSON_TYPES[type(each)])
        if isinstance(each, dict):
            for key, item in each.items():
                visit(f"{path}.{key}", item)
        elif isinstance(each, list):
            for item in each:
                visit(f"{path}[]", item)

    visit("", value)
    return {path: " or ".join(sorted(types)) for path, types in sorted(found.items())}


def changed_keys(released, today):
    """Compare two results of `key_types`. A key that was only seen as null may hold anything."""
    faults = []
    for path, types in released.items():
        allowed = types.split(" or ") + (["integer"] if "number" in types else [])
        if path not in today:
            faults.append(f"{path} is gone")
        elif types != "null" and not set(today[path].split(" or ")) <= set(allowed):
            faults.append(f"{path} was {types}, and is {today[path]}")
    return faults


def changed_values(released, today, path=""):
    """Compare two JSON values, of which today's may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        faults = [f"{path}.{key} is gone" for key in released if key not in today]
        for key in sorted(released.keys() & today.keys()):
            faults += changed_values(released[key], today[key], f"{path}.{key}")
        return faults
    if isinstance(released, list) and isinstance(today, list):
        if len(released) != len(today):
            return [f"{path} had {len(released)} items, and has {len(today)}"]
        faults = []
        for at, (before, after) in enumerate(zip(released, today, strict=True)):
            faults += changed_values(before, after, f"{path}[{at}]")
        return faults
    # Some figures are worked out when asked for, with this machine's logarithms.
    if isinstance(released, float) and isinstance(today, float) and math.isclose(released, today):
        return []
    return [] if released == today else [f"{path} was {released!r}, and is {today!r}"]


def changed_inputs(released, today):
    """Compare flags, or a record's fields. Today's must accept all that the released ones did."""
    faults = [f"{name} is gone" for name in released if name not in today]
    for name, facts in today.items():
        parent = name.rpartition(".")[0]
        if name in released:
            faults += [f"{name} {fault}" for fault in _narrowings(released[name], facts)]
        elif facts.get("required") and (not parent or parent in released):
            faults.append(f"{name} is new, and required")
    return faults


def _narrowings(before, after):
    for fact in sorted(before.keys() | after.keys()):
        was, now = before.get(fact), after.get(fact)
        if fact in _SETS:
            is_kept = all(each in (now or []) for each in was or [])
        elif now is None and fact in ("choices", "min", "max", "pattern", "required"):
            is_kept = True
        elif was is None:
            is_kept = fact == "default" and (fact not in before or now is None)
        elif fact == "choices":
            is_kept = all(each in now for each in was)
        elif fact in ("min", "max"):
            is_kept = now <= was if fact == "min" else now >= was
        else:
            is_kept = now == was
        if not is_kept:
            yield f"had {fact} {was!r}, and has {now!r}"


def changed_answers(released, today):
    """Compare the statuses and keys in two tours' notes."""
    faults = []
    for step, before in released["answers"].items():
        after = today["answers"][step]
        changes = changed_keys(before["keys"], after["keys"])
        if after["status"] != before["status"]:
            changes = [f"its status was {before['status']}, and is {after['status']}"]
        faults += [f"{step}: {change}" for change in changes]
    return faults


def changed_demo_keys(job):
    """Compare what `demo --json` printed. A demo starts its own devnet, so no tour takes it."""
    today = key_types(job)
    return [fault for each in RELEASES for fault in changed_keys(read_pin(each, "demo"), today)]
