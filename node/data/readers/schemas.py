"""Which keys a record has, and the example that they make."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from node.data.readers.examples import (
    BadRow,
    Columns,
    Conversation,
    Example,
    Message,
    OtherKindOfData,
    Text,
)
from node.data.readers.fields import (
    Fields,
    is_blank,
    list_field,
    optional_list,
    optional_text,
    quoted_list,
    text_field,
)
from node.data.readers.messages import MAX_MESSAGES as MAX_MESSAGES
from node.data.readers.messages import read_messages, refuse_media
from node.data.readers.tools import TOOL_KEYS, read_tools
from protocol.errors import UserError

MESSAGES = "messages"
SHAREGPT = "ShareGPT"
PROMPT_COMPLETION = "prompt/completion"
PROMPT_COMPLETION_MESSAGES = "prompt/completion messages"
QUESTION_ANSWER = "question/answer"
ALPACA = "Alpaca"
DOLLY = "Dolly"
TEXT = "text"

_MAX_IGNORED_KEYS = 64
_SYSTEM_KEYS = ("system", "system_prompt")
_CHAT_KEYS = (*_SYSTEM_KEYS, *TOOL_KEYS)
_CONTEXT_KEYS = ("input", "context")
_REJECTED_KEYS = ("rejected", "rejected_response", "non_preferred_output")
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class _Shape:
    name: str
    keys: tuple[str, ...]
    optional_keys: tuple[str, ...] = ()
    note: str = ""


# In order of preference, for records that fit several.
_SHAPES = (
    _Shape(MESSAGES, ("messages",), _CHAT_KEYS),
    _Shape(SHAREGPT, ("conversations",), _CHAT_KEYS),
    _Shape(SHAREGPT, ("conversation",), _CHAT_KEYS),
    _Shape(PROMPT_COMPLETION, ("prompt", "completion"), _CHAT_KEYS),
    _Shape(QUESTION_ANSWER, ("question", "answer"), ("context", *_CHAT_KEYS)),
    _Shape(ALPACA, ("instruction", "output"), (*_CONTEXT_KEYS, "history", *_CHAT_KEYS)),
    _Shape(DOLLY, ("instruction", "response"), (*_CONTEXT_KEYS, "history", *_CHAT_KEYS)),
    _Shape(
        PROMPT_COMPLETION,
        ("mr", "ref"),
        note='As in the E2E data set, "mr" was taken as the prompt and "ref" as the completion.',
    ),
    _Shape(TEXT, ("text",)),
)


def is_header(names: Iterable[str], columns: Columns) -> bool:
    """Whether these column names make a shape, or data that is refused by name."""
    keys = {name.strip().lower() for name in names}
    if mapped := _mapped_shape(columns):
        return keys >= set(mapped.keys)
    return keys >= {"chosen", "rejected"} or any(keys >= set(shape.keys) for shape in _SHAPES)


class ShapeReader:
    """A converter of one file's records to examples. The first good record sets the shape."""

    def __init__(self, columns: Columns) -> None:
        self._shape = _mapped_shape(columns)
        # Naming columns says what to learn, so the rest of the record may be anything.
        self._is_mapped = self._shape is not None
        self._ignored_keys: set[str] = set()
        self._ignored_message_keys: set[str] = set()
        self.shape = ""

    def example(self, record: Fields) -> Example:
        if not self._is_mapped:
            _refuse_other_kinds(record)
        shape = self._shape or _detect(record)
        ignored_in_messages: set[str] = set()
        example: Example
        if shape.name == TEXT:
            example = Text(text_field(record, shape.keys[0], may_be_empty=True))
        else:
            example = _conversation(record, shape, ignored_in_messages)
        if not self.shape:
            has_lists = shape.name == PROMPT_COMPLETION and _holds_messages(record, shape.keys[0])
            self._shape, self.shape = shape, PROMPT_COMPLETION_MESSAGES if has_lists else shape.name
        if len(self._ignored_keys) + len(self._ignored_message_keys) < _MAX_IGNORED_KEYS:
            self._ignored_keys |= record.keys() - shape.keys - set(shape.optional_keys)
            self._ignored_message_keys |= ignored_in_messages
        return example

    @property
    def notes(self) -> list[str]:
        notes = [self._shape.note] if self._shape and self._shape.note else []
        if self._ignored_keys:
            notes.append(f"Not trained on: the keys {quoted_list(sorted(self._ignored_keys))}.")
        if self._ignored_message_keys:
            keys = quoted_list(sorted(self._ignored_message_keys))
            notes.append(f"Not trained on: the messages' keys {keys}.")
        return notes


