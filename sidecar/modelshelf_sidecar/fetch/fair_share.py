"""Divides the download threads between the fetches that are running."""

import asyncio
from collections.abc import Callable

from ..base import threads

RANGES_AT_ONCE = 32
SMALL_FILES_AT_ONCE = 160  # They wait for the store far longer than they take to copy.

_LEAST_SHARE = 4


class Capacity:
    """A number of reads at once, for all fetches together."""

    def __init__(self, reads: int) -> None:
        self.reads = reads
        self.sharers = 0


class FairShare:
    """One fetch's part of a capacity.

    It gets a few reads whatever the others hold, so a fetch that has stalled stops no other.
    """

    def __init__(self, capacity: Capacity) -> None:
        self.most = capacity.reads
        self._capacity = capacity
        self._running = 0
        self._next = asyncio.Lock()
        self._one_ended = asyncio.Event()

    async def run(self, read: Callable[[], None]) -> None:
        async with self._next:
            while self._running >= self._size():
                self._one_ended.clear()
                await self._one_ended.wait()
        self._capacity.sharers += not self._running
        self._running += 1
        try:
            await threads.DOWNLOAD.run(read)
        finally:
            self._running -= 1
            self._capacity.sharers -= not self._running
            self._one_ended.set()

    def _size(self) -> int:
        equal = self._capacity.reads // max(self._capacity.sharers, 1)
        return max(equal, _LEAST_SHARE)
