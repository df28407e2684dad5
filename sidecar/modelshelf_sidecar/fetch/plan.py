"""Which blobs a revision needs, and what its snapshot will take of the disk."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..cache.ledger import Costs
from ..catalog.revision import Revision
from ..contract.digest import digest
from ..sources.base import Access, File, RemoteSource
from ..store.blobs import RESUMABLE_BYTES, Blobs
from ..store.disk_cost import DiskCosts
from ..store.record import Record, StoredFile, this_boot


@dataclass(frozen=True)
class FetchPlan:
    snapshot_id: str
    revision: Revision  # Once an archive is unpacked, this lists what it held.
    record: Record
    costs: Costs  # as far as the listing tells
    to_copy: dict[str, File]  # by blob
    missing_bytes: int  # of the blobs that are not here yet
    changed_blobs: list[str]  # It would have shared these, but someone has written to them.
    blobs: Blobs

    @property
    def may_grow(self) -> bool:
        return bool(self.revision.archive) or not all(f.is_sized for f in self.revision.files)

    @property
    def least_growth(self) -> int:
        """An archive holds about its own size, if not more."""
        revision = self.revision
        packed = sum(file.size for file in revision.files if file.path == revision.archive)
        return 0 if revision.selection else max(packed * 9 // 10 - (1 << 20), 0)

    @property
    def is_resumable(self) -> bool:
        in_ranges = all(file.access is Access.RANGES for file in self.revision.files)
        return self.revision.is_remote and in_ranges and self.missing_bytes >= RESUMABLE_BYTES

    def locator(self) -> Callable[[str], Path]:
        """From a file's path in the model to its blob."""
        keys = {file.path: file.blob for file in self.record.files if file.blob}
        return lambda path: Path(self.blobs.path(keys[path]) if path in keys else os.devnull)


def plan_fetch(
    name: str, revision: Revision, snapshot_id: str, blobs: Blobs, disk: DiskCosts
) -> FetchPlan:
    """It blocks."""
    wanted = ((file, _content_key(file, revision, snapshot_id)) for file in revision.files)
    keys = {file: blobs.key_for(key) for file, key in wanted if key}
    if changed := blobs.find_changed(keys.values()):
        keys = {file: blobs.key_for(key) for file, key in keys.items()}
    record = Record(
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
    to_copy = {key: file for file, key in keys.items()}
    missing = sum(file.size for key, file in to_copy.items() if key not in blobs)
    costs = record.costs(snapshot_id, disk)
    return FetchPlan(snapshot_id, revision, record, costs, to_copy, missing, changed, blobs)


def _content_key(file: File, revision: Revision, snapshot_id: str) -> str | None:
    """None for a file that needs no blob: an empty one, or a local archive."""
    if file.is_empty:
        return None
    if isinstance(root := revision.root, RemoteSource):
        return root.content_key(file) if file.is_sized else digest(snapshot_id, file.path)
    return None if file.path == revision.archive else digest(snapshot_id, file.path)
