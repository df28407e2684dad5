"""File contents, each fetched and stored once however many snapshots have it."""

import asyncio
import threading
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..base.tasks import Flights, for_each, together
from ..contract.digest import digest
from ..contract.errors import UpstreamError
from ..sources.base import File, Source
from ..store.partial import progress
from .download import MIN_RANGE, Download
from .fair_share import RANGES_AT_ONCE, SMALL_FILES_AT_ONCE, Lane


class Meter:
    """A count of bytes that many threads add to."""

    def __init__(self, parent: "Meter | None" = None) -> None:
        self.bytes = 0
        self._parent, self._lock = parent, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.bytes += count
        if self._parent:
            self._parent.add(count)


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._whole: dict[str, int] = {}  # and since when
        self._begun: set[str] = set()  # by an earlier sidecar
        self._spoiled: set[str] = set()  # They stay on the ledger while any snapshot has them.
        self._downloads: Flights[str, None] = Flights()
        # More than the lanes ever use at once. Threads start only when they are needed.
        self._threads = ThreadPoolExecutor(1024, "download")
        # Small files have a lane of their own, so that they never queue behind a large one.
        self._small: set[Lane] = set()
        self._large: set[Lane] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._whole

    def path(self, key: str) -> str:
        return f"{self._folder}/{key}"

    def note_whole(self, key: str, written_ns: int) -> None:
        self._whole[key] = written_ns

    def key_for(self, content_key: str) -> str:
        """A spoiled blob's content goes under another key, and is found there afterwards."""
        key = content_key
        while key in self._spoiled or (key not in self._whole and digest(key) in self._whole):
            key = digest(key)
        return key

    def is_spoiled(self, key: str) -> bool:
        return key in self._spoiled

    def spoil(self, key: str) -> None:
        """No later snapshot is to share it."""
        if key in self._whole:
            self._spoiled.add(key)

    def spoil_touched(self, keys: Iterable[str]) -> list[str]:
        """Those that someone has deleted or written to since they were whole. It blocks."""
        touched = []
        for key in keys:
            if (whole_ns := self._whole.get(key)) is not None:
                with suppress(FileNotFoundError):
                    if (self._folder / key).stat().st_mtime_ns <= whole_ns:
                        continue
                self.spoil(key)
                touched.append(key)
        return touched

    def recovered(self, whole: Iterable[str], since_ns: int, begun: Iterable[str] = ()) -> None:
        self._whole.update(dict.fromkeys(whole, since_ns))
        self._begun.update(begun)

    async def fetch(self, source: Source, files: Mapping[str, File], meter: Meter) -> None:
        """Makes these blobs whole. The caller has reserved their space."""

        own: set[str] = set()

        async def download(key: str, lane: Lane) -> None:
            own.add(key)
            file, target, done = files[key], self.path(key), {}
            if key in self._begun:
                self._begun.remove(key)
                done = await asyncio.to_thread(progress, target, file.size)
            self._whole[key] = await Download(source, file, target, meter.add, done).run(lane)

        async def fetch_one(lane: Lane, key: str) -> None:
            while key not in self._whole:
                try:
                    await self._downloads.join(key, partial(download, key, lane))
                except UpstreamError:
                    if key in own:  # Else it was another model's copy that could not be read.
                        raise

        large = [key for key, file in files.items() if file.size > MIN_RANGE]
        small = [key for key, file in files.items() if file.size <= MIN_RANGE]
        lanes = (
            (
                large,
                Lane(self._threads, self._large, RANGES_AT_ONCE, lambda: source.prefers_few_reads),
            ),
            (small, Lane(self._threads, self._small, SMALL_FILES_AT_ONCE)),
        )
        await together(for_each(keys, partial(fetch_one, lane), lane.turns) for keys, lane in lanes)

    async def delete(self, keys: Collection[str]) -> None:
        await self._downloads.cancel(keys)
        for key in keys:
            self._whole.pop(key, None)
        self._spoiled.difference_update(keys)
        self._begun.difference_update(keys)
        await asyncio.to_thread(self._unlink, keys)

    async def stop(self) -> None:
        await self._downloads.cancel()

    def _unlink(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)
