"""Tells those who go by use that a model has been used."""

from ..cache.disk_cache import Cache
from ..cache.index import Inventory
from ..store.snapshot import Snapshot
from .trace_recorder import Recorder
from .updates.poller import Poller


class Usage:
    def __init__(self, inventory: Inventory, cache: Cache, poller: Poller) -> None:
        self.recorder: Recorder | None = None
        self._inventory, self._cache, self._poller = inventory, cache, poller

    def note(self, name: str, snapshot: Snapshot) -> None:
        self._cache.touch(snapshot)
        self._poller.note_use(name)
        if self.recorder:  # A local model needs no room in the cache.
            is_latest = self._inventory.by_source[snapshot.source].latest is snapshot
            self.recorder.note(
                name,
                None if is_latest else snapshot.version,
                snapshot.size if snapshot.folder else 0,
            )
