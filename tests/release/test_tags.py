"""A record that is filed or signed under another tag is silently lost, so the tags are pinned."""

import pytest

from protocol.codec import TaggedRecord
from tests.fuzz.records import all_records

# Each released tag, with the fields that its record had. Fields with defaults may be added.
RELEASED = {
    "Acquaintances": "multiaddrs",
    "Announcement": "task spec",
    "ApiPort": "port",
    "Attestation": "task attempt subject conduct work",
    "Bid": "task price_wei",
    "Bookmark": "peer_key after time",
    "Choice": (
        "task attempt trainer price_wei successes failures work_per_s is_hearsay load is_trial "
        "bids proven_bids cheapest_wei holds_shard"
    ),
    "Job": (
        "id state data_file model_folder shape notes transposed recheck course reward "
        "budget_wei created_at attempts allowed_trainers denied_trainers check_turns postings "
        "rounds was_cancelled why_stopped gas_used prompting eval_rows evaluation "
        "why_not_evaluated merged_held_out"
    ),
    "KeptAttestation": "number sealed",
    "Line": "key text steps_done loss time resumes_from",
    "Listening": "port",
    "ModelPin": "files hub_name revision",
    "Order": (
        "id created_at params request idempotency_key tries tried_at job started_at "
        "is_cancelled ending"
    ),
    "PoolRequest": "model",
    "Progress": "task steps_done loss tokens",
    "Report": "task group commitment ballot detail",
    "SignedVotes": "reports",
    "Trials": "left passed_over",
    "Upload": "id filename size_bytes created_at",
    "Vote": "finding salt",
}
TAGGED = [kind for kind in all_records() if issubclass(kind, TaggedRecord)]


@pytest.mark.parametrize("tag", RELEASED)
def test_a_released_tag_still_names_its_record(tag):
    (kind,) = (kind for kind in TAGGED if tag == kind.TAG)
    released = RELEASED[tag].split()
    assert list(kind.__struct_encode_fields__[: len(released)]) == released
    added = len(kind.__struct_fields__) - len(released)
    assert added <= len(kind.__struct_defaults__)


def test_no_two_records_share_a_tag():
    assert len({kind.TAG for kind in TAGGED}) == len(TAGGED)


def test_a_record_cannot_inherit_a_tag():
    with pytest.raises(TypeError, match="Child needs a TAG of its own"):

        class Child(TAGGED[0], frozen=True):
            pass
