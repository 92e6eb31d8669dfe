import pytest
from msgspec.structs import replace

from protocol.codec import decode, encode
from protocol.errors import PeerError
from protocol.model import ModelFile
from protocol.rules import MAX_GROUPS
from protocol.task import MAX_ROW_TOKENS, MAX_ROWS, MAX_STEPS, NANO, Audit, AuditMode, Bounds, Spec
from tests.protocol.samples import MODEL, RECIPE, SPEC
from tests.protocol.v2.samples import SPEC as SPEC_V2

BOUNDS = Bounds(5, 1000, 2000)


def received(record, **changes):
    """As a peer would read it, if a sender wrote these values."""
    return decode(encode(replace(record, **changes)), type(record))


@pytest.mark.parametrize(
    ("record", "field", "limit", "beyond"),
    [
        (RECIPE, "rank", 1, 0),
        (RECIPE, "rank", 512, 513),
        (RECIPE, "batch_size", 1, 0),
        (RECIPE, "batch_size", 4096, 4097),
        (RECIPE, "total_steps", MAX_STEPS, MAX_STEPS + 1),
        (RECIPE, "learning_rate", 1e-300, 0.0),
        (RECIPE, "learning_rate", 10.0, 10.000001),
        (RECIPE, "clip_norm", 1e6, float("nan")),
        (RECIPE, "weight_decay", 0.1, 0.100001),
        (RECIPE, "beta1", 0.999, 0.9991),
        (RECIPE, "beta2", 0.5, 0.4999),
        (RECIPE, "beta2", 0.99999, 1.0),
        (RECIPE, "epsilon", 1e-12, 0.9e-12),
        (RECIPE, "target_modules", ("a",), ()),
        (RECIPE, "target_modules", ("a",) * 64, ("a",) * 65),
        (SPEC.data, "rows", 2, 1),
        (SPEC.data, "rows", MAX_ROWS, MAX_ROWS + 1),
        (SPEC.data, "longest_row", MAX_ROW_TOKENS, MAX_ROW_TOKENS + 1),
        (SPEC.audit, "groups", MAX_GROUPS, MAX_GROUPS + 1),
        (BOUNDS, "min_steps", 1, 0),
        (BOUNDS, "min_rate_nano", 1, 0),
        (BOUNDS, "max_rate_nano", 10 * NANO, 10 * NANO + 1),
        (SPEC, "adapter_parameters", 2**30, 2**30 + 1),
        (SPEC_V2, "version", 2, 3),
        (MODEL, "files", MODEL.files, MODEL.files[:1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_stops_at_its_limit(record, field, limit, beyond):
    assert getattr(received(record, **{field: limit}), field) == limit
    with pytest.raises(PeerError, match=field):
        received(record, **{field: beyond})


@pytest.mark.parametrize("name", ["", ".*", "(a+)+", "q_proj\n", "q|v", "é", "a" * 129])
def test_a_module_name_is_plain_ascii(name):
    with pytest.raises(PeerError, match="target_modules"):
        received(RECIPE, target_modules=(name,))


@pytest.mark.parametrize(
    "name", ["../a.safetensors", "a/b.safetensors", "é.safetensors", "model.bin", "modeling.py"]
)
def test_a_pinned_file_is_a_config_or_safetensors_in_the_models_own_folder(name):
    with pytest.raises(PeerError, match="name"):
        received(ModelFile("config.json", 1, bytes(32)), name=name)


@pytest.mark.parametrize("name", ["/etc", "../up", "a/../b", "a/b/c", "http://a/b", "a\n", "aé"])
def test_a_hub_name_is_not_a_path_or_a_url(name):
    with pytest.raises(PeerError, match="hub_name"):
        received(MODEL, hub_name=name)


def test_a_model_is_named_by_its_files_alone():
    assert replace(MODEL, hub_name=None, revision="0" * 40).id == MODEL.id
    other_weights = replace(MODEL.files[1], sha256=bytes(32))
    assert replace(MODEL, files=(MODEL.files[0], other_weights)).id != MODEL.id


def test_the_steps_cannot_run_past_the_schedule():
    assert received(SPEC, first_step=1, steps=19)
    valid = encode(replace(SPEC, first_step=1, steps=19))
    with pytest.raises(PeerError, match="past the schedule"):
        decode(valid.replace(b"first_step\x01", b"first_step\x02"), Spec)


@pytest.mark.parametrize(
    ("field", "limit", "beyond", "fault"),
    [
        ("min_steps", 20, 21, "more than the most"),
        ("min_steps", 3, 2, "fewer than the groups"),
        ("min_rate_nano", 2000, 2001, "above the highest"),
    ],
)
def test_an_open_recipes_bounds_leave_a_choice_that_can_be_audited(field, limit, beyond, fault):
    spec = replace(SPEC, audit=Audit(AuditMode.FULL, 20, 3))
    assert received(spec, bounds=replace(BOUNDS, **{field: limit}))
    with pytest.raises(ValueError, match=fault):
        replace(spec, bounds=replace(BOUNDS, **{field: beyond}))


def test_a_repost_is_another_spec():
    assert replace(SPEC, reposts=1).hash != SPEC.hash


def test_the_rows_must_be_able_to_hold_the_tokens():
    assert received(SPEC, data=replace(SPEC.data, tokens=8000))
    with pytest.raises(ValueError, match="more tokens"):
        replace(SPEC, data=replace(SPEC.data, tokens=8001))


@pytest.mark.parametrize(
    ("mode", "fits", "does_not"),
    [
        (AuditMode.NONE, (0, 1), (1, 1)),
        (AuditMode.NONE, (0, 1), (0, 2)),
        (AuditMode.SAMPLE, (1, 1), (0, 1)),
        (AuditMode.SAMPLE, (20, 1), (21, 1)),
        (AuditMode.SAMPLE, (3, 1), (3, 2)),
        (AuditMode.FULL, (20, 8), (19, 8)),
    ],
)
def test_an_audit_must_fit_its_mode(mode, fits, does_not):
    assert received(SPEC, audit=Audit(mode, *fits))
    with pytest.raises(ValueError, match="does not fit"):
        replace(SPEC, audit=Audit(mode, *does_not))
