"""Deploying the contracts to a chain."""

from dataclasses import dataclass

import rlp
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak

from contracts.binding import deployment_data
from contracts.rpc import ChainError
from contracts.sender import Sender
from protocol.rules import Rules
from protocol.v2.rules import RulesV2

_NOBODY = "0x" + "00" * 20


@dataclass(frozen=True)
class Deployment:
    """The market contract's address, and the block in which the deployment began."""

    market: str
    block: int
    block_hash: bytes


def deploy(sender: Sender, rules: Rules, confirmations: int = 0) -> Deployment:
    """Deploy the Registry, the Court and the Market.

    They name each other by addresses worked out in advance, so none needs an owner.
    """
    registry, court, market = _next_addresses(sender, 3)
    contracts = {
        registry: deployment_data("Registry", rules, court, market),
        court: deployment_data("Court", rules, registry, market),
        market: deployment_data("Market", rules, registry, court),
    }
    return _create(sender, contracts, market, confirmations)


def deploy_v2(
    sender: Sender, rules: RulesV2, confirmations: int = 0, old_registry: str = _NOBODY
) -> Deployment:
    """Deploy version 2. Trainers that paid `old_registry` its entry fee do not pay again."""
    registry, jury, court, market = _next_addresses(sender, 4)
    contracts = {
        registry: deployment_data("v2/Registry", rules, market, court, jury, old_registry),
        jury: deployment_data("v2/Jury", rules, registry, market, court),
        court: deployment_data("v2/Court", rules, registry, market, jury),
        market: deployment_data("v2/Market", rules, registry, court),
    }
    return _create(sender, contracts, market, confirmations)


def _next_addresses(sender: Sender, count: int) -> list[str]:
    nonce = sender.next_nonce()
    return [contract_address(sender.address, nonce + n) for n in range(count)]


def _create(
    sender: Sender, contracts: dict[str, bytes], market: str, confirmations: int
) -> Deployment:
    first, *others = contracts.values()
    # Its block's hash names the network, so no reorg may replace that block.
    receipts = [sender.send(None, first, confirmations=confirmations)]
    receipts += [sender.send(None, data) for data in others]
    if [receipt["contractAddress"] for receipt in receipts] != list(contracts):
        raise ChainError("Something else used the deploying key meanwhile. Deploy again.")
    return Deployment(market, receipts[0]["blockNumber"], bytes(receipts[0]["blockHash"]))


def contract_address(deployer: str, nonce: int) -> str:
    return to_checksum_address(keccak(rlp.encode([bytes.fromhex(deployer[2:]), nonce]))[12:])
