"""The Predictor's interface for code that serves requests on an event loop.

The gateway and KServe's repository use only this. They see a model as a description and a way to
run jobs on it, never as an object, since the models may be in workers.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from modelshelf_sidecar.contract.errors import (
    BadRequest,
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    SidecarUnavailable,
)
from modelshelf_sidecar.contract.names import EVERY_VERSION, Version, parse_name, parse_version
from modelshelf_sidecar.contract.wire import Added, Refreshed

from .._protocols.signature import Call
from .._sidecar import calls
from .._sidecar.lease_tree import Key
from .._sidecar.transport import Transport
from .._threads.deadline import NO_DEADLINE, Deadline
from .._threads.future import Future
from .._threads.pool import ThreadPool
from ..runtimes._interface import WorkerTotals
from .cache import ON_EVENT_LOOP, MemoryCache
from .calling import Caller
from .config import Config
from .counters import LoadCounters
from .loaded import LoadedModel
from .manager import ModelManager

T = TypeVar("T")

# As many as the gateway takes requests, so that none queues behind another model's slow one.
_BLOCKING_CALLS_AT_ONCE = 2048


def parse_key(name: str, version: Version) -> Key:
    return parse_name(name), None if version == "latest" else parse_version(version)


class Totals(NamedTuple):
    loads: int
    failed_loads: int
    workers: WorkerTotals


class ModelHandle:
    """A model that stays loaded until the block of `ModelHost.hold` ends."""

    def __init__(
        self, loaded: LoadedModel, caller: Caller, deadline: Deadline, counters: LoadCounters
    ) -> None:
        self.description = loaded.description
        self._loaded, self._caller, self._deadline = loaded, caller, deadline
        self._counters = counters
        self.last_job: Future[Any] | None = None  # It may go on after its caller was cancelled.

    async def call(self, input: Any, call: Call) -> Any:
        future = self._caller.call(self._loaded, input, call, self._deadline)
        return await self._caller.result(self._loaded, future, self._deadline)

    async def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """Runs `job(model, *arguments)` where the model is. The sidecar counts its failures."""
        try:
            future = self.last_job = self._caller.run(self._loaded, job, arguments, self._deadline)
            answer: T = await self._caller.result(self._loaded, future, self._deadline)
        except (BadRequest, ModelNotReady):
            raise
        except ModelShelfError as error:
            self._counters.count_failures(error.code, 1)
            self._counters.count_change()
            raise
        return answer

    def object_if(self, kind: type[T]) -> T | None:
        """The model itself if it is of that class, for a framework that calls its own models."""
        model = self._loaded.model
        return model if isinstance(model, kind) else None


class ModelHost:
    def __init__(
        self,
        transport: Transport,
        cache: MemoryCache,
        manager: ModelManager,
        caller: Caller,
        config: Config,
    ) -> None:
        self._transport, self._cache, self._manager = transport, cache, manager
        self._caller, self._timing, self._runtime = caller, config.timing, config.runtime
        self._threads = ThreadPool("request", _BLOCKING_CALLS_AT_ONCE)
        self.traffic = manager.counters.traffic

    @asynccontextmanager
    async def hold(
        self,
        name: str,
        version: Version = "latest",
        timeout: float | None = None,
        sidecar_timeout: float | None = None,
    ) -> AsyncIterator[ModelHandle]:
        """Loads the model if need be. `timeout` limits the wait for it and for a turn to call it.

        A sidecar that is away is waited for as long, or for `sidecar_timeout` if that is given.
        """
        key, deadline = parse_key(name, version), Deadline(name, timeout)
        retry_until = (
            deadline.end if sidecar_timeout is None else time.monotonic() + sidecar_timeout
        )
        loaded = await self._manager.acquire_async(key, deadline, retry_until or 0)
        try:
            yield ModelHandle(loaded, self._caller, deadline, self._manager.counters)
        finally:
            self._cache.release(loaded, ON_EVENT_LOOP)

    def outage(self) -> str | None:
        """Why no model can be served, if that is so."""
        return self._runtime._outage()

    def totals(self) -> Totals:
        counters = self._manager.counters
        return Totals(counters.loads, counters.failed_loads, self._runtime._worker_totals())

    async def get_from_sidecar(self, target: str, seconds: float) -> calls.Response:
        return await self._ask(calls.get(target, seconds))

    def loaded(self) -> dict[str, list[int]]:
        """The versions in memory, by name."""
        versions: dict[str, set[int]] = {}
        for (name, _), loaded in self._cache.serving():
            versions.setdefault(name, set()).add(loaded.files.version)
        return {name: sorted(versions[name]) for name in sorted(versions)}

    def is_loaded(self, name: str, version: Version = None) -> bool:
        """Whether a call would be a hit."""
        return self._cache.serves((name, version))

    async def names(self) -> list[str]:
        """The names of all the models at the source."""
        models = await self._ask(calls.models(everything=True, brief=True))
        return [model["name"] for model in models]

    async def number_of(self, name: str, version: Version) -> int | None:
        """The version that a label names. Only a load can tell, so it loads the model."""
        if not isinstance(version, str):
            return version
        async with self.hold(name, version) as model:
            return model.description.version

    async def versions(self, name: str, wanted: int | None = None) -> list[int]:
        """Those that a request could ask for. It raises unless `wanted` is one, and loads nothing.

        A model that is loaded needs neither the sidecar nor its source to be served, so for it
        the versions in memory are the answer if no better one comes promptly.
        """
        import asyncio  # Imported late, as a program without a loop should not pay for it.

        here = self.loaded().get(name, [])
        if not here or wanted not in (None, *here):
            known = await self._known_versions(name, wanted)
            return sorted({*here, *known})
        try:
            async with asyncio.timeout(self._timing.versions):
                status = await self._ask(calls.model(name))
        except (TimeoutError, SidecarUnavailable, ModelNotFound):
            return here
        return sorted({*here, *status["versions"]})

    async def load(self, name: str) -> None:
        """Loads the model, or refreshes it if it is loaded already."""
        if name in self.loaded():
            await self.in_thread(partial(self.refresh, name))
        else:
            async with self.hold(name):
                pass

    def refresh(self, name: str) -> Refreshed:
        """Has the sidecar ask the source, and swaps in what has changed. It blocks."""
        self._manager.clear_failures(name)
        try:
            refreshed = self._transport.run(calls.refresh(name))
        except ModelNotFound:
            self._manager.update(name)  # which unloads it
            raise
        self._manager.update(name)
        return refreshed

    async def add(self, name: str, uri: str) -> Added:
        return await self._ask(calls.add(name, uri))

    async def remove(self, name: str) -> Added:
        return await self._ask(calls.remove(name))

    def unload(self, name: str) -> None:
        """Frees the model's memory, and leaves its files on disk. It blocks."""
        self._cache.evict(name, EVERY_VERSION, self._timing.room)

    async def unload_async(self, name: str) -> None:
        await self.in_thread(partial(self.unload, name))

    async def _known_versions(self, name: str, wanted: int | None) -> list[int]:
        status = await self._ask(calls.model(name))
        was_gone = calls.is_gone(status)
        if was_gone or wanted not in (None, *status["versions"]):  # It may be new at the source.
            status = await self._ask(calls.model(name, at_source=True))
        known = status["versions"]
        if was_gone and not known:
            raise ModelNotFound(f"{name!r} has been deleted at its source: publish it again")
        if wanted not in (None, *known):
            raise ModelNotFound(f"{name!r} has no version {wanted}: ask for one of {known[-10:]}")
        return known

    async def _ask(self, call: calls.Call[T]) -> T:
        return await self.in_thread(partial(self._transport.run, call))

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await NO_DEADLINE.wait_async(self._threads.submit(work))
