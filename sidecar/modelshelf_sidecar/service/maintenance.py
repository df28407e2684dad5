"""What the sidecar does unasked: it tidies, restores a deleted folder, and goes on with fetches."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from functools import partial

from ..base import threads
from ..base.events import Event, Events
from ..base.logs import caused_by, log
from ..base.tasks import Background, for_each
from ..cache.disk_cache import DiskCache
from ..cache.index import Index
from ..cache.leases import Leases
from ..cache.notes import NoteFiles, Pin
from ..catalog.catalog import Catalog
from ..contract.errors import ModelNotFound, ModelShelfError, UpstreamError
from ..shared.backoff import Backoff
from ..store.folder import FolderTaken
from ..store.snapshot import holding
from ..store.snapshots import lacks_files
from ..store.unfinished import Unfinished
from .added import AddedModels
from .model_table import ModelTable
from .models import Models

_REQUIRED_RETRY = Backoff(first=0.5, longest=10)
_RESUME_TRIES = 20
_SLOW_TICK = 30  # times the pause between two tidyings


class Maintenance:
    def __init__(
        self,
        models: Models,
        table: ModelTable,
        catalog: Catalog,
        index: Index,
        cache: DiskCache,
        leases: Leases,
        pin_files: NoteFiles[Pin],
        added: AddedModels,
        events: Events,
        background: Background,
        tidy_seconds: float,
    ) -> None:
        self.folder_taken = asyncio.Event()  # by another sidecar, so this one must stop
        self._models, self._table, self._catalog = models, table, catalog
        self._index, self._cache, self._leases, self._pin_files = index, cache, leases, pin_files
        self._events, self._background, self._seconds = events, background, tidy_seconds
        self._added, self._losses_mended = added, cache.folder.losses

    def start(self, unfinished: Iterable[Unfinished]) -> None:
        self._background.start("tidying the cache folder", self._keep_tidy)
        self._background.start("deleting leftovers", self._keep_retrying_leftovers)
        for fetch in unfinished:
            self._background.start("resuming a fetch", partial(self._resume, fetch))
        self._fetch_lost_pins()

    async def preload(
        self, names: Iterable[str], on_outage: Callable[[], None] = lambda: None
    ) -> None:
        async def preload_one(name: str) -> None:
            try:
                await self._models.get(name, None)
            except ModelShelfError as error:
                log.info("going on without %r, which a preload or a pin names", name)
                if isinstance(error, UpstreamError):
                    with self._table.using(name) as state:
                        state.awaits_preload = True
                        self._table.poll(state)
                if error.code == UpstreamError.code:
                    on_outage()

        with caused_by("a preload"):
            await for_each(names, preload_one, at_once=8)

    async def require(self, names: Collection[str], on_obstacle: Callable[[str], None]) -> None:
        """Returns once all are on disk or, with no names, once the repository has answered."""

        async def keep_trying(name: str) -> None:
            what, pause = f"the preload {name!r}" if name else "the listing of the models", None
            while True:
                try:
                    await (self._models.get(name, None) if name else self._catalog.names_in("", 1))
                    return
                except ModelShelfError as error:
                    if not name and isinstance(error, ModelNotFound):  # It may be filled later.
                        return
                    # A probe needs no token, so it names no address.
                    on_obstacle(f"{what} fails with {error.code}, and the log has the cause")
                    if pause is None:
                        log.warning("not ready, as %s fails: %s", what, error)
                await asyncio.sleep(pause := _REQUIRED_RETRY.after(pause))

        with caused_by("a preload"):
            await for_each(names or [""] * bool(self._catalog.repository), keep_trying, at_once=8)

    async def _keep_tidy(self) -> None:
        folder, complaint = self._cache.folder, ""
        while True:
            await asyncio.sleep(self._seconds)
            if not folder.is_whole():
                # An `rm -r` that is still running would fail on what we make.
                await asyncio.sleep(self._seconds)
            try:
                folder.restore()
                if self._losses_mended != (losses := folder.losses):
                    await self._mend_after_loss()
                    self._losses_mended = losses
                await self._cache.tidy()
            except FolderTaken as error:
                log.error("%s", error)
                self.folder_taken.set()
                return
            except (OSError, ModelShelfError) as error:
                if str(error) != complaint:  # Once, and not every second.
                    complaint = str(error)
                    log.warning("cannot tidy the cache folder: %s", error)

    async def _keep_retrying_leftovers(self) -> None:
        while True:
            await asyncio.sleep(_SLOW_TICK * self._seconds)
            await self._cache.retry_leftovers()

    async def _mend_after_loss(self) -> None:
        log.warning("the cache folder was deleted, wholly or in part, and is made anew")
        self._leases.write_again()
        self._pin_files.write_again(self._table.pins.values())
        self._added.write_again()
        snapshots = list(self._index.snapshots.values())
        gone = (s for s in snapshots if s.folder and lacks_files(s.folder, ()))
        for snapshot in await threads.CACHE_FOLDER.run(lambda: list(gone)):
            self._index.mark_damaged(snapshot)
        self._events.publish(Event("report", {}))
        self._fetch_lost_pins()

    def _fetch_lost_pins(self) -> None:
        lost = [name for name in self._table.pins if not self._table.serving(name, None)]
        self._background.start("fetching pinned models", partial(self.preload, lost))

    async def _resume(self, fetch: Unfinished) -> None:
        """Its blobs are kept through an outage of the store, but not for ever."""
        if self._catalog.leads_to(fetch.record.name, fetch.record.source):
            for _ in range(_RESUME_TRIES):
                if not self._cache.is_unfinished(fetch.id) or await self._gets_an_answer(fetch):
                    break
                await asyncio.sleep(_SLOW_TICK * self._seconds)
        await self._cache.drop_unfinished(fetch.id)

    async def _gets_an_answer(self, fetch: Unfinished) -> bool:
        name, cause = fetch.record.name, "a request from before the restart"
        try:
            with caused_by(cause), holding(self._table.serving(name, None)):  # which it may replace
                await self._models.resolve(name, fetch.record.version)
        except ModelShelfError as error:
            return not isinstance(error, UpstreamError)
        return True
