"""Replaces the archive of a fetch with what it holds."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..base import threads
from ..cache.disk_cache import DiskCache
from ..cache.reservation import Reservation
from ..catalog.revision import Revision
from ..sources.base import Changed
from ..sources.local import reading
from .archives.contents import ArchiveContents
from .plan import FetchPlan
from .verify.revisions import verify_archive
from .verify.store import FileDigests


async def unpack(
    plan: FetchPlan, space: Reservation, cache: DiskCache, digests: FileDigests
) -> FetchPlan:
    if (packed := plan.revision).is_remote:
        return await _unpack_from(plan.locator(), plan, space, cache, digests)
    locate = packed.local_root.joinpath
    with reading(archive := locate(str(packed.archive))):
        await threads.UNPACK.run(lambda: open(archive, "rb").close())
    try:
        return await _unpack_from(locate, plan, space, cache, digests)
    finally:  # A flaw may be no more than that of a file that is being written.
        await threads.UNPACK.run(_check_unchanged, packed)


async def _unpack_from(
    locate: Callable[[str], Path],
    plan: FetchPlan,
    space: Reservation,
    cache: DiskCache,
    digests: FileDigests,
) -> FetchPlan:
    packed, snapshot_id = plan.revision, plan.snapshot_id
    archive = locate(str(packed.archive))
    # Side by side, as each reads all of it. A checksum's verdict says more, so it goes first.
    checks, contents = await asyncio.gather(
        verify_archive(plan, locate, digests),
        threads.UNPACK.run(ArchiveContents, packed, archive, snapshot_id, cache.budget),
        return_exceptions=True,
    )
    if isinstance(checks, BaseException):
        raise checks
    if isinstance(contents, BaseException):
        raise contents
    record = await threads.UNPACK.run(contents.record, plan.record, checks)
    costs = await threads.UNPACK.run(record.costs, snapshot_id, cache.disk_costs)
    packed_and_unpacked = plan.record.costs(snapshot_id, cache.disk_costs) | costs
    await cache.grow(space, sum(packed_and_unpacked.values()), blobs=costs)
    await threads.UNPACK.run(contents.write, cache.blobs)
    return replace(plan, revision=contents.revision, record=record)


def _check_unchanged(revision: Revision) -> None:
    for file in revision.files:
        now = revision.root.child(file.path).as_file()
        if not now or now.tag != file.tag:
            raise Changed(f"{revision} keeps changing: wait until it is written")
