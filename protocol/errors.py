"""Expected failures, sorted by whose fault they are, since that decides who pays."""


class PeertuneError(Exception):
    """A failure whose message can be shown to a user as it is."""


class UserError(PeertuneError):
    """The person at this node gave something that cannot be used."""


class PeerError(PeertuneError):
    """Another peer sent something invalid, or failed to send what it owes."""


class LocalError(PeertuneError):
    """This machine, or a service that it relies on, failed."""


def excerpt(text: str) -> str:
    """Outside text for a message to quote: cut short, and safe for a terminal."""
    return "".join(each if each.isprintable() else "?" for each in text[:200])
