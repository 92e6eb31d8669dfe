import tracemalloc
from contextlib import suppress

import pytest
from msgspec.structs import replace

from bootstrap.bounded_toml import MAX_BRACKETS, MAX_BYTES, MAX_DOTS
from bootstrap.network_file import (
    NetworkFile,
    parse_network_file,
    read_network_file,
)
from protocol.errors import UserError
from protocol.rules import DEVNET_TARIFF
from tests.protocol.samples import SEED, keys_of, mutations

NETWORK = NetworkFile(
    version=1,
    rpc="http://127.0.0.1:1",
    chain_id=31337,
    market=keys_of("market").address,
    deploy_block=4,
    deploy_block_hash=SEED,
    faucet=True,
    bootstrap=("/ip4/127.0.0.1/tcp/1/p2p/12D3KooWExample",),
    tariff=DEVNET_TARIFF,
)
TEXT = NETWORK.to_toml()


def parse(text):
    return parse_network_file(text.encode(), "net.toml")


def test_a_file_reads_back_with_amounts_past_64_bits(tmp_path):
    dear = replace(NETWORK, tariff=replace(DEVNET_TARIFF, price_wei=10**30 + 1))
    (tmp_path / "net.toml").write_text(dear.to_toml())
    assert read_network_file(tmp_path / "net.toml") == dear


def test_amounts_are_written_as_coins():
    assert 'price = "10"\nflat_fee = "0.002"' in TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    text = ("# Zoë's network\n" + TEXT).replace("\n", "\r\n")
    assert parse_network_file(text.encode(encoding), "net.toml") == NETWORK


def test_another_encoding_is_named_as_the_problem():
    with pytest.raises(UserError, match="Save it as UTF-8"):
        parse_network_file(("# Zoë\n" + TEXT).encode("cp1252"), "net.toml")


def test_an_address_in_lower_case_reads_the_same():
    assert parse(TEXT.replace(NETWORK.market, NETWORK.market.lower())) == NETWORK


def test_an_operators_own_endpoint_peers_and_tariff_leave_the_id_alone():
    tariff = replace(DEVNET_TARIFF, slack_s=1)
    assert replace(NETWORK, rpc="", bootstrap=(), tariff=tariff).id == NETWORK.id
    assert replace(NETWORK, chain_id=1).id != NETWORK.id


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("version = 1", "version = 3\nnovelty = 1", "its version is 3, expected 1"),
        ("version = 1", "", "its version is None"),
        ("version = 1", "version = true", "version"),
        ("version = 1", "version = 0x" + "f" * 9000, "version|digits"),
        ("chain_id = 31337", "chain_id = -1", "chain_id"),
        ("chain_id = 31337", 'chain_id = "31337"', "chain_id"),
        ("chain_id = 31337", "chain_id = 1979-05-27", "chain_id"),
        ("chain_id = 31337", "chain_id 31337", "line 3"),
        ("faucet = true", "", "faucet"),
        ("faucet = true", "faucet = true\nfawcet = true", "fawcet"),
        ("faucet = true", 'faucet = true\n"\\u001b" = 1', "unknown field"),
        (NETWORK.market, NETWORK.market[:-1], "market"),
        (SEED.hex(), SEED.hex()[:-2], "deploy_block_hash"),
        (SEED.hex(), "z" * 64, "deploy_block_hash"),
        ("[tariff]", "[tarif]", "tariff.price"),
        ('price = "10"', "price = 10", "tariff.price should be an amount in quotes"),
        ('price = "10"', 'price = "1,5"', 'tariff.price: "1,5" is not an amount'),
        ('price = "10"', 'price = "10"\nprice_wei = 1', "price_wei is not a setting"),
        ("slowest_flops = 10000000000", "slowest_flops = 0", "slowest_flops"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(old, new, named):
    with pytest.raises(UserError, match=f"^net.toml is not a usable .*({named})") as raised:
        parse(TEXT.replace(old, new))
    assert str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("filler", "room"),
    [
        (" ", MAX_BYTES - len(TEXT) - 1),
        ("[", MAX_BRACKETS - TEXT.count("[")),
        (".", MAX_DOTS - TEXT.count(".")),
    ],
)
def test_size_and_nesting_stop_at_their_limits(filler, room):
    assert parse(f"{TEXT}#{filler * room}") == NETWORK
    with pytest.raises(UserError, match=r"larger than|too many"):
        parse(f"{TEXT}#{filler * (room + 1)}")


def test_bootstrap_peers_stop_at_32():
    assert len(parse(replace(NETWORK, bootstrap=NETWORK.bootstrap * 32).to_toml()).bootstrap) == 32
    with pytest.raises(UserError, match="bootstrap"):
        parse(replace(NETWORK, bootstrap=NETWORK.bootstrap * 33).to_toml())


def test_a_long_dotted_key_cannot_use_up_memory():
    tracemalloc.start()
    try:
        with pytest.raises(UserError):
            parse("a." * 3000 + "a = 1")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_damaged_file_is_refused_or_can_be_passed_on():
    for data in mutations(TEXT.encode(), 1000):
        network = NETWORK
        with suppress(UserError):
            network = parse_network_file(data, "net.toml")
        assert network == NETWORK or parse(network.to_toml()) == network


@pytest.mark.parametrize("name", ["absent.toml", "."])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(UserError, match="Cannot read the network file"):
        read_network_file(tmp_path / name)
