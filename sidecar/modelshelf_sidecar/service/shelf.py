"""What the sidecar does, apart from HTTP: start, load, evict, refresh, verify, pin and stop."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal

from ..base.counters import Timing
from ..base.events import Events
from ..base.logs import caused_by, log
from ..base.tasks import Flights, for_each
from ..cache.disk_cache import Cache
from ..cache.index import Inventory
from ..cache.leases import Leases, Pin, Pins
from ..cache.reservation import Room
from ..catalog.catalog import Catalog
from ..contract.errors import ModelNotFound, ModelNotReady, ModelShelfError, UpstreamError
from ..contract.sizes import Size
from ..contract.wire import Loaded, Refreshed, TimedLease, Verified
from ..fetch.blobs import Blobs
from ..fetch.pipeline import Fetcher
from ..fetch.verify.background import Audit
from ..store.folder import CacheFolder
from ..store.recovery import recover
from ..store.snapshot import Snapshot
from ..store.snapshots import LOCK
from .maintenance import Upkeep
from .models import Resolver
from .predictors import Predictors
from .updates.poller import Poller, Polling
from .updates.updater import Refresher
from .usage import Usage


@dataclass(frozen=True)
class Patience:
    fresh_seconds: float = 0.25  # how long an answer is left alone, for its caller to lock it
    queue_seconds: float = 30.0  # how long a newcomer waits for room


class Shelf:
    def __init__(
        self, folder: CacheFolder, catalog: Catalog, patience: Patience, polling: Polling
    ) -> None:
        self.folder, self._blobs = folder, Blobs(folder.blobs)
        self.catalog = catalog
        self.inventory = Inventory()
        self.events = Events()
        self.cache = Cache(folder, self.inventory, self._blobs, patience.fresh_seconds)
        self.room = Room(self.cache, self.inventory, self.events, patience.queue_seconds)
        self.audit = Audit(
            folder, catalog, self.inventory, self.cache.ledger, self._blobs, self.events
        )
        self.fetcher = Fetcher(
            folder, self.inventory, self.cache, self.room, self._blobs, self.audit
        )
        self.resolver = Resolver(catalog, self.inventory, self.fetcher, self.events)
        self.refresher = Refresher(catalog, self.inventory, self.resolver)
        self.poller = Poller(catalog, self.refresher, polling)
        self.inventory.on_named = self.poller.watch
        self.usage = Usage(self.inventory, self.cache, self.poller)
        self.predictors = Predictors(self.inventory, self.resolver, self.usage, self.events)
        self.leases = Leases(folder, self.inventory, self.cache, self.room)
        self.pins = Pins(folder, self.inventory, self.cache, self.room)
        holds = self.leases, self.pins
        self.upkeep = Upkeep(catalog, self.inventory, self.cache, self.resolver, holds, self.events)
        self.hits = self.misses = 0
        self.miss_time = Timing()
        self.failures: Counter[str] = Counter()  # of loads, by code
        self._chores: Flights[object, None] = Flights()

    async def start(self, budget: Size | None) -> None:
        """Takes up what the folder holds, without waiting for any source."""
        snapshots, unfinished = await asyncio.to_thread(recover, self.folder)
        for found in snapshots:
            snapshot = self.cache.readmit(found)
            if found.unread:
                self.audit.add(snapshot)
        for fetch in unfinished:
            self.cache.readmit_unfinished(fetch)
        self.leases.recover()
        names = [(found.record.name, found.record.source) for found in snapshots]
        for name, source in (*names, *self.pins.recover()):
            if self.catalog.leads_to(name, source):
                self.inventory.name(name, source)
        self.cache.set_budget(budget)
        await self.cache.tidy()
        self._chores.start(object(), lambda: self.upkeep.keep_tidy(self._fetch_lost_pins))
        self._chores.start(object(), lambda: self.upkeep.resume(unfinished))
        self._fetch_lost_pins()

    async def stop(self) -> None:
        self.leases.stop()
        self.events.close()
        await self._chores.cancel()
        await self.poller.stop()
        await self.refresher.stop()
        await self.resolver.stop()
        await self.fetcher.stop()
        await self.audit.stop()
        await self.cache.writeback.finish()

    async def load(
        self,
        name: str,
        version: int | None = None,
        lease_seconds: float | None = None,
        timeout: float | None = None,
    ) -> Loaded:
        at_hand = await self.resolver.at_hand(name, version)
        snapshot = at_hand or await self._wait_for(name, version, timeout)
        self.hits += at_hand is not None
        self.misses += at_hand is None
        self.cache.leave_alone(snapshot)
        self.usage.note(name, snapshot)
        return {
            "name": name,
            "version": snapshot.version,
            "revision": snapshot.revision,
            "path": snapshot.path,
            "bytes": snapshot.size,
            "local": snapshot.folder is None,
            "hit": at_hand is not None,
            "lock": f"{snapshot.folder}/{LOCK}" if snapshot.folder else None,
            "lease": await self.leases.grant(snapshot, lease_seconds) if lease_seconds else None,
        }

    async def hold(self, lock: str, seconds: float) -> TimedLease:
        snapshot = self.inventory.snapshots.get(PurePath(lock).parent.name)
        if not snapshot or lock != f"{snapshot.folder}/{LOCK}":
            raise ModelNotFound("no snapshot has that lock: load the model again")
        return await self.leases.grant(snapshot, seconds)

    async def evict(self, name: str, version: int | Literal["all"] | None = "all") -> list[int]:
        """As everywhere, None is the latest."""
        if (model := self.resolver.model(name)) is None:
            return []
        if version is None and model.latest:
            version = model.latest.version
        chosen = [snapshot for snapshot in model.snapshots if version in ("all", snapshot.version)]
        return sorted({snapshot.version for snapshot in await self.cache.evict(repr(name), chosen)})

    async def refresh(self, name: str, wait: bool) -> Refreshed:
        refreshed = await self.refresher.refresh(name)
        if wait:
            await self.resolver.run(object(), lambda: self.predictors.until_swapped(name))
        return refreshed

    async def verify(self, name: str | None) -> Verified:
        if name is None:
            models = list(self.inventory.by_source.values())
        elif (model := self.resolver.model(name)) and (model.snapshots or model.damage):
            models = [model]
        else:
            raise ModelNotFound(f"{name!r} is not on this machine: `modelshelf ls` shows what is")
        return await self.resolver.run(object(), lambda: self.audit.verify(models))

    async def pin(self, name: str) -> None:
        with caused_by("a pin"):
            snapshot = await self.resolver.present(name, None)
        with self.inventory.holding(snapshot):
            await self.pins.add(Pin(name, snapshot.source))

    async def preload(
        self, names: Iterable[str], on_outage: Callable[[], None] = lambda: None
    ) -> None:
        async def preload_one(name: str) -> None:
            try:
                await self.resolver.present(name, None)
            except ModelShelfError as error:
                log.info("going on without %r, which a preload or a pin names", name)
                if isinstance(error, UpstreamError):
                    self.refresher.awaited.add(name)
                    self.poller.watch(name)
                if error.code == UpstreamError.code:
                    on_outage()

        with caused_by("a preload"):
            await for_each(names, preload_one, at_once=8)

    def outdated(self) -> set[str]:
        """The models of which the sidecar or a predictor serves another revision than it should."""
        return self._served(self.resolver.checks.behind) | self.predictors.outdated()

    def refresh_blocked(self) -> set[str]:
        return self._served(self.resolver.checks.without_room) | self.predictors.without_room()

    def _served(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self.resolver.serving(name, None)}

    async def _wait_for(self, name: str, version: int | None, timeout: float | None) -> Snapshot:
        began = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                snapshot = await self.resolver.present(name, version)
        except ModelShelfError as error:
            self.failures[error.code] += 1
            raise
        except TimeoutError:
            self.failures[ModelNotReady.code] += 1
            raise ModelNotReady(
                f"{name!r} was not ready within {timeout:g} s; the fetch goes on, so ask again"
            ) from None
        self.miss_time.note(time.monotonic() - began)
        return snapshot

    def _fetch_lost_pins(self) -> None:
        lost = [name for name in self.inventory.pinned if not self.resolver.serving(name, None)]
        self._chores.start(object(), lambda: self.preload(lost))
