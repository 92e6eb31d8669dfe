"""A model's chat template, run as transformers runs it but without the cost of each call."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Template:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def render(
        self, turns: list[Any], tools: list[Any], *, add_generation_prompt: bool = False
    ) -> str:
        if tools:  # These may call for another of the model's templates.
            return str(
                self._tokenizer.apply_chat_template(
                    turns, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt
                )
            )
        program, constants = self._compiled
        given = constants | {"messages": turns, "add_generation_prompt": add_generation_prompt}
        return "".join(program.root_render_func(program.new_context(given, shared=True)))

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        """The same sandboxed program as `apply_chat_template`'s, which spends most of its time
        copying and checking arguments that are ours and plain already.
        """
        from transformers.utils.chat_template_utils import _compile_jinja_template

        program = _compile_jinja_template(self._tokenizer.get_chat_template())
        _remember_verdicts(program.environment)
        unused = {"tools": None, "documents": None}
        return program, {**program.globals, **self._tokenizer.special_tokens_map, **unused}


def _remember_verdicts(sandbox: Any) -> None:
    """Whether an attribute is safe depends only on its name and its owner's type, and asking the
    sandbox afresh takes a third of the time that a template runs.
    """
    judge = type(sandbox).is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = judge(sandbox, owner, name, value)
        return verdicts[key]

    sandbox.is_safe_attribute = is_safe_attribute