def _mapped_shape(columns: Columns) -> _Shape | None:
    prompt, completion, text = (
        None if name is None else name.strip().lower()
        for name in (columns.prompt, columns.completion, columns.text)
    )
    if prompt is None and completion is None:
        return None if text is None else _Shape(TEXT, (text,))
    if text is not None:
        raise UserError("Give --text-column, or --prompt-column and --completion-column, not both.")
    # Either flag alone leaves the other column its usual name.
    keys = (
        "prompt" if prompt is None else prompt,
        "completion" if completion is None else completion,
    )
    if keys[0] == keys[1]:
        raise UserError(
            "--prompt-column and --completion-column name the same column. To learn one column "
            "whole, use --text-column."
        )
    return _Shape(PROMPT_COMPLETION, keys)


def _detect(record: Fields) -> _Shape:
    fitting = [shape for shape in _SHAPES if all(key in record for key in shape.keys)]
    if fitting:
        return fitting[0]
    raise BadRow(
        "unknown keys",
        f"found the keys {quoted_list(record)}, which make no known shape" if record else "no keys",
        "Name the columns with --prompt-column and --completion-column, or with --text-column,",
    )


def _refuse_other_kinds(record: Fields) -> None:
    for key in _REJECTED_KEYS:
        if not is_blank(record.get(key)):
            fix = "To learn the better answers alone, name them with --completion-column"
            raise OtherKindOfData("preference data", f'"{key}"', fix)
    # Unpaired preference data marks the answers to avoid.
    for key in ("label", "kto_tag"):
        if key in record and _marks_an_answer_to_avoid(record, key):
            fix = "Keep only the rows to imitate, or name the answers with --completion-column"
            raise OtherKindOfData("preference data", f'a false "{key}"', fix)
    refuse_media(record)


def _marks_an_answer_to_avoid(record: Fields, key: str) -> bool:
    """Whether the label marks a bad answer. In most shapes a 0 is more likely a class, and beside a
    bare text so is false.
    """
    mark = str(record[key]).strip().lower()
    if mark in ("0", "0.0"):
        return _detect(record).name == PROMPT_COMPLETION
    return mark == "false" and _detect(record).name != TEXT


def _conversation(record: Fields, shape: _Shape, ignored_keys: set[str]) -> Conversation:
    if len(shape.keys) == 1:
        messages = read_messages(list_field(record, shape.keys[0]), ignored_keys)
    elif shape.name in (ALPACA, DOLLY):
        messages = _instruction(record, shape.keys[1])
    else:
        messages = _pair(record, shape, ignored_keys)
    has_extras = bool(shape.optional_keys) and not record.keys().isdisjoint(_CHAT_KEYS)
    if has_extras and messages:
        messages = _with_system(record, messages)
    _unlabel_greeting(messages)
    if not any(message.labelled for message in messages):
        raise BadRow(
            "no answer", f"{quoted_list(shape.keys[-1:])} has no assistant answer to learn from"
        )
    return Conversation(tuple(messages), read_tools(record) if has_extras else ())


def _unlabel_greeting(messages: list[Message]) -> None:
    """Unlabel an opening answer, unless a system message is all that was asked."""
    first = next((at for at, message in enumerate(messages) if message.role != "system"), None)
    if first is None or not messages[first].labelled:
        return
    if first == 0 or any(message.role == "user" for message in messages):
        messages[first] = replace(messages[first], labelled=False)


