"""Lists, a page at a time. Ids sort by age, so a cursor still works once its item is deleted."""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from starlette.datastructures import QueryParams

from node.api.errors import ApiError
from node.common.summaries import Json

MAX_PAGE = 10_000
T = TypeVar("T")


def new_sortable_id() -> str:
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"


def page(
    items: Mapping[str, T], show: Callable[[T], Json], query: QueryParams, prefix: str, limit: int
) -> Json:
    """Build the page that `query` asks for. Each id begins with `prefix`; `limit` is a default."""
    asked, order = query.get("limit", str(limit)), query.get("order", "desc")
    is_number = asked.isascii() and asked.isdigit() and len(asked) <= 9
    if not (is_number and 1 <= int(asked) <= MAX_PAGE):
        raise ApiError(f"limit should be a number from 1 to {MAX_PAGE:,}.", param="limit")
    if order not in ("asc", "desc"):
        raise ApiError('order should be "asc" or "desc".', param="order")
    ids = sorted(items, reverse=order == "desc")
    if after := query.get("after"):
        if not after.startswith(prefix):
            raise ApiError(f"after should be an id that begins with {prefix}.", param="after")
        ids = [each for each in ids if (each < after if order == "desc" else each > after)]
    shown = ids[: int(asked)]
    return {
        "object": "list",
        "data": [show(items[each]) for each in shown],
        "has_more": len(ids) > len(shown),
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
    }
