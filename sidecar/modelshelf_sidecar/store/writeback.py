"""Writes that no caller should wait for: flushing a new snapshot, and saving its last use."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from ..base import threads
from ..base.logs import log
from ..base.tasks import SingleFlight
from . import snapshots

_STAMP_PAUSE_SECONDS = 0.1


class Writeback:
    def __init__(self) -> None:
        self._jobs: SingleFlight[str, None] = SingleFlight("a write to the cache folder")
        self._unflushed: dict[Path, None] = {}  # the oldest first
        self._flushing: Path | None = None
        self._used_ns: dict[Path, int] = {}

    def flush(self, folder: Path) -> None:
        self._unflushed[folder] = None
        self._jobs.start("flush", self._flush_all)

    def stamp(self, folder: Path) -> None:
        self._used_ns[folder] = time.time_ns()
        self._jobs.start("stamp", self._stamp_all)

    def stamp_like(self, folder: Path, other: Path) -> None:
        with suppress(OSError):  # The order is only a hint.
            used_ns = self._used_ns.get(other) or (other / snapshots.LOCK).stat().st_mtime_ns
            self._used_ns[folder] = used_ns + 1
            self._jobs.start("stamp", self._stamp_all)

    def forget(self, folder: Path) -> None:
        """A later snapshot may get the same folder, and must not be marked as flushed too soon."""
        self._unflushed.pop(folder, None)
        if self._flushing == folder:
            self._flushing = None

    async def finish(self) -> None:
        await self._jobs.drain()

    async def _flush_all(self) -> None:
        while self._unflushed:
            folder = self._flushing = next(iter(self._unflushed))
            del self._unflushed[folder]
            try:
                await threads.FLUSH.run(snapshots.flush, folder)
                snapshots.move_mark(snapshots.Mark.FLUSHED, None, self._flushing)
            except OSError as error:
                if self._flushing:
                    log.warning("cannot flush %s, so a reboot will drop it: %s", folder, error)

    async def _stamp_all(self) -> None:
        while self._used_ns:
            used_ns, self._used_ns = self._used_ns, {}
            await threads.CACHE_FOLDER.run(snapshots.stamp, used_ns)
            await asyncio.sleep(_STAMP_PAUSE_SECONDS)  # Lets the hits of a busy model pile up.
