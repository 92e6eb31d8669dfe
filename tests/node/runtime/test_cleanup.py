from contextlib import closing
from types import SimpleNamespace

from node.jobs.store import JobStore
from node.runtime.cleanup import clean_home
from node.store.database import Database
from node.store.home import Home


def test_only_drafts_and_quotes_that_were_cut_short_are_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(JobStore, "all", lambda _: [SimpleNamespace(id="aaaaaaaa")])
    kept = ["jobs/aaaaaaaa/rows", "jobs/bbbbbbbb/result/receipt.json", "blobs/ab/adapter"]
    cleared = ["jobs/cccccccc/rows", "jobs/cccccccc/.rows.0123abcd", "blobs/ab/log/.end.0123abcd"]
    for name in kept + cleared:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    with closing(Database(tmp_path / "state.sqlite")) as database:
        clean_home(Home(tmp_path), database)

    left = [str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/**/*") if path.is_file()]
    assert sorted(left) == sorted(kept)
