"""The sidecar apart from HTTP. It builds the parts, and has a method for each request."""

import asyncio
from functools import partial
from pathlib import PurePath

from ..base.counters import Counters
from ..base.events import Events
from ..base.logs import caused_by
from ..base.tasks import Background
from ..cache.disk_cache import DiskCache
from ..cache.index import Index
from ..cache.leases import Leases
from ..cache.notes import NoteFiles, Pin, Registration
from ..catalog.catalog import Catalog
from ..contract.errors import ModelNotFound, ModelNotReady, ModelShelfError
from ..contract.names import EVERY_VERSION, Version
from ..contract.sizes import Size
from ..contract.wire import Loaded, Refreshed, TimedLease, Verified
from ..fetch.fetcher import Fetcher
from ..fetch.verify.verifier import Verifier
from ..store.folder import CacheFolder
from ..store.snapshot import Snapshot, holding
from ..store.snapshots import LOCK
from .added import AddedModels, Allowance
from .lookups import Lookups
from .maintenance import Maintenance
from .model_table import ModelTable
from .models import Models
from .predictors.registry import Predictors
from .predictors.reports import Reports
from .predictors.swaps import SwapWaiter
from .predictors.unloading import UnloadRequests
from .schedule import PollSchedule
from .timing import Timing
from .trace_recorder import TraceRecorder
from .updates.poller import Poller, Polling
from .updates.sweeper import Sweeper
from .updates.updater import Updater


