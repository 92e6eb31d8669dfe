import pytest
from click.testing import CliRunner

from node.cli import wallet
from node.cli.main import peertune
from node.store.home import Home
from protocol.identity import Keys


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_home_on_the_command_line_beats_the_environments(tmp_path, position):
    arguments = ["wallet", "address"]
    arguments[position:position] = ["--home", str(tmp_path / "named")]
    result = CliRunner().invoke(peertune, arguments, env={"PEERTUNE_HOME": str(tmp_path / "other")})

    assert result.stdout.strip() == Keys(Home(tmp_path / "named").seed()).address
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("share", "complaint"),
    [
        ("5", "write 5% or 500%"),
        ("nan", "not between"),
        ("-1%", "not between"),
        ("x", "not a share"),
    ],
)
def test_an_unclear_share_is_refused(share, complaint):
    result = CliRunner().invoke(peertune, ["submit", "file", "--model", "m", "--bonus", share])
    assert complaint in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["check", "--epochs", "nan"], ["submit", "--lr", "nan"], ["submit", "--clip", "NaN"]],
)
def test_a_number_must_be_finite(arguments):
    result = CliRunner().invoke(peertune, [*arguments, "file", "--model", "m"])
    assert "is not a finite number" in result.stderr


@pytest.mark.parametrize(("flags", "added"), [([], {}), (["--no-exact"], {"exact": False})])
def test_a_stake_request_has_only_the_first_releases_keys_unless_asked(flags, added, monkeypatch):
    sent = []
    monkeypatch.setattr(wallet, "_call_wallet", lambda *given: sent.append(given[2]) or {})
    CliRunner().invoke(peertune, ["wallet", "stake", "--trainer", "--json", *flags])
    assert sent == [{"model": None, "trainer": True} | added]
