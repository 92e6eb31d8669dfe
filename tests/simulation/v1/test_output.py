"""What the commands print for a person, about jobs that really ran."""

from tests.driver import call
from tests.simulation.endpoint import URL


def printed(network, *arguments, home=None):
    """Return all that a command prints, with each run of spaces and line ends as one space."""
    finished = call(*arguments, "--home", home or network.home)
    assert finished.returncode == 0, finished.stderr
    print(finished.stderr, finished.stdout)
    return " ".join(f"{finished.stderr} {finished.stdout}".split())


def test_a_job_is_explained_from_its_quote_to_its_payments(network, tmp_path):
    job = (network.examples, "--model", network.model, "--steps", 10, "--precision", "float32")
    submitted = printed(network, "submit", *job, "-y", "--out", tmp_path)
    for words in (
        "The precision is float32, because it was asked for.",
        "verifiers recompute 3 of the steps, picked at random",
        "A trainer who fakes a tenth of the steps is caught 22% of the time",
        "Each reported: 3 steps recomputed and 64 slices of the adapter rebuilt, all matching.",
        "the trainer's bond, returned",
    ):
        assert words in submitted
    assert submitted.count("accepted Matches") == 3

    verified = printed(network, "verify", tmp_path, "--rpc", URL)
    assert "may differ from the recomputed one by 0.05% in any tensor and 0.01%" in verified
    network.write_network_file()
    assert "the budget, held until the verdict" in printed(network, "ledger", "--all")
    earned = printed(network, "wallet", home=network.folder / "trainer")
    assert "the winning bid" in earned and "active" in earned
    assert "chance to deliver" in printed(network, "reputation")


def test_an_appeal_shows_who_voted_falsely_and_what_it_cost(network):
    job = network.outcome(network.submit(seats=["reject", "reject"]))
    status = printed(network, "status", job["job"])

    assert status.count("penalised for a false vote") == 2
    assert status.count("a penalty for a false vote") == 2
    assert status.count("(on appeal) accepted Matches") == 4
