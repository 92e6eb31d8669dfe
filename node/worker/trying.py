"""One held-out prompt, answered without the adapter and with it."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from node.bundles import read_held_out_rows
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

    texts = [tokenizer.decode(prompt[0], skip_special_tokens=True)]
    for read in (start_weights, delivered_weights):
        engine.set_weights(read(engine.layout, assignment))
        tokens = engine.model.generate(prompt, greedy, attention_mask=torch.ones_like(prompt))
        texts.append(tokenizer.decode(tokens[0, length:], skip_special_tokens=True))
    return Answers(*(text.strip() for text in texts))
