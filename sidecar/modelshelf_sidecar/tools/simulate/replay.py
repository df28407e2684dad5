"""Replays requests through the cache's own ledger and policy. A model costs exactly its bytes."""

import re
from collections.abc import Sequence
from functools import cache
from typing import TypedDict

from ...cache.ledger import Ledger
from ...cache.lru import LeastRecentlyUsed
from ...contract.digest import digest
from .trace import Request

_CURVE_POINTS = 12


class Replayed(TypedDict):
    """`too_large` counts the misses of models that the budget cannot hold, which fetch nothing."""

    disk_budget: int
    replicas: int
    requests: int
    hits: int
    misses: int
    too_large: int
    bytes_fetched: int


class _Replica:
    def __init__(self, budget: int) -> None:
        self._ledger, self._order = Ledger(budget), LeastRecentlyUsed()

    def hit(self, model: str, size: int) -> bool:
        if hit := self._ledger.costs_of(model).get(model) == size:
            self._order.use(model)
        return hit

    def fetch(self, model: str, size: int) -> None:
        if self._ledger.costs_of(model):  # With another size it is a new revision.
            self._evict(model)
        short = self._ledger.shortfall(costs := {model: size})
        for victim in self._ledger.victims(short, self._order) or ():
            self._evict(victim)
        self._ledger.claim(model, costs)
        self._order.use(model)

    def _evict(self, model: str) -> None:
        self._ledger.release(model)
        self._order.forget(model)


def replay(requests: Sequence[Request], budget: int, replicas: int) -> Replayed:
    """`budget` is each replica's."""
    fleet = [_Replica(budget) for _ in range(replicas)]

    @cache
    def replica_for(model: str) -> _Replica:
        name = re.sub(r":\d+$", "", model)  # All of a model's versions go the same way.
        return fleet[int(digest(name), 16) % replicas]

    misses = too_large = fetched = 0
    for model, size in requests:
        if size and not (replica := replica_for(model)).hit(model, size):  # 0 is a local model
            misses += 1
            if size > budget:
                too_large += 1
            else:
                replica.fetch(model, size)
                fetched += size
    return {
        "disk_budget": budget,
        "replicas": replicas,
        "requests": len(requests),
        "hits": len(requests) - misses,
        "misses": misses,
        "too_large": too_large,
        "bytes_fetched": fetched,
    }


def budgets_for_curve(requests: Sequence[Request]) -> list[int]:
    """Round budgets in equal ratios, from one that holds the largest model to one for all."""
    sizes = dict(sorted(set(requests))).values()
    least, most = max(*sizes, 1), max(sum(sizes), 1)
    steps = (least * (most / least) ** (n / (_CURVE_POINTS - 1)) for n in range(_CURVE_POINTS))
    return sorted({_rounded_up(round(step)) for step in steps})


def _rounded_up(number: int) -> int:
    """To two digits."""
    unit: int = 10 ** max(len(str(number)) - 2, 0)
    return -(-number // unit) * unit
