"""Amounts and addresses as people read them. Everything else counts in wei."""

import re

from protocol.errors import UserError, excerpt

COIN = 10**18
NOBODY = "0x" + "00" * 20  # What is paid to it is burned.
PPM = 1_000_000


def parse_coins(text: str) -> int:
    """Convert a decimal amount of coins to wei, the smallest unit: 10^-18 of a coin."""
    match = re.fullmatch(r"([0-9]{0,20})(?:\.([0-9]{0,18}))?", text.strip())
    if match is None or not any(match.groups()):
        raise UserError(
            f'"{excerpt(text)}" is not an amount. '
            "Write a decimal such as 0.25, with at most 18 places."
        )
    whole, fraction = match.groups("")
    return int(whole or "0") * COIN + int(fraction.ljust(18, "0"))


def format_coins(amount_wei: int, places: int = 18) -> str:
    """Write an amount in coins, exactly by default.

    With fewer places it rounds up, so a quoted minimum is always enough.
    """
    unit = 10 ** (18 - places)
    whole, fraction = divmod(-(-abs(amount_wei) // unit) * unit, COIN)
    sign = "-" if amount_wei < 0 else ""
    return f"{sign}{whole}.{fraction:018}".rstrip("0").rstrip(".")


def short_address(address: str) -> str:
    return f"{address[:6]}…{address[-4:]}"