def _with_system(record: Fields, messages: list[Message]) -> list[Message]:
    system = "\n\n".join(filter(None, (optional_text(record, key) for key in _SYSTEM_KEYS)))
    if not system or messages[0] == Message("system", system):
        return messages
    if messages[0].role == "system":
        raise BadRow("two system messages", "the row and its first message each give a system text")
    return [Message("system", system), *messages]


def _pair(record: Fields, shape: _Shape, ignored_keys: set[str]) -> list[Message]:
    prompt_key, answer_key = shape.keys
    has_lists = shape.name == PROMPT_COMPLETION and _holds_messages(record, prompt_key)
    if has_lists:
        context = read_messages(list_field(record, prompt_key), ignored_keys)
        if not context:
            raise BadRow("empty value", f"{quoted_list([prompt_key])} is empty")
        prompt = [replace(message, labelled=False) for message in context]
    else:
        passage = _passage(record) if shape.name == QUESTION_ANSWER else ""
        question = text_field(record, prompt_key)
        prompt = [Message("user", f"{question}\n\n{passage}" if passage else question)]
    # After a plain prompt, text that looks like messages may be just what the model should write.
    may_be_list = has_lists or isinstance(record.get(answer_key), list)
    if may_be_list and _holds_messages(record, answer_key):
        answer = read_messages(list_field(record, answer_key), ignored_keys)
        if answer and answer[0].role in ("system", "user"):
            return _whole_conversation(prompt, answer, answer_key)
        return prompt + answer
    return [*prompt, Message("assistant", text_field(record, answer_key), labelled=True)]


def _passage(record: Fields) -> str:
    """Join the context, which retrieval data sets give as a list of passages."""
    value = record.get("context")
    try:
        parts = value if isinstance(value, list) else [value]
        return "\n\n".join(filter(None, (optional_text({"context": x}, "context") for x in parts)))
    except BadRow as fault:
        fix = "To leave it out, pass --prompt-column question --completion-column answer,"
        raise BadRow(fault.reason, str(fault), fix) from None


def _whole_conversation(prompt: list[Message], whole: list[Message], key: str) -> list[Message]:
    """Label what follows the prompt, where the answer is a whole conversation that holds it."""
    asked, said = ([(m.role, m.content.split()) for m in each] for each in (prompt, whole))
    for end in range(len(prompt), len(whole) + 1):
        if said[end - len(prompt) : end] == asked:
            return [replace(message, labelled=False) for message in whole[:end]] + whole[end:]
    if whole[0].role == "user" and prompt[-1].role != "user":
        return prompt + whole
    raise BadRow(
        "another prompt",
        f"{quoted_list([key])} opens a conversation of its own, which does not hold the prompt",
    )


def _holds_messages(record: Fields, key: str) -> bool:
    value = record.get(key)
    if isinstance(value, list):
        return all(isinstance(item, dict) for item in value)
    return isinstance(value, str) and _MESSAGE_LIST.match(value) is not None


def _instruction(record: Fields, answer_key: str) -> list[Message]:
    contexts = (optional_text(record, key) for key in _CONTEXT_KEYS)
    prompt = "\n\n".join(filter(None, (optional_text(record, "instruction"), *contexts)))
    turns = [
        *_history(record),
        (prompt or text_field(record, "instruction"), text_field(record, answer_key)),
    ]
    return [
        message
        for question, answer in turns
        for message in (Message("user", question), Message("assistant", answer, labelled=True))
    ]


def _history(record: Fields) -> list[tuple[str, str]]:
    pairs = optional_list(record, "history")
    if 2 * len(pairs) + 2 > MAX_MESSAGES:
        raise BadRow("too many messages", f"more than {MAX_MESSAGES} messages", "Split the row")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("wrong type", '"history" must be a list of [instruction, answer] pairs')
    return [
        (text_field({"history": question}, "history"), text_field({"history": answer}, "history"))
        for question, answer in pairs
    ]
