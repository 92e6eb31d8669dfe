import pytest

from contracts.artifact import ARTIFACTS, NAMES, V2_NAMES
from contracts.build import SOURCES, compile_contract
from contracts.rpc import RevertCode, RevertedError
from tests.contracts.network import ON_BOTH_EVMS

EIP_170_BYTES = 24_576


@pytest.mark.parametrize("name", NAMES + V2_NAMES)
def test_the_artifact_is_what_the_source_compiles_to(name):
    matches = (ARTIFACTS / f"{name}.json").read_text() == compile_contract(name)
    assert matches, "Run `make contracts`."


@ON_BOTH_EVMS
@pytest.mark.parametrize("name", NAMES)
def test_the_deployed_code_fits_the_size_limit(net, name):
    assert 0 < len(net.chain.code(getattr(net, name.lower()))) <= EIP_170_BYTES


@ON_BOTH_EVMS
def test_the_binding_reads_back_the_rules_and_the_contracts_name_each_other(net):
    assert net.calls.rules == net.rules
    assert net.read("Registry", "market") == net.read("Court", "market") == net.market
    assert net.read("Registry", "court") == net.court
    assert net.read("Court", "registry") == net.registry


@pytest.mark.parametrize("code", RevertCode)
def test_each_revert_code_is_a_contracts_own_text(code):
    assert any(f'"{code}"' in path.read_text() for path in SOURCES.rglob("*.vy"))
    assert RevertedError(str(code)).code is code
