"""Verifies snapshots: in the background when they are new, before a swap, and on request.

One that is damaged is withdrawn, so the next load fetches the files that it lacks.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from ...base import logs, threads
from ...base.events import Event, Events
from ...base.logs import log
from ...base.tasks import for_each
from ...cache.disk_cache import DiskCache
from ...cache.index import CachedModel, Index
from ...catalog.catalog import Catalog
from ...catalog.lookup import Refusal
from ...catalog.revision import Revision
from ...contract.errors import ChecksumMismatch, InvalidModel, ModelNotFound, UpstreamError
from ...contract.wire import Damage, Verified
from ...shared.backoff import Backoff
from ...sources.base import RemoteSource
from ...sources.local import reading
from ...store.digests import write_digests
from ...store.record import Record
from ...store.snapshot import Snapshot, holding
from .revisions import verify_declared
from .snapshots import Findings, Flaw, inspect
from .store import FileDigests, StoreCheck

_SNAPSHOTS_AT_ONCE = 4


class Verifier:
    def __init__(
        self, catalog: Catalog, index: Index, cache: DiskCache, events: Events, backoff: Backoff
    ) -> None:
        self.digests = FileDigests()
        self._catalog, self._index, self._cache = catalog, index, cache
        self._events, self._backoff = events, backoff
        # Each with the pause that it has just waited out, if this is not its first try.
        self._queue: asyncio.Queue[tuple[Snapshot, float | None]] = asyncio.Queue()
        self._one_request_at_a_time = asyncio.Lock()

    def verify_later(self, snapshot: Snapshot) -> None:
        snapshot.checking = True
        self._queue.put_nowait((snapshot, None))

    def recheck(self, changed_blobs: Collection[str]) -> None:
        for snapshot in self._cache.snapshots_with(changed_blobs):
            snapshot.verified = False
            self.verify_later(snapshot)

    async def work_off_queue(self) -> None:
        while True:
            (snapshot, pause), is_done = await self._queue.get(), False
            try:
                findings = await self._inspect(snapshot, self.digests, self._store_of)
                is_done = not findings.no_verdict
            finally:
                snapshot.checking = not is_done
                if not is_done:
                    pause = self._backoff.after(pause)
                    loop = asyncio.get_running_loop()
                    loop.call_later(pause, self._queue.put_nowait, (snapshot, pause))

    async def verify_now(self, snapshot: Snapshot, revision: Revision) -> None:
        """Afterwards it is either verified or withdrawn. An outage is raised."""
        root = None if revision.archive else revision.root
        store = StoreCheck(root, strict=True) if isinstance(root, RemoteSource) else None
        with holding(snapshot):
            findings = await self._inspect(
                snapshot, self.digests, lambda _: store, threads.VERIFY_NOW
            )
        if findings.no_verdict and self._index.is_sound(snapshot):
            raise UpstreamError(findings.no_verdict)

    async def verify_all(self, models: list[CachedModel]) -> Verified:
        """Also lists, once, what was found in the background and has not been fetched again."""
        digests = FileDigests()  # A new one, so that every file is read again.
        found: list[Findings] = []

        async def verify_one(snapshot: Snapshot) -> None:
            if snapshot.folder:
                found.append(await self._inspect(snapshot, digests, self._store_of))
            else:
                found.append(await self._inspect_local(snapshot))

        async with self._one_request_at_a_time:
            for model in models:
                model.unreported_damage = [d for d in model.unreported_damage if d in model.damage]
            snapshots = [s for model in models for s in model.snapshots if not s.damaged]
            await for_each(snapshots, verify_one, _SNAPSHOTS_AT_ONCE)
            damaged = [entry for model in models for entry in model.take_unreported_damage()]
        return {
            "snapshots": len(snapshots),
            "files": sum(findings.files for findings in found),
            "unchecked": sum(findings.no_verdict is not None for findings in found),
            "damaged": damaged,
        }

    async def _inspect(
        self,
        snapshot: Snapshot,
        digests: FileDigests,
        store_of: Callable[[Record], StoreCheck | None],
        pool: threads.Pool = threads.VERIFY_LATER,
    ) -> Findings:
        """It takes no hold on the snapshot, and stops reading when that is evicted."""
        assert snapshot.folder
        is_sound, findings = partial(self._index.is_sound, snapshot), Findings([])
        read = partial(inspect, snapshot.folder, self._cache.folder.blobs, digests, store_of)
        with suppress(threads.Cancelled):
            findings = await pool.run_while(is_sound, read) if is_sound() else findings
        if not is_sound():
            return Findings([], findings.files)
        if findings.flaws:
            self._withdraw_with_sharers(snapshot, findings.flaws)
        elif not findings.no_verdict:
            snapshot.verified = True
        if findings.new_digests:
            try:
                write_digests(snapshot.folder, findings.new_digests)
            except OSError as error:
                log.warning("cannot keep the digests in %s: %s", snapshot.folder, error)
        return findings

    async def _inspect_local(self, snapshot: Snapshot) -> Findings:
        """A local model is its user's to change, so only its own checksums count against it."""
        if not (snapshot.claims and self._index.has(snapshot)):
            return Findings([])
        name, version = self._index.model_of(snapshot).name, snapshot.version
        unreachable = "its folder cannot be read, or has changed"
        with suppress(ModelNotFound, UpstreamError):
            outcome = (await self._catalog.look_up(name, [version])).outcomes[version]
            if outcome.local_path != snapshot.path:
                return Findings([], no_verdict=unreachable)
            if isinstance(outcome, Refusal):
                self._withdraw_with_sharers(snapshot, [Flaw(None, str(outcome.error))])
                return Findings([])
            try:
                with reading(root := outcome.local_root):
                    claims = await verify_declared(outcome, root.joinpath)
                    return Findings([], len(claims), no_verdict=None if claims else unreachable)
            except InvalidModel as error:
                self._withdraw_with_sharers(snapshot, [Flaw(None, str(error))])
                return Findings([], len(snapshot.claims))
        return Findings([], no_verdict=unreachable)

    def _withdraw_with_sharers(self, snapshot: Snapshot, flaws: list[Flaw]) -> None:
        self._withdraw(snapshot, flaws)
        shared = {flaw.blob: flaw for flaw in flaws if flaw.blob}
        for blob in shared:
            self._cache.blobs.mark_corrupt(blob)
        for other in self._cache.snapshots_with(shared):
            has = self._cache.costs_of(other)
            self._withdraw(other, [flaw for blob, flaw in shared.items() if blob in has])
        self._events.publish(Event("report", {}))  # Predictors learn of it from the answer.

    def _withdraw(self, snapshot: Snapshot, flaws: list[Flaw]) -> None:
        if not self._index.is_sound(snapshot):
            return
        name, version = self._index.model_of(snapshot).name, snapshot.version
        damage: list[Damage] = [
            {"name": name, "version": version, "file": flaw.path, "message": str(flaw)}
            for flaw in flaws
        ]
        message = f"withdrew {name!r} version {version}: {flaws[0]}"
        logs.event("failure", name, message, version=version, code=ChecksumMismatch.code)
        self._index.mark_damaged(snapshot, damage)

    def _store_of(self, record: Record) -> StoreCheck | None:
        """None if its files came from an archive, or from a source that is not today's."""
        source = self._catalog.source_of(record.name)
        leads_there = self._catalog.leads_to(record.name, record.source)
        if record.unpacked or not leads_there or not isinstance(source, RemoteSource):
            return None
        return StoreCheck(source.parent() if record.is_one_file else source, strict=False)
