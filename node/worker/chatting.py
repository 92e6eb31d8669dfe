"""Answers to a user's own prompts, from an adapter or from its base."""

from contextlib import nullcontext

import torch
from transformers import GenerationConfig

from node.worker.loading import load_base, load_tokenizer, put_adapter_on
from node.worker.lora import max_positions
from node.worker.orders import AdapterOnBase, Ask, Prompting, Reply
from node.worker.prompting import Prompter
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

    def reply(self, order: Ask) -> Reply:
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
