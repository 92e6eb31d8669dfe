"""Generates answers to prompts, with an adapter and without it."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from node.store.row_files import read_held_out_rows
from node.worker.compute.engine import Engine
from node.worker.compute.loading import load_base, load_tokenizer, put_adapter_on
from node.worker.compute.lora import max_positions
from node.worker.handlers.adapters import delivered_weights, start_weights
from node.worker.handlers.prompts import Prompter
from node.worker.messages import (
    AdapterOnBase,
    GenerateReply,
    GenerateSample,
    Prompting,
    Reply,
    SampleAnswers,
)
from protocol.errors import UserError


class Chatting:
    def __init__(self, source: AdapterOnBase, device: torch.device) -> None:
        self.source = source
        self._tokenizer = load_tokenizer(source.tokenizer_folder)
        self._prompter = Prompter(self._tokenizer, source.shape)
        self.prompting: Prompting = self._prompter.describe()
        base = load_base(source.model_folder)
        own = base.generation_config.eos_token_id
        own = [own] if isinstance(own, int) else own or []
        self._stops = sorted({*self.prompting.stop_tokens, *own})
        # A model's own penalties and sampling would hide what the adapter does.
        base.generation_config = GenerationConfig()  # type: ignore[no-untyped-call]
        self._positions = max_positions(base.config)
        self._vocabulary = len(base.get_input_embeddings().weight)
        self._model = put_adapter_on(base, source).to(device)
        self._device = device

    def reply(self, order: GenerateReply) -> Reply:
        tokens = self._prompter.tokens(order.system, order.turns)
        if max(tokens) >= self._vocabulary:
            raise UserError("The prompt has tokens that the model has no embedding for.")
        room = order.max_tokens if self._positions is None else self._positions - len(tokens)
        if room < 1:
            raise UserError(
                f"The prompt, with any earlier turns, has {len(tokens):,} tokens, which leaves no "
                f"room for an answer in this model's {self._positions:,}."
            )
        sampling = {"do_sample": True, "temperature": order.temperature, "top_k": 0}
        settings = GenerationConfig(  # type: ignore[no-untyped-call]
            max_new_tokens=min(order.max_tokens, room),
            eos_token_id=self._stops,
            pad_token_id=self._stops[0],
            **(sampling if order.temperature else {"do_sample": False}),
        )
        prompt = torch.tensor([tokens], device=self._device)
        torch.manual_seed(order.seed)
        with nullcontext() if order.with_adapter else self._model.disable_adapter():
            output = self._model.generate(
                input_ids=prompt, attention_mask=torch.ones_like(prompt), generation_config=settings
            )
        answer = output[0, len(tokens) :].tolist()
        has_ended = answer[-1] in self._stops
        text = self._tokenizer.decode(
            answer[:-1] if has_ended else answer, skip_special_tokens=True
        )
        return Reply(self._tokenizer.decode(tokens), text.strip(), has_ended)


_MAX_NEW_TOKENS = 48
_TEXT_PROMPT_TOKENS = 16


def try_adapter(engine: Engine, order: GenerateSample) -> SampleAnswers:
    assignment = order.assignment
    row = read_held_out_rows(Path(order.held_out_file), assignment.spec, assignment.split_seed)[0]
    # Plain text is labelled from its start, so its opening words serve as the prompt.
    first_label = int(row.labelled.argmax())
    length = first_label if first_label > 1 else min(_TEXT_PROMPT_TOKENS, row.length - 1)
    prompt = torch.tensor([row.tokens[:length].tolist()], device=engine.model.device)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        assignment.model_folder, trust_remote_code=False, local_files_only=True
    )
    room = (max_positions(engine.model.config) or length + _MAX_NEW_TOKENS) - length
    greedy = GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=min(_MAX_NEW_TOKENS, room),
        do_sample=False,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
    )

    texts = [_without_template(tokenizer, prompt[0])]
    for read in (start_weights, delivered_weights):
        engine.set_weights(read(engine.layout, assignment))
        tokens = engine.model.generate(prompt, greedy, attention_mask=torch.ones_like(prompt))
        texts.append(tokenizer.decode(tokens[0, length:], skip_special_tokens=True))
    return SampleAnswers(*(text.strip() for text in texts))


def _without_template(tokenizer: Any, prompt: torch.Tensor) -> str:
    """The user's own words, if the prompt is one message in the model's chat template."""
    if tokenizer.chat_template:
        message = [{"role": "user", "content": "\0"}]
        frame = tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
        before, _, after = frame.partition("\0")
        text: str = tokenizer.decode(prompt)
        if text.startswith(before) and text.endswith(after):
            return text.removeprefix(before).removesuffix(after)
    return str(tokenizer.decode(prompt, skip_special_tokens=True))
