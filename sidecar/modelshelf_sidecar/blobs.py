"""File contents, each fetched and stored once however many snapshots have it."""

import asyncio
import threading
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .download import MIN_RANGE, RANGES_AT_ONCE, Download, Lane
from .sources.base import File, Source
from .tasks import Flights, for_each, together


class Meter:
    """A count of bytes that many threads add to."""

    def __init__(self, parent: "Meter | None" = None, start: int = 0) -> None:
        self.bytes = start
        self._parent, self._lock = parent, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.bytes += count
        if self._parent:
            self._parent.add(count)


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._whole: set[str] = set()
        self._downloads: Flights[str, None] = Flights()
        # Small files have threads of their own, so that they never queue behind a large one.
        self._small_threads = ThreadPoolExecutor(RANGES_AT_ONCE, "small")
        self._large_threads = ThreadPoolExecutor(RANGES_AT_ONCE, "large")

    def __contains__(self, key: str) -> bool:
        return key in self._whole

    def recovered(self, keys: Iterable[str]) -> None:
        self._whole.update(keys)

    async def fetch(self, source: Source, files: Mapping[str, File], meter: Meter) -> None:
        """Makes these blobs whole. The caller has reserved their space."""

        async def download(key: str, lane: Lane) -> None:
            await Download(source, files[key], self._folder / key, meter.add).run(lane)
            self._whole.add(key)

        async def fetch_in_lane(threads: ThreadPoolExecutor, keys: Iterable[str]) -> None:
            lane = Lane(threads, asyncio.Semaphore(RANGES_AT_ONCE))

            async def fetch_one(key: str) -> None:
                if key not in self._whole:
                    await self._downloads.join(key, partial(download, key, lane))

            await for_each(keys, fetch_one, RANGES_AT_ONCE)

        large = [key for key, file in files.items() if file.size > MIN_RANGE]
        small = [key for key, file in files.items() if file.size <= MIN_RANGE]
        await together(
            [fetch_in_lane(self._large_threads, large), fetch_in_lane(self._small_threads, small)]
        )

    async def delete(self, keys: Collection[str]) -> None:
        await self._downloads.cancel(keys)
        self._whole.difference_update(keys)
        await asyncio.to_thread(self._unlink, keys)

    def _unlink(self, keys: Iterable[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)
