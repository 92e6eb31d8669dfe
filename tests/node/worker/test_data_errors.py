"""A fault in a data file reaches the node with the file's path, and no other fault does."""

import json

import pytest

from node.common.data_errors import DataFileError
from node.worker import client
from node.worker.handlers.evaluate import prepare_eval
from node.worker.handlers.prepare import prepare_job
from node.worker.messages import Failure, Packet, Preparation, Prepare, PrepareEval
from node.worker.serve import to_failure
from protocol.codec import encode
from protocol.errors import UserError


def row(prompt, completion="At home."):
    return json.dumps({"prompt": prompt, "completion": completion}).encode() + b"\n"


FAULTY = {
    "empty": b"",
    "an image": b"\x89PNG\r\n\x1a\n" + bytes(100),
    "a bad row": row("Where?") + row("When?", None),
    "no room for an answer": row("Where? " * 99) * 2,
}


def preparing(model, path, folder, target_modules=()):
    return Prepare(
        model_folder=str(model),
        data_file=str(path),
        rows_file=str(folder / "rows"),
        max_length=64,
        train_on_prompt=False,
        skip_bad_rows=False,
        rank=2,
        target_modules=target_modules,
    )


def error_at_the_node(handler, request):
    with pytest.raises(UserError) as in_worker:
        handler(request)
    with pytest.raises(UserError) as at_node:
        client.decode_response(
            Packet(Failure.__name__, encode(to_failure(in_worker.value))), Preparation
        )
    assert str(at_node.value) == str(in_worker.value)
    return at_node.value


@pytest.mark.parametrize("data", [*FAULTY.values(), row("Where?")], ids=[*FAULTY, "one row"])
def test_a_fault_in_the_training_file(llama, tmp_path, data):
    (path := tmp_path / "train.jsonl").write_bytes(data)
    assert error_at_the_node(prepare_job, preparing(llama, path, tmp_path)).path == path


@pytest.mark.parametrize("data", FAULTY.values(), ids=FAULTY)
def test_a_fault_in_the_eval_file(llama, examples, tmp_path, data):
    (path := tmp_path / "eval.jsonl").write_bytes(data)
    request = PrepareEval(preparing(llama, examples, tmp_path), str(path), str(tmp_path / "eval"))
    assert error_at_the_node(prepare_eval, request).path == path


def test_a_fault_in_the_settings_is_no_files(llama, examples, tmp_path):
    request = preparing(llama, examples, tmp_path, ("no_such_layer",))
    assert not isinstance(error_at_the_node(prepare_job, request), DataFileError)
