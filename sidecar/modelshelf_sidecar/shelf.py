"""What the sidecar does, apart from HTTP: start, load, evict, pin and stop."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Literal

from .blobs import Blobs
from .cache import Cache, Patience
from .catalog import Catalog
from .contract.errors import ModelNotReady, ModelShelfError
from .contract.sizes import Size
from .contract.wire import Loaded
from .fetch import Fetcher
from .holds import Leases, Pins
from .inventory import Inventory
from .resolver import Resolver
from .snapshot import Snapshot
from .store.folder import CacheFolder
from .store.recovery import recover
from .store.snapshots import LOCK
from .tasks import cancel, for_each

log = logging.getLogger(__name__)

_TIDY_SECONDS = 1


class Shelf:
    def __init__(self, folder: CacheFolder, catalog: Catalog, patience: Patience) -> None:
        self._folder, self._blobs = folder, Blobs(folder.blobs)
        self.catalog = catalog
        self.inventory = Inventory()
        self.cache = Cache(folder, self.inventory, self._blobs, patience)
        self.fetcher = Fetcher(folder, self.inventory, self.cache, self._blobs)
        self.resolver = Resolver(catalog, self.inventory, self.fetcher)
        self.leases = Leases(folder, self.inventory, self.cache)
        self.pins = Pins(folder, self.inventory, self.cache)
        self.hits = self.misses = 0
        self._chores: list[asyncio.Task[None]] = []

    async def start(self, budget: Size | None) -> None:
        """Takes up what the folder holds, without waiting for any source."""
        for found in await asyncio.to_thread(recover, self._folder):
            record, snapshot = found.record, found.record.snapshot(found.folder)
            self.cache.ledger.claim(snapshot.id, record.costs(snapshot.id, self.cache.blocks))
            self._blobs.recovered(file.blob for file in record.files if file.blob)
            self.cache.admit(snapshot, found.marks)
            if self.catalog.leads_to(record.name, record.source):
                self.inventory.name(record.name, record.source)
        self.leases.recover()
        self.pins.recover()
        # Asking also ties each pinned name to its snapshot, which must precede any eviction.
        lost = [name for name in self.inventory.pinned if not self.resolver.serving(name, None)]
        self.cache.set_budget(budget)
        await self.cache.tidy()
        self._chores += map(asyncio.create_task, (self._keep_tidy(), self.preload(lost)))

    async def stop(self) -> None:
        self.leases.stop()
        await cancel(self._chores)
        await self.resolver.stop()
        await self.fetcher.stop()
        await self.cache.writeback.finish()

    async def load(
        self,
        name: str,
        version: int | None = None,
        lease_seconds: float | None = None,
        timeout: float | None = None,
    ) -> Loaded:
        at_hand = self.resolver.serving(name, version)
        snapshot = at_hand or await self._wait_for(name, version, timeout)
        self.hits += at_hand is not None
        self.misses += at_hand is None
        self.cache.use(snapshot)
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

    async def evict(self, name: str, version: int | Literal["all"] | None = "all") -> list[int]:
        """As everywhere, None is the latest."""
        if (model := self.resolver.model(name)) is None:
            return []
        if version is None and model.latest:
            version = model.latest.version
        chosen = [snapshot for snapshot in model.snapshots if version in ("all", snapshot.version)]
        return sorted({snapshot.version for snapshot in await self.cache.evict(repr(name), chosen)})

    async def pin(self, name: str) -> None:
        with self.inventory.holding(await self.resolver.present(name, None)):
            await self.pins.add(name)

    async def preload(self, names: Iterable[str]) -> None:
        async def preload_one(name: str) -> None:
            try:
                await self.resolver.present(name, None)
            except ModelShelfError as error:
                log.warning("going on without %r: %s", name, error)

        await for_each(names, preload_one, at_once=8)

    async def _wait_for(self, name: str, version: int | None, timeout: float | None) -> Snapshot:
        try:
            async with asyncio.timeout(timeout):
                return await self.resolver.present(name, version)
        except TimeoutError:
            raise ModelNotReady(
                f"{name!r} was not ready within {timeout:g} s; the fetch goes on, so ask again"
            ) from None

    async def _keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            try:
                await self.cache.tidy()
            except OSError as error:
                log.warning("cannot tidy the cache folder: %s", error)
