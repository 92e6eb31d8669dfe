"""The ways in which a user may name a peer or an account."""

import re

from eth_utils.address import to_checksum_address

from node.chain.state import ChainState
from node.net.peer_id import peer_key_of
from protocol.errors import UserError, excerpt


def parse_address(text: str) -> str:
    if not re.fullmatch(r"0x[0-9a-fA-F]{40}", text):
        raise UserError(f"{excerpt(text)!r} is not an address. One is 0x and then 40 hex digits.")
    address, digits = to_checksum_address(text), text[2:]
    if digits not in (address[2:], digits.lower(), digits.upper()):
        raise UserError(f"{text} is mistyped: its capital letters, a checksum, do not match.")
    return address


def find_peer(state: ChainState, text: str) -> str:
    """Find a peer by its address, the address's beginning or short form, or its peer ID."""
    text = text.strip()
    shortened = re.fullmatch(r"(0x[0-9a-f]{4,39})(?:(?:…|\.\.\.)([0-9a-f]*))?", text.lower())
    if shortened:
        start, end = shortened.groups("")
        found = [
            a for a in state.identities if a.lower().startswith(start) and a.lower().endswith(end)
        ]
    elif text.startswith("0x"):
        address = parse_address(text)
        found = [address] if address in state.identities else []
    else:
        key = peer_key_of(text)
        found = [state.addresses[key]] if key in state.addresses else []
    if len(found) != 1:
        problem = "Several peers match" if found else "No peer on this network is"
        raise UserError(f"{problem} {excerpt(text)}. `peertune reputation` lists the trainers.")
    return found[0]
