import json
import logging
import sys
from contextvars import copy_context

from node.common.logs import JsonFormatter, TextFormatter, current_task

QUOTED = "no\n12:00:00 Ready\x1b[2J"


def entry(failure=None):
    return logging.LogRecord("node.x", logging.WARNING, "", 0, "It said %s", (QUOTED,), failure)


def test_a_peer_cannot_add_lines_to_the_text_log():
    assert TextFormatter().format(entry()).endswith(" It said no\ufffd12:00:00 Ready\ufffd[2J")


def test_a_json_entry_is_one_line_with_its_task_and_exception():
    def logged():
        current_task.set(b"\x01\x02")
        try:
            raise KeyError("lost")
        except KeyError:
            return JsonFormatter().format(entry(sys.exc_info()))

    line = copy_context().run(logged)
    found = json.loads(line)
    assert line.isprintable()
    assert (found["level"], found["task"]) == ("warning", "0x0102")
    assert found["message"] == f"It said {QUOTED}"
    assert found["exception"].endswith("KeyError: 'lost'")
    assert json.loads(JsonFormatter().format(entry())).keys() == {
        "time",
        "level",
        "logger",
        "message",
    }
