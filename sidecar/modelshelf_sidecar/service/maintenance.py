"""What the sidecar does unasked to keep its folder in order: tidying, and mending after a loss."""

import asyncio
from collections.abc import Callable, Iterable

from ..base.events import Event, Events
from ..base.logs import caused_by, log
from ..base.tasks import together
from ..cache.disk_cache import Cache
from ..cache.index import Inventory
from ..cache.leases import Leases, Pins
from ..catalog.catalog import Catalog
from ..contract.errors import ModelShelfError, UpstreamError
from ..store.folder import FolderTaken
from ..store.snapshots import lacks_files
from ..store.unfinished import Unfinished
from .models import Resolver

_TIDY_SECONDS = 1
_RESUME_TRIES, _RESUME_PAUSE_SECONDS = 20, 30


class Upkeep:
    def __init__(
        self,
        catalog: Catalog,
        inventory: Inventory,
        cache: Cache,
        resolver: Resolver,
        holds: Iterable[Leases | Pins],
        events: Events,
    ) -> None:
        self.taken = asyncio.Event()  # Another sidecar has the folder now, so this one must stop.
        self._catalog, self._inventory, self._cache = catalog, inventory, cache
        self._resolver, self._holds, self._events = resolver, holds, events

    async def resume(self, unfinished: Iterable[Unfinished]) -> None:
        with caused_by("a request from before the restart"):
            await together(map(self._resume, unfinished))

    async def keep_tidy(self, after_loss: Callable[[], None]) -> None:
        folder = self._cache.folder
        losses, complaint = folder.losses, ""
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            if not folder.is_whole():
                await asyncio.sleep(_TIDY_SECONDS)  # Whoever is deleting it would trip over us.
            try:
                folder.restore()
                if losses != (now := folder.losses):
                    await self._take_stock()
                    after_loss()
                    losses = now
                await self._cache.tidy()
            except FolderTaken as error:
                log.error("%s", error)
                self.taken.set()
                return
            except (OSError, ModelShelfError) as error:
                if complaint != (complaint := str(error)):
                    log.warning("cannot tidy the cache folder: %s", error)

    async def _take_stock(self) -> None:
        log.warning("the cache folder was deleted, wholly or in part, and is made anew")
        for holds in self._holds:
            holds.write_again()
        snapshots = list(self._inventory.snapshots.values())
        gone = (s for s in snapshots if s.folder and lacks_files(s.folder, ()))
        for snapshot in await asyncio.to_thread(lambda: list(gone)):
            self._inventory.condemn(snapshot)
        self._events.publish(Event("report", {}))

    async def _resume(self, fetch: Unfinished) -> None:
        if self._catalog.leads_to(fetch.record.name, fetch.record.source):
            for _ in range(_RESUME_TRIES):
                if fetch.id not in self._cache.unfinished or await self._gets_an_answer(fetch):
                    break
                await asyncio.sleep(_RESUME_PAUSE_SECONDS)
        async with self._cache.deleting:
            await self._cache.drop_unfinished([fetch.id])

    async def _gets_an_answer(self, fetch: Unfinished) -> bool:
        resolver, name, version = self._resolver, fetch.record.name, fetch.record.version
        try:
            with self._inventory.holding(resolver.serving(name, None)):  # which it may replace
                await resolver.run(fetch.id, lambda: resolver.resolve(name, version))
        except ModelShelfError as error:
            return not isinstance(error, UpstreamError)
        return True
