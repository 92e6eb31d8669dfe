"""Uses every command and route on a release's archive, and notes what they answer.

The release's own code takes this tour to make the pins, and today's code takes it in the tests.
Each step waits for a settled state, so that the answers have the same keys every time.
"""

import hashlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.chains import wait_until
from tests.release.devnet import DEVNET, EXAMPLES, MODEL, PATIENCE_S, api_client, finished
from tests.release.pins import key_types
from tests.release.plain_peer import what_it_speaks

# Sentences for people, which may be reworded. A job's stored `text` is not among them.
_SENTENCES = {"checked", "message", "not_seen", "notes", "reason", "why", "why_offline"}
_OPENAI_JOBS = "/fine_tuning/jobs"


class Tour:
    """Holds the notes: `answers` has each answer's status and keys, `values` what must be equal,
    and `names` lists that may grow. `last` has each step's whole answer.
    """

    def __init__(self, peertune, facts):
        self.peertune, self.facts = peertune, facts
        self.jobs, self.addresses = facts["jobs"], facts["addresses"]
        self.answers, self.values, self.names, self.last = {}, {}, {}, {}
        self._client = None

    def notes(self):
        parts = {"answers": self.answers, "values": self.values, "names": self.names}
        return {part: dict(sorted(notes.items())) for part, notes in parts.items()}

    def without_a_node(self):
        """Take the steps that need neither a node nor torch."""
        home = ("--home", "restored")
        self.command("key restore", "key", "restore", "locked.key", *home, keep=True)
        self.command("key passphrase", "key", "passphrase", "--remove", *home, keep=True)
        self.command("key backup", "key", "backup", "plain.key", keep=True)
        self.command("wallet address", "wallet", "address", keep=True)
        for name in ("finished", "rounds", "openai"):
            self.command(f"verify: {name}", "verify", f"results/{name}", "--offline", keep=True)
        self.command("verify: a checkpoint", "verify", "results/checkpoint", "--offline", keep=True)
        self.command("jobs: no node is running", "jobs")
        self.command("jobs: a wrong flag", "jobs", "--no-such-flag")
        return self

    def on_the_devnet(self):
        """Resume the devnet, and take all the other steps."""
        with self.peertune.devnet() as ready, closing(api_client(DEVNET / "requester")) as client:
            self._client = client
            self.note("devnet", 0, ready, keep=True)
            _side_by_side(
                self._old_jobs,
                self._stopped_job,
                self._new_job,
                self._cancelled_jobs,
                partial(self._cancelled_openai_job, "/v1"),
                partial(self._cancelled_openai_job, ""),
                self._model_tools,
            )
            _side_by_side(self._listings, self._money, self._wallet_routes, self._network)
        return self

    def note(self, step, status, answer, *, keep=False):
        self.answers[step] = {"status": status, "keys": key_types(answer)}
        self.last[step] = answer
        if keep:
            self.values[step] = _without_sentences(answer)
        return answer

    def command(self, step, *arguments, keep=False):
        return self._note_result(step, self.peertune.run(*arguments, "--json"), keep=keep)

    def _note_result(self, step, result, *, keep=False):
        assert result.stdout, f"{step} printed no JSON: {result.stderr}"
        return self.note(step, result.returncode, json.loads(result.stdout), keep=keep)

    def route(self, step, *ids, keep=False, client=None, **request):
        """Call the route that `step` names, such as `GET /v1/files/{}: an upload`."""
        method, path = step.partition(":")[0].split()
        response = (client or self._client).request(method, path.format(*ids), **request)
        if response.headers.get("content-type") == "application/json":
            return self.note(step, response.status_code, response.json(), keep=keep)
        digest = hashlib.sha256(response.content).hexdigest()
        return self.note(step, response.status_code, {"sha256": digest}, keep=keep)

    def _wait_for(self, job, key, value):
        def has_come():
            return self._client.get(f"/api/v1/jobs/{job}").raise_for_status().json()[key] == value

        wait_until(has_come, PATIENCE_S, poll_s=0.5)

    def _old_jobs(self):
        finished_job, rounds = self.jobs["finished"], self.jobs["rounds"]
        self.command("status: finished", "status", finished_job, keep=True)
        self.command("status: rounds", "status", rounds, keep=True)
        self.command("logs", "logs", finished_job, keep=True)
        self.command("download", "download", finished_job, "--out", "downloaded")
        self.command("download: a checkpoint", "download", rounds, "--checkpoint", 1, keep=True)
        self.command("verify: on the chain", "verify", "results/rounds")
        self.route("GET /api/v1/jobs/{}", self.jobs["openai"], keep=True)
        self.route("GET /api/v1/jobs/{}/lines", rounds, params={"start": 3}, keep=True)
        self.route("GET /api/v1/jobs/{}/receipt", finished_job, keep=True)
        self.route("POST /api/v1/jobs/{}/checkpoints/latest", rounds, keep=True)
        self.route("POST /api/v1/jobs/{}/try", finished_job)
        self.route("GET /api/v1/jobs/{}: no such job", "ffffffffff")

        upload, order = self.facts["upload"], self.facts["openai_job"]
        for base in ("/v1", ""):
            keep = base == "/v1"
            self.route(f"GET {base}/files/{{}}", upload, keep=keep)
            self.route(f"GET {base}/files/{{}}/content", upload, keep=True)
            job = self.route(f"GET {base}{_OPENAI_JOBS}/{{}}", order, keep=keep)
            self.route(f"GET {base}{_OPENAI_JOBS}/{{}}/checkpoints", order, keep=keep)
            self.route(f"GET {base}{_OPENAI_JOBS}/{{}}/events?limit=100", order, keep=keep)
            self.route(f"POST {base}{_OPENAI_JOBS}/{{}}/pause", order, keep=True)
            self.route(f"POST {base}{_OPENAI_JOBS}/{{}}/resume", order, keep=True)
        self.route("GET /v1/files/{}/content: an adapter", job["result_files"][0], keep=True)
        self.route("GET /v1/files/{}: no such file", "file-0", keep=True)
        # The request that made the job, sent again, must not pay for another.
        self.route(f"POST /v1{_OPENAI_JOBS}: repeated", keep=True, **self.facts["openai_request"])

    def _new_job(self):
        flags = ("--steps", 4, "--seed", 0, "--allow-trainer", self.addresses["trainer"], "-y")
        self.command("submit", "submit", "job.toml", *flags, "--out", "new")
        self.command("verify: a new job", "verify", "new")
        folder = self.peertune.folder / "new"
        self.names["a result's files"] = sorted(path.name for path in folder.iterdir())
        for name in ("receipt.json", "metrics.json", "adapter_config.json"):
            self.note(f"a result's {name}", 0, json.loads((folder / name).read_text()))

    def _cancelled_jobs(self):
        """No trainer is allowed to take these, so they stay open until they are cancelled."""
        trainers = [self.addresses[name] for name in ("trainer", "trainer-2")]
        denials = [part for trainer in trainers for part in ("--deny-trainer", trainer)]
        submit = ("submit", "job.toml", *denials, "-y")

        job = self.command("submit: without waiting", *submit)["job"]
        self._wait_for(job, "phase", "open")
        self.command("status: open", "status", job)
        with self.peertune.started("logs", "-f", job) as process:
            process.stderr.readline()
            process.send_signal(signal.SIGINT)
            self.note("logs: Ctrl-C", finished(process).returncode, None)
        self.command("cancel", "cancel", job)
        self._wait_for(job, "state", "finished")

        with self.peertune.started(*submit, "--steps", 77, "--out", "none", "--json") as process:
            job = wait_until(lambda: self._job_of(steps=77), PATIENCE_S, poll_s=0.5)
            self._wait_for(job, "phase", "open")
            self.route("POST /api/v1/jobs/{}/cancel", job)
            self._note_result("submit: cancelled", finished(process))
        self.command("verify: cancelled", "verify", "none")

        body = {"data_file": str(EXAMPLES), "model": str(MODEL), "denied_trainers": trainers}
        job = self.route("POST /api/v1/jobs", json=body)["job"]
        self.route("POST /api/v1/jobs/{}/start", job)
        self._wait_for(job, "phase", "open")
        self._client.post(f"/api/v1/jobs/{job}/cancel").raise_for_status()
        self._wait_for(job, "state", "finished")

    def _job_of(self, steps):
        jobs = self._client.get("/api/v1/jobs").json()["jobs"]
        return next((job["job"] for job in jobs if job["steps"] == steps), None)

    def _cancelled_openai_job(self, base):
        form = {"files": {"file": EXAMPLES.read_bytes()}, "data": {"purpose": "fine-tune"}}
        upload = self.route(f"POST {base}/files", **form)["id"]
        trainers = [self.addresses[name] for name in ("trainer", "trainer-2")]
        body = {"model": str(MODEL), "training_file": upload}
        body["peertune"] = {"denied_trainers": trainers}
        order = self.route(f"POST {base}{_OPENAI_JOBS}", json=body)["id"]

        def now():
            return self._client.get(f"{base}{_OPENAI_JOBS}/{order}").json()

        job = wait_until(lambda: now()["peertune_job"], PATIENCE_S, poll_s=0.5)
        self._wait_for(job, "phase", "open")
        self.route(f"POST {base}{_OPENAI_JOBS}/{{}}/cancel", order)
        wait_until(lambda: now()["status"] == "cancelled", PATIENCE_S, poll_s=0.5)
        self.route(f"DELETE {base}/files/{{}}", upload)

    def _model_tools(self):
        self.command("check", "check", EXAMPLES, "--model", MODEL, keep=True)
        self.command("chat", "chat", "results/finished", "Where is red cat 1?", "--max-tokens", 2)
        self.command("merge", "merge", "results/rounds", "--out", "merged")
        found = self.command("doctor", "doctor", "--home", "empty", "--join", "devnet/network.toml")
        self.names["doctor's checks"] = sorted(each["check"] for each in found["checks"])

    def _stopped_job(self):
        self._wait_for(self.jobs["stopped"], "state", "finished")
        self.command("download: stopped", "download", self.jobs["stopped"], "--out", "resumed")
        self.command("verify: stopped", "verify", "resumed")

    def _listings(self):
        for name in ("jobs", "status", "reputation"):
            self.command(name, name)
        self.command("reputation: one peer", "reputation", self.addresses["trainer"])
        self.command("dashboard", "dashboard")
        for name in ("node", "jobs", "reputation"):
            self.route(f"GET /api/v1/{name}")
        self.route("GET /api/v1/reputation?peer={}", self.addresses["trainer"])
        for base in ("/v1", ""):
            self.route(f"GET {base}/files")
            self.route(f"GET {base}{_OPENAI_JOBS}")
        stranger = {"Authorization": ""}
        self.route("GET /api/v1/node: no token", headers=stranger)
        self.route("GET /v1/files: no token", headers=stranger, keep=True)
        for path in ("/", "/assets/icon.svg", "/metrics"):
            self.route(f"GET {path}", headers=stranger)
        families = text_string_to_metric_families(self._client.get("/metrics").text)
        self.names["metrics"] = sorted(
            {
                f"{family.type} {sample.name}({', '.join(sorted(sample.labels))})"
                for family in families
                for sample in family.samples
                if sample.name.startswith("peertune_")
            }
        )

    def _money(self):
        block = self.facts["last_block"]
        ledger = self.command("ledger", "ledger", "--all", "--csv", "ledger.csv")
        old = [each for each in ledger["movements"] if each["block"] <= block]
        self.values["the old movements of money"] = old
        with (self.peertune.folder / "ledger.csv").open() as file:
            self.names["the ledger's columns"] = file.readline().strip().split(",")
        self.values["the old balances"] = {
            name: self._balance_at(address, block) for name, address in self.addresses.items()
        }

        home, to = ("--home", DEVNET / "trainer"), self.addresses["verifier-1"]
        self.command("wallet", "wallet", *home)
        self.command("wallet send", "wallet", "send", to, "0.5", "-y", *home)
        self.command("wallet unstake", "wallet", "unstake", "--trainer", *home)
        self.command("wallet stake", "wallet", "stake", "--trainer", *home)
        self.command("wallet withdraw", "wallet", "withdraw", *home)

    def _wallet_routes(self):
        payment = {"to": self.addresses["verifier-1"], "amount_wei": 1}
        with closing(api_client(DEVNET / "trainer-2")) as client:
            self.route("GET /api/v1/wallet", client=client)
            self.route("POST /api/v1/wallet/send", client=client, json=payment)
            for action in ("unstake", "stake"):
                self.route(f"POST /api/v1/wallet/{action}", client=client, json={"trainer": True})
            self.route("POST /api/v1/wallet/withdraw", client=client)

    def _balance_at(self, address, block):
        call = {"jsonrpc": "2.0", "id": 1, "method": "eth_getBalance"}
        call["params"] = [address, hex(block)]
        response = httpx.post(self.last["devnet"]["rpc"], json=call, trust_env=False)
        return int(response.json()["result"], 16)

    def _network(self):
        wait_until(lambda: self._client.get("/api/v1/peers").json()["dialable"], poll_s=0.5)
        self.command("peers", "peers")
        self.route("GET /api/v1/peers")
        # Only now, since a peer that is on no chain is listed with no address.
        self.names |= what_it_speaks(self.last["devnet"]["bootstrap"])


def _side_by_side(*stages):
    """Run stages at once, since they mostly wait for blocks."""
    with ThreadPoolExecutor(len(stages)) as pool:
        for stage in [pool.submit(each) for each in stages]:
            stage.result()


def _without_sentences(value):
    if isinstance(value, list):
        return list(map(_without_sentences, value))
    if isinstance(value, dict):
        return {key: _without_sentences(x) for key, x in value.items() if key not in _SENTENCES}
    return value
