import hashlib
import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx
from msgspec.structs import replace
from safetensors.numpy import save

from node.cli import submit
from node.cli.job_steps import adapter_argument, job_request
from node.models.resolve import fetch_pinned, resolve_model
from protocol.codec import encode
from protocol.errors import PeerError, UserError
from protocol.model import ModelFile, ModelPin
from protocol.receipt import ADAPTER_FILE, CONFIG_FILE, RECEIPT_FILE

NAME = "maker/model"
COMMIT = "c" * 40
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def tensors(value):
    return save({"weight": np.full(4, value, np.float32)})


def config(**settings):
    return json.dumps({"model_type": "llama"} | settings).encode()


def index(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


SINGLE = {CONFIG: config(), WEIGHTS: tensors(1)}
SHARDED = {
    CONFIG: config(),
    INDEX: index("b.safetensors", "a.safetensors", "b.safetensors"),
    "a.safetensors": tensors(2),
    "b.safetensors": tensors(3),
}
BAD_CONFIGS = [
    (config(auto_map={"AutoModelForCausalLM": "mine.Model"}), "remote code"),
    (config(model_type="novel", auto_map={"AutoConfig": "mine.Config"}), "remote code"),
    (config(attn_implementation="someone/kernel"), "remote code"),
    (config(quantization_config={"bits": 4}), "quantised"),
    (config(text_config={"quantization_config": {"bits": 4}}), "quantised"),
    (config(transformers_weights="other.safetensors"), "unpinned files"),
    (config(configuration_files=["config.4.0.json"]), "unpinned files"),
    (config(architectures=["BertForMaskedLM"]), "not a causal language model"),
    (config(is_encoder_decoder=True), "not a causal language model"),
    (b"{", "not a usable JSON object"),
    (b"[" * 200_000, "not a usable JSON object"),
]
each_bad_config = pytest.mark.parametrize(
    ("content", "cause"), BAD_CONFIGS, ids=[cause for _, cause in BAD_CONFIGS]
)


def pin_of(files, hub_name=NAME, revision=COMMIT):
    described = (
        ModelFile(name, len(data), hashlib.sha256(data).digest())
        for name, data in sorted(files.items())
    )
    return ModelPin(tuple(described), hub_name, revision)


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return str(folder)


class FakeHub:
    """Answers the real client in memory."""

    def __init__(self):
        self.files = dict(SINGLE)
        self.downloaded = set()
        self.is_down = False
        self.refusal = None

    def answer(self, request):
        path = request.url.path
        if self.is_down:
            raise httpx.ConnectError("server's words")
        if NAME not in path:
            return httpx.Response(403, text="server's words")
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json={"id": NAME, "sha": COMMIT, "siblings": siblings})
        if self.refusal:
            status, code = self.refusal
            return httpx.Response(status, text="server's words", headers={"X-Error-Code": code})
        name = path.rpartition("/")[2]
        data = self.files[name]
        if request.method == "GET":
            self.downloaded.add(name)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(data).hexdigest()}
        return httpx.Response(200, content=data, headers=headers)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(fake.answer))
    )
    yield fake
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.mark.parametrize(
    ("files", "pinned"), [(SINGLE, SINGLE), (SHARDED, SHARDED), (SHARDED | SINGLE, SINGLE)]
)
def test_a_folder_is_pinned_by_exactly_what_would_be_loaded(tmp_path, files, pinned):
    others = {"spare.safetensors": tensors(9), "tokenizer.json": b"{}"}
    model = resolve_model(write(tmp_path, files | others))
    assert model.pin == pin_of(pinned, None, None)
    assert model.folder == tmp_path
    assert tmp_path.name.encode() not in encode(model.pin)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no config.json"),
        ({CONFIG: config(), "pytorch_model.bin": b""}, "no model.safetensors"),
        ({"adapter_config.json": b"{}"}, "an adapter, not a model"),
        (SINGLE | {"adapter_config.json": b"{}"}, "an adapter, not a model"),
        (SINGLE | {WEIGHTS: tensors(1)[:-1]}, "cut short"),
        (SINGLE | {WEIGHTS: b"version https://git-lfs"}, "git lfs pull"),
        (SHARDED | {INDEX: index("../a.safetensors")}, "not a safetensors file inside"),
        (SHARDED | {INDEX: index("/a.safetensors")}, "not a safetensors file inside"),
        (SHARDED | {INDEX: index("a.bin")}, "not a safetensors file inside"),
        (SHARDED | {INDEX: index("c.safetensors")}, "c.safetensors is missing"),
        (SHARDED | {INDEX: index()}, "lists no weights"),
    ],
)
def test_an_unusable_folder_is_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        resolve_model(write(tmp_path, files))


