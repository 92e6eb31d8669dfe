"""What a job would make of a file, found without a node and without keeping the rows."""

from itertools import groupby
from pathlib import Path
from typing import Any

from bootstrap.network_file import NetworkFile
from node.data.prepare import RowStream, TokenRow, resolve_max_length
from node.data.readers.read import DataFile
from node.data.stats import DatasetStats
from node.jobs.plan import plan_job, plan_reward, plan_spec
from node.jobs.request import JobRequest
from node.jobs.shares import plan_shares
from node.models.metadata import ModelMetadata
from node.worker.messages import Preparation
from protocol import pay
from protocol.adapter import Layout, Tensor
from protocol.errors import UserError
from protocol.market import estimate_job, pricing_for
from protocol.model import ModelFile, ModelPin
from protocol.rows import held_out_count
from protocol.rules import PRODUCTION_RULES
from protocol.task import Dataset, Spec
from protocol.v2 import rules as rules_v2
from protocol.v2.pay import PricingV2

Json = dict[str, Any]

_NO_HASH = bytes(32)
# A spec must name files. No price depends on them, unless they are padded far beyond their tensors.
_NO_PIN = ModelPin(
    (ModelFile("config.json", 0, _NO_HASH), ModelFile("model.safetensors", 0, _NO_HASH))
)


def dry_run(
    request: JobRequest, model: ModelMetadata, preview_rows: int, network: NetworkFile | None
) -> Json:
    max_length = resolve_max_length(request.max_length, model.positions)
    file = DataFile(Path(request.data_file), request.columns)
    stream = RowStream(file, model.tokenizer, max_length, request.train_on_prompt)
    stats, preview = DatasetStats(), []
    for row in stream.rows(skip_bad_rows=request.skip_bad_rows):
        stats.add(row)
        if stats.rows <= preview_rows:
            preview.append(_spans(row, model))
    obstacle = stats.obstacle(request.data_file, model.vocabulary)
    found: Json = {
        "shape": stream.shape,
        "rows": stats.rows,
        "dropped": stream.dropped.total(),
        "dropped_by_reason": dict(stream.dropped),
        "first_dropped": stream.first_faults,
        "truncated": stream.truncated,
        "prompts": stats.prompts,
        "tokens": stats.tokens,
        "labelled_tokens": stats.labelled_tokens,
        "longest_row": stats.longest_row,
        "max_length": max_length,
        "content_hash": stats.content_hash,
        "notes": stream.notes + ([] if obstacle else stats.notes),
        "preview": preview,
        "obstacle": obstacle,
        "work": None,
    }
    if obstacle is None:
        sizes = _sizes(model, request.rank, found["notes"]) if network else None
        try:
            found["work"] = _work(request, stats, sizes, network)
        except UserError as error:
            found["obstacle"] = str(error)
    return found


def _spans(row: TokenRow, model: ModelMetadata) -> list[Json]:
    """Split a row into runs of labelled and unlabelled text.

    Each is decoded from the row's start, as a decoder may drop a space that opens its text.
    """
    spans, count, shown = [], 0, ""
    for labelled, run in groupby(row.labelled.tolist()):
        count += len(list(run))
        tokens = row.tokens[:count].tolist()
        text = str(model.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        if count < len(row.tokens):
            text = text.rstrip("\ufffd")  # The next token may finish this character.
        spans.append({"text": text[len(shown) :], "labelled": labelled})
        shown = text
    return spans


def _sizes(model: ModelMetadata, rank: int, notes: list[str]) -> tuple[int, int] | None:
    try:
        return model.sizes(rank)
    except UserError as error:
        notes.append(f"There is no price, since the model's size is unknown. {error}")
        return None


def _work(
    request: JobRequest,
    stats: DatasetStats,
    sizes: tuple[int, int] | None,
    network: NetworkFile | None,
) -> Json:
    spec = _spec(request, stats, *(sizes or (1, 1)))
    price_wei = None
    if sizes and network:
        price_wei = _estimate_wei(request, spec, network)
    return {
        "steps": spec.steps,
        "batch_size": spec.recipe.batch_size,
        "held_out_rows": held_out_count(stats.rows),
        "training_tokens": pay.training_tokens(spec),
        "estimate_wei": price_wei,
    }


def _estimate_wei(request: JobRequest, spec: Spec, network: NetworkFile) -> int:
    """The rules are on the chain, so this takes a preset's, a small group and cheap gas."""
    tariff, reward = network.tariff, plan_reward(request, spec)
    if network.version == 1:
        return estimate_job(
            plan_job(request, spec), pricing_for(PRODUCTION_RULES, tariff), reward
        ).total_wei
    is_devnet = tariff.flat_fee_wei >= rules_v2.DEVNET_RULES.min_fee_wei
    pricing = PricingV2(rules_v2.DEVNET_RULES if is_devnet else rules_v2.PRODUCTION_RULES, tariff)
    plan = plan_shares(request, spec, pricing, pricing.rules.min_seats)
    return estimate_job(plan, pricing, reward).total_wei


def _spec(
    request: JobRequest, stats: DatasetStats, parameters: int, adapter_parameters: int
) -> Spec:
    """The job's own plan, with blanks for what only a real job has."""
    prepared = Preparation(
        data=Dataset(_NO_HASH, _NO_HASH, stats.rows, stats.tokens, stats.longest_row),
        layout=Layout((Tensor("adapter", (max(adapter_parameters, 1),)),)),
        model_parameters=parameters,
        target_modules=("linear",),
        transposed=False,
        shape="",
        notes=(),
    )
    return plan_spec(request, _NO_PIN, prepared, max_groups=1)
