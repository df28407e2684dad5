"""Copies one file of a known size: ranges in parallel, each written straight to its place."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial

from ..base import threads
from ..base.tasks import for_each
from ..sources.base import Access, File, Source
from ..sources.retry import Interrupted
from ..store.blobs import BlobWriter
from .fair_share import RANGES_AT_ONCE, FairShare

MIN_RANGE = 2 << 20
MAX_RANGE = 16 << 20


def least_range(fetch_bytes: int) -> int:
    """A store limits each connection's speed, so even a small fetch gains from a few ranges."""
    return MIN_RANGE // 2 if fetch_bytes <= 2 * MIN_RANGE else MIN_RANGE


class RangedCopy:
    def __init__(
        self,
        source: Source,
        file: File,
        writer: BlobWriter,
        count: Callable[[int], None],
        least: int = MIN_RANGE,
    ) -> None:
        self._source, self._file, self._writer, self._count = source, file, writer, count
        self._in_ranges = file.access is Access.RANGES
        even = -(-file.size // (RANGES_AT_ONCE << 20)) << 20  # rounded up to whole MiB
        self._step = min(max(even, least), MAX_RANGE) if self._in_ranges else file.size
        self._reached: dict[int, int] = {}  # by an earlier sidecar, for each range's start
        self._missing, self._counting = file.size, threading.Lock()

    async def run(self, share: FairShare) -> None:
        async def copy(start: int) -> None:
            await share.run(partial(self._copy_range, start))

        try:
            if self._writer.is_begun and self._in_ranges:  # Else a read starts at the first byte.
                self._reached = await threads.CACHE_FOLDER.run(self._writer.progress)
            if self._file.size <= self._step:
                await copy(0)
            else:
                await for_each(range(0, self._file.size, self._step), copy, RANGES_AT_ONCE)
        except BaseException:
            # Shielded, since another file's failure can cancel this before a thread has begun it.
            await asyncio.shield(threads.CACHE_FOLDER.run(self._writer.close))
            raise

    def _copy_range(self, start: int) -> None:
        at, end = self._reached.get(start, start), min(start + self._step, self._file.size)
        while at < end:
            at = self._source.retries.run(partial(self._copy_until_cut, start, at, end))
        with self._counting:
            self._missing -= end - start
            if not self._missing:
                self._writer.finish()

    def _copy_until_cut(self, start: int, reached: int, end: int) -> int:
        """Returns how far it got. Only a try that gets nowhere counts as a failure."""
        at = reached
        threads.raise_if_cancelled()
        try:
            with closing(self._source.read(self._file, at, end)) as pieces:
                for piece in pieces:
                    if at + len(piece) > end:
                        raise Interrupted(f"{self._source} sends more than was asked for")
                    self._writer.write(piece, at)
                    at += len(piece)
                    self._writer.save_progress(start // self._step, start, at)
                    self._count(len(piece))
            if at < end:
                raise Interrupted(f"{self._source} ends its answers early: try again later")
        except Interrupted:
            if at == reached or not self._in_ranges:
                raise
        return at
