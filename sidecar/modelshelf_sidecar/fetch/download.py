"""Copies one remote file: ranges in parallel, each written straight to its place."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

from ..base.tasks import Unwanted, for_each
from ..sources.base import Access, File, Interrupted, Source
from ..sources.retry import retrying
from ..store import partial as blob
from .fair_share import RANGES_AT_ONCE, Lane

MIN_RANGE = 2 << 20
MAX_RANGE = 16 << 20


class Download:
    def __init__(
        self,
        source: Source,
        file: File,
        target: str,
        count: Callable[[int], None],
        progress: Mapping[int, int],  # of an earlier sidecar's download into `target`
    ) -> None:
        self._source, self._file, self._target, self._count = source, file, target, count
        self._progress = progress
        self._step = min(max(-(-file.size // (RANGES_AT_ONCE << 20)) << 20, MIN_RANGE), MAX_RANGE)
        self._in_ranges = file.access is Access.RANGES
        if not self._in_ranges:
            self._step = file.size
        self._lock = threading.Lock()
        # The kernel lets one thread write to a file at a time, and has the others spin meanwhile.
        self._writing = threading.Lock()
        self._created, self._abandoned = bool(progress), False
        self._written_ns = 0
        self._missing, self._first_bytes = file.size, b""

    async def run(self, lane: Lane) -> int:
        """Returns the file's modification time, by its volume's own clock."""

        async def copy(start: int) -> None:
            await lane.run(partial(self._copy, start))

        try:
            if self._file.size <= self._step:
                await copy(0)
            else:
                await for_each(range(0, self._file.size, self._step), copy, RANGES_AT_ONCE)
        except BaseException:
            # A thread may sit in a stalled read. It need not end now, only leave the path alone.
            await asyncio.to_thread(self._abandon)
            raise
        return self._written_ns

    def _copy(self, start: int) -> None:
        descriptor = self._open()
        try:
            at, end = self._progress.get(start, start), min(start + self._step, self._file.size)
            while at < end:
                at = retrying(partial(self._copy_until_cut, descriptor, start, at, end))
            with self._lock:
                self._missing -= end - start
                if not self._missing:
                    self._written_ns = blob.finish(descriptor, self._file.size, self._first_bytes)
        finally:
            os.close(descriptor)

    def _copy_until_cut(self, descriptor: int, start: int, reached: int, end: int) -> int:
        """Returns how far it got. Only a try that gets nowhere counts as a failure."""
        at = reached
        self._check_wanted()
        try:
            with closing(self._source.read(self._file, at, end)) as pieces:
                for piece in pieces:
                    self._check_wanted()
                    if at + len(piece) > end:
                        raise Interrupted(f"{self._source} sends more than was asked for")
                    with self._writing:
                        blob.write(descriptor, piece, at)
                    if not at and len(piece) >= 4:
                        self._first_bytes = bytes(piece[:4])
                    at += len(piece)
                    blob.note_progress(descriptor, self._file.size, start // self._step, start, at)
                    self._count(len(piece))
            if at < end:
                raise Interrupted(f"{self._source} ends its answers early: try again later")
        except Interrupted:
            if at == reached or not self._in_ranges:
                raise
        return at

    def _open(self) -> int:
        with self._lock:
            self._check_wanted()
            if not self._created:
                descriptor = blob.create(self._target, self._file.size)
                self._created = True
                return descriptor
            return os.open(self._target, os.O_RDWR)

    def _abandon(self) -> None:
        with self._lock:
            self._abandoned = True

    def _check_wanted(self) -> None:
        if self._abandoned:
            raise Unwanted
