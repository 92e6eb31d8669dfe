"""Why a model cannot be used, and whose fault that is."""

from collections.abc import Iterator
from contextlib import contextmanager

from protocol.errors import PeerError, UserError


class UnusableModelError(Exception):
    """Why a model cannot be used. The entry points know whose fault that is."""


class ModelUnavailableError(UnusableModelError):
    """The Hub did not hand the model over, so a cached copy is worth trying."""


@contextmanager
def reported_as(fault: type[UserError | PeerError], label: str) -> Iterator[None]:
    try:
        yield
    except UnusableModelError as error:
        raise fault(f"{label}: {error}") from error
    except OSError as error:
        raise fault(
            f"{label}: cannot use its files ({error.strerror or type(error).__name__}). "
            "Check the permissions and the free disk space."
        ) from error
