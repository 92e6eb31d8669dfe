from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from contracts.rpc import ChainError
from node.api.metrics import MetricsRoute
from node.store.database import Database
from node.store.home import Home
from protocol.exact import ARITHMETIC
from protocol.ledger import Event
from protocol.model import pool_id
from protocol.money import COIN
from protocol.votes import Verdict
from tests.node.markets import add_task, address, state_with
from tests.protocol.samples import SPEC


@pytest.mark.parametrize("is_up", [True, False])
async def test_metrics_count_this_nodes_tasks_whether_or_not_the_chain_answers(tmp_path, is_up):
    state = state_with("us", "other")
    for outcome in (Verdict.ACCEPTED, Verdict.ACCEPTED, Verdict.FORGED):
        add_task(state, "other", "us", outcome=outcome)
    add_task(state, "us")
    add_task(state, "other")

    async def balance_wei():
        if not is_up:
            raise ChainError("It is down.")
        return 3 * COIN // 2

    chain = SimpleNamespace(state=state, balance_wei=balance_wei)
    database, exact = Database(tmp_path / "database"), pool_id(SPEC.model.id, ARITHMETIC)
    database.put(exact.hex(), SPEC.model)
    state.apply(Event("Joined", {"pool": exact, "holder": address("us"), "paid_wei": 1}, 1, b""))
    network = SimpleNamespace(connected_peers=lambda: [b"a", b"b", b"a"])
    (route,) = MetricsRoute(address("us"), network, chain, Home(tmp_path), database).table()
    families = text_string_to_metric_families((await route.endpoint(None)).body.decode())
    found = {
        (sample.name.removeprefix("peertune_"), *sorted(sample.labels.values())): sample.value
        for family in families
        for sample in family.samples
    }
    assert (found["chain_up",], found.get(("balance_coins",))) == (is_up, 1.5 if is_up else None)
    assert (found["peers",], found["seats",], found["chain_block",]) == (2, 1, 10)
    assert found["exact_seats",] == 1
    assert (found["open_tasks", "requester"], found["open_tasks", "trainer"]) == (1, 0)
    assert found["tasks_total", "accepted", "trainer"] == 2
    assert found["tasks_total", "forged", "trainer"] == 1
    assert found["process_resident_memory_bytes",] > 0
