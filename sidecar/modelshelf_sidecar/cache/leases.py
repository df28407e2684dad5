"""Timed leases, for holders that cannot take a flock. They outlast a restart of the sidecar."""

import asyncio
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass

from ..contract.errors import ModelNotFound
from ..contract.wire import TimedLease
from ..store.disk_cost import ENTRY
from ..store.snapshot import Snapshot, holding
from .disk_cache import DiskCache
from .index import Index
from .reservation import Reservation


@dataclass
class _Lease:
    id: str
    snapshot_id: str
    expires_ms: int
    timer: asyncio.TimerHandle | None = None

    @property
    def file_name(self) -> str:
        # The name says it all, so the file takes no block, and a renewal is one rename.
        return f"lease.{self.id}.{self.snapshot_id}.{self.expires_ms}"

    def answer(self) -> TimedLease:
        return {"id": self.id, "expires": self.expires_ms / 1000}

    def cancel_timer(self) -> None:
        if self.timer:
            self.timer.cancel()


class Leases:
    def __init__(self, cache: DiskCache, index: Index) -> None:
        self._cache, self._index, self._folder = cache, index, cache.folder.holds
        self._leases: dict[str, _Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def recover(self) -> None:
        for name in self._cache.folder.names_in(self._folder):
            if name.startswith("lease."):
                _, lease_id, snapshot_id, expires_ms = name.split(".")
                self._cache.count_existing(lease_id, {lease_id: ENTRY})
                self._begin(_Lease(lease_id, snapshot_id, int(expires_ms)))

    async def grant(self, snapshot: Snapshot, seconds: float) -> TimedLease:
        lease_id = secrets.token_hex(8)
        with holding(snapshot):
            async with self._cache.reserve(Reservation("a lease", lease_id, {lease_id: ENTRY})):
                lease = _Lease(lease_id, snapshot.id, _from_now(seconds))
                (self._folder / lease.file_name).touch(0o444)
            self._begin(lease)
        return lease.answer()

    def renew(self, lease_id: str, seconds: float) -> TimedLease:
        lease, expires_ms = self._find(lease_id), _from_now(seconds)
        old_name, lease.expires_ms = lease.file_name, expires_ms
        self._set_timer(lease)
        with suppress(FileNotFoundError):  # The folder was deleted, and `write_again` will run.
            os.rename(self._folder / old_name, self._folder / lease.file_name)
        return lease.answer()

    def end(self, lease_id: str) -> TimedLease:
        lease = self._find(lease_id)
        del self._leases[lease_id]
        lease.cancel_timer()
        self._index.remove_lease(lease.snapshot_id, lease_id)
        (self._folder / lease.file_name).unlink(missing_ok=True)
        self._cache.release(lease_id)
        lease.expires_ms = _from_now(0)
        return lease.answer()

    def write_again(self) -> None:
        """After someone has deleted the cache folder."""
        for lease in self._leases.values():
            if not (path := self._folder / lease.file_name).exists():
                path.touch(0o444)

    def stop(self) -> None:
        for lease in self._leases.values():
            lease.cancel_timer()

    def _begin(self, lease: _Lease) -> None:
        self._leases[lease.id] = lease
        self._index.add_lease(lease.snapshot_id, lease.id)
        self._set_timer(lease)

    def _set_timer(self, lease: _Lease) -> None:
        lease.cancel_timer()
        left = lease.expires_ms / 1000 - time.time()
        lease.timer = asyncio.get_running_loop().call_later(left, self.end, lease.id)

    def _find(self, lease_id: str) -> _Lease:
        if lease := self._leases.get(lease_id):
            return lease
        raise ModelNotFound(
            f"there is no lease {lease_id!r:.80}; it may have expired: load the model again"
        )


def _from_now(seconds: float) -> int:
    return int((time.time() + seconds) * 1000)
