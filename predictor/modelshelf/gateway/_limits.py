"""Counts the requests under way, to refuse those past the limits and to wait for the rest."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from modelshelf_sidecar.contract.errors import ModelNotReady

log = logging.getLogger("modelshelf")

MAX_REQUESTS = 2048
MAX_REQUESTS_A_MODEL = 512  # so that a slow model leaves room for the others
MAX_BODY_BYTES = 64 << 20
MAX_BODIES_BYTES = 512 << 20
DRAIN_SECONDS = 20  # Kubernetes gives 30 in all.

_QUIET_SECONDS = 0.25  # for a request whose connection was accepted just before the end


class Traffic:
    def __init__(self) -> None:
        self.is_draining = False
        self._by_name: Counter[str] = Counter()
        self._requests = self._bytes = 0

    @contextmanager
    def admitted(self, name: str) -> Iterator[None]:
        if self._requests >= MAX_REQUESTS:
            raise _overload(f"{MAX_REQUESTS:,} requests")
        if self._by_name[name] >= MAX_REQUESTS_A_MODEL:
            raise _overload(f"{MAX_REQUESTS_A_MODEL} requests for {name!r}")
        self._requests += 1
        self._by_name[name] += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._by_name[name] -= 1
            if not self._by_name[name]:
                del self._by_name[name]

    @contextmanager
    def carrying(self, size: int) -> Iterator[None]:
        if self._bytes + size > MAX_BODIES_BYTES:
            raise _overload(f"bodies of {MAX_BODIES_BYTES >> 20} MiB")
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

    async def drain(self, hurry: asyncio.Event) -> None:
        self.is_draining, deadline = True, time.monotonic() + DRAIN_SECONDS
        await asyncio.sleep(_QUIET_SECONDS)
        if self._requests:
            log.info("waiting for %d requests; another signal ends that", self._requests)
        while self._requests and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(0.02)
        if self._requests:
            log.warning("giving up on %d requests", self._requests)


def _overload(limit: str) -> ModelNotReady:
    return ModelNotReady(f"{limit} are under way, which is the limit: try again, or add a replica")
