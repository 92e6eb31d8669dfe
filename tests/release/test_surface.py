"""Each release's commands, settings, records, messages and contract calls are still there."""

import msgpack

from protocol.codec import decode, encode
from protocol.messages import seal, unseal
from tests.release import surface
from tests.release.pins import changed_inputs, read_pin


def test_commands_take_their_released_arguments_and_flags(release):
    released, today = read_pin(release, "commands"), surface.commands()
    assert released.keys() - today.keys() == set()
    faults = [f"{x}: {fault}" for x in released for fault in changed_inputs(released[x], today[x])]
    assert faults == []


def test_settings_files_take_their_released_keys(release):
    released = read_pin(release, "settings")
    refused = {command: surface.refused_settings(command, x) for command, x in released.items()}
    assert refused == {command: [] for command in released}


def test_contracts_have_their_released_functions_and_events(release):
    today = surface.contracts()
    lost = [
        f"{contract}: {signature}"
        for contract, signatures in read_pin(release, "contracts").items()
        for signature in signatures
        if signature not in today[contract]
    ]
    assert lost == []


def test_records_have_their_released_fields_and_defaults(release):
    """A default is left out of the encoding, so a new one would change what was stored."""
    pairs = [
        (tag, fields, surface.tagged_record(tag))
        for tag, fields in read_pin(release, "tagged_records").items()
    ]
    pairs += [
        (name, fields, surface.record_with([path for path in fields if "." not in path]))
        for name, fields in read_pin(release, "untagged_records").items()
    ]
    faults = [
        f"{name}: {fault}"
        for name, fields, kind in pairs
        for fault in changed_inputs(fields, surface.fields(kind))
    ]
    assert faults == []


def test_signed_messages_are_read_and_written_as_released(release):
    for tag, text in read_pin(release, "messages")["sealed"].items():
        sender, message = unseal(
            bytes.fromhex(text), surface.tagged_record(tag), surface.NETWORK_ID
        )
        assert sender == surface.SIGNER.peer_key
        assert seal(message, surface.SIGNER, surface.NETWORK_ID).hex() == text, tag


def test_frames_are_read_and_written_as_released(release):
    for name, text in read_pin(release, "messages")["encoded"].items():
        data = bytes.fromhex(text)
        assert encode(decode(data, surface.record_with(msgpack.unpackb(data)))) == data, name