@each_bad_config
def test_an_unusable_config_is_refused_before_any_weights_move(tmp_path, hub, content, cause):
    hub.files[CONFIG] = content
    for name in (write(tmp_path / "model", hub.files), NAME):
        with pytest.raises(UserError, match=cause):
            resolve_model(name)
    with pytest.raises(PeerError, match=cause):
        fetch_pinned(pin_of(hub.files))
    assert hub.downloaded == {CONFIG}


def test_a_pointer_to_code_that_transformers_ships_is_harmless(tmp_path):
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    files = SINGLE | {CONFIG: config(model_type="phi3", auto_map=auto_map)}
    assert resolve_model(write(tmp_path, files)).pin == pin_of(files, None, None)


def test_a_mistyped_path_is_explained(tmp_path, hub):
    for name in (str(tmp_path / "modle"), "./modle", "~no-such-user/modle", "a--b/c"):
        with pytest.raises(UserError, match="no such folder"):
            resolve_model(name)
    with pytest.raises(UserError, match="this is a file"):
        resolve_model(write(tmp_path, SINGLE) + "/" + WEIGHTS)
    with pytest.raises(UserError, match="No model was named"):
        resolve_model("")


@pytest.mark.parametrize("files", [SINGLE, SHARDED])
def test_a_hub_name_fetches_no_pickles_or_code(hub, files, capfd):
    wanted = files | {"tokenizer.json": b"{ }", "chat_template.jinja": b"t"}
    unwanted = ("pytorch_model.bin", "modeling.py", "onnx/model.onnx", "spare.safetensors")
    hub.files = wanted | dict.fromkeys(unwanted, b"x")
    assert resolve_model(NAME).pin == pin_of(files)
    assert hub.downloaded == wanted.keys()
    assert capfd.readouterr() == ("", "")


def test_the_cache_serves_when_the_hub_is_down(hub):
    online = resolve_model(NAME)
    hub.is_down = True
    assert resolve_model(NAME) == online
    assert fetch_pinned(online.pin) == online


@pytest.mark.parametrize(
    ("name", "trouble", "cause"),
    [
        ("maker/other", {}, "no such model"),
        (NAME, {"is_down": True}, "cannot be reached"),
        (NAME, {"refusal": (401, "GatedRepo")}, "is gated"),
        (NAME, {"refusal": (403, "")}, "will not show it"),
    ],
)
def test_the_hubs_refusals_are_put_in_our_own_words(hub, name, trouble, cause):
    vars(hub).update(trouble)
    with pytest.raises(UserError, match=cause) as users:
        resolve_model(name)
    with pytest.raises(PeerError, match=cause) as peers:
        fetch_pinned(pin_of(SINGLE, name))
    assert "server's words" not in f"{users.value} {peers.value}"


@pytest.mark.parametrize("revision", [COMMIT, None])
@pytest.mark.parametrize("files", [SINGLE, SHARDED])
def test_a_pin_fetches_only_its_own_files(hub, files, revision, capfd):
    hub.files = files | {"tokenizer.json": b"{ }"}
    pin = pin_of(files, revision=revision)
    model = fetch_pinned(pin)
    assert model.pin == pin
    assert {path.name: path.read_bytes() for path in model.folder.iterdir()} == files
    assert capfd.readouterr() == ("", "")


