"""Telling a client's automatic retry from a second, identical job.

The official client sends no idempotency key, only a count of its retries. Where that leaves a
doubt, the request is taken for a repeat, since that mistake costs nothing.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from node.api.errors import RefusalError
from node.api.openai.orders import Order
from node.api.openai.params import JobParams

RETRY_WINDOW_S = 3600  # The client waits ten minutes for a reply.
OVERTAKEN_WINDOW_S = 60
MAX_KEY_LENGTH = 255


@dataclass(frozen=True)
class Try:
    """One HTTP request, of the several that one call may make."""

    key: str | None
    count: int | None  # None from a client that does not count.
    began_at: float

    @classmethod
    def beginning(cls, headers: Mapping[str, str]) -> "Try":
        key, count = headers.get("idempotency-key"), headers.get("x-stainless-retry-count")
        if key and len(key) > MAX_KEY_LENGTH:
            raise RefusalError(f"The Idempotency-Key is over {MAX_KEY_LENGTH} characters.")
        if count is not None and not (count.isascii() and count.isdigit() and len(count) <= 9):
            raise RefusalError("The header x-stainless-retry-count should be a number.")
        return cls(key or None, None if count is None else int(count), time.time())


def repeated_order(orders: Iterable[Order], params: JobParams, this: Try) -> Order | None:
    """The order that an earlier try of the same call has made. `orders` are oldest first."""
    if this.key is not None:
        keyed = next((order for order in orders if order.idempotency_key == this.key), None)
        if keyed is not None and keyed.params != params:
            message = f"This Idempotency-Key was used for {keyed.id}, with other parameters."
            raise RefusalError(message, status=409, code="idempotency_key_reused")
        return keyed
    if this.count is None:
        return None
    window_s = RETRY_WINDOW_S if this.count else OVERTAKEN_WINDOW_S
    alike = [
        order
        for order in orders
        if order.tried_at > this.began_at - window_s
        and order.idempotency_key is None
        and order.params == params
    ]
    # A first try can lack its place only in an order that its own retry made, by overtaking it.
    awaiting = [order for order in alike if this.count not in order.tries]
    candidates = awaiting or (alike if this.count else [])
    return candidates[-1] if candidates else None
