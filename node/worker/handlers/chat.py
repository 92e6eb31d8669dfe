"""Text generation with an adapter and without it: chat, and a sample from a finished job."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from node.store.row_files import read_held_out_rows
from node.worker.compute.loading import load_adapter, load_base, load_tokenizer
from node.worker.compute.lora import max_positions
from node.worker.compute.lora_model import LoraModel
from node.worker.handlers.adapters import delivered_weights, start_weights
from node.worker.handlers.prompts import PromptBuilder
from node.worker.messages import (
    AdapterOnBase,
    GenerateReply,
    GenerateSample,
    Prompting,
    Reply,
    SampleAnswers,
)
from protocol.adapter import Vector
from protocol.errors import UserError
from protocol.rows import Row

_SAMPLE_TOKENS = 48
_TEXT_PROMPT_TOKENS = 16


class ChatModel:
    """An adapter loaded on its base, which replies to one chat turn after another."""

    def __init__(self, source: AdapterOnBase, device: torch.device) -> None:
        self.source = source
        self._tokenizer = load_tokenizer(source.tokenizer_folder)
        self._prompts = PromptBuilder(self._tokenizer, source.shape)
        self.prompting: Prompting = self._prompts.describe()
        base = load_base(source.model_folder)
        base_stops = base.generation_config.eos_token_id
        base_stops = [base_stops] if isinstance(base_stops, int) else base_stops or []
        self._stops = sorted({*self.prompting.stop_tokens, *base_stops})
        # A model's own penalties and sampling would hide what the adapter does.
        base.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
        self._positions = max_positions(base.config)
        self._vocabulary = len(base.get_input_embeddings().weight)
        self._model = load_adapter(base, source).to(device)

    def reply(self, request: GenerateReply) -> Reply:
        tokens = self._prompts.tokens(request.system, request.turns)
        if max(tokens) >= self._vocabulary:
            raise UserError("The prompt has tokens that the model has no embedding for.")
        room = request.max_tokens if self._positions is None else self._positions - len(tokens)
        if room < 1:
            raise UserError(
                f"The prompt, with any earlier turns, has {len(tokens):,} tokens, which leaves no "
                f"room for an answer in this model's {self._positions:,}."
            )
        sampling = {"do_sample": True, "temperature": request.temperature, "top_k": 0}
        torch.manual_seed(request.seed)
        with nullcontext() if request.with_adapter else self._model.disable_adapter():
            answer = _generate(
                self._model,
                tokens,
                max_new_tokens=min(request.max_tokens, room),
                eos_token_id=self._stops,
                pad_token_id=self._stops[0],
                **(sampling if request.temperature else {"do_sample": False}),
            )
        has_ended = answer[-1] in self._stops
        text = self._tokenizer.decode(
            answer[:-1] if has_ended else answer, skip_special_tokens=True
        )
        return Reply(self._tokenizer.decode(tokens), text.strip(), has_ended)


def generate_sample(model: LoraModel, request: GenerateSample) -> SampleAnswers:
    """Answer a task's first held-out prompt greedily, at the start weights and the delivered."""
    assignment = request.assignment
    row = read_held_out_rows(Path(request.held_out_file), assignment.spec, assignment.split_seed)[0]
    prompt = _prompt_of(row)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        assignment.model_folder, trust_remote_code=False, local_files_only=True
    )
    positions = max_positions(model.module.config)
    room = positions - len(prompt) if positions else _SAMPLE_TOKENS

    def answer_at(weights: Vector) -> str:
        model.set_weights(weights)
        answer = _generate(
            model.module,
            prompt,
            max_new_tokens=min(_SAMPLE_TOKENS, room),
            eos_token_id=tokenizer.eos_token_id,
            pad_token_id=tokenizer.eos_token_id,
            do_sample=False,
        )
        return str(tokenizer.decode(answer, skip_special_tokens=True)).strip()

    return SampleAnswers(
        prompt=_without_template(tokenizer, prompt).strip(),
        before=answer_at(start_weights(model.layout, assignment)),
        after=answer_at(delivered_weights(model.layout, assignment)),
    )


def _generate(model: Any, prompt: list[int], **settings: Any) -> list[int]:
    """Continue `prompt` under these `GenerationConfig` settings, and return the new tokens."""
    input_ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        generation_config=GenerationConfig(**settings),  # type: ignore[no-untyped-call]
    )
    answer: list[int] = output[0, len(prompt) :].tolist()
    return answer


def _prompt_of(row: Row) -> list[int]:
    """Take the tokens before the first label, or the opening words of a row of plain text."""
    first_label = int(row.labelled.argmax())
    length = first_label if first_label > 1 else min(_TEXT_PROMPT_TOKENS, row.length - 1)
    prompt: list[int] = row.tokens[:length].tolist()
    return prompt


def _without_template(tokenizer: Any, prompt: list[int]) -> str:
    """Decode a prompt, leaving out the chat template if it is one message in that."""
    if tokenizer.chat_template:
        message = [{"role": "user", "content": "\0"}]
        template = tokenizer.apply_chat_template(
            message, add_generation_prompt=True, tokenize=False
        )
        before, _, after = template.partition("\0")
        text: str = tokenizer.decode(prompt)
        if text.startswith(before) and text.endswith(after):
            return text.removeprefix(before).removesuffix(after)
    return str(tokenizer.decode(prompt, skip_special_tokens=True))
