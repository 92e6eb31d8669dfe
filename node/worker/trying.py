"""One held-out prompt, answered without the adapter and with it."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from node.store.row_files import read_held_out_rows
from node.worker.adapters import delivered_weights, start_weights
from node.worker.engine import Engine
from node.worker.lora import max_positions
from node.worker.orders import Answers, Try

_MAX_NEW_TOKENS = 48
_TEXT_PROMPT_TOKENS = 16


def try_adapter(engine: Engine, order: Try) -> Answers:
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
    return Answers(*(text.strip() for text in texts))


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
