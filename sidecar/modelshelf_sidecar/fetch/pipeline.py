"""From a revision to a snapshot: reserve, download, check, publish. Once, however many ask."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ..base import logs
from ..base.counters import Timing
from ..base.tasks import Flights
from ..cache.disk_cache import Cache
from ..cache.index import Inventory
from ..cache.reservation import Crowded, Newcomer, Room
from ..catalog.revision import Revision
from ..checksums.declared import Claim
from ..contract.digest import digest
from ..contract.errors import ModelTooLarge, UpstreamError
from ..contract.sizes import format_size
from ..shared.backoff import Failure
from ..shared.bounded import BoundedDict
from ..sources.base import Changed
from ..sources.local import reading
from ..store.folder import CacheFolder
from ..store.partial import RESUMABLE_BYTES
from ..store.snapshot import Snapshot
from ..store.snapshots import lacks_files, publish
from ..store.unfinished import note_fetch
from .blobs import Blobs, Meter
from .plan import Intake
from .verify.background import Audit

SMALL_MODEL_BYTES = 32 << 20
SMALL_FETCHES_AT_ONCE = 32
LARGE_FETCHES_AT_ONCE = 8


@dataclass(eq=False)
class Progress:
    revision: Revision
    already_here: int
    meter: Meter
    is_waiting: bool = True  # for its turn, or for room
    since: float = field(default_factory=time.monotonic)

    @property
    def fetched(self) -> int:
        return self.already_here + self.meter.bytes


class Fetcher:
    def __init__(
        self,
        folder: CacheFolder,
        inventory: Inventory,
        cache: Cache,
        room: Room,
        blobs: Blobs,
        audit: Audit,
    ) -> None:
        self.completed = self.refetches = self.bytes_saved = self.under_way = self.waiting = 0
        self.wait_time, self.fetch_time = Timing(), Timing()
        self.is_always_wary = False
        self.meter = Meter()
        self.running: defaultdict[str, list[Progress]] = defaultdict(list)  # by name
        self._folder, self._inventory, self._cache, self._blobs = folder, inventory, cache, blobs
        self._room, self._audit = room, audit
        self._failures: BoundedDict[str, dict[str, Failure]] = BoundedDict(10_000)
        self._flights: Flights[str, Snapshot] = Flights()
        self._small_slots = asyncio.Semaphore(SMALL_FETCHES_AT_ONCE)
        self._large_slots = asyncio.Semaphore(LARGE_FETCHES_AT_ONCE)

    async def obtain(self, name: str, revision: Revision, replacing: Snapshot | None) -> Snapshot:
        while snapshot := self._inventory.copy_of(revision):
            await self._check_files(snapshot, revision)
            if self._inventory.is_sound(snapshot):
                return snapshot
        if revision.is_in_place:
            place = digest(revision.snapshot_id, revision.local_path)
            return await self._flights.join(place, lambda: self._take_in_place(place, revision))
        if (failure := self._failures.get(name, {}).get(revision.digest)) and failure.is_fresh:
            raise failure.error()
        return await self._flights.join(
            revision.snapshot_id, lambda: self._fetch_with_backoff(name, revision, replacing)
        )

    def forgive(self, name: str) -> None:
        self._failures.pop(name, None)

    async def stop(self) -> None:
        await self._flights.cancel()
        await self._blobs.stop()

    async def _check_files(self, snapshot: Snapshot, revision: Revision) -> None:
        paths = None if revision.archive else revision.paths
        if snapshot.folder is None:
            return
        if await asyncio.to_thread(lacks_files, snapshot.folder, paths):
            self._inventory.condemn(snapshot)

    async def _fetch_with_backoff(
        self, name: str, revision: Revision, replacing: Snapshot | None
    ) -> Snapshot:
        earlier = self._failures.get(name, {}).pop(revision.digest, None)
        try:
            while True:
                with suppress(Crowded):  # It queues again, now for all that it needs.
                    return await self._fetch(name, revision, replacing)
        except FileNotFoundError:
            raise Changed("someone keeps deleting files in the cache folder: stop that") from None
        except (UpstreamError, ModelTooLarge) as error:
            if not isinstance(error, Changed):  # Each try may evict others, and all for nothing.
                known = self._failures.setdefault(name, BoundedDict(100))
                known[revision.digest] = Failure.of(error, earlier)
            raise

    async def _fetch(self, name: str, revision: Revision, replacing: Snapshot | None) -> Snapshot:
        snapshot_id = revision.snapshot_id
        while snapshot_id in self._inventory.snapshots:
            snapshot_id = digest(snapshot_id)  # A damaged copy's holders keep that folder.
        what = f"{name!r} version {revision.version}"
        intake = await asyncio.to_thread(
            Intake, name, revision, snapshot_id, self._blobs, self._cache.blocks
        )
        self._audit.doubt(intake.touched)
        to_fetch = sum(file.size for key, file in intake.to_copy.items() if key not in self._blobs)
        newcomer = Newcomer(
            f"{what}{', packed and unpacked,' if revision.archive else ''}",
            snapshot_id,
            intake.costs,
            replacing,
            resumable=intake.can_resume and to_fetch >= RESUMABLE_BYTES,
        )
        if intake.may_grow:
            self._room.allow_for_growth(newcomer)
        self._room.check_fits(newcomer, besides=intake.least_growth)
        work = revision.size if revision.archive else to_fetch
        slots = self._small_slots if work <= SMALL_MODEL_BYTES else self._large_slots

        with self._shown(name, revision, already_here=revision.size - to_fetch) as progress:
            async with slots, self._room.reservation(newcomer) as space:
                self._end_wait(progress)
                began, meter = time.monotonic(), progress.meter
                if newcomer.resumable:
                    note_fetch(self._folder, snapshot_id, intake.record)
                await intake.run(space, self._audit.gate, meter, self._is_wary(revision, replacing))
                folder = await asyncio.to_thread(
                    publish,
                    self._folder,
                    snapshot_id,
                    intake.record,
                    intake.contents.check_contents,
                )
        snapshot = self._admit(intake.record.snapshot(folder))
        self._count(name, snapshot, progress, time.monotonic() - began)
        if any(map(self._blobs.is_spoiled, self._cache.ledger.costs_of(snapshot_id))):
            self._inventory.condemn(snapshot)  # as was found while this counted on them
        self._audit.add(snapshot)
        return snapshot

    def _count(self, name: str, snapshot: Snapshot, progress: Progress, seconds: float) -> None:
        revision, cause = progress.revision, logs.cause.get()
        is_again = self._room.pushed_out.pop(snapshot.id, False)
        self.completed += 1
        self.refetches += is_again
        self.bytes_saved += max(revision.size - progress.meter.bytes, 0) * revision.is_remote
        self.fetch_time.note(seconds)
        logs.note(
            "fetch",
            name,
            f"fetched {name!r} version {snapshot.version}{' again' * is_again} for {cause}: "
            f"{format_size(snapshot.size)} in {seconds:.2f} s",
            version=snapshot.version,
            bytes=snapshot.size,
            seconds=round(seconds, 3),
            reason=cause,
        )

    def _is_wary(self, revision: Revision, replacing: Snapshot | None) -> bool:
        """For a fetch that no caller waits for, or that has come out wrong before."""
        model = self._inventory.by_source.get(revision.key)
        heals = model and model.awaits_healing(revision.version)
        return bool(self.is_always_wary or replacing or heals)

    async def _take_in_place(self, snapshot_id: str, revision: Revision) -> Snapshot:
        with reading(root := revision.local_root):
            claims = await self._audit.gate.check_declared(revision, root.joinpath)
            return self._admit(_in_place(snapshot_id, revision, claims))
        raise Changed(f"{revision} keeps changing: wait until it is written")

    def _admit(self, snapshot: Snapshot) -> Snapshot:
        self._cache.admit(snapshot)
        self._cache.leave_alone(snapshot)  # so that its callers get to see it
        return snapshot

    @contextmanager
    def _shown(self, name: str, revision: Revision, already_here: int) -> Iterator[Progress]:
        progress = Progress(revision, already_here, Meter(self.meter))
        self.running[name].append(progress)
        self.under_way += 1
        self.waiting += 1
        try:
            yield progress
        finally:
            self._end_wait(progress)
            self.under_way -= 1
            self.running[name].remove(progress)
            if not self.running[name]:
                del self.running[name]

    def _end_wait(self, progress: Progress) -> None:
        if progress.is_waiting:
            progress.is_waiting = False
            self.waiting -= 1
            self.wait_time.note(time.monotonic() - progress.since)


def _in_place(snapshot_id: str, revision: Revision, claims: list[Claim]) -> Snapshot:
    return Snapshot(
        id=snapshot_id,
        source=revision.key,
        version=revision.version,
        revision=revision.digest,
        size=revision.size,
        format=revision.format,
        path=revision.local_path,
        claims=tuple(claims),
    )
