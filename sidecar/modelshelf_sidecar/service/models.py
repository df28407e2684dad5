"""Decides which snapshot serves a name: `resolve` shows a miss, and every change ends in `swap`."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial

from ..base import logs, threads
from ..base.events import Event, Events
from ..base.tasks import SingleFlight, WaitLimit
from ..cache.index import Index
from ..catalog.revision import Revision
from ..contract.errors import (
    CacheFull,
    InvalidModel,
    ModelShelfError,
)
from ..contract.names import Version
from ..fetch.fetcher import Fetcher, FetchRequest
from ..fetch.verify.verifier import Verifier
from ..sources.base import Changed
from ..store.snapshot import Snapshot
from ..store.volume import explained_disk_errors
from .lookups import Lookups
from .model_state import ModelState
from .model_table import ModelTable
from .timing import Timing

MAX_WAITING = 10_000


class Models:
    def __init__(
        self,
        table: ModelTable,
        lookups: Lookups,
        index: Index,
        fetcher: Fetcher,
        verifier: Verifier,
        events: Events,
        timing: Timing,
        always_verify_first: bool,
    ) -> None:
        self._table, self._lookups, self._index = table, lookups, index
        self._fetcher, self._verifier = fetcher, verifier
        self._events, self._timing = events, timing
        self._always_verify_first = always_verify_first
        self._misses: SingleFlight[tuple[str, Version], Snapshot] = SingleFlight("a miss")
        self._waits = WaitLimit(MAX_WAITING)

    async def hit(self, name: str, version: Version) -> Snapshot | None:
        """What serves now, unless someone has deleted its path. It asks no source."""
        snapshot = self._table.serving(name, version)
        if not snapshot or (snapshot.folder and os.access(snapshot.path, os.F_OK)):
            return snapshot
        # A local model is looked at in a thread, since it may be on a network mount that hangs.
        if snapshot.folder or not await threads.LOCAL_HIT.run(os.path.exists, snapshot.path):
            self._index.mark_damaged(snapshot)
            self._events.publish(Event("report", {}))
        return self._table.serving(name, version)

    async def get(self, name: str, version: Version) -> Snapshot:
        """Callers that miss together share one `resolve`, which goes on when they leave."""
        # A loop, since what was fetched can be evicted before this caller's turn comes.
        while (snapshot := self._table.serving(name, version)) is None:
            self._lookups.raise_if_just_refused(name, version)
            async with self.waiting():
                await self._misses.join((name, version), partial(self.resolve, name, version))
        return snapshot

    async def resolve(self, name: str, version: Version, is_refresh: bool = False) -> Snapshot:
        """Asks the source, and swaps in the best revision that turns out to be sound."""
        clock, pauses = self._timing.clock, self._timing.requests.pauses()
        lookups, lookup = self._lookups, None
        flawed: dict[int, InvalidModel] = {}  # Each version is fetched in vain only once.
        with self._table.using(name) as state:
            try:
                while True:
                    asked_at = clock()
                    if is_refresh:
                        lookup = await lookups.look_up(state, [version], flawed)
                    else:
                        lookup = await lookups.look_up_requested(state, version, flawed)
                    revision = lookup.revision(version)
                    try:
                        if snapshot := await self.swap(state, version, revision, asked_at):
                            lookups.record_answer(state, lookup, lookup.passed_over)
                            return snapshot
                    except InvalidModel as flaw:  # A lower version may still do.
                        flawed[revision.version] = flaw
                    except Changed:
                        if (pause := next(pauses, None)) is None:
                            raise
                        await asyncio.sleep(pause)
            except ModelShelfError as error:
                lookups.record_failure(state, version, lookup, error)
                raise

    async def swap(
        self, state: ModelState, version: Version, revision: Revision, asked_at: float
    ) -> Snapshot | None:
        """Fetches the revision, and lets it serve in place of what did.

        Returns None if the snapshot was meanwhile evicted, found damaged, or overtaken by a later
        answer of the source, or if the name now leads elsewhere.
        """
        old = state.serving(version)
        with self._backing_off(state, revision, asked_at), explained_disk_errors():
            snapshot = await self._fetcher.get(self._fetch_request(state, revision, old))
            if self._needs_verifying(state, snapshot, version):
                await self._verifier.verify_now(snapshot, revision)
            if not (
                self._index.is_sound(snapshot) and self._table.leads_to(state.name, snapshot.source)
            ):
                return None
            self._table.link(state.name, snapshot.source)
            if not self._index.serve(snapshot, version, asked_at):
                return None
        if version is None:
            state.awaits_preload = False
        if old and (new := state.serving(version)) and new is not old:
            # Predictors have yet to load it, and may fail to.
            change = f"now has version {new.version} ({new.revision:.12}) ready to load,"
            change += f" in place of {old.version} ({old.revision:.12})"
            label = f"with the label {version!r} " if isinstance(version, str) else ""
            self._announce(state, new, label + change)
        return snapshot

    def withdraw(self, state: ModelState, snapshot: Snapshot, asked_at: float) -> None:
        """Lets it serve no more, unless a later answer of the source came first."""
        model = self._index.model_of(snapshot)
        if model.record_if_newer(snapshot.version, asked_at):
            for label in model.labels_of(snapshot):
                model.record_if_newer(label, asked_at)
            self._index.withdraw(snapshot)
            change = f"version {snapshot.version} is no longer served"
            self._announce(state, state.serving(None), change)

    def drop_label(self, state: ModelState, label: str, asked_at: float) -> None:
        """Its version serves on, by number."""
        if state.cached and state.cached.record_if_newer(label, asked_at):
            self._index.point(state.cached, label, None)
            self._announce(state, state.serving(None), f"no longer has the label {label!r}")

    def let_go(self, state: ModelState) -> None:
        """For a name that will lead elsewhere. Its snapshots go, if no other name has them."""
        model = state.cached
        self._table.unlink(state)
        self._lookups.forget(state)
        if model:
            for snapshot in model.snapshots if not model.names else ():
                self._index.withdraw(snapshot)
            self._announce(state, None, "is no longer served from where it was")

    def waiting(self) -> AbstractAsyncContextManager[None]:
        """Around any request's wait for a source, a fetch or a predictor."""
        return self._waits.waiting(unfinished=len(self._misses))

    async def stop(self) -> None:
        await self._waits.close()
        await self._misses.cancel()

    def _fetch_request(
        self, state: ModelState, revision: Revision, old: Snapshot | None
    ) -> FetchRequest:
        """The store's checksums are put off until after the answer only on a plain cold load."""
        model = self._index.models.get(revision.key)
        was_damaged = model is not None and model.is_damaged(revision.version)
        verify_first = self._always_verify_first or old is not None or was_damaged
        return FetchRequest(
            state.name, revision, old, verify_first, partial(self._table.showing, state)
        )

    def _needs_verifying(self, state: ModelState, snapshot: Snapshot, version: Version) -> bool:
        """Whether it is to replace a snapshot, and the background has yet to verify it."""
        if snapshot.verified or not self._index.is_sound(snapshot):
            return False
        # The name may have led elsewhere so far, as when the folder `m` follows `m.onnx`.
        replaces_source = state.cached and state.cached.source != snapshot.source
        return bool(replaces_source) or self._index.would_replace(snapshot, version)

    @contextmanager
    def _backing_off(
        self, state: ModelState, revision: Revision, asked_at: float
    ) -> Iterator[None]:
        """Refuses a download that has just failed, as each try may evict others for nothing."""
        failure = state.failures.backing_off(revision.digest)
        is_download = self._index.needs_download(revision)
        if failure and is_download and not issubclass(failure.kind, CacheFull | Changed):
            raise failure.error()
        try:
            yield
        except InvalidModel as flaw:
            state.failures.record(revision.digest, flaw, self._timing.flawed_revision)
            same = state.serving(revision.version)
            if same and revision.is_in_place and same.path == revision.local_path:
                self.withdraw(state, same, asked_at)  # Its files are the flawed ones now.
            raise
        except ModelShelfError as error:
            state.failures.record(revision.digest, error, self._timing.failed_fetch)
            raise
        state.failures.clear(revision.digest)

    def _announce(self, state: ModelState, new: Snapshot | None, change: str) -> None:
        name, cause = state.name, logs.cause.get()
        version, revision = (new.version, new.revision) if new else (None, None)
        message = f"{name!r} {change}, after {cause}"
        logs.event("refresh", name, message, version=version, reason=cause)
        self._events.publish(
            Event("revision", {"name": name, "version": version, "revision": revision})
        )
