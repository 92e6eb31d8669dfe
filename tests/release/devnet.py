"""Runs one source tree's peertune as a user would, on the devnet in a release's archive."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import time
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import rlp
from filelock import FileLock

ARCHIVE = "devnet.tar.xz"
# A devnet's files name their own folder and ports. It resumes at the same ones, as after a real
# upgrade, so that nothing in a home has to be rewritten.
FOLDER = Path("/var/tmp/peertune-release")
PORT = 19_400  # Below the ports that other devnets and the system choose from.
DEVNET = FOLDER / "devnet"
MODEL = FOLDER / "model"
EXAMPLES = FOLDER / "examples.jsonl"
REQUESTER = DEVNET / "requester"
PATIENCE_S = 300
_LAST_HEADER = "SELECT header FROM blocks ORDER BY number DESC LIMIT 1"
_TIMESTAMP_FIELD = 11  # Of a block's header.


class Peertune:
    """The command line of the source in `tree`, with `folder` as its working directory."""

    def __init__(self, tree, folder):
        self.folder = folder
        kept = {name: x for name, x in os.environ.items() if not name.startswith("PEERTUNE_")}
        self.environment = kept | {
            "PYTHONPATH": str(tree),  # It comes before an installed peertune, in children too.
            "PEERTUNE_HOME": str(folder / "devnet" / "requester"),
            "PEERTUNE_PASSPHRASE_FILE": str(folder / "passphrase"),
            "HF_HUB_OFFLINE": "1",
        }

    @contextmanager
    def started(self, *arguments):
        command = [sys.executable, "-P", "-m", "node", *map(str, arguments)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        where = {"cwd": self.folder, "env": self.environment}
        with subprocess.Popen(command, text=True, **pipes, **where) as process:
            try:
                yield process
            finally:
                process.terminate()

    def run(self, *arguments):
        with self.started(*arguments) as process:
            return finished(process)

    def ask(self, *arguments):
        result = self.run(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    @contextmanager
    def devnet(self):
        """Start or resume the devnet, and yield what the command prints once it is ready."""
        flags = ["--dir", DEVNET, "--port", PORT, "--nodes", 3, "--trainers", 2, "--model", MODEL]
        with self.started("devnet", *flags, "--json") as process:
            line = process.stdout.readline()
            assert "bootstrap" in line, process.stderr.read()
            yield json.loads(line)


def finished(process):
    output, errors = process.communicate(timeout=PATIENCE_S)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def api_client(home):
    url = json.loads((home / "running.json").read_text())["api_url"]
    headers = {"Authorization": f"Bearer {(home / 'api.token').read_text().strip()}"}
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False)


@contextmanager
def reserved_folder():
    """Hold `FOLDER`, empty at first, and with it the devnet's ports."""
    with FileLock(FOLDER.with_suffix(".lock"), mode=0o666):
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir(mode=0o700)
        try:
            yield FOLDER
        finally:
            shutil.rmtree(FOLDER)


def unpack(release, folder):
    def as_new(member, path):
        """A node deletes a closed task's files after a week, so the files' dates are dropped."""
        return tarfile.data_filter(member, path).replace(mtime=None, deep=False)

    with tarfile.open(release / ARCHIVE) as archive:
        archive.extractall(folder, filter=as_new)


def set_clock_back():
    """Make the chain's clock go on from its last block, so that no deadline has passed."""
    ((packed,),) = query(DEVNET / "chain/chain.sqlite", _LAST_HEADER)
    stopped_at = int.from_bytes(rlp.decode(zlib.decompress(packed))[_TIMESTAMP_FIELD])
    change = "REPLACE INTO settings VALUES ('time_offset_s', ?)"
    query(DEVNET / "chain/chain.sqlite", change, stopped_at + 1 - int(time.time()))


def query(database, statement, *values):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement, values).fetchall()
