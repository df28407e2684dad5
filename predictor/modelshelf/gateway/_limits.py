"""Counts the requests under way, to refuse those past the limits and to wait for the rest."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from modelshelf_sidecar.contract.errors import ModelNotReady

log = logging.getLogger("modelshelf")

MAX_REQUESTS = 2048
MAX_REQUESTS_A_MODEL = 512  # so that a slow model leaves room for the others
MAX_BODY_BYTES = 64 << 20
MAX_BODIES_BYTES = 512 << 20

_QUIET_SECONDS = 0.25  # for a request whose connection was accepted just before the end


class Timeouts(NamedTuple):
    """In seconds."""

    body: float = 120  # for a request's body to arrive
    model: float = 60  # for a model to load and for a turn to call it; the load goes on after that
    # For a sidecar that is away. It is short, as requests that wait take the places of hits.
    sidecar: float = 10
    drain: float = 20  # for the requests under way at a stop, of the 30 that Kubernetes gives


class RequestLimiter:
    def __init__(self) -> None:
        self.is_draining = False
        self._by_name: Counter[str] = Counter()
        self._requests = self._bytes = 0
        self._is_idle = asyncio.Event()

    @contextmanager
    def counting_request(self, name: str) -> Iterator[None]:
        if self._requests >= MAX_REQUESTS:
            raise _overload(f"{MAX_REQUESTS:,} requests")
        if self._by_name[name] >= MAX_REQUESTS_A_MODEL:
            raise _overload(f"{MAX_REQUESTS_A_MODEL} requests for {name!r}")
        self._is_idle.clear()
        self._requests += 1
        self._by_name[name] += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._by_name[name] -= 1
            if not self._by_name[name]:
                del self._by_name[name]
            if not self._requests:
                self._is_idle.set()

    @contextmanager
    def counting_bytes(self, size: int) -> Iterator[None]:
        if self._bytes + size > MAX_BODIES_BYTES:
            raise _overload(f"bodies of {MAX_BODIES_BYTES >> 20} MiB")
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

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
