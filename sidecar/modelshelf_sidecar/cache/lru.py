"""The order in which snapshots are evicted. It knows nothing of sizes or holds."""

from collections import OrderedDict
from collections.abc import Iterator

from ..shared.order import move_after


class LeastRecentlyUsed:
    def __init__(self) -> None:
        # Not cachetools.LRUCache, which shows its order only by removing from it.
        self._order: OrderedDict[str, None] = OrderedDict()

    def use(self, key: str) -> None:
        self._order[key] = None
        self._order.move_to_end(key)

    def put_after(self, key: str, other: str) -> None:
        move_after(self._order, key, other)

    def forget(self, key: str) -> None:
        del self._order[key]

    def __iter__(self) -> Iterator[str]:
        """The first to go comes first."""
        return iter(self._order)
