"""One revision's way into the space that is reserved for it: copy, unpack and check."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ..base.tasks import Threads
from ..cache.reservation import Space
from ..catalog.revision import Revision
from ..contract.digest import digest
from ..contract.errors import InvalidModel
from ..sources.base import Access, Changed, File, RemoteSource
from ..sources.local import reading
from ..store.disk_cost import Blocks
from ..store.record import Record, StoredFile, this_boot
from .blobs import Blobs, Meter
from .streaming import stream
from .unpack import Unpacking
from .verify.before_serving import Gate

_LEAST_STEP = 1 << 20

_threads = Threads(64, "unpack")


class Intake:
    """Making one blocks."""

    def __init__(
        self, name: str, revision: Revision, snapshot_id: str, blobs: Blobs, blocks: Blocks
    ) -> None:
        self._revision, self._id, self._blobs, self._blocks = revision, snapshot_id, blobs, blocks
        self.contents = revision  # until an archive is unpacked
        keys = {file: blobs.key_for(key) for file in revision.files if (key := self._key(file))}
        self.touched = blobs.spoil_touched(keys.values())  # It would have shared these.
        if self.touched:
            keys = {file: blobs.key_for(key) for file, key in keys.items()}
        self.to_copy = {key: file for file, key in keys.items()}
        self.record = Record(
            name=name,
            source=revision.key,
            version=revision.version,
            revision=revision.digest,
            entry=revision.entry,
            format=revision.format,
            boot=this_boot(),
            files=[StoredFile(f.path, f.size, f.tag, keys.get(f)) for f in revision.files],
            has_digests=True,
        )
        self.costs = self.record.costs(snapshot_id, blocks)

    @property
    def may_grow(self) -> bool:
        """Whether it may need more than `costs`."""
        return bool(self._revision.archive) or not all(f.is_sized for f in self._revision.files)

    @property
    def least_growth(self) -> int:
        """An archive holds about its own size, if not more."""
        revision = self._revision
        packed = sum(file.size for file in revision.files if file.path == revision.archive)
        return 0 if revision.selection else max(packed * 9 // 10 - _LEAST_STEP, 0)

    @property
    def can_resume(self) -> bool:
        in_ranges = all(file.access is Access.RANGES for file in self._revision.files)
        return self._revision.is_remote and in_ranges

    async def run(self, space: Space, gate: Gate, meter: Meter, is_wary: bool) -> None:
        """Leaves whole, checked blobs for `record`. If `is_wary`, the store's checksums count."""
        revision, root = self._revision, self._revision.root
        await self._blobs.fetch(root, {k: f for k, f in self.to_copy.items() if f.is_sized}, meter)
        for key, file in self.to_copy.items():
            if not file.is_sized:
                await self._stream(space, key, file, meter)
        if revision.archive:
            await self._unpack(space, gate)
        await gate.check_declared(self.contents, self._locator())
        is_as_listed = not revision.archive  # An archive is checked before it is unpacked.
        if is_as_listed and isinstance(root, RemoteSource) and (is_wary or root.checks_first):
            await gate.check_against_store(root, self.record)
        if self.may_grow:
            await space.settle(await asyncio.to_thread(self.record.costs, self._id, self._blocks))

    def _key(self, file: File) -> str | None:
        root = self._revision.root
        if file.is_empty:
            return None
        if isinstance(root, RemoteSource):
            return root.content_key(file) if file.is_sized else digest(self._id, file.path)
        return None if file.path == self._revision.archive else digest(self._id, file.path)

    def _locator(self) -> Callable[[str], Path]:
        keys = {file.path: file.blob for file in self.record.files if file.blob}
        return lambda path: Path(self._blobs.path(keys[path]) if path in keys else os.devnull)

    async def _stream(self, space: Space, key: str, file: File, meter: Meter) -> None:
        others = sum(self.record.costs(self._id, self._blocks).values())

        async def make_room(needed: int) -> int:
            ample = needed + max(needed // 16, _LEAST_STEP)
            size = ample if space.could_hold(others + self._blocks.file(ample)) else needed
            await space.widen(others + self._blocks.file(size))
            return size

        size = await stream(self._revision.root, file, self._blobs, key, meter, make_room)
        if not size and self._revision.is_one_file:
            raise InvalidModel(f"{self._revision} is an empty file: check the address")
        files = [replace(f, size=size) if f.blob == key else f for f in self.record.files]
        self.record = replace(self.record, files=files)
        await space.widen(sum(self.record.costs(self._id, self._blocks).values()))

    async def _unpack(self, space: Space, gate: Gate) -> None:
        packed = self._revision
        if packed.is_remote:
            await self._unpack_from(self._locator(), space, gate)
            return
        locate = packed.local_root.joinpath
        with reading(archive := locate(str(packed.archive))):
            await asyncio.to_thread(lambda: open(archive, "rb").close())
        try:
            await self._unpack_from(locate, space, gate)
        finally:  # A flaw may be that of a file that is being written.
            await asyncio.to_thread(self._check_unchanged)

    async def _unpack_from(self, locate: Callable[[str], Path], space: Space, gate: Gate) -> None:
        packed, listed = self._revision, self.record
        assert packed.archive
        survey = partial(Unpacking, packed, locate(packed.archive), self._id, space.budget)
        # Side by side, as each reads all of it. A checksum's verdict says more, so it goes first.
        checks, unpacking = await asyncio.gather(
            gate.check_packed(packed, listed, locate), _threads.run(survey), return_exceptions=True
        )
        if isinstance(checks, BaseException):
            raise checks
        if isinstance(unpacking, BaseException):
            raise unpacking
        record = await asyncio.to_thread(unpacking.record, listed, checks)
        costs = await asyncio.to_thread(record.costs, self._id, self._blocks)
        both = listed.costs(self._id, self._blocks) | costs
        await space.widen(sum(both.values()), blobs=costs)
        await _threads.run(partial(unpacking.write, self._blobs))
        self.record, self.contents = record, unpacking.revision

    def _check_unchanged(self) -> None:
        for file in self._revision.files:
            now = self._revision.root.child(file.path).as_file()
            if not now or now.tag != file.tag:
                raise Changed(f"{self._revision} keeps changing: wait until it is written")
