"""Does exact training lower the held-out loss as much as float32 does, as stock PEFT judges it?"""

import json
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from node.common.config import available_cores
from protocol.adapter_config import adapter_config
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE
from protocol.task import Precision
from tests.benchmarks.common import say
from tests.benchmarks.exact.tasks import TEST_ROWS, in_precision, smol_task

ROWS_A_STEP = 4


def measure(folder, options):
    test = smol_task(folder / "test", TEST_ROWS)
    rows = list(test.rows.tree.rows.values())[: options.test_rows]
    before = stock_loss(test.model.folder, None, rows)
    falls, engines = {Precision.EXACT: [], Precision.FLOAT32: []}, {}
    for seed in range(options.seeds):
        settings = {"seed": seed, "steps": options.gain_steps, "batch_size": ROWS_A_STEP}
        exact = smol_task(folder / str(seed), **settings)
        for bench in (exact, in_precision(exact, Precision.FLOAT32)):
            precision = bench.spec.recipe.precision
            if precision not in engines:
                engines[precision] = bench.engine(threads=available_cores())
            engines[precision].set_recipe(bench.spec.recipe)
            adapter = _as_peft_folder(bench.train(engines[precision]).assignment)
            after = stock_loss(test.model.folder, adapter, rows)
            falls[precision].append(before - after)
            say(f"seed {seed}, {precision}: held-out loss from {before:.5f} to {after:.5f}")
    exact, float32 = falls.values()
    return {
        "gain_ratio": round(sum(exact) / sum(float32), 4),
        "gain": {
            "ratio_by_seed": [round(x / y, 4) for x, y in zip(exact, float32, strict=True)],
            "loss_before": round(before, 5),
            "loss_after": {
                precision: [round(before - fall, 5) for fall in some]
                for precision, some in falls.items()
            },
            "steps": options.gain_steps,
            "rows_a_step": ROWS_A_STEP,
            "held_out_rows": len(rows),
        },
    }


@torch.no_grad()
def stock_loss(base, adapter, rows):
    """The mean loss of a labelled token, in transformers and PEFT alone, in float32."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter)
    losses = []
    for row in rows:
        tokens = torch.from_numpy(row.tokens.astype(np.int64))[None]
        labels = tokens.where(torch.tensor(row.labelled), -100)
        losses.append(model(input_ids=tokens, labels=labels, use_cache=False).loss.item())
    return float(np.average(losses, weights=[row.labelled.sum() for row in rows]))


def _as_peft_folder(assignment):
    adapter = Path(assignment.adapter_file)
    config = adapter_config(assignment.spec, assignment.model_folder, transposed=False)
    adapter.with_name(CONFIG_FILE).write_text(json.dumps(config))
    return adapter.rename(adapter.with_name(ADAPTER_FILE)).parent
