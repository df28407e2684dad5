"""What the sidecar announces on its event stream."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from typing import Literal, NamedTuple

from ..contract.errors import ModelNotReady

MAX_LISTENERS = 4096
_MAX_BEHIND = 10_000
_QUIET_SECONDS = 1


class Event(NamedTuple):
    kind: Literal["revision", "report", "release"]
    data: Mapping[str, object]


class Events:
    def __init__(self) -> None:
        self._queues: set[asyncio.Queue[Event | None]] = set()

    def publish(self, event: Event) -> None:
        for queue in list(self._queues):
            if queue.qsize() < _MAX_BEHIND:
                queue.put_nowait(event)
            else:  # Its listener will connect again, and ask for the state of things.
                self._queues.remove(queue)

    async def listen(self) -> AsyncGenerator[Event | None, None]:
        """Gives None at once and then in each quiet second: only a write shows who has left."""
        if len(self._queues) >= MAX_LISTENERS:
            raise ModelNotReady(f"{MAX_LISTENERS:,} streams are open, the limit: close one first")
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._queues.add(queue)
        try:
            yield None
            while queue in self._queues:
                try:
                    async with asyncio.timeout(_QUIET_SECONDS):
                        event = await queue.get()
                except TimeoutError:
                    event = None
                yield event
        finally:
            self._queues.discard(queue)

    def close(self) -> None:
        while self._queues:
            self._queues.pop().put_nowait(None)
