"""Writes that no caller should wait for: flushing a new snapshot, and noting its last use."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..base.logs import log
from ..base.tasks import Flights
from . import snapshots

_STAMP_PAUSE_SECONDS = 0.1


class Writeback:
    def __init__(self) -> None:
        self._flush_thread = ThreadPoolExecutor(1, "flush")
        self._flushes: dict[Path, asyncio.Task[None]] = {}
        self._stamping: Flights[None, None] = Flights()
        self._used: dict[Path, int] = {}

    def flush(self, folder: Path) -> None:
        self._flushes[folder] = asyncio.create_task(self._flush(folder))

    def stamp(self, folder: Path) -> None:
        if not self._used:
            self._stamping.start(None, self._write_stamps)
        self._used[folder] = time.time_ns()

    def forget(self, folder: Path) -> None:
        """A later snapshot may get the same folder, and must not inherit this one's mark."""
        if task := self._flushes.pop(folder, None):
            task.cancel()

    async def finish(self) -> None:
        await asyncio.gather(
            self._stamping.drain(), *self._flushes.values(), return_exceptions=True
        )

    async def _flush(self, folder: Path) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.run_in_executor(self._flush_thread, snapshots.flush, folder)
            snapshots.Mark.FLUSHED.move(None, folder)
        except OSError as error:
            log.warning("could not flush %s, so it will not outlast a reboot: %s", folder, error)
        del self._flushes[folder]

    async def _write_stamps(self) -> None:
        while self._used:
            used, self._used = self._used, {}
            await asyncio.to_thread(snapshots.stamp, used)
            await asyncio.sleep(_STAMP_PAUSE_SECONDS)  # Lets the hits of a busy model pile up.
