"""Counts the requests under way and their bytes, to refuse those past the limits.

The more a model or a request holds, the more it must leave free, so none can shut the others out.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from modelshelf_sidecar.contract.errors import ModelNotReady
from modelshelf_sidecar.contract.sizes import format_size

from .._models.container import container_capacity
from .._threads.future import Future

log = logging.getLogger("modelshelf")

MAX_REQUESTS = 2048
MAX_REQUESTS_A_MODEL = 512
MAX_BODY_BYTES = 64 << 20
# What all requests may hold together is an eighth of the container's memory, within these.
MIN_HELD_BYTES, MAX_HELD_BYTES = 128 << 20, 512 << 20

_ALWAYS_BYTES = 16 << 10  # A request may hold this much, whatever the others do.
_QUIET_SECONDS = 0.25  # for a request whose connection was accepted just before the end


class Timeouts(NamedTuple):
    """In seconds."""

    body: float = 120  # for a request's body to arrive, and for an answer to be read
    silence: float = 30  # for a first request, and for the next piece of a body or an answer
    keep_alive: float = 75  # between two requests; longer than the 60 of most load balancers
    model: float = 60  # for a model to load and for a turn to call it; the load goes on after that
    # For a sidecar that is away. It is short, as requests that wait take the places of hits.
    sidecar: float = 10
    drain: float = 20  # for the requests under way at a stop, of the 30 that Kubernetes gives


@dataclass(slots=True)
class Held:
    """The bytes of one request. Only the limiter changes it."""

    bytes: int = 0


class RequestLimiter:
    def __init__(self) -> None:
        self.is_draining = False
        self._max_bytes = min(max(container_capacity().bytes // 8, MIN_HELD_BYTES), MAX_HELD_BYTES)
        self._reserve = self._max_bytes // 8
        self.max_bytes_a_request = self._max_bytes - self._reserve
        self._by_name: Counter[str] = Counter()
        self._requests = self._places = self._bytes = 0
        self._is_idle = asyncio.Event()

    @contextmanager
    def counting_request(self) -> Iterator[Held]:
        """From its head to the last byte of its answer."""
        self._is_idle.clear()
        self._requests += 1
        try:
            yield (held := Held())
        finally:
            self._bytes -= held.bytes
            self._requests -= 1
            if not self._requests:
                self._is_idle.set()

    def hold(self, held: Held, size: int) -> None:
        """Says how many bytes the request now holds in all."""
        others = self._bytes - held.bytes
        is_full = others + size + min(size, self._reserve) > self._max_bytes
        if is_full and size > max(held.bytes, _ALWAYS_BYTES):
            raise _overload(f"bodies and answers of {format_size(self._max_bytes)}")
        self._bytes, held.bytes = others + size, size

    def hold_until(self, held: Held, call: Future[Any]) -> None:
        """The request's bytes outlast it, in a call that goes on."""
        loop, kept = asyncio.get_running_loop(), Held(held.bytes)
        held.bytes = 0

        def release() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self.hold, kept, 0)

        call.when_done(release)

    @contextmanager
    def counting_place(self, name: str) -> Iterator[None]:
        """While a whole request waits for its model."""
        if (own := self._by_name[name]) >= min(MAX_REQUESTS_A_MODEL, MAX_REQUESTS - self._places):
            raise _overload(f"{self._places:,} requests, {own} of them for {name!r},")
        self._places += 1
        self._by_name[name] += 1
        try:
            yield
        finally:
            self._places -= 1
            self._by_name[name] -= 1
            if not self._by_name[name]:
                del self._by_name[name]

    async def drain(self, seconds: float, hurry: asyncio.Event) -> None:
        """Waits for the requests under way, until the time has passed or `hurry` is set."""
        self.is_draining = True
        await asyncio.sleep(_QUIET_SECONDS)
        if self._requests:
            log.info("waiting for %d requests; another signal ends that", self._requests)
            ends = [asyncio.create_task(event.wait()) for event in (self._is_idle, hurry)]
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for end in ends:
                end.cancel()
        if self._requests:
            log.warning("giving up on %d requests", self._requests)


def _overload(limit: str) -> ModelNotReady:
    return ModelNotReady(f"{limit} are under way, which is the limit: try again, or add a replica")
