"""The body of a request to create a job, and the JobRequest that it amounts to."""

import re
import secrets
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from node.api.errors import ApiError
from node.jobs.request import USUAL_RATE, JobRequest, with_new_defaults
from protocol.bounded_json import parse_json
from protocol.codec import Count, Record
from protocol.errors import excerpt
from protocol.jsonform import from_json

DEFAULTS = JobRequest("", "")
# OpenAI's own parameters set these. A recheck is left out since an appeal's bond is in no budget.
_NOT_SETTINGS = frozenset(
    {"data_file", "eval_file", "model", "seed", "epochs", "batch_size", "learning_rate", "recheck"}
)
_Auto = Literal["auto"] | None
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]
R = TypeVar("R", bound=Record)


class Hyperparameters(Record, frozen=True):
    """The three hyper-parameters that OpenAI's API has."""

    n_epochs: Annotated[int, Meta(ge=1, le=1000)] | _Auto = None
    batch_size: Annotated[int, Meta(ge=1, le=4096)] | _Auto = None
    learning_rate_multiplier: Annotated[float, Meta(ge=1e-4, le=1e4)] | _Auto = None


class Supervised(Record, frozen=True):
    """The settings of the supervised method."""

    hyperparameters: Hyperparameters | None = None


class Method(Record, frozen=True):
    """The fine-tuning method that a client asks for. Only the supervised one is supported."""

    type: Literal["supervised"]
    supervised: Supervised | None = None
    dpo: None = None
    reinforcement: None = None


class JobParams(Record, frozen=True):
    """The body of a request to create a fine-tuning job."""

    model: Annotated[str, Meta(min_length=1, max_length=1024)]
    training_file: str
    validation_file: str | None = None
    hyperparameters: Hyperparameters | None = None
    method: Method | None = None
    seed: Count | None = None
    suffix: Annotated[str, Meta(max_length=64)] | None = None
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    integrations: Annotated[tuple[str, ...], Meta(max_length=0)] | None = None
    peertune: dict[str, Any] | None = None  # More of a JobRequest's fields.


def read_params(body: bytes) -> JobParams:
    try:
        given = parse_json(body)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from error
    match given:
        case {"method": {"type": str(name)}} if name != "supervised":
            message = f'The method "{excerpt(name)}" is not supported. Only "supervised" is.'
            raise ApiError(message, param="method.type", code="unsupported_value")
        case {"integrations": [_, *_]}:
            message = "integrations are not supported. The job's events hold its metrics."
            raise ApiError(message, param="integrations", code="unsupported_parameter")
    return _parse(given, JobParams)


def job_request(params: JobParams, training: Path, validation: Path | None) -> JobRequest:
    if taken := sorted(_NOT_SETTINGS & (params.peertune or {}).keys()):
        raise ApiError(f"peertune.{taken[0]} cannot be set.", param=f"peertune.{taken[0]}")
    chosen = _hyperparameters(params)
    if "n_epochs" in chosen and (params.peertune or {}).get("steps") is not None:
        raise ApiError("Give n_epochs or peertune.steps, not both.", param="peertune.steps")
    multiplier = chosen.get("learning_rate_multiplier")
    fields = {
        "data_file": str(training),
        "eval_file": validation and str(validation),
        "model": params.model,
        "seed": secrets.randbits(31) if params.seed is None else params.seed,
        "epochs": chosen.get("n_epochs", DEFAULTS.epochs),
        "batch_size": chosen.get("batch_size", DEFAULTS.batch_size),
        "learning_rate": multiplier and multiplier * USUAL_RATE,
    }
    return _parse(with_new_defaults(params.peertune or {}) | fields, JobRequest, "peertune")


def _hyperparameters(params: JobParams) -> dict[str, float]:
    """Merge the hyper-parameters from the API's two places for them, refusing any clash."""
    supervised = params.method and params.method.supervised
    chosen: dict[str, float] = {}
    for given in (params.hyperparameters, supervised and supervised.hyperparameters):
        for name in Hyperparameters.__struct_fields__:
            value = getattr(given, name, None)
            if isinstance(value, int | float) and chosen.setdefault(name, value) != value:
                message = f"hyperparameters and method give different values of {name}."
                raise ApiError(message, param=f"hyperparameters.{name}")
    return chosen


def _parse(given: object, kind: type[R], within: str = "") -> R:
    try:
        return from_json(given, kind)
    except ValueError as error:
        # msgspec gives the path of the field at fault only in its message.
        place = re.search(r"`\$\.([\w.]+)", str(error))
        field = re.search(r"field `([^`]+)`", str(error))
        param = ".".join(filter(None, (within, place and place[1], field and field[1])))
        raise ApiError(f"The request is not valid: {error}.", param=param or None) from error
