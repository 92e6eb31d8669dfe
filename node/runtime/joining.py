"""How a node finds its network, gets funds, and makes itself known on chain."""

import logging
import re
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

import trio
from msgspec.structs import replace

from bootstrap.network_file import NetworkFile, parse_network_file, read_network_file
from bootstrap.ports import is_free
from contracts.rpc import InsufficientFundsError
from node.chain.follower import ChainFollower
from node.chain.reconcile import retry_forever
from node.common.config import NodeConfig
from node.common.files import write_atomically
from node.net.host import open_network
from node.net.interface import Network, UnreachableError
from node.net.peer_id import peer_key_of
from node.store.database import Database
from node.store.home import Home
from protocol.codec import TaggedRecord
from protocol.errors import PeerError, UserError
from protocol.identity import Keys
from protocol.money import COIN, format_coins

NETWORK_SERVICE = "NetworkFile"
FAUCET_WEI = 1000 * COIN
MAX_KNOWN_PEERS = 64
SAVE_PEERS_EVERY_S = 10
_BOOTSTRAP_TIMEOUT_S = 15
logger = logging.getLogger(__name__)


class ListenPort(TaggedRecord, frozen=True):
    """The port that this home last listened on for peers."""

    TAG = "Listening"

    port: int


class KnownPeers(TaggedRecord, frozen=True):
    """The addresses of peers that this home has been connected to."""

    TAG = "Acquaintances"

    multiaddrs: tuple[str, ...]


def listen_addresses(config: NodeConfig, database: Database) -> list[str]:
    """Choose where to listen: last time's port if it is free, as peers will look there."""
    if config.listen:
        return list(config.listen)
    last = database.get(ListenPort, "")
    return [f"/ip4/127.0.0.1/tcp/{last.port if last and is_free(last.port) else 0}"]


def remember_port(network: Network, database: Database) -> None:
    if match := re.search(r"/tcp/([0-9]+)/", " ".join(network.addresses())):
        database.put("", ListenPort(int(match[1])))


async def find_network(config: NodeConfig, home: Home, network: Network) -> NetworkFile:
    """Get the network file from --join, from a bootstrap peer, or else from the home."""
    remembered = read_network_file(home.network_file) if home.network_file.exists() else None
    if config.network_file is not None:
        found = read_network_file(config.network_file)
    elif config.bootstrap:
        found = await _ask_bootstrap(network, list(config.bootstrap), remembered)
    elif remembered is not None:
        found = remembered
    else:
        raise UserError(
            "This home has not joined a network. Pass --bootstrap MULTIADDR or "
            "--join NETWORK_FILE; `peertune devnet` prints both."
        )
    if remembered is not None and (old := found.before_upgrade()) and old.id == remembered.id:
        raise UserError(
            "This network has moved to version 2 of the market. Take the home along, with "
            f"`peertune upgrade --home {home.path}` and this --join or --bootstrap."
        )
    if remembered is not None and remembered.id != found.id:
        raise UserError(f"{home.path} belongs to another network. Pass a new --home for this one.")
    addresses = tuple(dict.fromkeys(config.bootstrap + found.bootstrap))[:32]
    return replace(found, bootstrap=addresses)


def remember_network(home: Home, found: NetworkFile, network: Network) -> None:
    """Save the network file and serve it, so that this node can be a bootstrap peer too."""
    text = found.to_toml().encode()
    write_atomically(home.network_file, text)

    async def serve(_caller: bytes, _request: bytes) -> bytes:
        url = urlsplit(found.rpc)
        if url.username or url.query or url.path.strip("/"):
            raise PeerError("its chain endpoint may hold a secret. Use --join NETWORK_FILE.")
        return text

    network.serve(NETWORK_SERVICE, serve)


async def offered_network(address: str) -> NetworkFile:
    """Ask a peer for its network file, under a key that is used for nothing else."""
    async with open_network(secrets.token_bytes(32), ["/ip4/127.0.0.1/tcp/0"]) as network:
        with suppress(UserError):  # Raised here, it would come out inside a group.
            return await _ask_bootstrap(network, [address], None)
    raise UserError(f"Could not get the network file from {address}. Give it with --join.")


async def _ask_bootstrap(
    network: Network, addresses: list[str], remembered: NetworkFile | None
) -> NetworkFile:
    problem = "no answer"
    with trio.move_on_after(_BOOTSTRAP_TIMEOUT_S):
        while True:
            try:
                peer = (await network.join(addresses) or [b""])[0]
                if not peer:
                    raise UserError("--bootstrap names this node itself. Name another peer.")
                data = await network.request(peer, NETWORK_SERVICE, b"")
            except PeerError as error:
                problem = str(error)
                await trio.sleep(1)
            else:
                offered = parse_network_file(data, "What the bootstrap peer sent")
                # An operator's own endpoint and tariff are not a peer's to change.
                return remembered if remembered and remembered.id == offered.id else offered
    if remembered is not None:
        return remembered
    raise UserError(f"Could not join through {', '.join(addresses)}: {problem}")


async def dial_first_peers(network: Network, found: NetworkFile, keys: Keys) -> None:
    """Dial the bootstrap peers until one answers: on a new network, they may be starting too."""
    others = [address for address in found.bootstrap if peer_key_of(address) != keys.peer_key]
    while True:
        try:
            await network.join(others)
        except UnreachableError:
            await trio.sleep(1)
        else:
            return


async def save_known_peers(network: Network, database: Database, has_peer: trio.Event) -> None:
    """Dial the last run's peers, so that a restart needs no bootstrap peer, and note this run's."""
    known = database.get(KnownPeers, "") or KnownPeers(())
    with suppress(UnreachableError, UserError):
        if await network.join(list(known.multiaddrs)):
            has_peer.set()

    async def save() -> None:
        nonlocal known
        # Those of before fill what room is left, or a spell offline would erase them all.
        fresh = network.peer_addresses()
        current = {peer_key_of(address) for address in fresh}
        old = (address for address in known.multiaddrs if peer_key_of(address) not in current)
        latest = KnownPeers((*sorted(fresh), *old)[:MAX_KNOWN_PEERS])
        if latest != known:
            database.put("", latest)
            known = latest

    while True:
        await retry_forever(save)
        await trio.sleep(SAVE_PEERS_EVERY_S)


async def fund_and_register(chain: ChainFollower, found: NetworkFile, keys: Keys) -> None:
    if await chain.balance_wei() == 0 and found.faucet:
        try:
            await chain.take_from_faucet(FAUCET_WEI)
            logger.info("Took %s from the network's faucet.", format_coins(FAUCET_WEI))
        except InsufficientFundsError:
            logger.warning("The network's faucet has run dry.")
    if await chain.balance_wei() == 0:
        logger.info("This node has no funds. Waiting for some at %s.", keys.address)
        while await chain.balance_wei() == 0:
            await chain.changed()
    if keys.address not in chain.state.identities:
        await chain.send(chain.contracts.register(keys.identity(found.id)))
