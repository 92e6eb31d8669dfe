"""Evaluation on a user's own rows: tokenised when a job is quoted, and measured at its end."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from node.common.data_errors import DataFileError
from node.common.files import write_atomically
from node.data.prepare import TokenRow, prepare, prompt_key, resolve_max_length
from node.data.readers.examples import BadRow
from node.data.readers.read import DataFile
from node.worker.compute.engine import Engine
from node.worker.compute.loading import load_config, load_tokenizer
from node.worker.compute.lora import max_positions
from node.worker.handlers.adapters import delivered_weights, start_weights
from node.worker.messages import EvalPreparation, EvalRows, Evaluate, PrepareEval, SummedLosses
from protocol.codec import decode, encode
from protocol.rows import SALT_BYTES, Row

MAX_EVAL_ROWS = 10_000
PART_TOKENS = 8192


def prepare_eval(request: PrepareEval) -> EvalPreparation:
    """Tokenise an eval file with the training rows' settings, so that the losses compare."""
    training, path = request.training, Path(request.eval_file)
    config = load_config(training.model_folder)
    max_length = resolve_max_length(training.max_length, max_positions(config))
    prompts = _eval_prompts(DataFile(path, training.columns))
    prepared = prepare(
        path,
        load_tokenizer(training.tokenizer_folder or training.model_folder),
        max_length=max_length,
        train_on_prompt=training.train_on_prompt,
        skip_bad_rows=training.skip_bad_rows,
        columns=training.columns,
    )
    rows = 0
    for number, part in enumerate(_parts(prepared.rows)):
        if max(row.tokens.max() for row in part) >= config.get_text_config().vocab_size:
            raise DataFileError(f"{path} gives tokens that the model has no embedding for.", path)
        write_atomically(Path(request.folder) / f"{number:06}.rows", encode(EvalRows(part)))
        rows += len(part)

    notes = [f"Eval file: {rows:,} rows ({prepared.shape}), measured here at the end and not sent."]
    notes += [f"Eval file: {note}" for note in prepared.report(max_length)]
    training_file = DataFile(Path(training.data_file), training.columns)
    trained = set(prompts).intersection(_prompts(training_file))
    if training_file.shape != prepared.shape:
        notes.append("The eval file has another shape, so its rows may be laid out differently.")
    if shared := sum(prompt in trained for prompt in prompts):
        notes.append(
            f"Eval rows whose prompt is also in the training data: {shared:,} of {len(prompts):,}. "
            "They will make the adapter look better than it is."
        )
    return EvalPreparation(rows, tuple(notes))


def evaluate(engine: Engine, request: Evaluate) -> SummedLosses:
    """Sum the rows' losses at the task's start weights, and at the delivered ones."""
    rows = decode(Path(request.rows_file).read_bytes(), EvalRows).rows
    before, after = (
        sum(engine.row_losses(read(engine.layout, request.assignment), rows))
        for read in (start_weights, delivered_weights)
    )
    return SummedLosses(len(rows), sum(int(row.labelled.sum()) for row in rows), before, after)


def _eval_prompts(file: DataFile) -> list[bytes]:
    prompts = []
    for prompt in _prompts(file):
        prompts.append(prompt)
        if len(prompts) > MAX_EVAL_ROWS:
            raise DataFileError(
                f"{file.path} has more than {MAX_EVAL_ROWS:,} rows, the most for --eval-file: this "
                "machine runs the model twice on each. Give a sample of them.",
                file.path,
            )
    return prompts


def _prompts(file: DataFile) -> Iterator[bytes]:
    return (prompt_key(row) for _, row in file.rows() if not isinstance(row, BadRow))


def _parts(rows: Iterable[TokenRow]) -> Iterator[tuple[Row, ...]]:
    part: list[Row] = []
    tokens = 0
    for row in rows:
        if tokens >= PART_TOKENS:
            yield tuple(part)
            part, tokens = [], 0
        # Nothing commits to these rows, so they need no salt.
        part.append(
            Row(row.tokens.astype("<u4").tobytes(), row.labelled.tobytes(), bytes(SALT_BYTES))
        )
        tokens += len(row.tokens)
    yield tuple(part)
