"""Makes a release's fixtures and pins in tests/release/NAME, by running that release's own code.

    .venv/bin/python -m scripts.make_release_fixtures 122ce77 v1

The commit is unpacked with `git archive`, and runs with this environment's libraries.
"""

import argparse
import io
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import msgpack
import psutil

from tests.chains import ROOT, wait_until
from tests.release.devnet import (
    ARCHIVE,
    DEVNET,
    EXAMPLES,
    FOLDER,
    MODEL,
    PATIENCE_S,
    REQUESTER,
    Peertune,
    api_client,
    query,
    reserved_folder,
    set_clock_back,
    unpack,
)
from tests.release.pins import key_types, read_pin
from tests.release.tour import Tour
from tests.tiny import make_tiny_llama, write_examples

STORED_TAGS = {
    *("Acquaintances", "ApiPort", "Bookmark", "Choice", "Job", "KeptAttestation", "Line"),
    *("Listening", "ModelPin", "Order", "SignedVotes", "Trials", "Upload", "Vote"),
}
HOMES = ("requester", "trainer", "trainer-2", "verifier-1")
STOPPED_JOB_STEPS = 200
# A small adapter keeps the archive small. Paths in a settings file are relative to it.
JOB_SETTINGS = """\
data = "examples.jsonl"
model = "model"
rank = 2
target-modules = ["q_proj", "v_proj"]
lr = 0.02
"""