class Shelf:
    def __init__(
        self,
        folder: CacheFolder,
        catalog: Catalog,
        polling: Polling,
        timing: Timing,
        trace: TraceRecorder | None = None,
        always_verify_first: bool = False,
        allowance: Allowance = Allowance(),  # noqa: B008
    ) -> None:
        """Each part is given those that it calls, and so none can call one that is built later."""
        self.folder, self.catalog, self._trace = folder, catalog, trace
        clock = self._clock = timing.clock
        counters = self.counters = Counters()
        events = self.events = Events()
        self.background = Background(timing.failed_task)
        predictors = self.predictors = Predictors(events)

        index = self.index = Index()
        ask_predictors = partial(UnloadRequests, predictors, index, clock)
        cache = self.cache = DiskCache(folder, index, ask_predictors, counters, timing.cache, clock)
        self.leases, self._pin_files = Leases(cache, index), NoteFiles(cache, Pin)
        self._pinning = asyncio.Lock()

        verifier = Verifier(catalog, index, cache, events, timing.failed_verification)
        fetcher = Fetcher(index, cache, verifier, counters, clock)
        self._verifier, self._fetcher = verifier, fetcher

        self._schedule = PollSchedule(polling.interval, catalog.host_of)
        table = self.table = ModelTable(catalog, index, self._schedule, clock)
        lookups = self.lookups = Lookups(catalog, table, predictors, timing)
        models = self.models = Models(
            table, lookups, index, fetcher, verifier, events, timing, always_verify_first
        )
        self._updater = Updater(models, lookups, table, index, counters, clock)
        sweeper = Sweeper(catalog, table, self._updater, polling.interval, counters, clock)
        self.poller = Poller(
            self._schedule, table, self._updater, sweeper, polling, counters, clock
        )
        self.reports = Reports(predictors, table, self._record_use, counters)
        self._swap_waiter = SwapWaiter(predictors, self.reports, clock)
        registrations = NoteFiles(cache, Registration)
        self._added = AddedModels(allowance, catalog, table, models, registrations, folder.root)
        self.maintenance = Maintenance(
            models,
            table,
            catalog,
            index,
            cache,
            self.leases,
            self._pin_files,
            self._added,
            events,
            self.background,
            timing.tidy_seconds,
        )

    async def start(self, budget: Size | None) -> None:
        """Takes up what the folder holds, without waiting for any source."""
        recovered = await self.cache.recover()
        self._added.recover()
        for found in recovered.snapshots:
            self._link_if_still_named(found.record.name, found.record.source)
            if found.unverified:
                self._verifier.verify_later(self.index.snapshots[found.folder.name])
        self.leases.recover()
        for pin in self._pin_files.recover():
            self._link_if_still_named(pin.name, pin.source)
            with self.table.using(pin.name) as state:
                self.table.set_pin(state, pin)
        self.cache.set_budget(budget)
        await self.cache.tidy()

        self.background.start("verifying new snapshots", self._verifier.work_off_queue)
        if self._trace:
            self.background.start("writing the trace", self._trace.keep_writing)
        self.poller.start(self.background)
        self.maintenance.start(recovered.unfinished)

    async def stop(self) -> None:
        self.leases.stop()
        self.events.close()
        await self.background.stop()
        await self.poller.stop()
        await self._updater.stop()
        await self.models.stop()
        await self.lookups.stop()
        await self._fetcher.stop()
        await self.cache.stop()
        if self._trace:
            await self._trace.flush()

    async def load(
        self,
        name: str,
        version: Version = None,
        lease_seconds: float | None = None,
        timeout: float | None = None,
        is_use: bool = True,
    ) -> Loaded:
        if hit := await self.models.hit(name, version):
            self.counters.disk.hits += 1
        snapshot = hit or await self._miss(name, version, timeout)
        self.cache.protect_briefly(snapshot)
        if is_use:
            self._record_use(name, snapshot)
        loaded: Loaded = {
            "name": name,
            "version": snapshot.version,
            "revision": snapshot.revision,
            "path": snapshot.path,
            "bytes": snapshot.size,
            "local": snapshot.folder is None,
            "hit": hit is not None,
            "lock": f"{snapshot.folder}/{LOCK}" if snapshot.folder else None,
            "lease": await self.leases.grant(snapshot, lease_seconds) if lease_seconds else None,
        }
        if snapshot.folder is None and (source := self.catalog.source_of(name)):
            loaded["source"] = source.key
        return loaded

    async def lease(self, lock: str, seconds: float) -> TimedLease:
        snapshot = self.index.snapshots.get(PurePath(lock).parent.name)
        if not snapshot or lock != f"{snapshot.folder}/{LOCK}":
            raise ModelNotFound("no snapshot has that lock: load the model again")
        return await self.leases.grant(snapshot, seconds)

    async def evict(self, name: str, version: Version = EVERY_VERSION) -> list[int]:
        if (model := self.table.cached(name)) is None:
            return []
        if named := model.serving(version):
            version = named.version
        chosen = [s for s in model.snapshots if version in (EVERY_VERSION, s.version)]
        return sorted({snapshot.version for snapshot in await self.cache.evict(repr(name), chosen)})

    async def refresh(self, name: str, wait: bool = False) -> Refreshed:
        """It goes on if the caller hangs up, since aiohttp is not told to cancel handlers."""
        async with self.models.waiting():
            refreshed = await self._updater.refresh(name)
            if wait:
                await self._swap_waiter.until_swapped(name)
        return refreshed

    async def verify(self, name: str | None) -> Verified:
        if name is None:
            models = list(self.index.models.values())
        elif (model := self.table.cached(name)) and (model.snapshots or model.damage):
            models = [model]
        else:
            raise ModelNotFound(f"{name!r} is not on this machine: `modelshelf ls` shows what is")
        async with self.models.waiting():
            return await self._verifier.verify_all(models)

    async def pin(self, name: str) -> bool:
        """False if it was pinned already."""
        with caused_by("a pin"):
            snapshot = await self.models.get(name, None)
        with holding(snapshot), self.table.using(name) as state:
            async with self._pinning:
                if is_new := state.pin is None:
                    await self._pin_files.save(pin := Pin(name, snapshot.source))
                    self.table.set_pin(state, pin)
        return is_new

    async def unpin(self, name: str) -> bool:
        """False if it had no pin. It takes no lock, as a pin may be waiting for just this space."""
        with self.table.using(name) as state:
            if (pin := state.pin) is None:
                return False
            self._pin_files.delete(pin)
            self.table.set_pin(state, None)
        await self._pin_files.flush()
        return True

    async def add(self, name: str, uri: str) -> bool:
        """False if the name had that address already."""
        changed = await self._added.add(name, uri)
        if changed and (name in self.table.pins or self.predictors.have_loaded(name)):
            self.background.start("fetching a model", partial(self.maintenance.preload, [name]))
        return changed

    async def remove(self, name: str) -> bool:
        """False if no such model was added."""
        if changed := await self._added.remove(name):
            await self.unpin(name)
        return changed

    async def _miss(self, name: str, version: Version, timeout: float | None) -> Snapshot:
        began, failures = self._clock(), self.counters.disk.failures
        try:
            async with asyncio.timeout(timeout):
                snapshot = await self.models.get(name, version)
        except ModelShelfError as error:
            failures[error.code] += 1
            raise
        except TimeoutError:
            failures[ModelNotReady.code] += 1
            raise ModelNotReady(
                f"{name!r} was not ready within {timeout:g} s; the fetch goes on, so ask again"
            ) from None
        self.counters.count_miss(self._clock() - began)
        return snapshot

    def _record_use(self, name: str, snapshot: Snapshot) -> None:
        """For the order of evictions, the order of polls, and the trace."""
        self.cache.touch(snapshot)
        self._schedule.queue_of(name).record_use(name, self._clock())
        model = self.index.model_of(snapshot)
        if name not in model.names:  # Another name for the same source has brought it.
            self.table.link(name, model.source)
        if self._trace:
            version = None if model.latest is snapshot else snapshot.version
            self._trace.record(name, version, snapshot.size if snapshot.folder else 0)

    def _link_if_still_named(self, name: str, source: str) -> None:
        """The settings may have changed since the name led there."""
        if self.catalog.leads_to(name, source):
            self.table.link(name, source)
