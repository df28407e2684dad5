"""Shares the download threads between the fetches."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor

RANGES_AT_ONCE = 32
SMALL_FILES_AT_ONCE = 160  # They wait for the store far longer than they take to copy.

_LEAST_TURNS = 4


class Lane:
    """One fetch's turns at the threads.

    The fetches in a lane divide its turns between them, but each has a few turns whatever the
    others hold, so a stalled one stops nobody else.
    """

    def __init__(
        self,
        threads: Executor,
        sharers: set["Lane"],
        turns: int,
        few: Callable[[], bool] = lambda: False,
    ) -> None:
        self._threads, self._sharers, self.turns = threads, sharers, turns
        self._few = few
        self._running = 0
        self._next = asyncio.Lock()
        self._one_ended = asyncio.Event()

    async def run(self, work: Callable[[], None]) -> None:
        async with self._next:
            while self._running >= self._share():
                self._one_ended.clear()
                await self._one_ended.wait()
        self._running += 1
        self._sharers.add(self)
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._running -= 1
            if not self._running:
                self._sharers.remove(self)
            self._one_ended.set()

    def _share(self) -> int:
        share = 0 if self._few() else self.turns // max(len(self._sharers), 1)
        return max(share, _LEAST_TURNS)