_HASH = bytes(range(32))
_ROWS = {
    "rows": [{"token_bytes": bytes(8), "label_bytes": b"\0\1", "salt": bytes(16)}],
    "proof": _HASH,
}
# Samples of what is sent with no signed tag. Each sets every field of its record.
ENCODED_SAMPLES = {
    "a signed envelope": {
        "version": 1,
        "kind": "Bid",
        "network": _HASH,
        "sender": _HASH,
        "body": b"body",
        "signature": bytes(64),
    },
    "a stream's first frame": {
        "service": "Bid",
        "blob": {"name": b"name", "partial_hash": _HASH, "offset": 70_000},
    },
    "a stream's answer": {
        "waiting": True,
        "refusal": "no",
        "blob": {"hash": _HASH, "size": 2**33, "offset": 1},
    },
    "a blob's name": {"task": _HASH, "item": "held-out rows", "group": 1},
    "a request to dial back": {"ports": [4001, 4002]},
    "the result of dialling back": {"ip": "192.0.2.7", "port": 4001},
    "a request for attestations": {"after": 300},
    "a page of attestations": {"sealed": [b"one", b"two"], "last": 302, "block": 9},
    "a file of rows": {"groups": bytes(4), "proven": _ROWS},
    "an opening's header": {"step_roots": _HASH, "groups": bytes(4), "diverged_rows": _ROWS},
    "an opening's blocks": {"weight_hashes": _HASH, "entry": bytes(8), "proof": _HASH},
    "an opening's step": {"weights": bytes(8), "entry": bytes(8), "rows": _ROWS},
}
# Records in users' files, each known by some of its fields.
FILE_RECORDS = {
    "a receipt": ["chain", "rules", "course", "tasks"],
    "a network file": ["rpc", "chain_id", "tariff"],
    "a locked key": ["address", "salt", "box"],
    "a wallet request": ["to", "amount_wei", "everything"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit")
    parser.add_argument("name", help="the folder in tests/release, such as v1")
    parser.add_argument("--pins-only", action="store_true", help="keep the folder's archive")
    arguments = parser.parse_args()
    commit = git("rev-parse", "--verify", f"{arguments.commit}^{{commit}}").decode().strip()
    release = ROOT / "tests" / "release" / arguments.name
    if arguments.pins_only and read_pin(release, "release")["commit"] != commit:
        parser.error(f"another commit made the archive in {release}")

    with tempfile.TemporaryDirectory() as tree:
        with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as source:
            source.extractall(tree, filter="data")
        peertune = Peertune(tree, FOLDER)
        require_its_own_code(peertune, tree)
        if not arguments.pins_only:
            with reserved_folder():
                facts = {"commit": commit} | use_a_devnet(peertune)
                pack(release, forbidden=(tree, ROOT, sys.prefix, Path.home() / ".cache"))
            write_pin(release, "release", facts, depth=2)
        with reserved_folder():
            unpack(release, FOLDER)
            pin_the_surface(peertune, release)
            pin_the_answers(peertune, release)
    say(f"Wrote {release}. Its archive has {(release / ARCHIVE).stat().st_size:,} bytes.")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def git(*arguments: str) -> bytes:
    return subprocess.check_output(["git", *arguments], cwd=ROOT)


def require_its_own_code(peertune: Peertune, tree: str) -> None:
    program = "import node; print(node.__file__)"
    command = [sys.executable, "-P", "-c", program]
    found = subprocess.check_output(command, env=peertune.environment, text=True)
    if not found.startswith(tree):
        sys.exit(f"Python imports {found.strip()}, and not the commit's own code.")


def require_the_same_path(peertune: Peertune) -> None:
    """Check that the chain, the nodes and their workers were all given the commit's code."""
    for child in psutil.Process().children(recursive=True):
        if child.environ().get("PYTHONPATH") != peertune.environment["PYTHONPATH"]:
            sys.exit(f"{' '.join(child.cmdline())} does not run the commit's own code.")


def use_a_devnet(peertune: Peertune) -> dict:
    """Run jobs in `FOLDER`, stop the devnet in the middle of the last, and say what it holds."""
    make_tiny_llama(MODEL)
    write_examples(EXAMPLES, 100)
    write_examples(FOLDER / "eval.jsonl", 8, seed=1)
    (FOLDER / "job.toml").write_text(JOB_SETTINGS)
    (FOLDER / "passphrase").write_text("a test's passphrase\n")
    peertune.ask("wallet", "address", "--home", "locked")
    peertune.ask("key", "passphrase", "--from-file", "passphrase", "--home", "locked")
    peertune.ask("key", "backup", "locked.key", "--home", "locked")

    def submit(*flags: object) -> str:
        return peertune.ask("submit", "job.toml", "--seed", 0, "-y", *flags)["job"]

    say("Starting a devnet.")
    with peertune.devnet(), closing(api_client(REQUESTER)) as client:
        addresses = {x: peertune.ask("status", "--home", DEVNET / x)["address"] for x in HOMES}
        by_one = ("--allow-trainer", addresses["trainer"])
        say("Running a job, a job of several rounds, and an OpenAI job.")
        with_eval = ("--eval-file", "eval.jsonl", "--open-recipe")
        jobs = {"finished": submit("--steps", 6, *with_eval, *by_one, "--out", "results/finished")}
        require_the_same_path(peertune)
        in_rounds = ("--steps", 6, "--trainers", 2, "--rounds", 2)
        jobs["rounds"] = submit(*in_rounds, "--out", "results/rounds")
        peertune.ask("download", jobs["rounds"], "--checkpoint", 1, "--out", "results/checkpoint")
        openai, jobs["openai"] = run_an_openai_job(client)
        peertune.ask("download", jobs["openai"], "--out", "results/openai")
        wait_until(lambda: stored_tags() >= STORED_TAGS, PATIENCE_S, poll_s=1)

        say("Stopping the devnet in the middle of a job.")
        jobs["stopped"] = submit("--steps", STOPPED_JOB_STEPS, "--batch-size", 32, *by_one)
        wait_until(lambda: steps_done(client, jobs["stopped"]) >= 10, PATIENCE_S, poll_s=0.1)
        task = client.get(f"/api/v1/jobs/{jobs['stopped']}").json()["task"]
    if (DEVNET / "trainer" / "blobs" / task[2:] / "adapter").exists():
        sys.exit("The last job's training ended before the devnet stopped. Try again.")
    ((last_block,),) = query(DEVNET / "chain/chain.sqlite", "SELECT max(number) FROM blocks")
    facts = {"addresses": addresses, "jobs": jobs, "stopped_task": task, "last_block": last_block}
    return facts | openai


def run_an_openai_job(client: httpx.Client) -> tuple[dict, str]:
    def upload(path: Path) -> str:
        form = {"files": {"file": (path.name, path.read_bytes())}, "data": {"purpose": "fine-tune"}}
        return client.post("/v1/files", **form).raise_for_status().json()["id"]

    hyperparameters = {"batch_size": 4, "learning_rate_multiplier": 100.0}
    body = {
        "model": str(MODEL),
        "training_file": upload(EXAMPLES),
        "validation_file": upload(FOLDER / "eval.jsonl"),
        "method": {"type": "supervised", "supervised": {"hyperparameters": hyperparameters}},
        "seed": 0,
        "suffix": "pets",
        "metadata": {"team": "tests"},
        "peertune": {"steps": 6, "rank": 2, "target_modules": ["q_proj", "v_proj"]},
    }
    request = {"json": body, "headers": {"Idempotency-Key": "the first job"}}
    order = client.post("/v1/fine_tuning/jobs", **request).raise_for_status().json()["id"]

    def ended() -> dict | None:
        job = client.get(f"/v1/fine_tuning/jobs/{order}").json()
        return job if job["finished_at"] else None

    job = wait_until(ended, PATIENCE_S, poll_s=0.5)
    if job["status"] != "succeeded":
        sys.exit(f"The OpenAI job did not succeed: {job['error']}")
    facts = {"upload": body["training_file"], "openai_job": order, "openai_request": request}
    return facts, job["peertune_job"]


def steps_done(client: httpx.Client, job: str) -> int:
    progress = client.get(f"/api/v1/jobs/{job}").json()["progress"]
    return progress["steps_done"] if progress else 0


def stored_tags() -> set[str]:
    databases = DEVNET.glob("*/state.sqlite")
    return {tag for path in databases for (tag,) in query(path, "SELECT kind FROM records")}


def pack(release: Path, forbidden: tuple[object, ...]) -> None:
    """Archive `FOLDER`, without the logs, which can name the machine's own folders."""
    shutil.rmtree(FOLDER / "locked")
    for log in FOLDER.rglob("*.log"):
        log.unlink()
    for path in filter(Path.is_file, FOLDER.rglob("*")):
        if named := [each for each in forbidden if str(each).encode() in path.read_bytes()]:
            sys.exit(f"{path} names {named[0]}, a folder of this machine.")

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    release.mkdir(exist_ok=True)
    with tarfile.open(release / ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(FOLDER.iterdir()):
            archive.add(path, path.name, filter=anonymous)


def pin_the_surface(peertune: Peertune, release: Path) -> None:
    say("Pinning the commands, settings, records, messages and contracts.")
    samples = {
        "sealed": {tag: canonical(body) for tag, body in sealed_samples().items()},
        "encoded": {name: canonical(frame) for name, frame in ENCODED_SAMPLES.items()},
        "others": FILE_RECORDS,
        "stored": sorted(stored_tags()),
    }
    command = [sys.executable, "-P", ROOT / "tests" / "release" / "surface.py"]
    output = subprocess.check_output(
        command, input=msgpack.packb(samples), env=peertune.environment
    )
    for name, pin in json.loads(output).items():
        write_pin(release, name, pin, depth=2)


def canonical(sample: dict) -> bytes:
    """Pack a sample with each map's keys in order, as peers do."""
    ordered = msgpack.unpackb(msgpack.packb(sample), object_pairs_hook=lambda x: dict(sorted(x)))
    return msgpack.packb(ordered)


def sealed_samples() -> dict[str, dict]:
    """Give a body for each kind of signed message, from the homes where they keep one."""

    def stored(tag: str) -> dict:
        statement = "SELECT body FROM records WHERE kind = ? ORDER BY key"
        return msgpack.unpackb(query(DEVNET / "verifier-1/state.sqlite", statement, tag)[0][0])

    def body(envelope: bytes) -> dict:
        return msgpack.unpackb(msgpack.unpackb(envelope)["body"])

    announcements = (path.read_bytes() for path in REQUESTER.glob("blobs/*/announcement"))
    return {
        "Announcement": body(max(announcements, key=lambda each: (len(each), each))),
        "Attestation": body(stored("KeptAttestation")["sealed"]),
        "Bid": {"task": _HASH, "price_wei": msgpack.ExtType(1, (10**20).to_bytes(32))},
        "PoolRequest": {"model": stored("ModelPin")},
        "Progress": {"task": _HASH, "steps_done": 3, "loss": 1.25, "tokens": 300},
        "Report": body(min(DEVNET.glob("verifier-1/blobs/*/report-0")).read_bytes()),
    }


def pin_the_answers(peertune: Peertune, release: Path) -> None:
    facts = read_pin(release, "release")
    say("Using every command and route.")
    alone = Tour(peertune, facts).without_a_node().notes()
    set_clock_back()
    resumed = Tour(peertune, facts).on_the_devnet().notes()
    say("Running the demo.")
    flags = ("--data", EXAMPLES, "--model", MODEL, "--nodes", 3, "--steps", 6, "--lr", 0.01)
    demo = peertune.ask("demo", *flags, "--seed", 0)
    write_pin(release, "without_a_node", alone, depth=4)
    write_pin(release, "on_the_devnet", resumed, depth=4)
    write_pin(release, "demo", key_types(demo), depth=1)


def write_pin(release: Path, name: str, pin: object, depth: int) -> None:
    (release / f"{name}.json").write_text(to_lines(pin, depth) + "\n")


def to_lines(value: object, depth: int, indent: str = "") -> str:
    """Write JSON with a line for each item down to `depth`, so that diffs are easy to read."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    inner, is_dict = indent + "  ", isinstance(value, dict)
    labels = [f"{json.dumps(key)}: " if is_dict else "" for key in value]
    items = (to_lines(x, depth - 1, inner) for x in (value.values() if is_dict else value))
    body = ",\n".join(inner + label + item for label, item in zip(labels, items, strict=True))
    opening, closing_ = "{}" if is_dict else "[]"
    return f"{opening}\n{body}\n{indent}{closing_}"


if __name__ == "__main__":
    main()
