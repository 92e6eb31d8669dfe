"""Deploying the contracts to a chain."""

from dataclasses import dataclass

import rlp
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak

from contracts.binding import deployment_data
from contracts.rpc import ChainError
from contracts.sender import Sender
from protocol.rules import Rules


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
    nonce = sender.next_nonce()
    registry, court, market = (contract_address(sender.address, nonce + n) for n in range(3))
    receipts = [
        # Its block's hash names the network, so no reorg may replace that block.
        sender.send(
            None, deployment_data("Registry", rules, court, market), confirmations=confirmations
        ),
        sender.send(None, deployment_data("Court", rules, registry, market)),
        sender.send(None, deployment_data("Market", rules, registry, court)),
    ]
    if [receipt["contractAddress"] for receipt in receipts] != [registry, court, market]:
        raise ChainError("Something else used the deploying key meanwhile. Deploy again.")
    return Deployment(market, receipts[0]["blockNumber"], bytes(receipts[0]["blockHash"]))


def contract_address(deployer: str, nonce: int) -> str:
    return to_checksum_address(keccak(rlp.encode([bytes.fromhex(deployer[2:]), nonce]))[12:])