def test_a_pin_is_never_a_local_path(tmp_path, hub, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write(tmp_path / "local" / "model", SINGLE)
    for hub_name in ("local/model", folder, "../model", None):
        with pytest.raises(PeerError):
            fetch_pinned(pin_of(SINGLE, hub_name))


def test_a_wrong_size_is_caught_before_the_download(hub):
    with pytest.raises(PeerError, match="bytes on the Hub"):
        fetch_pinned(pin_of(SINGLE | {WEIGHTS: b"small"}))
    assert WEIGHTS not in hub.downloaded


def test_a_wrong_hash_is_caught_also_in_the_cache(hub):
    for _ in ("downloaded", "cached"):
        with pytest.raises(PeerError, match="does not match its pinned size and hash"):
            fetch_pinned(pin_of(SINGLE | {WEIGHTS: tensors(2)}))


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize(
    ("on_hub", "pin"),
    [
        (SINGLE | SHARDED, pin_of(SHARDED)),
        (SINGLE | SHARDED, pin_of(SINGLE | SHARDED)),
        (SHARDED, pin_of({name: SHARDED[name] for name in (CONFIG, INDEX, "a.safetensors")})),
        (SHARDED, pin_of({name: SHARDED[name] for name in ("a.safetensors", "b.safetensors")})),
        (SINGLE, replace(pin_of(SINGLE), files=pin_of(SINGLE).files[::-1])),
        (SINGLE, replace(pin_of(SINGLE), files=pin_of(SINGLE).files * 2)),
    ],
    ids=["shadowed", "extra", "missing shard", "no config", "unsorted", "repeated"],
)
def test_a_pin_must_list_exactly_what_would_be_loaded(hub, on_hub, pin, is_cached):
    hub.files = on_hub
    if is_cached:
        resolve_model(NAME)
    with pytest.raises(PeerError, match="exactly the files"):
        fetch_pinned(pin)


def test_a_remembered_hash_does_not_outlive_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("node.models.pins._CACHE_HASH_ABOVE_BYTES", 0)
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *_: tmp_path / "assets")
    folder = write(tmp_path / "model", SINGLE)
    assert resolve_model(folder).pin == resolve_model(folder).pin == pin_of(SINGLE, None, None)
    (tmp_path / "new").write_bytes(tensors(2))
    (tmp_path / "new").replace(tmp_path / "model" / WEIGHTS)
    assert resolve_model(folder).pin == pin_of(SINGLE | {WEIGHTS: tensors(2)}, None, None)


def test_a_real_model_has_one_id_by_name_by_folder_and_by_pin():
    model = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert [file.name for file in model.pin.files] == [CONFIG, WEIGHTS]
    assert model.pin.revision == model.folder.name
    assert resolve_model(str(model.folder)).pin.id == model.pin.id
    assert fetch_pinned(model.pin) == model


ADAPTER = {CONFIG_FILE: b"{}", ADAPTER_FILE: tensors(4), "tokenizer.json": b"{}", RECEIPT_FILE: b""}


def test_a_hub_adapter_comes_with_its_tokenizer_and_receipt_and_no_pickle(hub):
    hub.files = ADAPTER | {"training_args.bin": b"", "handler.py": b""}
    folder = adapter_argument(NAME)
    hub.is_down = True

    assert {path.name: path.read_bytes() for path in folder.iterdir()} == ADAPTER
    assert adapter_argument(NAME) == folder


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        (NAME, SINGLE, "not an adapter"),
        (NAME, {CONFIG_FILE: b"{}", "adapter_model.bin": b""}, "never loaded"),
        ("maker/other", ADAPTER, "no such folder, and the Hugging Face Hub has no such"),
    ],
)
def test_an_unusable_hub_adapter_is_refused_before_anything_moves(hub, name, files, cause):
    hub.files = files
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        adapter_argument(name)
    assert not hub.downloaded


def test_a_path_is_not_taken_for_a_hub_adapter(hub, tmp_path, monkeypatch):
    hub.files = ADAPTER
    monkeypatch.chdir(tmp_path)
    assert adapter_argument(f"./{NAME}") == Path(NAME)
    Path(NAME).parent.mkdir()
    assert adapter_argument(NAME) == Path(NAME)


def test_a_job_file_starts_from_a_folder_beside_it_or_else_from_the_hub(hub, tmp_path, monkeypatch):
    def start_of(name):
        (tmp_path / "job.toml").write_text(f'data = "rows.csv"\nfrom = "{name}"')
        CliRunner().invoke(submit.submit, [str(tmp_path / "job.toml")], catch_exceptions=False)
        return Path(asked.pop()["start_adapter"])

    def record(data, model, wait, out, yes, home, as_json, **settings):
        asked.append(job_request(data, model, settings))

    asked, hub.files = [], ADAPTER
    monkeypatch.setattr(submit, "_submit", record)
    write(tmp_path / "runs" / "first", ADAPTER)

    assert start_of("runs/first") == tmp_path / "runs" / "first"
    assert (start_of(NAME) / ADAPTER_FILE).read_bytes() == ADAPTER[ADAPTER_FILE]
