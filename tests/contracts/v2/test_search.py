"""The search for a robbery, and proof that it notices a broken contract."""

import pytest

from contracts import artifact, build
from contracts.rpc import RevertedError
from tests.contracts.test_properties import scratch_artifacts  # noqa: F401
from tests.contracts.v2.network import NetworkV2
from tests.contracts.v2.search import search


def test_a_coalition_takes_nothing_from_an_honest_party(net):
    seen = search(net, range(10))
    assert {"ACCEPTED", "FORGED", "LIED"} <= set(seen)


MUTATIONS = {
    "gives no notice": ("timer", "Court", "timer >= NOTICED and late_s <= grace_s", "True"),
    "stops a jury at any lead": ("Jury", "Jury", "sides[1]) + MARGIN\n", "sides[1]) + 1\n"),
    "ignores a forgery": (
        "Court",
        "Court",
        "[shared.FORGERY, shared.MISSING_E",
        "[shared.MISSING_E",
    ),
}


@pytest.mark.full
@pytest.mark.usefixtures("scratch_artifacts")
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_the_search_fails_on_a_contract_that(net, mutation):
    module, contract, original, broken = MUTATIONS[mutation]
    source = build.SOURCES / "v2" / f"{module}.vy"
    assert source.read_text().count(original) == 1
    source.write_text(source.read_text().replace(original, broken))
    name = f"v2/{contract}"
    (artifact.ARTIFACTS / f"{name}.json").write_text(build.compile_contract(name))

    mutant = NetworkV2(net.chain)
    with pytest.raises((AssertionError, RevertedError), match="In the episode"):
        search(mutant, range(200))
