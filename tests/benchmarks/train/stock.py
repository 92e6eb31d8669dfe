"""One run of TRL's SFTTrainer, given the task's own tokens, start, order and learning rates."""

import time

import numpy as np
import torch
from datasets import Dataset
from peft import set_peft_model_state_dict
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from node.worker.compute.lora import add_lora, layout_of, lora_parameters
from node.worker.compute.row_splitting import split_evenly
from protocol.adapter import initial_weights, write_adapter
from protocol.fold import learning_rate
from tests.benchmarks.train.run import Run

run, ended_at = Run(), []
recipe, settings = run.spec.recipe, dict(run.settings)
settings.pop("allocator", None)
batches = [run.rows.batch(step) for step in range(run.steps)]


def example(rows):
    labels = [np.where(row.labelled, row.tokens.astype(int), -100) for row in rows]
    tokens = np.concatenate([row.tokens for row in rows])
    return {"input_ids": tokens.tolist(), "labels": np.concatenate(labels).tolist()}


def packed(batch, count):
    """TRL's own packing regroups the rows of different steps. This is its form, step by step."""
    packs = [[batch[at] for at in share] for share in split_evenly(batch, count)]
    return [example(rows) | {"seq_lengths": [row.length for row in rows]} for rows in packs]


if packed_to := settings.pop("packed_to", None):
    tokens = sum(row.length for batch in batches for row in batch)
    micro_batch, passes = 1, min(recipe.batch_size, -(-tokens // (packed_to * run.steps)))
    examples = [each for batch in batches for each in packed(batch, passes)]
    settings["padding_free"] = True
else:
    micro_batch = settings.pop("micro_batch")
    passes = recipe.batch_size // micro_batch
    if settings.pop("sorted", False):
        batches = [sorted(batch, key=lambda row: row.length) for batch in batches]
    examples = [example([row]) for batch in batches for row in batch]

folder = run.assignment.model_folder
dtype = torch.bfloat16 if settings.pop("bfloat16_base", False) else torch.float32
base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
model = add_lora(base, recipe.rank, recipe.alpha, recipe.target_modules)
layout = layout_of(lora_parameters(model))
set_peft_model_state_dict(model, load(write_adapter(layout, initial_weights(layout, recipe.seed))))


class Clock(TrainerCallback):
    def on_step_end(self, *_args, **_others):
        if run.device != "cpu":
            torch.cuda.synchronize()
        ended_at.append(time.perf_counter())


class ScheduledTrainer(SFTTrainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer or self.optimizer,
            lambda step: learning_rate(recipe, step) / recipe.learning_rate,
        )
        return self.lr_scheduler


config = SFTConfig(
    output_dir=str(run.folder / "trl"),
    max_steps=run.steps,
    per_device_train_batch_size=micro_batch,
    gradient_accumulation_steps=passes,
    learning_rate=recipe.learning_rate,
    weight_decay=recipe.weight_decay,
    max_grad_norm=recipe.clip_norm,
    adam_beta1=recipe.beta1,
    adam_beta2=recipe.beta2,
    adam_epsilon=recipe.epsilon,
    train_sampling_strategy="sequential",
    dataset_kwargs={"skip_prepare_dataset": True},
    max_length=None,
    use_cpu=run.device == "cpu",
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    **{"gradient_checkpointing": False, "bf16": False} | settings,
)
ScheduledTrainer(
    model,
    config,
    train_dataset=Dataset.from_list(examples),
    processing_class=AutoTokenizer.from_pretrained(folder),
    callbacks=[Clock()],
).train()
weights = torch.cat([each.detach().flatten() for each in lora_parameters(model).values()])
run.finish(weights.float().cpu().numpy(), ended_at[-1] - ended_at[0])
