"""Tells those who go by use that a model has been used."""

from .cache import Cache
from .poller import Poller
from .sizing.recorder import Recorder
from .snapshot import Snapshot


class Usage:
    def __init__(self, cache: Cache, poller: Poller) -> None:
        self.recorder: Recorder | None = None
        self._cache, self._poller = cache, poller

    def note(self, name: str, version: int | None, snapshot: Snapshot) -> None:
        self._cache.touch(snapshot)
        self._poller.note_use(name)
        if self.recorder:  # A local model needs no room in the cache.
            self.recorder.note(name, version, snapshot.size if snapshot.folder else 0)
