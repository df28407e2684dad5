"""From a revision to a snapshot, once however many ask. `Fetcher._fetch` shows the steps."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from ..base import threads
from ..base.counters import Counters
from ..base.tasks import SingleFlight
from ..cache.disk_cache import DiskCache
from ..cache.index import Index
from ..cache.reservation import GaveWay, Reservation
from ..catalog.revision import Revision
from ..contract.digest import digest
from ..shared.backoff import Clock
from ..sources.base import Changed, RemoteSource
from ..sources.local import reading
from ..store.snapshot import Snapshot
from ..store.snapshots import lacks_files
from ..store.unfinished import save_fetch
from .download import Downloader
from .plan import FetchPlan, plan_fetch
from .progress import Progress
from .unpack import unpack
from .verify.revisions import verify_against_store, verify_declared
from .verify.verifier import Verifier

SMALL_MODEL_BYTES = 32 << 20
SMALL_FETCHES_AT_ONCE = 32
LARGE_FETCHES_AT_ONCE = 8


class FetchRequest(NamedTuple):
    name: str  # for messages, and for the snapshot's record
    revision: Revision
    replacing: Snapshot | None  # It serves meanwhile, so it is not evicted for the new one.
    verify_first: bool  # Otherwise the store's checksums are checked after the answer.
    show: Callable[[Progress], AbstractContextManager[None]]  # in the model's status


class Fetcher:
    def __init__(
        self, index: Index, cache: DiskCache, verifier: Verifier, counters: Counters, clock: Clock
    ) -> None:
        self._index, self._cache, self._verifier = index, cache, verifier
        self._counters, self._clock = counters, clock
        self._downloader = Downloader(cache)
        self._flights: SingleFlight[str, Snapshot] = SingleFlight("a fetch")
        self._small_slots = asyncio.Semaphore(SMALL_FETCHES_AT_ONCE)
        self._large_slots = asyncio.Semaphore(LARGE_FETCHES_AT_ONCE)

    async def get(self, request: FetchRequest) -> Snapshot:
        """The snapshot of that revision, which is fetched unless it is here and whole."""
        revision = request.revision

        async def find_or_fetch() -> Snapshot:
            if snapshot := await self._whole_copy_of(revision):
                return snapshot
            if revision.is_in_place:
                return await self._use_in_place(revision)
            try:
                while True:
                    with suppress(GaveWay):  # It queues again, now for all the space that it needs.
                        return await self._fetch(request)
            except FileNotFoundError:
                raise Changed(
                    "someone keeps deleting files in the cache folder: stop that"
                ) from None

        return await self._flights.join(_id_of(revision), find_or_fetch)

    async def stop(self) -> None:
        await self._flights.cancel()

    async def _fetch(self, request: FetchRequest) -> Snapshot:
        cache, digests = self._cache, self._verifier.digests
        plan = await self._plan(request)
        space = _space_for(plan, request)
        cache.check_fits(space, plan.least_growth)
        is_refetch = cache.was_evicted(plan.snapshot_id)
        verify_first = _must_verify_first(request)

        with (progress := Progress(plan, self._counters, self._clock)), request.show(progress):
            async with self._slot_for(plan), cache.reserve(space):
                progress.begin()
                if plan.is_resumable:
                    save_fetch(cache.folder, plan.snapshot_id, plan.record)
                plan = await self._downloader.download(plan, space, progress.downloaded)
                if plan.revision.archive:
                    plan = await unpack(plan, space, cache, digests)  # which verifies the archive
                await verify_declared(plan.revision, plan.locator())
                if verify_first:
                    await verify_against_store(plan, digests)
                snapshot = await cache.publish(space, plan.record, plan.revision.check_contents)

        if request.replacing:
            cache.rank_like(snapshot, request.replacing)
        snapshot.verified = verify_first or bool(request.revision.archive)
        self._verifier.verify_later(snapshot)
        progress.finish(request.name, snapshot, is_refetch)
        return snapshot

    async def _plan(self, request: FetchRequest) -> FetchPlan:
        name, revision, cache = request.name, request.revision, self._cache
        snapshot_id = revision.snapshot_id
        while snapshot_id in self._index.snapshots:
            snapshot_id = digest(snapshot_id)  # A damaged copy's holders keep that folder.
        plan = await threads.CACHE_FOLDER.run(
            plan_fetch, name, revision, snapshot_id, cache.blobs, cache.disk_costs
        )
        self._verifier.recheck(plan.changed_blobs)
        return plan

    def _slot_for(self, plan: FetchPlan) -> asyncio.Semaphore:
        work = plan.revision.size if plan.revision.archive else plan.missing_bytes
        return self._small_slots if work <= SMALL_MODEL_BYTES else self._large_slots

    async def _whole_copy_of(self, revision: Revision) -> Snapshot | None:
        snapshot = self._index.copy_of(revision)
        if snapshot and snapshot.folder:
            paths = None if revision.archive else revision.paths
            if await threads.CACHE_FOLDER.run(lacks_files, snapshot.folder, paths):
                self._index.mark_damaged(snapshot)
        return snapshot if snapshot and self._index.is_sound(snapshot) else None

    async def _use_in_place(self, revision: Revision) -> Snapshot:
        with reading(root := revision.local_root):
            snapshot = Snapshot(
                id=_id_of(revision),
                source=revision.key,
                version=revision.version,
                revision=revision.digest,
                size=revision.size,
                format=revision.format,
                path=revision.local_path,
                claims=tuple(await verify_declared(revision, root.joinpath)),
                verified=True,
            )
            self._cache.add(snapshot)
            return snapshot
        raise Changed(f"{revision} keeps changing: wait until it is written")


def _id_of(revision: Revision) -> str:
    """A swapped link can lead to the same local files in another folder."""
    if revision.is_in_place:
        return digest(revision.snapshot_id, revision.local_path)
    return revision.snapshot_id


def _space_for(plan: FetchPlan, request: FetchRequest) -> Reservation:
    what = f"{request.name!r} version {plan.revision.version}"
    return Reservation(
        f"{what}, packed and unpacked," if plan.revision.archive else what,
        plan.snapshot_id,
        plan.costs,
        request.replacing,
        may_grow=plan.may_grow,
        resumable=plan.is_resumable,
    )


def _must_verify_first(request: FetchRequest) -> bool:
    """An archive's contents have no checksums in the store."""
    root = request.revision.root
    if request.revision.archive or not isinstance(root, RemoteSource):
        return False
    return request.verify_first or root.verify_first
