"""The errors for a model that cannot be used, and how they reach the user or a peer."""

from collections.abc import Iterator
from contextlib import contextmanager

from protocol.errors import PeerError, UserError


class UnusableModelError(Exception):
    """A model cannot be used. The caller knows whose fault that is: see `reported_as`."""


class ModelUnavailableError(UnusableModelError):
    """The Hub did not hand the model over, so a cached copy is worth trying."""


@contextmanager
def reported_as(error_type: type[UserError | PeerError], label: str) -> Iterator[None]:
    """Raise a model's or the disk's error as `error_type`, with `label` naming the model."""
    try:
        yield
    except UnusableModelError as error:
        raise error_type(f"{label}: {error}") from error
    except OSError as error:
        raise error_type(
            f"{label}: cannot use its files ({error.strerror or type(error).__name__}). "
            "Check the permissions and the free disk space."
        ) from error
