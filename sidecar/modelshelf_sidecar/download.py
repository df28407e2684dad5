"""Copies one remote file: ranges in parallel, each written straight to its place."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from pathlib import Path

from .sources.base import File, Interrupted, Source
from .sources.retry import retrying
from .tasks import for_each

RANGES_AT_ONCE = 32
MIN_RANGE = 2 << 20
MAX_RANGE = 16 << 20

_LEAST_TURNS = 4
_PROGRAM_STARTS = (b"#!", b"\x7fELF")


class Lane:
    """One fetch's turns at the threads.

    The fetches in a lane divide RANGES_AT_ONCE between them, but each has a few turns whatever the
    others hold, so a stalled one stops nobody else.
    """

    def __init__(self, threads: Executor, sharers: set["Lane"]) -> None:
        self._threads, self._sharers = threads, sharers
        self._running = 0
        self._next = asyncio.Lock()
        self._one_ended = asyncio.Event()

    async def run(self, work: Callable[[], None]) -> None:
        async with self._next:
            while self._running >= max(RANGES_AT_ONCE // max(len(self._sharers), 1), _LEAST_TURNS):
                self._one_ended.clear()
                await self._one_ended.wait()
        self._running += 1
        self._sharers.add(self)
        try:
            await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._running -= 1
            if not self._running:
                self._sharers.remove(self)
            self._one_ended.set()


class _Abandoned(Exception):
    pass


class Download:
    def __init__(
        self, source: Source, file: File, target: Path, count: Callable[[int], None]
    ) -> None:
        self._source, self._file, self._target, self._count = source, file, target, count
        self._lock = threading.Lock()
        self._created = self._abandoned = False
        self._missing = file.size

    async def run(self, lane: Lane) -> None:
        size = self._file.size
        step = min(max(-(-size // (RANGES_AT_ONCE << 20)) << 20, MIN_RANGE), MAX_RANGE)

        async def copy(start: int) -> None:
            await lane.run(partial(self._copy, start, min(start + step, size)))

        try:
            await for_each(range(0, size, step), copy, RANGES_AT_ONCE)
        except BaseException:
            # A thread may sit in a stalled read. It need not end now, only leave the path alone.
            await asyncio.to_thread(self._abandon)
            raise

    def _copy(self, start: int, end: int) -> None:
        descriptor = self._open()
        try:
            at = start
            while at < end:
                at = retrying(partial(self._copy_until_cut, descriptor, at, end))
            with self._lock:
                self._missing -= end - start
                if not self._missing:
                    # A bucket keeps no mode, so a program is known by its first bytes.
                    is_program = os.pread(descriptor, 4, 0).startswith(_PROGRAM_STARTS)
                    os.fchmod(descriptor, 0o555 if is_program else 0o444)
        finally:
            os.close(descriptor)

    def _copy_until_cut(self, descriptor: int, start: int, end: int) -> int:
        """Returns how far it got. Only a try that gets nowhere counts as a failure."""
        at = start
        self._check_wanted()
        try:
            with closing(self._source.read(self._file, start, end)) as pieces:
                for piece in pieces:
                    self._check_wanted()
                    if at + len(piece) > end:
                        raise Interrupted(f"{self._source} sends more than was asked for")
                    _write(descriptor, piece, at)
                    at += len(piece)
                    self._count(len(piece))
            if at < end:
                raise Interrupted(f"{self._source} ends its answers early: try again later")
        except Interrupted:
            if at == start:
                raise
        return at

    def _open(self) -> int:
        with self._lock:
            self._check_wanted()
            if not self._created:
                _preallocate(self._target, self._file.size)
                self._created = True
            return os.open(self._target, os.O_RDWR)

    def _abandon(self) -> None:
        with self._lock:
            self._abandoned = True

    def _check_wanted(self) -> None:
        if self._abandoned:
            raise _Abandoned


def _preallocate(path: Path, size: int) -> None:
    path.unlink(missing_ok=True)  # What an earlier try left, and its threads may still have open.
    with open(path, "xb", buffering=0) as file:
        if sys.platform == "linux":
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.truncate(size)


def _write(descriptor: int, piece: bytes, at: int) -> None:
    written = 0
    while written < len(piece):
        written += os.pwrite(descriptor, piece[written:], at + written)
