"""A result's model card, README.md. It is for publishing, so it names no path and quotes no row."""

import json
import re

from node.common.summaries import Json, summarise_task, trained_spec
from node.jobs.records import Job
from node.worker.messages import Prompting, PromptStyle
from protocol import audit_claims
from protocol.job_history import JobHistory
from protocol.model import ModelPin
from protocol.task import AuditMode, Spec
from protocol.versions import AnyRules

_HOW_TO_REPLAY = """## How to replay it

The job ran in exact arithmetic, which gives the same bits on every machine. So whoever has its \
training data can check it without trusting any verifier:

```sh
peertune verify . --replay DATA
```

This trains every step again, and gives the same adapter or names the first step that differs."""


def model_card(job: Job, history: JobHistory, metrics: Json, rules: AnyRules) -> str:
    """Return the card of a job's adapter."""
    spec = trained_spec(job.spec, history.used(-1)[0].state)
    sections = [
        _front_matter(spec.model, "peft", "adapter"),
        f"# A LoRA adapter for {spec.model.label}",
        "Trained on a peertune network, and accepted by verifiers drawn at random. "
        "`peertune verify .` checks the files here against `receipt.json`.",
        _base(spec.model),
        _how_to_load(spec.model, job.quote.prompting),
        _how_to_prompt(job.quote.prompting) if job.quote.prompting else None,
        _losses(job, metrics),
        _recipe(spec, history, metrics),
        _why_precision(job),
        _audit(history, rules),
        _HOW_TO_REPLAY if job.quote.replay else None,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def merged_card(base: ModelPin, prompting: Prompting | None) -> str:
    """Return the card of a model that `peertune merge` made."""
    sections = [
        _front_matter(base, "transformers", "finetune"),
        f"# {base.label}, fine-tuned",
        "A LoRA adapter merged into its base by `peertune merge`. It loads with "
        "`AutoModelForCausalLM.from_pretrained`, and needs no PEFT. An adapter's receipt does not "
        "cover these files.",
        _base(base),
        _how_to_prompt(prompting) if prompting else None,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _front_matter(base: ModelPin, library: str, relation: str) -> str:
    lines = [f"library_name: {library}", "pipeline_tag: text-generation", "tags: [lora, peertune]"]
    if base.hub_name:  # The Hub refuses a card whose base is not one of its own.
        lines += [f'base_model: "{base.hub_name}"', f"base_model_relation: {relation}"]
    return "\n".join(["---", *lines, "---"])


def _base(base: ModelPin) -> str:
    name = f"`{base.hub_name}`" if base.hub_name else "A local folder"
    revision = f" at revision `{base.revision}`" if base.revision else ""
    files = [(f"`{file.name}`", f"`{file.sha256.hex()}`") for file in base.files]
    return f"## Base model\n\n{name}{revision}, with these files:\n\n" + _table(
        ("File", "SHA-256"), *files
    )


def _how_to_load(base: ModelPin, prompting: Prompting | None) -> str:
    source = json.dumps(base.hub_name or "path/to/base-model")
    revision = f', revision="{base.revision}"' if base.revision else ""
    code = [
        "from peft import PeftModel",
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        'adapter = "."  # This folder.',
        f"base = AutoModelForCausalLM.from_pretrained({source}{revision})",
        "model = PeftModel.from_pretrained(base, adapter)",
    ]
    if prompting is not None:
        code += [
            "tokenizer = AutoTokenizer.from_pretrained(adapter)",
            "",
            'prompt = "Your prompt"',
            *_inputs_code(prompting),
            f"output = model.generate(**inputs, max_new_tokens=64, "
            f"eos_token_id={list(prompting.stop_tokens)})",
            'answer = output[0, inputs["input_ids"].shape[1] :]',
            "print(tokenizer.decode(answer, skip_special_tokens=True))",
        ]
    return (
        f"## How to load it\n\n{_fenced(code, 'python')}\n\n`peertune chat .` tries it beside its "
        "base, and `peertune merge . --out DIR` makes a stand-alone model."
    )


def _inputs_code(prompting: Prompting) -> list[str]:
    if prompting.style == PromptStyle.CHAT_TEMPLATE:
        return [
            'messages = [{"role": "user", "content": prompt}]',
            "inputs = tokenizer.apply_chat_template(",
            '    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"',
            ")",
        ]
    parts = [prompting.before and json.dumps(prompting.before), "prompt"]
    parts.append(prompting.after and json.dumps(prompting.after))
    return [f'inputs = tokenizer({" + ".join(filter(None, parts))}, return_tensors="pt")']


def _how_to_prompt(prompting: Prompting) -> str:
    if prompting.style == PromptStyle.TEXT:
        return "## How to prompt it\n\nGive it the start of a text, with no template."
    how = (
        "Use the tokenizer's chat template."
        if prompting.style == PromptStyle.CHAT_TEMPLATE
        else "The base model has no chat template."
    )
    example = _fenced([f"{prompting.before}{{prompt}}{prompting.after}"], "text")
    return (
        f"## How to prompt it\n\n{how} A prompt by itself takes this form:\n\n{example}\n\n"
        "If the training rows had a system message or tools, give it the same ones."
    )


def _losses(job: Job, metrics: Json) -> str:
    sets = (
        ("Held out from the training data", "the verifiers (median)", metrics["held_out"]),
        ("Held out from the training data", "the requester", metrics.get("merged_held_out")),
        ("The requester's evaluation file", "the requester", metrics["eval_file"]),
    )
    rows = [
        (name, f"{x['rows']:,}", f"{x['loss_before']:.4f}", f"{x['loss_after']:.4f}", who)
        for name, who, x in sets
        if x is not None
    ]
    parts = ["## Losses"]
    if rows:
        ends = "with the adapter that the job began with, and with this one"
        ends = ends if job.spec.start_adapter else "without the adapter and with it"
        parts.append(f"The mean cross-entropy of a labelled token, {ends}:")
        parts.append(_table(("Set", "Rows", "Before", "After", "Measured by"), *rows))
    if len(job.rounds[-1].tasks) > 1:
        parts.append("Verifiers measured each contribution, but never the last round's merge.")
    elif metrics["held_out"] is None:
        parts.append("The held-out rows never reached the verifiers, so they measured no loss.")
    if job.quote.eval_rows and metrics["eval_file"] is None:
        parts.append("The loss on the requester's evaluation file could not be measured.")
    if steps := metrics["training_loss"]:
        first, last = (f"{x['loss']:.4f} at step {x['step']:,}" for x in (steps[0], steps[-1]))
        parts.append(
            f"The trainer reported a training loss of {first} and {last}, which nobody checked. "
            "`metrics.json` has the curve."
        )
    return "\n\n".join(parts)


def _recipe(spec: Spec, history: JobHistory, metrics: Json) -> str:
    recipe, steps = spec.recipe, f"{metrics['steps']:,}"
    if metrics["steps"] < spec.steps:
        why = "the next one diverged" if history.has_diverged else "a checkpoint"
        steps += f" of {spec.steps:,} ({why})"
    plan, more = history.plan, []
    if plan.rounds > 1:
        more.append(("Rounds", f"{len(history.rounds):,}, each with fresh optimiser moments"))
    if plan.trainers > 1:
        used = sum(len(each.tasks) for each in history.rounds)
        possible = plan.trainers * len(history.rounds)
        more.append(("Trainers", f"{plan.trainers}, each on its own shard"))
        more.append(("Contributions merged", f"{used:,} of {possible:,}"))
    if spec.start_adapter is not None:
        more.append(("Began with", f"the adapter `{spec.start_adapter.hex()}`"))
    return "## Recipe\n\n" + _table(
        ("Setting", "Value"),
        ("Data", f"{spec.data.rows:,} rows ({metrics['shape']}), {spec.data.tokens:,} tokens"),
        ("Rank, alpha", f"{recipe.rank}, {recipe.alpha:g}"),
        ("Layers", ", ".join(f"`{name}`" for name in recipe.target_modules)),
        ("Steps", steps),
        *more,
        ("Batch", f"{recipe.batch_size:,} rows"),
        ("Learning rate", f"{recipe.learning_rate:g}"),
        (
            "Schedule",
            f"{recipe.schedule} over {recipe.total_steps:,} steps, "
            f"with {recipe.warmup_steps:,} of warm-up",
        ),
        (
            "AdamW",
            f"betas {recipe.beta1:g} and {recipe.beta2:g}, epsilon {recipe.epsilon:g}, "
            f"weight decay {recipe.weight_decay:g}",
        ),
        ("Gradient clipping", f"{recipe.clip_norm:g}"),
        ("Precision", recipe.precision),
        ("Seed", str(recipe.seed)),
    )


def _why_precision(job: Job) -> str | None:
    if job.quote.why_precision is None:
        return None
    # The reason can quote a stranger's config.json.
    why = re.sub(r"[][\\`*_<>&~$@:]", r"\\\g<0>", job.quote.why_precision)
    return f"The precision is {job.spec.recipe.precision}, because {why}."


def _audit(history: JobHistory, rules: AnyRules) -> str:
    audited, mode = history.audited, history.plan.whole.audit.mode
    tasks = [part.state for at in range(len(history.rounds)) for part in history.used(at)]
    votes = [vote for task in tasks for vote in summarise_task(task, {})["votes"]]
    accepting = sum(vote["vote"] == "accepted" for vote in votes)
    what = f"task `0x{tasks[0].id.hex()}`" if len(tasks) == 1 else f"its {len(tasks):,} tasks"
    parts = [
        "## Audit",
        f"The audit was `{mode}`, and {accepting} of {len(votes)} verifiers voted to "
        f"accept {what}.",
        "### What was checked",
        _points(audit_claims.what_was_checked(audited)),
    ]
    if mode == AuditMode.SAMPLE:
        chances = audit_claims.catch_chances(audited).items()
        rows = ((share, f"{int(chance * 1000) / 10:g}%") for share, chance in chances)
        parts.append(_table(("Steps forged", "Chance of being caught"), *rows))
    parts += [
        "### What the audit could not see",
        _points(audit_claims.what_was_not_seen(history, rules)),
    ]
    return "\n\n".join(parts)


def _points(points: list[str]) -> str:
    return "\n".join(f"- {point}" for point in points)


def _table(headings: tuple[str, ...], *rows: tuple[str, ...]) -> str:
    lines = (headings, ("---",) * len(headings), *rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _fenced(lines: list[str], language: str) -> str:
    text, fence = "\n".join(lines), "```"
    while fence in text:  # A chat template may hold a fence of its own.
        fence += "`"
    return f"{fence}{language}\n{text}\n{fence}"
