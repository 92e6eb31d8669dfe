"""Every record in the product, and valid values made from its field types."""

import importlib
import re
from functools import cache
from pathlib import Path

from msgspec import inspect
from msgspec.structs import replace

from protocol.codec import Record, TaggedRecord
from protocol.job_plan import JobPlan
from protocol.messages import ExactAnnouncement
from protocol.rows import Row
from protocol.task import Origin, Recipe, Spec
from tests.protocol.samples import EXACT, SEED, SPEC, UNAUDITED, keys_of, make_row
from tests.protocol.v2.samples import SPEC as SPEC_V2

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("protocol", "contracts", "bootstrap", "node")
# Their fields must agree with each other, which types do not say.
_SHARDED = JobPlan(SPEC, 2, 3)
_FLOAT_V2 = replace(SPEC_V2, recipe=SPEC.recipe)
_SAMPLES = {
    Spec: (SPEC, UNAUDITED, _SHARDED.task_spec(1, 2, SEED, Origin(SEED, SEED)), _FLOAT_V2),
    Recipe: (SPEC.recipe, EXACT.recipe),
    ExactAnnouncement: (ExactAnnouncement(SEED, EXACT),),
    JobPlan: (JobPlan(SPEC), _SHARDED),
    Row: (make_row(0), make_row(7, 2)),
}
_FOR_PATTERNS = (keys_of("someone").address, "a" * 40, "config.json", "a.safetensors", "a/b", "q")
_type_info = cache(inspect.type_info)


def all_records():
    for package in _PACKAGES:
        for path in sorted((_ROOT / package).rglob("*.py")):
            if path.stem != "__main__" and re.search(r"Record\b", path.read_text()):
                parts = path.relative_to(_ROOT).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    ours = {kind for kind in _subclasses(Record) if kind.__module__.split(".")[0] in _PACKAGES}
    return sorted(ours - {TaggedRecord}, key=name_of)


def name_of(kind):
    return f"{kind.__module__}.{kind.__qualname__}"


def make_record(chance, kind):
    if kind in _SAMPLES:
        return chance.choice(_SAMPLES[kind])
    fields = [field for field in _type_info(kind).fields if field.required or chance.random() < 0.7]
    return kind(**{field.name: _make(chance, field.type) for field in fields})


def _subclasses(kind):
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _make(chance, info):
    match info:
        case inspect.StructType():
            return make_record(chance, info.cls)
        case inspect.UnionType():
            return _make(chance, chance.choice(info.types))
        case inspect.VarTupleType():
            return tuple(_make(chance, info.item_type) for _ in range(_length(chance, info, 2)))
        case inspect.DictType():
            count = _length(chance, info, 2)
            types = info.key_type, info.value_type
            return dict([_make(chance, each) for each in types] for _ in range(count))
        case inspect.EnumType():
            return chance.choice(list(info.cls))
        case inspect.LiteralType():
            return chance.choice(info.values)
        case inspect.BytesType():
            return chance.randbytes(_length(chance, info, 40))
        case inspect.StrType(pattern=None):
            return "".join(chance.choices('ab 0"\\\né語\U0001f600', k=_length(chance, info, 12)))
        case inspect.StrType():
            fitting = [text for text in _FOR_PATTERNS if re.search(info.pattern, text)]
            assert fitting, f"add a text that fits {info.pattern} to _FOR_PATTERNS"
            return chance.choice(fitting)
        case inspect.IntType():
            low = _first(info.ge, None if info.gt is None else info.gt + 1, -(2**63))
            high = _first(info.le, None if info.lt is None else info.lt - 1, 2**256 - 1)
            return chance.choice((low, high, chance.randint(low, high), min(max(low, 3), high)))
        case inspect.FloatType():
            low, high = _first(info.ge, info.gt, -1e30), _first(info.le, info.lt, 1e30)
            return low + (high - low) * chance.uniform(0.01, 0.99)
        case inspect.BoolType():
            return chance.random() < 0.5
        case inspect.NoneType():
            return None
        case inspect.AnyType():
            return chance.choice((None, 1, 0.5, "text", [1], {"key": True}))
    raise NotImplementedError(f"teach _make to make a {info}")


def _length(chance, info, most_extra):
    least = info.min_length or 0
    return chance.randint(least, min(least + most_extra, _first(info.max_length, 2**32)))


def _first(*values):
    return next(value for value in values if value is not None)
