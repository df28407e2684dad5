"""Copies the files of a fetch into blobs, but for those that are here already."""

import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial

import msgspec

from ..base import threads
from ..base.counters import ByteCount
from ..base.tasks import for_each, together
from ..cache.disk_cache import DiskCache
from ..cache.reservation import Reservation
from ..contract.errors import InvalidModel, UpstreamError
from ..sources.base import File, Source
from .fair_share import RANGES_AT_ONCE, SMALL_FILES_AT_ONCE, Capacity, FairShare
from .plan import FetchPlan
from .ranges import MIN_RANGE, RangedCopy, least_range

_LEAST_GROWTH = 1 << 20


class Downloader:
    def __init__(self, cache: DiskCache) -> None:
        self._cache, self._blobs = cache, cache.blobs
        # Small files have a capacity of their own, so that they never queue behind a large one.
        self._for_large, self._for_small = Capacity(RANGES_AT_ONCE), Capacity(SMALL_FILES_AT_ONCE)

    async def download(self, plan: FetchPlan, space: Reservation, count: ByteCount) -> FetchPlan:
        """The plan that it returns also has the sizes that the listing lacked."""
        source = plan.revision.root
        sized = {key: file for key, file in plan.to_copy.items() if file.is_sized}
        least = least_range(sum(file.size for file in sized.values()))

        async def copy_all(keys: list[str], share: FairShare) -> None:
            await for_each(
                keys, lambda k: self._copy(source, sized[k], k, least, share, count), share.most
            )

        large = [key for key, file in sized.items() if file.size > MIN_RANGE]
        small = [key for key, file in sized.items() if file.size <= MIN_RANGE]
        await together(
            [
                copy_all(large, FairShare(self._for_large)),
                copy_all(small, FairShare(self._for_small)),
            ]
        )
        for key in plan.to_copy.keys() - sized.keys():
            plan = await self._stream(plan, key, space, count)
        return plan

    async def _copy(
        self, source: Source, file: File, key: str, least: int, share: FairShare, count: ByteCount
    ) -> None:
        is_ours = False

        async def copy() -> None:
            nonlocal is_ours
            is_ours = True
            writer = self._blobs.writer(key, file.size)
            await RangedCopy(source, file, writer, count.add, least).run(share)

        while key not in self._blobs:
            try:
                await self._blobs.write_once(key, copy)
            except UpstreamError:
                if is_ours:  # Otherwise it was another model's copy that could not be read.
                    raise

    async def _stream(
        self, plan: FetchPlan, key: str, space: Reservation, count: ByteCount
    ) -> FetchPlan:
        """For a file whose size shows only at its end. Its space is reserved in steps."""
        source, file, disk = plan.revision.root, plan.to_copy[key], self._cache.disk_costs
        loop, room = asyncio.get_running_loop(), 0
        others = sum(plan.record.costs(plan.snapshot_id, disk).values())

        async def grow(needed: int) -> int:
            ample = needed + max(needed // 16, _LEAST_GROWTH)
            size = ample if self._cache.could_hold(space, others + disk.file(ample)) else needed
            await self._cache.grow(space, others + disk.file(size))
            return size

        def copy() -> int:
            nonlocal room
            at = 0
            with self._blobs.writer(key, 0) as writer, closing(source.read(file, 0, 0)) as pieces:
                for piece in pieces:
                    threads.raise_if_cancelled()
                    if at + len(piece) > room:
                        room = asyncio.run_coroutine_threadsafe(
                            grow(at + len(piece)), loop
                        ).result()
                    writer.write(piece, at)
                    count.add(len(piece))
                    at += len(piece)
                writer.finish()
            return at

        size = await threads.DOWNLOAD.run(partial(source.retries.run, copy))
        if not size and plan.revision.is_one_file:
            raise InvalidModel(f"{plan.revision} is an empty file: check the address")
        sized = partial(msgspec.structs.replace, size=size)
        files = [sized(file) if file.blob == key else file for file in plan.record.files]
        record = msgspec.structs.replace(plan.record, files=files)
        await self._cache.grow(space, sum(record.costs(plan.snapshot_id, disk).values()))
        return replace(plan, record=record)
