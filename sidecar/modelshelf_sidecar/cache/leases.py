"""The holds that the sidecar keeps for others, across its restarts: timed leases and pins."""

import asyncio
import os
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from ..contract.digest import digest
from ..contract.errors import ModelNotFound
from ..contract.wire import TimedLease
from ..store.disk_cost import ENTRY
from ..store.folder import CacheFolder, sync
from ..store.snapshot import Snapshot
from .disk_cache import Cache
from .index import Inventory
from .reservation import Newcomer, Room


@dataclass(frozen=True)
class _Lease:
    id: str
    snapshot_id: str
    expires_ms: int

    @property
    def file_name(self) -> str:
        # The name says it all, so the file takes no block, and a renewal is one rename.
        return f"lease.{self.id}.{self.snapshot_id}.{self.expires_ms}"

    def answer(self) -> TimedLease:
        return {"id": self.id, "expires": self.expires_ms / 1000}


class Leases:
    def __init__(self, folder: CacheFolder, inventory: Inventory, cache: Cache, room: Room) -> None:
        self._folder, self._inventory, self._cache, self._room = folder, inventory, cache, room
        self._leases: dict[str, _Lease] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def recover(self) -> None:
        for name in self._folder.names_in(self._folder.holds):
            if name.startswith("lease."):
                _, lease_id, snapshot_id, expires_ms = name.split(".")
                self._cache.ledger.claim(lease_id, {lease_id: ENTRY})
                self._begin(_Lease(lease_id, snapshot_id, int(expires_ms)))

    async def grant(self, snapshot: Snapshot, seconds: float) -> TimedLease:
        lease_id = secrets.token_hex(8)
        with self._inventory.holding(snapshot):
            async with self._room.reservation(Newcomer("a lease", lease_id, {lease_id: ENTRY})):
                lease = _Lease(lease_id, snapshot.id, _from_now(seconds))
                (self._folder.holds / lease.file_name).touch(0o444)
            self._begin(lease)
        return lease.answer()

    def renew(self, lease_id: str, seconds: float) -> TimedLease:
        old = self._find(lease_id)
        new = replace(old, expires_ms=_from_now(seconds))
        with suppress(FileNotFoundError):  # Then `write_again` is about to run.
            os.rename(self._folder.holds / old.file_name, self._folder.holds / new.file_name)
        self._timers[lease_id].cancel()
        self._schedule(new)
        return new.answer()

    def end(self, lease_id: str) -> TimedLease:
        lease = self._find(lease_id)
        del self._leases[lease_id]
        self._timers.pop(lease_id).cancel()
        self._inventory.let_go(lease.snapshot_id, lease_id)
        (self._folder.holds / lease.file_name).unlink(missing_ok=True)
        self._cache.release(lease_id)
        return replace(lease, expires_ms=_from_now(0)).answer()

    def write_again(self) -> None:
        for lease in self._leases.values():
            if not (path := self._folder.holds / lease.file_name).exists():
                path.touch(0o444)

    def stop(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def _begin(self, lease: _Lease) -> None:
        self._inventory.hold(lease.snapshot_id, lease.id)
        self._schedule(lease)

    def _schedule(self, lease: _Lease) -> None:
        self._leases[lease.id] = lease
        left = lease.expires_ms / 1000 - time.time()
        self._timers[lease.id] = asyncio.get_running_loop().call_later(left, self.end, lease.id)

    def _find(self, lease_id: str) -> _Lease:
        if lease := self._leases.get(lease_id):
            return lease
        raise ModelNotFound(
            f"there is no lease {lease_id!r:.80}; it may have expired: load the model again"
        )


class Pin(NamedTuple):
    name: str
    source: str  # where the name led, which a suffix left out makes a question for the source

    def encode(self) -> bytes:
        return msgspec.json.encode(self._asdict())


class Pins:
    def __init__(self, folder: CacheFolder, inventory: Inventory, cache: Cache, room: Room) -> None:
        self._folder, self._inventory, self._cache, self._room = folder, inventory, cache, room
        self._changing = asyncio.Lock()
        self._pins: dict[str, Pin] = {}

    def recover(self) -> list[Pin]:
        pins = []
        for file in self._folder.names_in(self._folder.holds):
            if not file.startswith("pin."):
                continue
            try:
                saved = msgspec.json.decode((self._folder.holds / file).read_bytes())
                pins.append(pin := Pin(saved["name"], saved["source"]))
            except msgspec.DecodeError:  # A crash cut it short, before its caller had an answer.
                (self._folder.holds / file).unlink()
            else:
                self._cache.ledger.claim(file, self._costs(pin))
                self._begin(pin)
        return pins

    async def add(self, pin: Pin) -> None:
        newcomer = Newcomer("a pin", _pin_file(pin.name), self._costs(pin))
        async with self._changing:
            if pin.name not in self._inventory.pinned:
                async with self._room.reservation(newcomer):
                    await asyncio.to_thread(self._write, pin)
                self._begin(pin)

    async def remove(self, name: str) -> None:
        # Not under the lock: a pin that waits for room may be waiting for just this.
        if name in self._inventory.pinned:
            (self._folder.holds / _pin_file(name)).unlink(missing_ok=True)
            self._inventory.pinned.remove(name)
            del self._pins[name]
            self._cache.release(_pin_file(name))
            await asyncio.to_thread(sync, self._folder.holds)

    def write_again(self) -> None:
        for pin in self._pins.values():
            if not (self._folder.holds / _pin_file(pin.name)).exists():
                self._write(pin)

    def _begin(self, pin: Pin) -> None:
        self._pins[pin.name] = pin
        self._inventory.pinned.add(pin.name)

    def _costs(self, pin: Pin) -> dict[str, int]:
        return {_pin_file(pin.name): self._cache.blocks.file(len(pin.encode())) + ENTRY}

    def _write(self, pin: Pin) -> None:
        path = self._folder.holds / _pin_file(pin.name)
        path.write_bytes(pin.encode())
        sync(path)
        sync(path.parent)


def _pin_file(name: str) -> str:
    return f"pin.{digest(name)}"


def _from_now(seconds: float) -> int:
    return int((time.time() + seconds) * 1000)
