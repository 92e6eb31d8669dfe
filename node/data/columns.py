"""A user's own names for the columns to train on, where no known shape fits."""

from protocol.codec import Record


class Columns(Record, frozen=True):
    """Either `text`, or both of the others. With none, the shape is detected."""

    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
