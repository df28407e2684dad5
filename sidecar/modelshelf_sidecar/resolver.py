"""Decides which snapshot answers for a name: asks the catalog, fetches, and then swaps."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from cachetools import LRUCache, TTLCache

from .catalog import Catalog, Resolution
from .contract.errors import (
    BadRequest,
    CacheFull,
    InvalidModel,
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    ModelTooLarge,
    UpstreamError,
)
from .contract.wire import Problem, Refreshed, problem
from .events import Event, Events
from .fetch import Fetcher
from .inventory import Inventory, Model
from .repository import RootMissing
from .snapshot import Snapshot
from .sources.base import Changed
from .sources.retry import pauses
from .store.folder import explained_disk_errors
from .tasks import Flights, for_each

log = logging.getLogger(__name__)

T = TypeVar("T")

NOT_FOUND_SECONDS = 5
_REMEMBERED_NAMES = 100_000


@dataclass(frozen=True)
class Check:
    """How the last question to a model's source went."""

    at: float
    versions: list[int]
    error: Problem | None


class Resolver:
    def __init__(
        self, catalog: Catalog, inventory: Inventory, fetcher: Fetcher, events: Events
    ) -> None:
        self.checks: LRUCache[str, Check] = LRUCache(_REMEMBERED_NAMES)
        self.refresh_blocked: set[Model] = set()
        self._catalog, self._inventory, self._fetcher = catalog, inventory, fetcher
        self._events = events
        self._not_found: TTLCache[tuple[str, int | None], str] = TTLCache(
            _REMEMBERED_NAMES, NOT_FOUND_SECONDS
        )
        self._flights: Flights[object, Any] = Flights()
        self._stopping = False

    def model(self, name: str) -> Model | None:
        if model := self._inventory.by_name.get(name):
            return model
        source = self._catalog.source_of(name)
        if source and source.key in self._inventory.by_source:
            return self._inventory.name(name, source.key)
        return None

    def serving(self, name: str, version: int | None) -> Snapshot | None:
        """The answer, if it takes no waiting."""
        model = self.model(name)
        return model.serving(version) if model else None

    async def at_hand(self, name: str, version: int | None) -> Snapshot | None:
        """`serving`, unless its path has been deleted behind our back."""
        if snapshot := self.serving(name, version):
            if snapshot.folder:
                there = os.path.exists(snapshot.path)
            else:  # In a thread, since a local model may be on a network mount that hangs.
                there = await self._catalog.exists_locally(snapshot.path)
            if not there:
                self._inventory.condemn(snapshot)
        return self.serving(name, version)

    async def present(self, name: str, version: int | None) -> Snapshot:
        # A loop, since what was fetched can be evicted before this caller's turn comes.
        while (snapshot := self.serving(name, version)) is None:
            if remembered := self._not_found.get((name, version)):
                raise ModelNotFound(remembered)
            await self._run((name, version), lambda: self._resolve(name, version))
        return snapshot

    async def refresh(self, name: str) -> Refreshed:
        # Under a key of its own: a question that is already on its way may predate the change.
        return await self._run(object(), lambda: self._refresh(name))

    async def stop(self) -> None:
        self._stopping = True
        await self._flights.cancel()

    async def _run(self, key: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if not self._stopping:
            task: asyncio.Task[T] = self._flights.start(key, work)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise ModelNotReady("the sidecar is stopping: ask again when it is back")

    async def _refresh(self, name: str) -> Refreshed:
        before = self.serving(name, None)
        self._fetcher.forgive()
        try:
            latest = await self._resolve(name, None)
        except ModelNotFound as error:
            if not (model := self.model(name)) or not model.current:
                raise
            if isinstance(error, RootMissing):
                raise UpstreamError(f"{error}. What is cached goes on serving") from None
            for snapshot in list(model.current.values()):
                self._withdraw(name, snapshot)
            raise

        async def recheck(snapshot: Snapshot) -> None:
            if not self._inventory.has(snapshot):
                return
            with suppress(InvalidModel, CacheFull, ModelTooLarge):  # Then the old one serves on.
                try:
                    await self._fetch_and_swap(name, snapshot.version)
                except ModelNotFound as error:
                    if not isinstance(error, RootMissing) and self._inventory.has(snapshot):
                        self._withdraw(name, snapshot)

        cached = self._inventory.by_source[latest.source].current.values()
        with self._inventory.holding(latest):
            await for_each((s for s in cached if s is not latest), recheck, at_once=8)
        return {
            "changed": before is None or before.revision != latest.revision,
            "version": latest.version,
            "revision": latest.revision,
        }

    async def _resolve(self, name: str, version: int | None) -> Snapshot:
        """Asks the source, and notes how that went."""
        try:
            with explained_disk_errors():
                snapshot, found = await self._fetch_and_swap(name, version)
        except ModelShelfError as error:
            self._note_failure(name, version, error)
            raise
        passed_over = problem(found.passed_over) if found.passed_over else None
        self.checks[name] = Check(time.time(), found.versions, passed_over)
        for known in (None, *found.versions):
            self._not_found.pop((name, known), None)
        if version is None:
            self.refresh_blocked.discard(self._inventory.by_name[name])
        return snapshot

    async def _fetch_and_swap(self, name: str, version: int | None) -> tuple[Snapshot, Resolution]:
        waits = pauses()
        while True:
            asked_at = time.monotonic()
            found = await self._catalog.resolve(name, version)
            old = self.serving(name, version)
            try:
                snapshot = await self._fetcher.obtain(name, found.revision, replacing=old)
            except InvalidModel as flaw:
                self._catalog.reject(found.revision, flaw)  # A lower version may still do.
                continue
            except Changed:
                if (pause := next(waits, None)) is None:
                    raise
                await asyncio.sleep(pause)
                continue
            if self._inventory.has(snapshot):
                self._inventory.name(name, snapshot.source)
                self._inventory.adopt(snapshot, asked_at, as_latest=version is None)
                if old and (new := self.serving(name, version)) is not old:
                    self._announce(name, new)
                return snapshot, found

    def _withdraw(self, name: str, snapshot: Snapshot) -> None:
        self._inventory.withdraw(snapshot)
        self._announce(name, self.serving(name, None))

    def _announce(self, name: str, snapshot: Snapshot | None) -> None:
        version, revision = (snapshot.version, snapshot.revision) if snapshot else (None, None)
        self._events.publish(
            Event("revision", {"name": name, "version": version, "revision": revision})
        )

    def _note_failure(self, name: str, version: int | None, error: ModelShelfError) -> None:
        model = self.model(name)
        if isinstance(error, ModelNotFound):
            self._not_found[name, version] = str(error)
        slip = isinstance(error, ModelNotFound | BadRequest) and (not model or version is not None)
        if not slip or isinstance(error, RootMissing):
            log.warning("cannot serve %r: %s", name, error)
        if slip:
            return  # It says nothing about a model.
        earlier = self.checks.get(name)
        self.checks[name] = Check(time.time(), earlier.versions if earlier else [], problem(error))
        if model and model.serving(version) and isinstance(error, CacheFull | ModelTooLarge):
            self.refresh_blocked.add(model)
