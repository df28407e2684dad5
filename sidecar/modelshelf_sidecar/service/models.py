"""Decides which snapshot answers for a name: asks the catalog, fetches, and then swaps."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from cachetools import TTLCache

from ..base import logs
from ..base.events import Event, Events
from ..base.tasks import Flights
from ..cache.index import Inventory, Model
from ..catalog.catalog import Catalog, Outcome, Resolution
from ..catalog.revision import Revision
from ..contract.errors import (
    BadRequest,
    InvalidModel,
    ModelNotFound,
    ModelNotReady,
    ModelShelfError,
    UpstreamError,
)
from ..fetch.pipeline import Fetcher
from ..sources.base import Changed, RootMissing
from ..sources.retry import pauses
from ..store.snapshot import Snapshot
from ..store.volume import explained_disk_errors
from .model_state import REMEMBERED_NAMES, Checks

T = TypeVar("T")

NOT_FOUND_SECONDS = 5
MAX_WAITING = 10_000


class Resolver:
    def __init__(
        self, catalog: Catalog, inventory: Inventory, fetcher: Fetcher, events: Events
    ) -> None:
        self.checks = Checks(lambda name: self.serving(name, None) is not None)
        self._catalog, self._inventory, self._fetcher = catalog, inventory, fetcher
        self._events = events
        self._not_found: TTLCache[tuple[str, int | None], ModelNotFound] = TTLCache(
            REMEMBERED_NAMES, NOT_FOUND_SECONDS
        )
        self._flights: Flights[object, Any] = Flights()
        self._waiting = 0
        self._stopping = False

    def model(self, name: str) -> Model | None:
        if model := self._inventory.by_name.get(name):
            return model
        key = self._catalog.key_of(name)
        return self._inventory.name(name, key) if key and key in self._inventory.by_source else None

    def serving(self, name: str, version: int | None) -> Snapshot | None:
        """The answer, if it takes no waiting."""
        model = self.model(name)
        return model.serving(version) if model else None

    async def at_hand(self, name: str, version: int | None) -> Snapshot | None:
        """`serving`, unless its path has been deleted behind our back."""
        snapshot = self.serving(name, version)
        if not snapshot or (snapshot.folder and os.access(snapshot.path, os.F_OK)):
            return snapshot
        # In a thread, since a local model may be on a network mount that hangs.
        if snapshot.folder or not await self._catalog.exists_locally(snapshot.path):
            self._inventory.condemn(snapshot)
            self._events.publish(Event("report", {}))
        return self.serving(name, version)

    async def present(self, name: str, version: int | None) -> Snapshot:
        # A loop, since what was fetched can be evicted before this caller's turn comes.
        while (snapshot := self.serving(name, version)) is None:
            if remembered := self._not_found.get((name, version)):
                with self._outage_if_in_service(name):
                    raise type(remembered)(*remembered.args)
            await self.run((name, version), lambda: self.resolve(name, version))
        return snapshot

    async def run(self, key: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Callers with one key share the work, and it goes on when they leave."""
        if max(self._waiting, len(self._flights)) >= MAX_WAITING:
            raise ModelNotReady(
                f"{MAX_WAITING:,} requests are waiting already, which is the limit: ask again later"
            )
        if not self._stopping:
            task: asyncio.Task[T] = self._flights.start(key, work)
            self._waiting += 1
            try:
                await asyncio.wait([task])
            finally:
                self._waiting -= 1
            if not task.cancelled():
                return task.result()
        raise ModelNotReady("the sidecar is stopping: ask again when it is back")

    async def resolve(self, name: str, version: int | None) -> Snapshot:
        """Asks the source, takes what it has at once, and notes how that went."""
        try:
            with self._outage_if_in_service(name):
                snapshot, found = await self._first_sound_revision(name, version)
        except ModelShelfError as error:
            self.note_failure(name, version, error)
            raise
        self.note_answer(name, found)
        return snapshot

    async def survey(
        self, name: str, versions: Iterable[int | None], since: float | None = None
    ) -> dict[int | None, Outcome]:
        with self._outage_if_in_service(name):
            return await self._catalog.survey(name, versions, self._cached_latest(name), since)

    async def swap_in(
        self, name: str, version: int | None, revision: Revision, asked_at: float
    ) -> Snapshot | None:
        """Fetches it, and lets it answer unless a later answer came first. None if it is gone."""
        old = self.serving(name, version)
        try:
            with explained_disk_errors():
                snapshot = await self._fetcher.obtain(name, revision, replacing=old)
                if not self._inventory.is_sound(snapshot):
                    return None
                self._inventory.name(name, snapshot.source)
                self._inventory.adopt(snapshot, asked_at, as_latest=version is None)
        except InvalidModel as flaw:
            self._catalog.reject(name, revision, flaw)
            same = self.serving(name, revision.version)
            if same and revision.is_in_place and same.path == revision.local_path:
                self.withdraw(name, same, asked_at)  # Its files are the flawed ones now.
            raise
        self._catalog.forgive(name, revision)
        if old and (new := self.serving(name, version)) and new is not old:
            change = f"is served by version {new.version} ({new.revision:.12})"
            self._announce(name, new, f"{change} in place of {old.version} ({old.revision:.12})")
        return snapshot

    def withdraw(self, name: str, snapshot: Snapshot, asked_at: float) -> None:
        model = self._inventory.by_source[snapshot.source]
        if model.is_news(snapshot.version, asked_at):
            if model.latest is snapshot:
                model.is_news(None, asked_at)
            self._inventory.withdraw(snapshot)
            change = f"version {snapshot.version} is no longer served"
            self._announce(name, self.serving(name, None), change)

    def forgive(self, name: str) -> None:
        """Lets every revision of this model that has failed be tried again at once."""
        self._fetcher.forgive(name)
        self._catalog.forgive(name)
        if source := self._catalog.source_of(name):
            source.forget()

    def note_answer(
        self, name: str, found: Resolution, error: ModelShelfError | None = None
    ) -> None:
        self.checks.note_answer(name, found, error or self._catalog.rejection(name, found.revision))
        for known in (None, *found.versions):
            self._not_found.pop((name, known), None)

    def note_failure(self, name: str, version: int | None, error: ModelShelfError) -> None:
        if isinstance(error, ModelNotFound):
            self._not_found[name, version] = type(error)(*error.args)  # without its frames
        is_slip = isinstance(error, ModelNotFound | BadRequest)
        if not is_slip or (version is None and self.model(name)):
            self.checks.note_failure(name, error)
        else:
            self.checks.note_slip(name, error)

    async def stop(self) -> None:
        self._stopping = True
        await self._flights.cancel()

    async def _first_sound_revision(
        self, name: str, version: int | None
    ) -> tuple[Snapshot, Resolution]:
        began, waits = time.monotonic(), pauses()
        while True:
            asked_at = time.monotonic()
            found = await self._catalog.resolve(name, version, self._cached_latest(name), began)
            try:
                if snapshot := await self.swap_in(name, version, found.revision, asked_at):
                    return snapshot, found
            except InvalidModel:
                continue  # It is rejected now, and a lower version may still do.
            except Changed:
                if (pause := next(waits, None)) is None:
                    raise
                await asyncio.sleep(pause)

    def _cached_latest(self, name: str) -> int | None:
        latest = self.serving(name, None)
        return latest.version if latest and latest.folder else None

    @contextmanager
    def _outage_if_in_service(self, name: str) -> Iterator[None]:
        """On "not found" a predictor unloads the model, which a missing root must not cause."""
        try:
            yield
        except RootMissing as error:
            if self.serving(name, None) or self._inventory.is_in_memory(name):
                raise UpstreamError(f"{error}. What is loaded or cached goes on serving") from None
            raise

    def _announce(self, name: str, new: Snapshot | None, change: str) -> None:
        version, revision = (new.version, new.revision) if new else (None, None)
        cause = logs.cause.get()
        logs.note(
            "refresh", name, f"{name!r} {change}, after {cause}", version=version, reason=cause
        )
        self._events.publish(
            Event("revision", {"name": name, "version": version, "revision": revision})
        )
