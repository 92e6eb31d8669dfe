"""A node's log: one line an entry, as text or JSON, with the task that it is about."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

# Each duty runs in a trio task of its own, so whatever it logs, however deep, carries this.
current_task: ContextVar[bytes | None] = ContextVar("current_task", default=None)


class TextFormatter(logging.Formatter):
    """A log format of one line of text for each entry."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(message)s", datefmt="%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        """Replace unprintable characters, so that a quoted peer cannot add lines or colours."""
        line = super().formatMessage(record)
        return "".join(each if each.isprintable() else "\ufffd" for each in line)


class JsonFormatter(logging.Formatter):
    """A log format of one JSON object for each entry."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if task := current_task.get():
            entry["task"] = f"0x{task.hex()}"
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(form: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if form == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("node").setLevel(level.upper())
