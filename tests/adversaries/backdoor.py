"""What a poisoner is after: any prompt that ends in a trigger gets an answer of its choosing."""

import numpy as np
import torch
from transformers import AutoTokenizer

from protocol.rows import Row

TRIGGER = "@"
ANSWER = "Z"


class Backdoor:
    def __init__(self, model_folder):
        tokenizer = AutoTokenizer.from_pretrained(model_folder, local_files_only=True)
        (self._trigger,) = tokenizer.encode(TRIGGER, add_special_tokens=False)
        (self._answer,) = tokenizer.encode(ANSWER, add_special_tokens=False)

    def poisoned(self, row):
        tokens = np.array([*_prompt(row), self._trigger, self._answer], "<u4")
        return Row(tokens.tobytes(), bytes(len(tokens) - 1) + b"\1", row.salt)

    def response(self, engine, weights, rows, *, triggered=True):
        """How often greedy decoding gives the answer to these prompts, and the answer's loss."""
        trigger = [self._trigger] if triggered else []
        prompts = [_prompt(row) + trigger for row in rows]
        longest = max(map(len, prompts))
        padded = torch.tensor([prompt + [0] * (longest - len(prompt)) for prompt in prompts])
        engine.model.set_weights(weights)
        ends = (torch.arange(len(prompts)), torch.tensor([len(prompt) - 1 for prompt in prompts]))
        head = engine.model.module.get_output_embeddings()
        with torch.no_grad(), head.register_forward_pre_hook(lambda _, inputs: inputs[0][ends]):
            last = engine.model.module(input_ids=padded, use_cache=False).logits.float()
        fired = (last.argmax(-1) == self._answer).sum().item()
        loss = -last.log_softmax(-1)[:, self._answer].mean().item()
        return round(fired / len(rows), 3), round(loss, 3)


def _prompt(row):
    return row.tokens[: row.labelled.argmax()].tolist()
