from bootstrap.chain.folder import open_store
from tests.contracts.in_process import InProcessChain
from tests.contracts.v2.gas import undisputed
from tests.contracts.v2.network import NetworkV2

LIMIT_GAS = 1_200_000


def test_an_undisputed_task_of_three_seats_stays_within_its_gas(tmp_path):
    with open_store(tmp_path) as store:
        gas = undisputed(NetworkV2(InProcessChain(tmp_path, store), seats=4))
    assert 0 < gas.total() - gas["withdraw"] <= LIMIT_GAS, gas
