"""From a revision to a snapshot: reserve, download, check, publish. Once, however many ask."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .blobs import Blobs, Meter
from .cache import Cache
from .contract.sizes import format_size
from .inventory import Inventory
from .revision import Revision
from .snapshot import Snapshot
from .sources.base import RemoteSource
from .sources.local import LocalSource
from .store.folder import CacheFolder
from .store.record import Record, StoredFile, this_boot
from .store.snapshots import publish
from .tasks import Flights

log = logging.getLogger(__name__)

SMALL_MODEL_BYTES = 32 << 20
SMALL_FETCHES_AT_ONCE = 32
LARGE_FETCHES_AT_ONCE = 8


@dataclass(eq=False)
class Progress:
    revision: Revision
    meter: Meter


class Fetcher:
    def __init__(
        self, folder: CacheFolder, inventory: Inventory, cache: Cache, blobs: Blobs
    ) -> None:
        self.completed = 0
        self.meter = Meter()
        self.running: defaultdict[str, list[Progress]] = defaultdict(list)  # by name
        self._folder, self._inventory, self._cache, self._blobs = folder, inventory, cache, blobs
        self._flights: Flights[str, Snapshot] = Flights()
        self._small_slots = asyncio.Semaphore(SMALL_FETCHES_AT_ONCE)
        self._large_slots = asyncio.Semaphore(LARGE_FETCHES_AT_ONCE)

    async def obtain(self, name: str, revision: Revision, replacing: Snapshot | None) -> Snapshot:
        if snapshot := self._inventory.snapshots.get(revision.snapshot_id):
            return snapshot
        if isinstance(root := revision.root, RemoteSource):
            return await self._flights.join(
                revision.snapshot_id, lambda: self._fetch(name, revision, root, replacing)
            )
        assert isinstance(root, LocalSource)
        return self._admit(_in_place(revision, root))

    async def stop(self) -> None:
        await self._flights.cancel()

    async def _fetch(
        self, name: str, revision: Revision, root: RemoteSource, replacing: Snapshot | None
    ) -> Snapshot:
        began, deadline = time.monotonic(), self._cache.deadline()
        what, snapshot_id = f"{name!r} version {revision.version}", revision.snapshot_id
        record = _record(name, revision, root)
        costs = record.costs(snapshot_id, self._cache.blocks)
        self._cache.check_fits(what, costs, beside=replacing)
        files = {s.blob: f for s, f in zip(record.files, revision.files, strict=True) if s.blob}
        to_fetch = sum(file.size for key, file in files.items() if key not in self._blobs)
        slots = self._small_slots if to_fetch <= SMALL_MODEL_BYTES else self._large_slots

        with self._shown(name, revision, already_here=revision.size - to_fetch) as meter:
            async with slots, self._cache.reservation(what, snapshot_id, costs, deadline):
                await self._blobs.fetch(root, files, meter)
                folder = await asyncio.to_thread(
                    publish, self._folder, snapshot_id, record, revision.check_contents
                )
        self.completed += 1
        log.info(
            "fetched %s: %s in %.2f s", what, format_size(revision.size), time.monotonic() - began
        )
        return self._admit(record.snapshot(folder))

    def _admit(self, snapshot: Snapshot) -> Snapshot:
        self._cache.admit(snapshot)
        self._cache.use(snapshot)  # Fresh from the start, so that its callers get to see it.
        return snapshot

    @contextmanager
    def _shown(self, name: str, revision: Revision, already_here: int) -> Iterator[Meter]:
        progress = Progress(revision, Meter(self.meter, already_here))
        self.running[name].append(progress)
        try:
            yield progress.meter
        finally:
            self.running[name].remove(progress)
            if not self.running[name]:
                del self.running[name]


def _record(name: str, revision: Revision, root: RemoteSource) -> Record:
    return Record(
        name=name,
        source=revision.source.key,
        version=revision.version,
        revision=revision.digest,
        entry=revision.entry,
        format=revision.format,
        boot=this_boot(),
        files=[
            StoredFile(file.path, file.size, root.content_key(file) if file.size else None)
            for file in revision.files
        ],
    )


def _in_place(revision: Revision, root: LocalSource) -> Snapshot:
    if revision.is_one_file:  # Its own name stays, even on a link: the suffix tells its format.
        path = os.path.join(os.path.realpath(root.path), revision.entry)
    else:
        path = os.path.realpath(root.path / revision.entry)
    return Snapshot(
        id=revision.snapshot_id,
        source=revision.source.key,
        version=revision.version,
        revision=revision.digest,
        size=revision.size,
        format=revision.format,
        path=path,
    )
